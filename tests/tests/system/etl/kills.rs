//! Each kind of source into each kind of sink, killed at random, against an undisturbed run.

use std::fs;
use std::time::Duration;

use pagewake_tests::databases::Engine;

use super::{RUN, Site, kill_after, on_each_engine};

const ROWS: u64 = 600;
const KILLS: usize = 4;

/// `keyed` has ties and NULLs in `at`. `bare` has no key, and equal rows.
fn tables(series: &str) -> String {
    format!(
        "CREATE TABLE keyed (id BIGINT PRIMARY KEY, v VARCHAR(20), at BIGINT);
         INSERT INTO keyed SELECT n, 'v' || n, CASE WHEN n % 50 > 0 THEN n * 7 % 41 END FROM {series};
         CREATE TABLE bare (id BIGINT, v VARCHAR(20), at BIGINT);
         INSERT INTO bare SELECT id % 10, 'same', at FROM keyed"
    )
}

const CHANGES: &str = "DELETE FROM keyed WHERE id % 7 = 0; UPDATE keyed SET v = 'new', at = 41 + id % 9 WHERE id % 3 = 0";

/// Kills the job again and again, and then lets it end. Returns how many kills found it running.
pub(super) fn disturb(
    site: &Site,
    random: &mut fastrand::Rng,
    arguments: &[&str],
    mut between: impl FnMut(),
) -> usize {
    for kills in 0..KILLS {
        // The last is left to chance alone, and so also falls in start-up and in long transactions.
        let (batches, micros) = if kills + 1 == KILLS {
            (0, 150_000)
        } else {
            (random.usize(1..12), 1000)
        };
        if kill_after(
            &site.sandbox,
            arguments,
            batches,
            Duration::from_micros(random.u64(..micros)),
        )
        .is_none()
        {
            return kills;
        }
        between();
    }
    site.sandbox.ok(arguments);
    KILLS
}

/// The pipes that read `system`, each with the table that it writes.
fn pipes(system: &str) -> Vec<(&'static str, String, &'static str)> {
    let source = |rest| format!("system: {system}, fetch_size: 10, {rest}");
    vec![
        (
            "ranges",
            source("type: tap, tables: [keyed], ranges: 3"),
            "load: merge",
        ),
        (
            "appended",
            source("type: tap, tables: [keyed]"),
            "load: append",
        ),
        (
            "refilled",
            source("type: tap, tables: [keyed]"),
            "load: truncate",
        ),
        (
            "dropped",
            source("type: tap, tables: [keyed]"),
            "load: drop",
        ),
        (
            "followed",
            source("type: sql, table: keyed, updated_column: at"),
            "load: merge",
        ),
        (
            "history",
            source("type: sql, table: bare, updated_column: at"),
            "load: append",
        ),
        (
            "queried",
            source("type: sql, query: 'SELECT * FROM keyed', primary_key: id"),
            "load: merge",
        ),
    ]
}

fn select(table: &str) -> String {
    format!("SELECT id, v, coalesce(at, -1) FROM {table} ORDER BY 1, 2, 3")
}

on_each_engine!(
    into_the_store,
    out_of_the_store,
    into_a_dataset,
    from_a_receiver,
    a_table_without_a_key_is_appended_once
);

fn into_the_store(engine: Engine) {
    let site = Site::new(engine, "SELECT 1");
    site.db.run(&tables(&site.db.series(ROWS)));
    let mut random = fastrand::Rng::with_seed(engine as u64);
    for (table, source, load) in pipes("db") {
        site.pipe(&source, &format!("table: {table}, {load}"));
        assert!(
            disturb(&site, &mut random, RUN, || ()) > 0,
            "{table} was never killed"
        );
        let origin = if source.contains("bare") {
            "bare"
        } else {
            "keyed"
        };
        assert!(
            site.store(&select(table)) == site.db.run(&select(origin)),
            "{table} differs"
        );
    }
    // A full run that is killed still deletes, once it is through.
    site.db.run(CHANGES);
    for (table, source, load) in pipes("db")
        .into_iter()
        .filter(|(.., load)| load.contains("merge"))
    {
        site.pipe(&source, &format!("table: {table}, {load}"));
        disturb(&site, &mut random, &[RUN, &["--full"]].concat(), || ());
        assert!(
            site.store(&select(table)) == site.db.run(&select("keyed")),
            "{table} differs after the changes"
        );
    }
}

