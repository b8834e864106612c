//! Moves a store of format version 1 over to packs, with a crash at each call on the way.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures::TryStreamExt;
use futures::executor::block_on;
use object_store::{ObjectStore, ObjectStoreExt};
use pagewake::internals::{self, Contents};
use pagewake::{Builder, Store};
use pagewake_recoverylog::file::FileLog;
use pagewake_recoverylog::{Backend, Slot, runtime};
use tempfile::TempDir;

use super::node::Cluster;
use crate::machine::{CallKind, Effect, Process, Storage, Trap};
use crate::script::{Script, Setup};

/// `fixture` is the store's directory, and is only read. Returns how many crashes there were.
pub fn crash_at_every_call(fixture: &Path, databases: &[&str]) -> Result<u32> {
    let mut expected = None;
    let mut crashes = 0;
    for site in [CallKind::Log, CallKind::Snapshots] {
        for after in 0.. {
            let mut cluster = load(fixture)?;
            let expected = match &expected {
                Some(known) => known,
                None => expected.insert(contents(&mut load(fixture)?, None, databases)?),
            };
            let directory = cluster.new_directory();
            if after % 2 == 0 {
                let copied = Command::new("cp")
                    .arg("-r")
                    .args([fixture, &directory])
                    .status();
                ensure!(copied?.success(), "cannot copy the fixture");
            }
            let (process, effect) = (cluster.process(), Effect::Crash);
            process.arm(Some(Trap {
                site,
                after,
                effect,
            }));
            let migrated = migrate(builder(&cluster, &process, &directory), &process);
            let has_crashed = !process.triggered().is_empty();
            for directory in [Some(directory), None] {
                let found = contents(&mut cluster, directory, databases);
                let found = found.with_context(|| format!("after call {after} of {site:?}"))?;
                ensure!(
                    found == *expected,
                    "call {after} of {site:?} changes the data"
                );
            }
            if !has_crashed {
                migrated?;
                let files = block_on(
                    cluster
                        .storage
                        .objects
                        .list(Some(&"files".into()))
                        .try_collect::<Vec<_>>(),
                )?;
                let is_pack =
                    |file: &object_store::ObjectMeta| file.location.extension() == Some("pack");
                ensure!(files.iter().all(is_pack), "files of version 1 are left");
                break;
            }
            crashes += 1;
        }
    }
    Ok(crashes)
}

fn builder(cluster: &Cluster, process: &Arc<Process>, directory: &Path) -> Builder {
    (cluster.builder(&cluster.storage, process, directory)).takeover(true)
}

/// The primary takes the first snapshot by itself, and the second lets the old ones go.
fn migrate(builder: Builder, process: &Process) -> Result<()> {
    let store = builder.open()?;
    scopeguard::defer!(internals::crash(&store); process.kill());
    let before = store.position();
    process.run_background();
    ensure!(store.position() > before, "no snapshot was taken");
    Ok(store.snapshot().map(drop)?)
}

fn contents(
    cluster: &mut Cluster,
    directory: Option<PathBuf>,
    databases: &[&str],
) -> Result<Vec<Contents>> {
    let (process, new) = (cluster.process(), cluster.new_directory());
    let store: Store = builder(cluster, &process, &directory.unwrap_or(new)).open()?;
    scopeguard::defer!(internals::crash(&store); process.kill());
    let read = |name: &&str| Ok(Contents::read(&*store.connect_to(name)?, "main", |_| true)?);
    databases.iter().map(read).collect()
}

/// A simulated server and object store with the fixture's log and snapshots.
fn load(fixture: &Path) -> Result<Cluster> {
    let setup = Setup {
        network: true,
        slot_bytes: 4 << 20,
        dirty_bytes: 24 << 10,
        snapshot_tail_bytes: u64::MAX,
        background_odds: u32::MAX,
        ..Script::generate(0).setup
    };
    let mut cluster = Cluster {
        setup,
        rng: Rng::with_seed(0),
        micros: Arc::new((Duration::from_secs(10 * 365 * 86_400).as_micros() as u64).into()),
        storage: Storage::new(setup.network, setup.slot_bytes),
        scratch: TempDir::new()?,
        directories_made: 0,
    };
    let (process, from) = (
        cluster.process(),
        FileLog::new(fixture.canonicalize()?.join("log")),
    );
    let (to, mut next) = (cluster.storage.connect(&process), Slot::FIRST);
    while let slots = from.read_backlog(next)?.slots
        && !slots.is_empty()
    {
        for bytes in slots {
            to.append(next, bytes)?;
            next = next.next();
        }
    }
    let (from, to) = (
        from.snapshot_place()?.objects,
        cluster.storage.objects.clone(),
    );
    runtime::block_on(async move {
        for file in from.list(None).try_collect::<Vec<_>>().await? {
            let bytes = from.get(&file.location).await?.bytes().await?;
            to.put(&file.location, bytes.into()).await?;
        }
        anyhow::Ok(())
    })?;
    Ok(cluster)
}
