//! Transfers and schema changes go on while everything else fails.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pagewake_tests::databases::{Database, Engine};

use super::harness::Followed;
use super::on_each_server;

on_each_server!(the_sum_is_right_at_every_read);

const ACCOUNTS: u32 = 200;
const KILLS: u32 = 50;

/// Nothing is created or lost, and the ledger, which has no key, has each transfer once.
const BALANCES: &str = "SELECT (SELECT sum(balance) FROM checking) + (SELECT sum(balance) FROM savings),
    (SELECT sum(balance) FROM savings) - (SELECT coalesce(sum(amount), 0) FROM ledger), (SELECT count(*) FROM ledger)";

fn transfers(random: &mut fastrand::Rng) -> String {
    let transfer = |_| {
        let (from, to, amount) = (
            random.u32(1..=ACCOUNTS),
            random.u32(1..=ACCOUNTS),
            random.i32(-50..50),
        );
        format!(
            "BEGIN; UPDATE checking SET balance = balance - ({amount}) WHERE abs(id) = {from};
             INSERT INTO ledger VALUES ({amount});
             UPDATE savings SET balance = balance + ({amount}) WHERE id = {to}; COMMIT;"
        )
    };
    String::from_iter((0..10).map(transfer))
}

fn other_change(engine: Engine, round: u32) -> String {
    let retype = |ty: &str| match engine {
        Engine::Postgresql => format!("ALTER TABLE savings ALTER balance TYPE {ty};"),
        _ => format!("ALTER TABLE savings MODIFY balance {ty};"),
    };
    match round % 64 {
        4 => "ALTER TABLE checking ADD note varchar(9) DEFAULT 'new';".to_owned(),
        14 => retype("decimal(12, 0)"),
        24 => "CREATE TABLE branch (id int PRIMARY KEY); INSERT INTO branch VALUES (1);".to_owned(),
        34 => "ALTER TABLE checking DROP note;".to_owned(),
        44 => retype("int"),
        54 => "DROP TABLE branch;".to_owned(),
        _ => format!(
            "UPDATE checking SET id = -id WHERE abs(id) = {};",
            round % ACCOUNTS
        ),
    }
}

/// A statement may fail, since the server restarts.
fn write(db: &Database, is_done: &AtomicBool) {
    let mut random = fastrand::Rng::with_seed(17);
    for round in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
        let mut shell = db.shell().spawn().unwrap();
        let sql = transfers(&mut random) + &other_change(db.engine, round);
        shell.stdin.take().unwrap().write_all(sql.as_bytes()).ok();
        shell.wait_with_output().unwrap();
        std::thread::sleep(Duration::from_millis(60));
    }
}

/// Returns how many different states it saw.
fn read(site: &Followed, is_done: &AtomicBool) -> usize {
    let reader = site.reader().open_read_only().unwrap();
    let (connection, mut seen) = (reader.connect().unwrap(), vec![0]);
    while !is_done.load(Ordering::Relaxed) {
        let (total, unexplained, transfers): (u32, u32, u32) = connection
            .query_row(BALANCES, [], |row| row.try_into())
            .unwrap();
        assert_eq!((total, unexplained), (2000 * ACCOUNTS, 1000 * ACCOUNTS));
        assert!(
            seen.last() <= Some(&transfers),
            "the copy has gone back in time"
        );
        seen.push(transfers);
        seen.dedup();
        std::thread::sleep(Duration::from_millis(5));
    }
    seen.len()
}

fn fail_in_every_way(site: &Followed) {
    let mut random = fastrand::Rng::with_seed(50);
    for kill in 0..KILLS {
        let mut follower = site.start_in("s", &[]);
        // A follower that cannot reach its source as it starts exits, so a restart waits for that.
        if kill % 3 != 0 || kill % 25 == 20 {
            follower.await_message("following from");
        }
        std::thread::sleep(Duration::from_millis(random.u64(..300)));
        assert!(
            follower.child.try_wait().unwrap().is_none(),
            "{}",
            follower.said()
        );
        match kill % 25 {
            5 => {
                drop(follower);
                std::fs::remove_dir_all(site.sandbox.path("s")).unwrap();
            }
            10 => {
                let mut standby = site.start_in("standby", &["--standby"]);
                standby.await_message("standing by");
                drop(follower);
                standby.await_message("following from");
            }
            20 => {
                // An orderly shutdown, and then a crash.
                let signals = site
                    .db
                    .engine
                    .pick([["", ""], ["INT", "QUIT"], ["TERM", "KILL"]]);
                site.db.server().restart(signals[kill as usize / 25]);
                let before = site
                    .db
                    .run("SELECT count(*) FROM ledger")
                    .parse::<u32>()
                    .unwrap();
                let copied = || {
                    site.store("SELECT count(*) FROM ledger")
                        .parse::<u32>()
                        .unwrap()
                };
                pagewake_tests::network::eventually("the follower to go on", || {
                    assert!(
                        follower.child.try_wait().unwrap().is_none(),
                        "{}",
                        follower.said()
                    );
                    (copied() > before).then_some(())
                });
            }
            _ => {}
        }
    }
}

fn the_sum_is_right_at_every_read(engine: Engine) {
    let db = Database::logged_alone(engine, "");
    let fill = format!("SELECT n, 1000 FROM {}", db.series(ACCOUNTS.into()));
    let site = Followed::of(
        db,
        &format!(
            "CREATE TABLE checking (id int PRIMARY KEY, balance int); INSERT INTO checking {fill};
             CREATE TABLE savings (id int PRIMARY KEY, balance int); INSERT INTO savings {fill};
             CREATE TABLE ledger (amount int)"
        ),
    );
    site.catch_up(&[]);
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| write(&site.db, &is_done));
        let reader = scope.spawn(|| read(&site, &is_done));
        let failing = scope.spawn(|| fail_in_every_way(&site)).join();
        is_done.store(true, Ordering::Relaxed);
        failing.unwrap();
        assert!(reader.join().unwrap() > 20);
    });
    site.catch_up(&[]);
    site.assert_equal();
    let compared = site.sandbox.ok(&["compare", &site.db.url(), "s"]);
    assert!(compared.contains("the store equals the source"));
}
