//! An owner that the extension has started, and that ends when no process needs it.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use pagewake_client::channel::Channel;
use pagewake_client::protocol::{Reply, Settings, VERSION};
use pagewake_client::{Failure, FailureKind};
use pagewake_recoverylog::{Environment, Machine, Task};

use super::builder::Builder;
use super::joined::Backing;
use super::owner::{ON_DEMAND, Owner, Refusal, take_directory};
use super::serving::node::Node;
use super::serving::server::Server;
use super::standby::Standby;
use super::store::Store;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::settings;
use crate::tools::restore::RestorePoint;

const TICK: Duration = Duration::from_millis(10);
/// How long it stays after its last client has died, for a worker that replaces that one.
const ORPHANED: Duration = Duration::from_millis(500);
/// How long its first client may take to come.
const UNVISITED: Duration = Duration::from_secs(5);
/// How long a standby's first client waits for it to take over, if no primary is known or if one is.
const PROMOTION_WAITS: [Duration; 2] = [Duration::from_secs(5), Duration::from_millis(100)];

enum Running {
    Primary(Arc<Owner>),
    Standby(Standby, mpsc::Receiver<Result<Store>>),
    /// It serves one process, from a directory that no other knows.
    Reader(Standby, tempfile::TempDir),
}

/// Opens the store that the process at the other end of `starter` asks for, and serves it. `opened`
/// is told the directory of a store that it holds.
///
/// The process must end right after this, without running destructors. If the directory was
/// deleted, RocksDB is still open, and would tidy up among the files of a new store at that path.
pub fn serve(
    starter: UnixStream,
    opened: impl FnOnce(&Path),
    is_told_to_end: &AtomicBool,
) -> Result<()> {
    let mut channel = Channel::new(starter);
    let unheard = |_| Error::config("`serve` is started by the extension, and not by hand");
    let (version, request): (u16, serde_json::Value) = channel.receive().map_err(unheard)?;
    let settings = serde_json::from_value::<Settings>(request).ok();
    let Some(settings) = settings.filter(|_| version == VERSION) else {
        let failure = FailureKind::Config.saying(format_args!(
            "the pagewake command speaks protocol {VERSION}, and the extension {version}: \
             install the same version of both"
        ));
        return channel.send(&Reply::Failed(failure), &[]).map_err(unheard);
    };
    let running = Running::start(&settings);
    let reply = match &running {
        Ok(Running::Reader(_, place)) => Reply::Listening(Some(place.path().into())),
        Ok(_) => {
            opened(settings.directory.as_ref());
            Reply::Listening(None)
        }
        Err(refusal) => Reply::Failed(Failure::from(refusal)),
    };
    // The starter may have died, while others wait.
    let _ = channel.send(&reply, &[]);
    drop(channel);
    running.map_or(Ok(()), |running| running.stay(is_told_to_end))
}

impl Running {
    fn start(settings: &Settings) -> Result<Self, Refusal> {
        let mut config = Store::builder(&settings.directory).0;
        settings::apply(settings, &mut config)?;
        (config.is_on_demand, config.environment) = (true, Arc::new(Named));
        if settings.read_only {
            return Ok(Self::read(Builder(config), settings.at.as_deref())?);
        }
        if settings.standby && config.succeeds.is_none() && !config.takeover {
            return Self::stand_by(config);
        }
        match Owner::open(&config) {
            // A node that has lost the store to another goes on as its standby.
            Err(Refusal::Failed(error))
                if error.kind() == ErrorKind::Busy && settings.is_returning =>
            {
                Self::stand_by(config)
            }
            opened => opened.map(Self::Primary),
        }
    }

    fn read(builder: Builder, at: Option<&str>) -> Result<Self> {
        let reader = match at {
            Some(at) => builder.open_at(at.parse::<RestorePoint>()?)?,
            None => builder.open_read_only()?,
        };
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let mut place = tempfile::Builder::new();
        let place = place
            .prefix("pagewake-reader-")
            .permissions(private)
            .tempdir();
        let place = place.map_err(Error::io("create a directory in", &std::env::temp_dir()))?;
        reader.keep(Some(Server::bind(reader.context(), place.path())?));
        reader.start_serving();
        Ok(Self::Reader(reader, place))
    }