fn out_of_the_store(engine: Engine) {
    let site = Site::new(
        engine,
        "CREATE TABLE appended (id BIGINT, v VARCHAR(20), at BIGINT)",
    );
    site.store(&tables(&format!(
        "(WITH s (n) AS (SELECT 1 UNION SELECT n + 1 FROM s WHERE n < {ROWS}) SELECT n FROM s)"
    )));
    // Putting this back loses every commit that the store has made after the sink's: the widest gap there is.
    site.sandbox.ok(&["export", "s", "before.db"]);
    let mut random = fastrand::Rng::with_seed(10 + engine as u64);
    for (table, source, load) in pipes("store") {
        site.pipe(&source, &format!("system: db, table: {table}, {load}"));
        let mut first = true;
        let kills = disturb(&site, &mut random, RUN, || {
            if std::mem::take(&mut first) {
                fs::remove_dir_all(site.sandbox.path("s")).unwrap();
                site.sandbox.ok(&["import", "before.db", "s"]);
            }
        });
        assert!(kills > 0, "{table} was never killed");
        let origin = if source.contains("bare") {
            "bare"
        } else {
            "keyed"
        };
        assert!(
            site.db.run(&select(table)) == site.store(&select(origin)),
            "{table} differs"
        );
    }
    site.store(CHANGES);
    site.pipe(
        &pipes("store")[0].1,
        "system: db, table: ranges, load: merge",
    );
    disturb(&site, &mut random, RUN, || ());
    assert!(
        site.db.run(&select("ranges")) == site.store(&select("keyed")),
        "the deletions differ"
    );

    site.db.run("UPDATE ranges SET v = 'stale'");
    site.pipe(
        "system: store, type: sql, table: keyed, fetch_size: 10",
        "system: db, table: ranges, load: update",
    );
    disturb(&site, &mut random, RUN, || ());
    assert!(
        site.db.run(&select("ranges")) == site.store(&select("keyed")),
        "the updates differ"
    );
}

fn into_a_dataset(engine: Engine) {
    let site = Site::new(engine, "SELECT 1");
    site.db.run(&tables(&site.db.series(ROWS)));
    site.pipe(
        "system: db, type: sql, table: keyed, fetch_size: 10",
        "type: dataset",
    );
    let mut random = fastrand::Rng::with_seed(20 + engine as u64);
    for changes in ["SELECT 1", CHANGES] {
        site.db.run(changes);
        assert!(disturb(&site, &mut random, RUN, || ()) > 0);
        site.sandbox.ok(&[RUN, &["--store", "calm"]].concat());
        assert!(
            site.sandbox.ok(&["entities", "s", "p"]) == site.sandbox.ok(&["entities", "calm", "p"]),
            "the versions differ"
        );
    }
    assert_eq!(
        site.entities(&["p"])
            .iter()
            .filter(|entity| entity["_deleted"] == true)
            .count() as u64,
        ROWS / 7
    );
}

fn from_a_receiver(engine: Engine) {
    let site = Site::new(engine, "SELECT 1");
    site.db.run(&tables(&site.db.series(ROWS)));
    site.receiver(
        "SELECT * FROM keyed WHERE id > :id ORDER BY id LIMIT 10",
        "{ column_name: id, data_type: integer }",
    );
    assert!(
        disturb(
            &site,
            &mut fastrand::Rng::with_seed(30 + engine as u64),
            RUN,
            || ()
        ) > 0
    );
    assert!(site.store(&select("press_cycle")) == site.db.run(&select("keyed")));
}

/// On a server, such a table has no order to resume by, so its run is one transaction.
fn a_table_without_a_key_is_appended_once(engine: Engine) {
    let site = Site::new(engine, "SELECT 1");
    site.db.run(&tables(&site.db.series(40 * ROWS)));
    site.store("CREATE TABLE bare (id, v, at); INSERT INTO bare VALUES (-1, 'mine', 0)");
    site.pipe(
        "system: db, type: tap, tables: [bare], fetch_size: 100",
        "load: append",
    );
    let expected = format!("-1|mine|0\n{}", site.db.run(&select("bare")));
    let mut random = fastrand::Rng::with_seed(40 + engine as u64);
    for attempt in 1.. {
        kill_after(
            &site.sandbox,
            RUN,
            0,
            Duration::from_millis(random.u64(..40 * attempt)),
        );
        let pipe = &site.pipes()[0];
        if pipe["rows"] == 40 * ROWS && pipe["cursors"][0]["unfinished"] == false {
            break;
        }
        assert!(pipe["rows"].as_u64() <= Some(40 * ROWS), "{pipe}");
    }
    assert!(site.store(&select("bare")) == expected);
}
