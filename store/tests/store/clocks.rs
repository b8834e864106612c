//! Writers whose clocks are wrong.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pagewake::{Builder, ErrorKind, Position, Store, internals};
use pagewake_recoverylog::{Environment, Machine, Task};

use crate::support::{Paused, Place, assert_refused, number};

const HOUR: u64 = 60;
const YEAR: u64 = 365 * 24 * HOUR;

fn minute(minutes: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_800_000_000 + minutes * 60)
}

struct Clock(SystemTime);

impl Environment for Clock {
    fn now(&self) -> SystemTime {
        self.0
    }

    delegate::delegate! {
        to Machine {
            fn uptime(&self) -> Duration;
            fn sleep(&self, duration: Duration);
            fn random(&self) -> u64;
            fn spawn(&self, task: Task);
        }
    }
}

fn at(place: &Place, minutes: u64) -> Builder {
    internals::with_environment(place.builder(), Arc::new(Clock(minute(minutes))))
}

/// One run at each of these times, which adds a row. Returns the positions of the rows.
fn write_at(place: &Place, times: &[u64], takes_snapshots: bool) -> Vec<Position> {
    let run = |minutes: &u64| {
        let store = at(place, *minutes).open().unwrap();
        let sql = "CREATE TABLE IF NOT EXISTS t (n); INSERT INTO t VALUES (1)";
        store.connect().unwrap().execute_batch(sql).unwrap();
        let position = store.position();
        if takes_snapshots {
            store.snapshot().unwrap();
        }
        position
    };
    times.iter().map(run).collect()
}

fn rows_at(place: &Place, minutes: u64) -> pagewake::Result<i64> {
    let target = Place::new();
    at(place, 10 * HOUR).restore(target.path("new"), minute(minutes))?;
    let db = Store::builder(target.path("new")).open()?.connect()?;
    Ok(number(&db, "SELECT count(*) FROM t"))
}

#[test]
fn time_recovers_after_a_run_that_was_a_year_ahead() {
    let place = Place::new();
    let rows = write_at(&place, &[10, 20, YEAR + 30, 40, 50, 60], true);

    let status = place.builder().open_read_only().unwrap().status().unwrap();
    assert_eq!(
        (status.time, status.snapshots[4].1),
        (minute(60), minute(50))
    );
    let mut entries = place.builder().entries().unwrap().map(Result::unwrap);
    let fourth = entries.find(|entry| entry.position == rows[3]).unwrap();
    assert_eq!(fourth.time, minute(40));
    for (minutes, expected) in [(15, 1), (45, 4), (55, 5), (65, 6)] {
        assert_eq!(rows_at(&place, minutes).unwrap(), expected);
    }
    // The second run's snapshot and close follow its row.
    let candidates = format!("positions {} to {}.", rows[1].get() + 2, rows[2]);
    assert_refused(rows_at(&place, 35), ErrorKind::Config, &candidates);
}

#[test]
fn a_time_that_a_run_an_hour_behind_leaves_open_is_refused() {
    let place = Place::new();
    let rows = write_at(&place, &[10, 60, 100, 110 - HOUR, 120, 130], false);

    for (minutes, expected) in [(20, 1), (125, 5)] {
        assert_eq!(rows_at(&place, minutes).unwrap(), expected);
    }
    for (minutes, first) in [(55, rows[0]), (105, rows[2]), (115, rows[2])] {
        let candidates = format!("positions {} to {}.", first.next(), rows[3]);
        assert_refused(rows_at(&place, minutes), ErrorKind::Config, &candidates);
    }
}

#[test]
fn history_lasts_a_day_whatever_one_clock_said() {
    let place = Place::new();
    let horizon = || {
        let reader = place.builder().open_read_only().unwrap();
        reader.status().unwrap().horizon
    };
    let rows = write_at(&place, &[10, 20, YEAR, YEAR + 1, 30], true);
    assert_eq!(horizon(), Position::new(1));
    write_at(&place, &[8, 16, 24, 32, 40].map(|hours| hours * HOUR), true);
    assert!(horizon() > rows[4]);
}

#[test]
fn lag_grows_though_the_primarys_clock_is_ahead() {
    let place = Place::new();
    let rows = write_at(&place, &[100 * YEAR], false);
    let (builder, machine) = Paused::beneath(place.builder());
    let reader = builder.open_at(rows[0]).unwrap();
    machine.run_after(Duration::from_secs(60));
    assert!(reader.lag() >= Duration::from_secs(60));
}
