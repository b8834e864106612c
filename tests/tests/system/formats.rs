//! Stores that earlier releases wrote. `tests/fixtures/README.md` says what is in them.

use std::fs;

use crate::command::Sandbox;

const CONTENTS: &str = "ATTACH 'wal.db' AS w;
    SELECT count(*), sum(n) FROM events; SELECT count(*), min(note), max(note) FROM notes;
    SELECT group_concat(word) FROM w.words; PRAGMA integrity_check";

pub fn unpack(name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let fixture = format!("{}/fixtures/{name}/.", env!("CARGO_MANIFEST_DIR"));
    assert!(
        sandbox
            .program("cp", &["-r", &fixture, "."])
            .status()
            .unwrap()
            .success()
    );
    sandbox
}

#[test]
fn format_1_opens_from_its_page_directory_and_from_its_log_alone() {
    for loses_pages in [false, true] {
        let sandbox = unpack("format-1");
        if loses_pages {
            fs::remove_dir_all(sandbox.path("store/pages")).unwrap();
        }
        assert!(
            sandbox
                .ok(&["verify", "store"])
                .contains("snapshots checked 2")
        );
        assert_eq!(
            sandbox.ok(&["sql", "store", CONTENTS]),
            "30|465\n3|kept|kept\none,two\nok\n"
        );
    }
}

#[test]
fn format_1_is_replayed_with_its_loans() {
    let query = "SELECT count(*), sum(n) FROM t; PRAGMA integrity_check";
    assert_eq!(
        unpack("format-1-loans").ok(&["sql", "store", query]),
        "90|7095\nok\n"
    );
}

#[test]
fn format_1_is_restored_from_its_oldest_snapshot() {
    let sandbox = unpack("format-1");
    let status: serde_json::Value = sandbox.ok(&["status", "store", "--json"]).parse().unwrap();
    sandbox.ok(&[
        "restore",
        "store",
        "past",
        "--at",
        &status["horizon"].to_string(),
    ]);
    assert_eq!(
        sandbox.ok(&["sql", "past", "SELECT count(*) FROM events"]),
        "20\n"
    );
}

#[test]
fn format_1_moves_over_to_packs_and_keeps_its_history() {
    let sandbox = unpack("format-1");
    let has = |suffix: &str| {
        let mut files = fs::read_dir(sandbox.path("store/log/snapshots/files")).unwrap();
        files.any(|file| file.unwrap().path().to_string_lossy().ends_with(suffix))
    };
    let expected = sandbox.ok(&["sql", "store", CONTENTS]);
    assert!(has(".pack") && has(".sst"));
    sandbox.ok(&["branch", "store", "trial"]);
    assert_eq!(sandbox.ok(&["sql", "trial", CONTENTS]), expected);

    (0..2).for_each(|_| _ = sandbox.ok(&["snapshot", "store", "--retain", "0s"]));
    assert!(!has(".sst"));
    fs::remove_dir_all(sandbox.path("store/pages")).unwrap();
    assert_eq!(sandbox.ok(&["sql", "store", CONTENTS]), expected);
    sandbox.ok(&["verify", "store"]);
}

#[test]
fn format_2_opens_from_its_page_directory_and_from_its_packs() {
    let query = "SELECT count(*), sum(n) FROM t; PRAGMA integrity_check";
    for store in [&["clear"][..], &["secret", "--key-file", "key"]] {
        let sandbox = unpack("format-2");
        let run = |command, more: &[&str]| sandbox.ok(&[&[command], store, more].concat());
        assert!(run("verify", &[]).contains("snapshots checked 2"));
        assert!(run("status", &[]).contains("gone (id "));
        assert_eq!(run("sql", &[query]), "2999|4501499\nok\n");
        fs::remove_dir_all(sandbox.path(store[0]).join("pages")).unwrap();
        assert_eq!(run("sql", &[query]), "2999|4501499\nok\n");
    }
}

#[test]
fn a_job_goes_on_from_its_format_1_cursor() {
    let sandbox = unpack("format-1");
    sandbox.ok(&["sql", "store", "INSERT INTO events VALUES (31, 31)"]);
    sandbox.ok(&["run", "job.yaml"]);
    assert_eq!(
        sandbox.ok(&["sql", "store", "SELECT count(*), sum(n) FROM appended"]),
        "31|496\n"
    );
    assert_eq!(
        sandbox
            .ok(&["entities", "store", "kept", "--since", "0"])
            .lines()
            .count(),
        31
    );
}