    fn stand_by(config: Config) -> Result<Self, Refusal> {
        let (context, server) = take_directory(config)?;
        let standby = Standby::start(context)?;
        let wait = PROMOTION_WAITS[usize::from(standby.knows_a_primary())];
        let (promoted, promotion) = mpsc::channel();
        let candidate = standby.clone();
        standby.keep(server);
        let spawned = std::thread::Builder::new().spawn(move || promoted.send(candidate.promote()));
        spawned.map_err(Error::unavailable)?;
        match promotion.recv_timeout(wait) {
            Ok(store) => Ok(Self::promoted(store?)),
            Err(_) => {
                standby.start_serving();
                Ok(Self::Standby(standby, promotion))
            }
        }
    }

    fn promoted(store: Store) -> Self {
        match store.0 {
            Backing::Owner(owner) => Self::Primary(owner),
            Backing::Joined(_) => unreachable!("a standby owns its directory"),
        }
    }

    fn with_server<T>(&self, look: impl FnOnce(&Server, Node) -> T) -> Option<T> {
        let server = match self {
            Self::Primary(owner) => owner.server.lock(),
            Self::Standby(standby, _) | Self::Reader(standby, _) => standby.0.server.lock(),
        };
        let server = server.as_ref()?;
        Some(look(server, server.node()?))
    }

    fn stay(mut self, is_told_to_end: &AtomicBool) -> Result<()> {
        let (mut last, mut since, mut orphaned) = (None, Instant::now(), UNVISITED);
        loop {
            std::thread::sleep(TICK);
            if let Self::Standby(_, promotion) = &self
                && let Ok(store) = promotion.try_recv()
            {
                self = Self::promoted(store?);
            }
            let look = |server: &Server, node: Node| {
                (
                    server.is_in_place(),
                    node.check_running(),
                    server.demand(&node),
                )
            };
            // A standby's server passes to the primary that it becomes.
            let Some((is_in_place, running, demand)) = self.with_server(look) else {
                continue;
            };
            if !is_in_place {
                self.let_go();
                return Ok(());
            }
            let seen = Some((demand.uses, demand.linger));
            if std::mem::replace(&mut last, seen) != seen {
                since = Instant::now();
            }
            if demand.was_visited {
                orphaned = ORPHANED;
            }
            let is_idle = since.elapsed() >= demand.linger.unwrap_or(orphaned);
            let should_end = demand.should_end || is_told_to_end.load(Ordering::SeqCst);
            if is_idle || should_end || running.is_err() {
                return running.and(self.close());
            }
        }
    }

    fn close(self) -> Result<()> {
        match self {
            Self::Primary(owner) => owner.close(),
            Self::Reader(reader, _place) => reader.close(),
            Self::Standby(standby, promotion) => {
                standby.close()?;
                let promoted = promotion.recv().ok().and_then(Result::ok);
                promoted.map_or(Ok(()), Store::close)
            }
        }
    }

    /// Frees the log, and touches no file of the directory.
    fn let_go(self) {
        if let Self::Primary(owner) = &self {
            owner.server.lock().iter().for_each(Server::dismiss_all);
            owner.open.primary.log_close_without_flush();
        }
        std::mem::forget(self);
    }
}

/// The real machine, under a name that tells others that this process will soon make way.
struct Named;

impl Environment for Named {
    delegate::delegate! {
        to Machine {
            fn now(&self) -> SystemTime;
            fn uptime(&self) -> Duration;
            fn sleep(&self, duration: Duration);
            fn random(&self) -> u64;
            fn spawn(&self, task: Task);
        }
    }

    fn node(&self) -> String {
        format!("{} ({ON_DEMAND})", Machine.node())
    }
}
