//! One run's log and directories, and the way to them that passes the injector.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use pagewake::internals::{self, Tuning};
use pagewake::{Builder, Result, Store};
use pagewake_recoverylog::file::{FileLog, FileLogLimits, RealFs};
use pagewake_recoverylog::{Backend, Location};
use pagewake_tests::network::{Minio, Nats, Seaweed};
use serde_json::Value;
use tempfile::TempDir;

use crate::disk::SmallDisk;
use crate::fault::{Case, Fault, Injector};
use crate::nats::NatsRequest;
use crate::proxy::FaultProxy;
use crate::s3::S3Request;
use crate::wrappers::{Hook, SLOT_BYTES, WrappedLog};

/// Where the log is, and where its calls get their faults.
pub enum Setting {
    NatsRequests(Nats),
    S3Requests(Minio),
    NatsCalls(Nats),
    FileCalls,
    /// The log, the snapshots and the page directories share it.
    SmallDisk,
}

pub struct Place<'a> {
    pub injector: Arc<Injector>,
    setting: &'a Setting,
    name: String,
    url: String,
    hook: Hook,
    commit_timeout: Duration,
    last_slot: Arc<AtomicU64>,
    _proxy: Option<FaultProxy>,
    _disk: Option<SmallDisk>,
    directory: TempDir,
}

impl<'a> Place<'a> {
    pub fn new(setting: &'a Setting, case: Option<Case>) -> Self {
        let (directory, name) = (TempDir::new().unwrap(), format!("n{}", fastrand::u64(..)));
        // A delayed append is to outlast it. Otherwise it would only trouble a busy machine.
        let is_delay = (case.as_ref()).is_some_and(|case| case.fault == Fault::Delay);
        let commit_timeout = Duration::from_secs(if is_delay { 2 } else { 10 });
        let injector = Injector::new(case, directory.path().into());
        let (proxy, url) = match setting {
            Setting::NatsRequests(nats) => {
                let proxy = FaultProxy::start::<NatsRequest>(nats.ports[0], injector.clone());
                let url = Nats::url_at(&[proxy.port], &name);
                (Some(proxy), url)
            }
            Setting::S3Requests(minio) => {
                let proxy = FaultProxy::start::<S3Request>(minio.port, injector.clone());
                let url = Seaweed::url_at(proxy.port, &name);
                (Some(proxy), url)
            }
            Setting::NatsCalls(nats) => (None, nats.url(&name)),
            _ => (None, format!("file://{}/log", directory.path().display())),
        };
        let is_small = matches!(setting, Setting::SmallDisk);
        Self {
            hook: Hook(proxy.is_none().then(|| injector.clone())),
            _disk: is_small.then(|| SmallDisk::mount(directory.path())),
            _proxy: proxy,
            last_slot: Arc::default(),
            commit_timeout,
            injector,
            setting,
            name,
            url,
            directory,
        }
    }

    pub fn has_file_log(&self) -> bool {
        self.url.starts_with("file:")
    }

    pub fn last_slot(&self) -> u64 {
        self.last_slot.load(Ordering::SeqCst)
    }

    pub fn path(&self, node: &str) -> PathBuf {
        self.directory.path().join(node)
    }

    /// A new client of the log.
    pub fn connect(&self) -> Result<Arc<dyn Backend>> {
        let limits = FileLogLimits {
            slot_bytes: SLOT_BYTES,
            segment_bytes: 2 * SLOT_BYTES as u64,
        };
        Ok(match Location::parse(&self.url)? {
            Location::File(path) => Arc::new(FileLog::on_fs(Arc::new(RealFs), path, limits)),
            location => location.open_log()?,
        })
    }

    /// The store in the directory `node`. Without `timers` it makes no call by itself.
    pub fn node(&self, node: &str, timers: bool) -> Result<Builder> {
        let log = WrappedLog {
            log: self.connect()?,
            hook: self.hook.clone(),
            last_slot: self.last_slot.clone(),
        };
        let tuning = Tuning {
            // So that even this store's snapshots are read in place.
            dirty_bytes: 128 << 10,
            timers,
            ..Tuning::default()
        };
        let builder = (self.plain_node(node).retain(Duration::ZERO))
            .lease(Duration::from_secs(3600))
            .commit_timeout(self.commit_timeout);
        let builder = internals::tune(builder, tuning);
        Ok(internals::with_backend(builder, Arc::new(log)))
    }

    /// As [`Self::node`], with nothing tuned or wrapped.
    pub fn plain_node(&self, node: &str) -> Builder {
        internals::exclusive(Store::builder(self.path(node)).log(&self.url))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        // Thousands of streams would slow the server.
        if let Setting::NatsRequests(nats) | Setting::NatsCalls(nats) = self.setting {
            let client = nats.client();
            for suffix in ["", "_lease", "_snapshots"] {
                client.api(&format!("STREAM.DELETE.{}{suffix}", self.name), Value::Null);
            }
        }
    }
}
