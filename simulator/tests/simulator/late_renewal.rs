//! A fenced primary's renewal can land on top of its successor's, before a standby has seen that.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use pagewake::Store;
use pagewake::internals::{self, Tuning};
use pagewake_recoverylog::file::FileLog;
use pagewake_recoverylog::{
    Appended, Backend, Environment, LeaseCell, Result, Slot, SnapshotPlace,
};
use pagewake_simulator::machine::Process;

const LEASE: Duration = Duration::from_secs(10);
const OVERWRITTEN_AT: Duration = Duration::from_secs(8);
/// A `Lease` with seven renewals, of epoch 0.
const OF_FENCED_PRIMARY: &[u8] = b"\x18\x07";

struct LeasedLog {
    log: FileLog,
    process: Arc<Process>,
}

impl Backend for LeasedLog {
    fn read(&self, from: Slot, wait: Duration) -> Result<Vec<Bytes>> {
        self.process.sleep(wait);
        self.log.read(from, Duration::ZERO)
    }

    fn lease(&self) -> Option<&dyn LeaseCell> {
        Some(self)
    }

    delegate::delegate! {
        to self.log {
            fn max_slot_bytes(&self) -> usize;
            fn prepare_to_write(&self, holder: &str) -> Result<Option<Slot>>;
            fn release(&self);
            fn append(&self, slot: Slot, bytes: Bytes) -> Result<Appended>;
            fn trim(&self, below: Slot) -> Result<()>;
            fn stored_bytes(&self) -> Result<u64>;
            fn snapshot_place(&self) -> Result<SnapshotPlace>;
        }
    }
}

impl LeaseCell for LeasedLog {
    fn get(&self) -> Result<Option<Bytes>> {
        Ok((self.process.uptime() >= OVERWRITTEN_AT).then(|| OF_FENCED_PRIMARY.into()))
    }

    fn put(&self, _: Bytes) -> Result<()> {
        unreachable!("no timers run")
    }
}

#[test]
fn a_takeover_waits_a_whole_lease_after_a_late_renewal_and_is_not_refused() {
    let (scratch, process) = (
        tempfile::tempdir().unwrap(),
        Process::new(0, Arc::default(), 1),
    );
    let open = |node: &str| {
        let (log, process) = (FileLog::new(scratch.path().join("log")), process.clone());
        let builder = Store::builder(scratch.path().join(node)).lease(LEASE);
        let builder = internals::with_environment(builder, process.clone());
        let builder = internals::with_backend(builder, Arc::new(LeasedLog { log, process }));
        let tuning = Tuning {
            timers: false,
            ..Tuning::default()
        };
        internals::tune(builder, tuning).open().unwrap()
    };
    internals::crash(&open("first"));
    let _second = open("second");
    let waited = process.uptime() - OVERWRITTEN_AT;
    assert!((LEASE..LEASE * 2).contains(&waited), "{waited:?}");
}
