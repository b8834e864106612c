//! Starts the `pagewake` command as the owner of a store.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use pagewake_client::channel::Channel;
use pagewake_client::protocol::{Reply, Settings, VERSION};
use pagewake_client::{Failure, FailureKind, Started};

const NAME: &str = "pagewake";
const VARIABLE: &str = "PAGEWAKE_COMMAND";

/// The directory of this library.
static HOME: OnceLock<PathBuf> = OnceLock::new();

pub fn look_beside(library: Option<PathBuf>) {
    // It is resolved now, since the host may change its working directory.
    let resolved = library.and_then(|library| library.canonicalize().ok());
    if let Some(directory) = resolved.as_deref().and_then(Path::parent) {
        HOME.get_or_init(|| directory.into());
    }
}

/// The command that the variable names, or else the one that was installed with this library.
fn command() -> PathBuf {
    let named = std::env::var_os(VARIABLE).filter(|name| !name.is_empty());
    let installed = || {
        let places = [
            HOME.get()?.join(NAME),
            HOME.get()?.join("../bin").join(NAME),
        ];
        places.into_iter().find(|place| place.is_file())
    };
    (named.map(PathBuf::from).or_else(installed)).unwrap_or_else(|| NAME.into())
}

/// Returns once the new owner listens, however long its recovery takes.
pub fn start(settings: &Settings) -> Result<Started, Failure> {
    let command = command();
    let mut channel = spawn(&command).map_err(|cause| {
        let advice = match cause.kind() {
            ErrorKind::NotFound => {
                format!(". Put it beside libpagewake.so or on the PATH, or name it in {VARIABLE}")
            }
            _ => String::new(),
        };
        let shown = command.display();
        FailureKind::Config.saying(format_args!("cannot run {shown}: {cause}{advice}"))
    })?;
    let reply = (channel.send(&(VERSION, settings), &[])).and_then(|()| channel.receive());
    match reply {
        Ok(Reply::Listening(None)) => Ok(Started::InStore),
        Ok(Reply::Listening(Some(directory))) => Ok(Started::Private(directory.into())),
        Ok(Reply::Failed(failure)) => Err(failure),
        // It may have been killed, and the next may fare better.
        _ => Err(FailureKind::Contended.saying(format_args!(
            "{} ended before it had opened the store",
            command.display()
        ))),
    }
}

fn spawn(command: &Path) -> io::Result<Channel> {
    let (ours, theirs) = UnixStream::pair()?;
    let channel = Channel::new(ours);
    let mut child = Command::new(command)
        .arg("serve")
        .env_remove("PAGEWAKE_KEY")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    // It forks and ends at once, so that the host is left with no child. The host may have reaped it.
    match child.wait() {
        Ok(status) if status.code().is_some_and(|code| code != 0) => Err(io::Error::other(
            format!("`serve` failed with {status}: is it from the same version as the extension?"),
        )),
        _ => Ok(channel),
    }
}
