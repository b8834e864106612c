//! Random SQL with crashes, beside plain SQLite.
//!
//! Each seed takes one store through several lives. A life ends in a failure of the log, a crash
//! inside a transaction or a clean close, and the next begins with the directory kept, lost or
//! stale. What is then found must be the twin's state after some commit, and not before the last
//! that was acknowledged. `PAGEWAKE_DIFFERENTIAL_SEEDS=1000..2000` runs other seeds.

mod joined;
mod workload;

use std::fs;
use std::ops::Range;

use fastrand::Rng;
use pagewake::internals::{self, Tuning};
use pagewake::rusqlite::backup::Backup;
use pagewake::{Cache, Commit, Connection, ErrorKind, Standby, Store};

use self::workload::{COMBINATIONS, NOISE_BYTES, SCHEMA, Settings, execute};
use crate::support::{Contents, Place, SMALL, Twin, copy_tree};

const LIVES: usize = 3;
const STEPS_PER_LIFE: usize = 14;

#[test]
fn even_seeds_match_plain_sqlite() {
    seeds().filter(|seed| seed % 2 == 0).for_each(run);
}

#[test]
fn odd_seeds_match_plain_sqlite() {
    seeds().filter(|seed| seed % 2 == 1).for_each(run);
}

fn seeds() -> Range<u64> {
    let Ok(range) = std::env::var("PAGEWAKE_DIFFERENTIAL_SEEDS") else {
        return 0..COMBINATIONS;
    };
    let (first, end) = range.split_once("..").expect("seeds such as 1000..2000");
    first.parse().unwrap()..end.parse().unwrap()
}

struct Run {
    rng: Rng,
    place: Place,
    settings: Settings,
    noise: Vec<u8>,
    twin: Twin,
    /// The twin after the last acknowledged commit, and after each later one.
    candidates: Vec<Twin>,
    /// The handles of those later ones.
    pending: Vec<Commit>,
}

fn run(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let mut run = Run {
        settings: Settings::new(seed, &mut rng),
        noise: (0..NOISE_BYTES).map(|_| rng.u8(..)).collect(),
        rng,
        place: Place::new(),
        twin: Twin::new(),
        candidates: Vec::new(),
        pending: Vec::new(),
    };
    println!("seed {seed}: {:?}", run.settings);
    let first = run.place.small().open().unwrap();
    run.twin.run(&run.connect(&first), SCHEMA);
    first.close().unwrap();
    run.candidates.push(copy(&run.twin));
    copy_tree(&run.place.path("store"), &run.place.path("stale"));

    let standby = run.place.standby();
    let reader = standby.connect().unwrap();
    for _ in 0..LIVES {
        run.live(&standby, &reader);
        internals::catch_up(&standby).unwrap();
        run.rewind_to(&Contents::of(&reader));
        run.mistreat_directory();
        // The database may be left in WAL mode, or with a hot journal, by the settings before.
        if run.rng.u8(..4) == 0 {
            run.settings = Settings::new(run.rng.u64(..), &mut run.rng);
        }
    }
    let last = run.place.open();
    assert_eq!(Contents::of(&last.connect().unwrap()), run.twin.contents());
    run.place.builder().verify().unwrap();
}

fn copy(twin: &Twin) -> Twin {
    let mut copy = Twin::new();
    let backup = Backup::new(&twin.0, &mut copy.0).unwrap();
    backup.step(-1).unwrap();
    drop(backup);
    copy
}

impl Run {
    fn connect(&self, store: &Store) -> Connection {
        let db = store.connect().unwrap();
        db.execute_batch(&self.settings.pragmas()).unwrap();
        db
    }

