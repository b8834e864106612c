//! Gets the cause of a failure to the user. SQLite passes on only a code.

use std::cell::RefCell;
use std::ffi::c_int;
use std::io::{Write, stderr};

use pagewake_vfs::{VfsError, take_last_error};

thread_local! {
    static LAST_ERROR: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Remembers a failure, and prints it unless it is this thread's last one again.
pub fn report(error: &VfsError) {
    if !adds_to_sqlites_message(error) {
        return;
    }
    let message = error.to_string();
    let earlier = LAST_ERROR.try_with(|last| last.replace(Some(message.clone())));
    let is_quiet = std::env::var_os("RUST_LOG").is_some_and(|level| level == "off");
    if earlier.ok().flatten().as_ref() != Some(&message) && !is_quiet {
        let _ = stderr().write_all(format!("pagewake: {message}\n").as_bytes());
    }
}

pub fn last_error() -> Option<String> {
    LAST_ERROR.try_with(|last| last.borrow().clone()).ok()?
}

/// The cause of this thread's last failure if it had this result code. It is then forgotten.
pub fn take_cause(code: c_int) -> Option<String> {
    let error = take_last_error(code).filter(adds_to_sqlites_message)?;
    Some(error.to_string())
}

fn adds_to_sqlites_message(error: &VfsError) -> bool {
    !matches!(error, VfsError::ReadOnly)
}
