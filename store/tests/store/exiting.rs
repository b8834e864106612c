//! A program that ends while another of its threads is using a store.

use std::process::Command;
use std::sync::mpsc::channel;
use std::time::Duration;
use std::{env, thread};

use pagewake::Store;

const EXIT_AFTER_MS: &str = "PAGEWAKE_TEST_EXIT_AFTER_MS";
const STATUS: i32 = 7;

#[test]
fn an_exit_amid_opening_and_closing_keeps_its_status_and_the_commits() {
    if let Ok(delay) = env::var(EXIT_AFTER_MS) {
        exit_amid_reopening(Duration::from_millis(delay.parse().unwrap()));
    }
    let name = thread::current().name().unwrap().to_owned();
    let scratch = tempfile::tempdir().unwrap();
    let lives = 40;
    for life in 0..lives {
        let ended = Command::new(env::current_exe().unwrap())
            .args([&name, "--exact", "--nocapture"])
            .env(EXIT_AFTER_MS, life.to_string())
            .current_dir(&scratch)
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&ended.stderr);
        assert_eq!((ended.status.code(), &*printed), (Some(STATUS), ""));
    }
    let store = Store::builder(scratch.path().join("store")).open().unwrap();
    let count = "SELECT count(*) FROM lives WHERE is_first";
    let connection = store.connect().unwrap();
    assert_eq!(connection.query_row(count, [], |row| row.get(0)), Ok(lives));
}

fn exit_amid_reopening(delay: Duration) -> ! {
    let (sender, committed) = channel();
    thread::spawn(move || {
        for opening in 0.. {
            let store = Store::builder("store").open().unwrap();
            let connection = store.connect().unwrap();
            let create = "CREATE TABLE IF NOT EXISTS lives (is_first)";
            connection.execute_batch(create).unwrap();
            let insert = "INSERT INTO lives VALUES (?1)";
            connection.execute(insert, [opening == 0]).unwrap();
            sender.send(()).unwrap();
            drop(connection);
            store.close().unwrap();
        }
    });
    committed.recv().unwrap();
    thread::sleep(delay);
    std::process::exit(STATUS)
}
