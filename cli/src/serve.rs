//! `serve`: owns a store for the processes that use the extension.
//!
//! The extension starts it, and sends the settings over its standard input, which is a socket. So
//! no password or key is in its arguments.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use pagewake::internals::{SERVE_LOG, serve};
use parking_lot::Mutex;
use tracing_subscriber::EnvFilter;

use crate::exit::BadUsage;
use crate::{diagnostics, ffi};

/// A longer file of messages is started over.
const MAX_LOG_BYTES: u64 = 1 << 20;

/// The file for messages. The process outlives its starter, and so cannot keep that one's output.
static LOG: OnceLock<PathBuf> = OnceLock::new();
/// Messages from before the store was open.
static EARLY: Mutex<Vec<u8>> = Mutex::new(Vec::new());

pub fn run() -> Result<()> {
    let starter = || {
        io::stdin()
            .as_fd()
            .try_clone_to_owned()
            .map(UnixStream::from)
    };
    let by_hand = "`serve` is started by the extension, and not by hand";
    ensure!(starter()?.local_addr().is_ok(), BadUsage(by_hand.into()));
    ffi::detach()?;
    let filter = EnvFilter::try_from_default_env();
    tracing_subscriber::fmt()
        .with_env_filter(filter.unwrap_or_else(|_| diagnostics::DEFAULT_FILTER.into()))
        .with_writer(|| Messages)
        .with_ansi(false)
        .log_internal_errors(false)
        .init();
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    let is_told_to_end = Arc::default();
    signal_hook::flag::register(signal_hook::consts::SIGTERM, Arc::clone(&is_told_to_end))?;
    let opened = |store: &Path| {
        LOG.get_or_init(|| store.join(SERVE_LOG));
        let _ = Messages.flush();
    };
    let served = serve(starter()?, opened, &is_told_to_end);
    if let Err(error) = &served {
        tracing::error!("{error}");
    }
    ffi::exit_at_once(served.is_err().into())
}

struct Messages;

impl Write for Messages {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut early = EARLY.lock();
        if early.len() as u64 > MAX_LOG_BYTES {
            early.clear();
        }
        early.extend(bytes);
        drop(early);
        self.flush().map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut early = EARLY.lock();
        let Some(path) = LOG.get().filter(|_| !early.is_empty()) else {
            return Ok(());
        };
        let mut options = File::options();
        let options = options.create(true).append(true);
        let mut file = options.custom_flags(libc::O_NOFOLLOW).open(path)?;
        if file.metadata()?.len() > MAX_LOG_BYTES {
            file.set_len(0)?;
        }
        file.write_all(&std::mem::take(&mut *early))
    }
}
