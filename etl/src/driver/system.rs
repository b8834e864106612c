//! A system is a configured database and its pool of connections.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Access, Dialect, Driver, Session, Transaction};
use crate::error::{Error, Result};

/// A system as its job describes it.
#[derive(Clone)]
pub(crate) struct SystemSpec {
    pub name: String,
    pub driver: Arc<dyn Driver>,
    pub connections: u32,
    pub wait: Duration,
}

/// The pool hands out slots, which their taker connects. Were r2d2 to connect, it would answer a
/// wrong password with five minutes of retries.
struct Slots;

impl r2d2::ManageConnection for Slots {
    type Connection = Option<Box<dyn Session>>;
    type Error = Infallible;

    fn connect(&self) -> Result<Self::Connection, Infallible> {
        Ok(None)
    }

    fn is_valid(&self, slot: &mut Self::Connection) -> Result<(), Infallible> {
        slot.take_if(|session| !session.is_alive());
        Ok(())
    }

    fn has_broken(&self, _: &mut Self::Connection) -> bool {
        false
    }
}

pub(crate) struct System {
    pub spec: SystemSpec,
    pool: r2d2::Pool<Slots>,
    /// Held while taking two connections, so that two pipes cannot each get one and wait.
    pairing: Mutex<()>,
    /// Held while creating tables, which servers do not let two sessions do to one name at once.
    pub creating: Mutex<()>,
}

impl System {
    pub fn new(spec: SystemSpec) -> Self {
        let pool = r2d2::Pool::builder()
            .max_size(spec.connections)
            .build_unchecked(Slots);
        Self {
            spec,
            pool,
            pairing: Mutex::new(()),
            creating: Mutex::new(()),
        }
    }

    pub fn dialect(&self) -> &'static dyn Dialect {
        self.spec.driver.dialect()
    }

    /// Waits for a connection for as long as the job allows, or until `stopped`.
    pub fn lease(&self, stopped: &dyn Fn() -> bool) -> Result<Lease> {
        const LOOK_UP_EVERY: Duration = Duration::from_millis(200);
        let start = Instant::now();
        while !stopped() {
            if let Ok(slot) = self.pool.get_timeout(LOOK_UP_EVERY) {
                return self.connect(slot);
            }
            if start.elapsed() >= self.spec.wait {
                let SystemSpec {
                    name,
                    connections,
                    wait,
                    ..
                } = &self.spec;
                return Err(Error::unavailable(format!(
                    "system {name:?}: all {connections} connections stayed in use for {wait:?}"
                ))
                .hint("raise max_concurrent_connections or max_connection_wait"));
            }
        }
        Err(Error::stopped())
    }

    /// A connection, if the pool and the server can spare one now.
    pub fn spare(&self) -> Option<Lease> {
        self.connect(self.pool.try_get()?).ok()
    }

    /// A connection to each. Systems are taken in the order of their names, which rules out deadlock.
    pub fn lease_both(
        source: &Self,
        sink: &Self,
        stopped: &dyn Fn() -> bool,
    ) -> Result<(Lease, Lease)> {
        let _pairing = std::ptr::eq(source, sink).then(|| source.pairing.lock());
        if source.spec.name <= sink.spec.name {
            Ok((source.lease(stopped)?, sink.lease(stopped)?))
        } else {
            let sink = sink.lease(stopped)?;
            Ok((source.lease(stopped)?, sink))
        }
    }

    fn connect(&self, mut slot: r2d2::PooledConnection<Slots>) -> Result<Lease> {
        if slot.is_none() {
            let session = self.spec.driver.connect();
            *slot = Some(session.map_err(|error| error.within(self.spec.driver.identity()))?);
        }
        Ok(Lease(slot))
    }
}

/// A connection that goes back to its pool when dropped.
pub(crate) struct Lease(r2d2::PooledConnection<Slots>);

impl Lease {
    pub fn read<T>(&mut self, work: impl FnOnce(&mut dyn Transaction) -> Result<T>) -> Result<T> {
        self.transact(Access::Read, work)
    }

    pub fn write<T>(&mut self, work: impl FnOnce(&mut dyn Transaction) -> Result<T>) -> Result<T> {
        self.transact(Access::Write, work)
    }

    fn transact<T>(
        &mut self,
        access: Access,
        work: impl FnOnce(&mut dyn Transaction) -> Result<T>,
    ) -> Result<T> {
        let session = self.0.as_mut().expect("a lease is connected");
        let (mut work, mut result) = (Some(work), None);
        session.transact(access, &mut |tx| {
            result = Some(work.take().expect("a session calls its work once")(tx)?);
            Ok(())
        })?;
        Ok(result.expect("a session that succeeds has called its work"))
    }
}
