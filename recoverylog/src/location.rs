//! Log URLs.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::file::FileLog;
use crate::{Backend, LogError, Result, SnapshotPlace};

/// Where a log, or its snapshots, are kept. It displays as a URL without secrets.
#[derive(Clone)]
pub enum Location {
    File(PathBuf),
}

impl Location {
    pub fn parse(url: &str) -> Result<Self> {
        match url.split_once("://") {
            Some(("file", "")) => Err(LogError::Refused(
                "the URL file:// names no directory".into(),
            )),
            Some(("file", path)) => Self::directory(Path::new(path)),
            // The rest of an unknown URL may be a password.
            Some((scheme, _)) => Err(LogError::Refused(format!(
                "unknown kind of log \"{scheme}://\": use file://DIR, nats://HOST:PORT/NAME or s3://BUCKET/PREFIX"
            ))),
            None => Err(LogError::Refused(
                "a log is named by a URL: file://DIR, nats://HOST:PORT/NAME or s3://BUCKET/PREFIX"
                    .into(),
            )),
        }
    }

    /// Makes `path` absolute, with links and `..` resolved as far as it exists.
    pub fn directory(path: &Path) -> Result<Self> {
        let absolute = std::path::absolute(path).map_err(LogError::io("resolve", path))?;
        let mut resolved = PathBuf::new();
        for component in absolute.components() {
            if component == Component::ParentDir {
                resolved.pop();
            } else {
                resolved.push(component);
                resolved = resolved.canonicalize().unwrap_or(resolved);
            }
        }
        Ok(Self::File(resolved))
    }

    /// Connects, and writes nothing.
    pub fn open_log(&self) -> Result<Arc<dyn Backend>> {
        match self {
            Self::File(directory) => Ok(Arc::new(FileLog::new(directory.clone()))),
        }
    }

    /// Opens this location as a place for snapshots alone.
    pub fn open_snapshots(&self) -> Result<SnapshotPlace> {
        match self {
            Self::File(directory) => SnapshotPlace::local(directory.clone()),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(directory) => write!(f, "file://{}", directory.display()),
        }
    }
}
