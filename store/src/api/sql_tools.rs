//! The tools that need a SQLite connection: import and verify.

use std::path::Path;
use std::sync::Arc;

use super::builder::Builder;
use super::joined::Backing;
use super::standby::Standby;
use super::store::Store;
use crate::context::StoreContext;
use crate::error::{Error, Result};
use crate::tools::import::{import, open_source};
use crate::tools::verify::{Verified, rebuild_and_compare};

/// How often a check starts again because a live primary changed the files under it.
const MAX_RESTARTS: usize = 10;
/// How SQLite says that a schema uses something that only its application registers.
const MISSING_EXTENSION_ERRORS: [&str; 4] = [
    "no such collation",
    "no such function",
    "no such module",
    "unknown function",
];

impl Store {
    /// Copies a plain SQLite file into the database `name`, which must not exist yet, as one
    /// commit. Other programs may have the file open. If one died in a transaction, its last commit
    /// is copied, and the file is left as it is. Returns its size.
    pub fn import(&self, name: &str, file: impl AsRef<Path>) -> Result<u64> {
        let source = open_source(name, file.as_ref())?;
        // Rolls back what an import that was cut short left behind.
        self.connect_to(name)?
            .query_row("PRAGMA schema_version", [], |_| Ok(()))?;
        let owner = match &self.0 {
            Backing::Owner(owner) => owner,
            Backing::Joined(joined) => return joined.import(name, source),
        };
        let context = &owner.open.primary.context;
        import(
            &context.directory,
            &context.config.progress,
            source,
            |next| owner.open.vfs.load(name, next),
        )
    }
}

impl Builder {
    /// Rebuilds the store from its horizon, compares every page of each later snapshot and of the
    /// page directory with the result, and runs `integrity_check`. Any fault is an error of kind
    /// [`Damaged`](ErrorKind::Damaged) that names its place. This works beside a live primary.
    pub fn verify(mut self) -> Result<Verified> {
        self.0.replaces_damage = false;
        let context = Arc::new(StoreContext::find_existing(self.0)?);
        let mut restarts = 0;
        loop {
            let manifests = context.repository()?.manifests()?;
            match verify(&context) {
                Err(error) if error.is_damage() && restarts < MAX_RESTARTS => {
                    if context.repository()?.manifests()? == manifests {
                        return Err(error);
                    }
                    restarts += 1;
                }
                outcome => return outcome,
            }
        }
    }
}

fn verify(context: &Arc<StoreContext>) -> Result<Verified> {
    let (mut verified, rebuilt) = rebuild_and_compare(context)?;
    let standby = Standby::over(rebuilt);
    for name in standby.view()?.databases() {
        if check_integrity(&standby, name)? {
            verified.databases.push(name.into());
        }
    }
    Ok(verified)
}

/// Returns whether the check could run.
fn check_integrity(standby: &Standby, name: &str) -> Result<bool> {
    let connection = standby.connect_to(name)?;
    let verdict = connection.query_row("PRAGMA integrity_check(1)", [], |row| {
        row.get::<_, String>(0)
    });
    match verdict.unwrap_or_else(|error| error.to_string()).as_str() {
        "ok" => Ok(true),
        lack if MISSING_EXTENSION_ERRORS
            .iter()
            .any(|start| lack.starts_with(start)) =>
        {
            tracing::warn!(
                "integrity_check was not run on {name}, as it needs the application's own code: {lack}"
            );
            Ok(false)
        }
        fault => Err(Error::damaged(format!(
            "{name} fails integrity_check: {fault}"
        ))),
    }
}
