//! The example consumer, in a process that is killed.

#[path = "../../examples/consumer.rs"]
mod example;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

const IS_CHILD: &str = "PAGEWAKE_TEST_CONSUMER";

#[test]
fn the_example_counts_each_message_once_through_kills() {
    if std::env::var_os(IS_CHILD).is_some() {
        return example::main().unwrap();
    }
    // The child takes its first argument, this test's name, for its directory.
    let name = std::thread::current().name().unwrap().to_owned();
    let scratch = tempfile::tempdir().unwrap();
    let mut safe = 0;
    for life in 0..6 {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args([&name, "--exact", "--nocapture"])
            .env(IS_CHILD, "1");
        let mut child = command
            .current_dir(&scratch)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut number_after = |words: &str| -> u64 {
            let line = lines
                .by_ref()
                .map(Result::unwrap)
                .find(|line| line.contains(words))
                .unwrap();
            line.split(' ').find_map(|word| word.parse().ok()).unwrap()
        };
        assert!(number_after("starting at") >= safe);
        if life == 5 {
            assert_eq!(number_after("sold"), 900_000);
        } else {
            safe = number_after("safe up to");
        }
        child.kill().unwrap();
        child.wait().unwrap();
        std::fs::remove_dir_all(scratch.path().join(&name).join("store")).unwrap();
    }
}