    fn live(&mut self, standby: &Standby, reader: &Connection) {
        let (builder, log) = self.place.hurried(Tuning {
            record_bytes: [4 << 10, 32 << 10, 4 << 20][self.rng.usize(..3)],
            dirty_bytes: [256 << 10, 32 << 20][self.rng.usize(..2)],
            snapshot_tail_bytes: [512 << 10, u64::MAX][self.rng.usize(..2)],
            ..SMALL
        });
        let cache = Cache::new([0, 64 << 10, 8 << 20][self.rng.usize(..3)]);
        let store = builder.cache(cache).open().unwrap();
        let mut db = self.connect(&store);
        assert_eq!(Contents::of(&db), self.twin.contents(), "after recovery");

        if self.rng.bool() {
            log.fail_after(self.rng.usize(..2 * STEPS_PER_LIFE), self.rng.bool());
        }
        let lived = (0..STEPS_PER_LIFE)
            .try_for_each(|_| self.step(&store, &mut db, standby, reader))
            .and_then(|()| self.end(&store, &db));
        if let Err(error) = lived {
            let kinds = [ErrorKind::OutcomeUnknown, ErrorKind::Unavailable];
            assert!(
                kinds.contains(&error.kind()) && error.to_string().contains("cut the log off"),
                "{error}"
            );
        }
        internals::crash(&store);
        let _ = self.acknowledge();
    }

    fn step(
        &mut self,
        store: &Store,
        db: &mut Connection,
        standby: &Standby,
        reader: &Connection,
    ) -> pagewake::Result<()> {
        match self.rng.u8(..20) {
            0 | 1 => Ok(db.execute_batch(&workload::upkeep(&mut self.rng))?),
            2 => store.snapshot().map(drop),
            3 => {
                self.acknowledge()?;
                internals::catch_up(standby).unwrap();
                assert_eq!(Contents::of(reader), self.twin.contents(), "on the standby");
                Ok(())
            }
            _ => self.transact(db),
        }
    }

    fn transact(&mut self, db: &mut Connection) -> pagewake::Result<()> {
        let txn = db.begin()?;
        self.change(&txn)?;
        if self.settings.can_roll_back() && self.rng.u8(..6) == 0 {
            self.twin.0.execute_batch("ROLLBACK").unwrap();
            return txn.rollback();
        }
        self.twin.0.execute_batch("COMMIT").unwrap();
        self.candidates.push(copy(&self.twin));
        self.pending.push(txn.start_commit()?);
        match self.rng.bool() {
            true => self.acknowledge(),
            false => Ok(()),
        }
    }

    /// Makes the same changes on both sides, and leaves the twin inside its transaction.
    fn change(&mut self, db: &Connection) -> pagewake::Result<()> {
        self.twin.0.execute_batch("BEGIN").unwrap();
        for sql in workload::transaction(&mut self.rng, &self.settings) {
            let expected = execute(&self.twin.0, &sql, &self.noise);
            match execute(db, &sql, &self.noise) {
                Err(error) if !error.to_string().contains("CHECK") => return Err(error.into()),
                found => assert_eq!(found, expected, "{sql}"),
            }
        }
        Ok(())
    }

    fn end(&mut self, store: &Store, db: &Connection) -> pagewake::Result<()> {
        if self.rng.u8(..3) > 0 {
            db.execute_batch("BEGIN")?;
            self.change(db)?;
            db.cache_flush()?;
        }
        match self.rng.u8(..4) {
            0 => Ok(()),
            1 => store.barrier().wait().map(drop),
            2 => store.snapshot().map(drop),
            _ => store.clone().close(),
        }
    }

    /// Waits for the pending commits, and rules out the states before each that is acknowledged.
    fn acknowledge(&mut self) -> pagewake::Result<()> {
        for commit in std::mem::take(&mut self.pending) {
            commit.wait()?;
            self.candidates.remove(0);
        }
        Ok(())
    }

    fn rewind_to(&mut self, found: &Contents) {
        let mut candidates = std::mem::take(&mut self.candidates).into_iter();
        self.twin = candidates
            .rfind(|twin| twin.contents() == *found)
            .expect("the log holds half a commit, or lacks an acknowledged one");
        self.candidates.push(copy(&self.twin));
    }

    fn mistreat_directory(&mut self) {
        let (directory, stale) = (self.place.path("store"), self.place.path("stale"));
        match self.rng.u8(..4) {
            0 => self.place.lose_directory(),
            1 => {
                let newer = self.place.path("newer");
                for (from, to) in [(&directory, &newer), (&stale, &directory), (&newer, &stale)] {
                    fs::rename(from, to).unwrap();
                }
            }
            _ => {}
        }
    }
}
