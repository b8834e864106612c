//! Help, completions, the prompt, traces and pipes.

use std::fs;
use std::io::Write;

use pagewake_tests::network::eventually;
use serde_json::Value;

use super::TABLE;
use crate::command::{PAGEWAKE, Sandbox};

#[test]
fn dot_commands_work_in_scripts_and_arguments() {
    let sandbox = Sandbox::new();
    let script = "CREATE TABLE t (a); CREATE INDEX i ON t (a); CREATE TABLE _pagewake_x (a);\r\n\
        ATTACH 'o.db' AS o; CREATE VIEW o.v AS SELECT 1;\r\n\
        .tables\r\n.schema o.v\r\n.quit\r\nDROP TABLE t;";
    assert_eq!(
        String::from_utf8_lossy(&sandbox.run(&["sql", "s"], script.as_bytes()).stdout),
        "t\no.v\n-- in o\nCREATE VIEW v AS SELECT 1;\n"
    );
    assert_eq!(
        sandbox.ok(&["sql", "s", ".schema"]),
        "CREATE TABLE t (a);\nCREATE INDEX i ON t (a);\n"
    );
    assert_eq!(sandbox.ok(&["sql", "s", ".tables '%x';"]), "_pagewake_x\n");
    sandbox.fails(&["sql", "s", ".dump"], 1, "no command .dump");
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let sandbox = Sandbox::new();
    sandbox.ok(&["sql", "s", TABLE]);
    for (arguments, status) in [
        (&["sql", "s", "SELECT * FROM t"][..], 0),
        (&["sql", "s", "--json", "SELECT * FROM t; -- last\n"], 0),
        (&["sql", "s", ".tables"], 0),
        (&["sql", "s", "SELECT * FROM t; DELETE FROM t"], 141),
        (&["log", "s"], 0),
        (&["status", "s"], 0),
        (&["completions", "bash"], 0),
        (&["--help"], 0),
    ] {
        let (_, closed) = std::io::pipe().unwrap();
        let output = sandbox.command(arguments).stdout(closed).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(
            (output.status.code(), &*message),
            (Some(status), ""),
            "{arguments:?}"
        );
    }
    assert_eq!(sandbox.ok(&["sql", "s", "SELECT count(*) FROM t"]), "2\n");
    let (_, closed) = std::io::pipe().unwrap();
    let mut export = sandbox.command(&["export", "s", "out.db"]);
    assert!(export.stderr(closed).status().unwrap().success());
}

#[test]
fn every_command_has_an_example_and_is_completed() {
    let sandbox = Sandbox::new();
    let help = sandbox.ok(&["--help"]);
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names: Vec<_> = listed
        .take_while(|line| !line.is_empty())
        .filter(|line| !line.starts_with("   "))
        .filter_map(|line| line.split_whitespace().next())
        .filter(|name| *name != "help")
        .collect();
    assert!(names.contains(&"sql") && names.contains(&"sync"), "{help}");
    let manual = include_str!("../../../../docs/commands.md");
    for name in &names {
        let help = sandbox.ok(&[name, "--help"]);
        let examples = help.split_once("\nExample").map_or("", |(_, rest)| rest);
        assert!(examples.contains(&format!("pagewake {name} ")), "{help}");
        assert!(
            manual.contains(&format!("| `{name} ")) || manual.contains(&format!("| `{name}` |")),
            "docs/commands.md lacks {name}"
        );
    }
    fs::write(sandbox.path("bash"), sandbox.ok(&["completions", "bash"])).unwrap();
    let ask = "source ./bash; COMP_WORDS=(pagewake sql --tak); COMP_CWORD=2; \
        _pagewake pagewake --tak sql; echo ${COMPREPLY[@]}";
    let offered = sandbox.program("bash", &["-c", ask]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&offered.stdout), "--takeover\n");
}

#[test]
fn traces_obey_rust_log_and_can_be_json() {
    let sandbox = Sandbox::new();
    let stderr = |filter: &str, more: &[&str]| {
        let mut command = sandbox.command(&["sql", "s", "SELECT x"]);
        let output = command.args(more).env("RUST_LOG", filter).output().unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    assert_eq!(stderr("", &[]), "error: line 1: no such column: x\n");
    let text = stderr("pagewake=debug", &[]);
    assert!(text.contains(" DEBUG ") && !text.contains('\x1b'), "{text}");
    for (filter, has_traces) in [("pagewake=debug", true), ("off", false)] {
        let text = stderr(filter, &["--trace-format", "json"]);
        let lines = text.lines().map(|line| serde_json::from_str(line).unwrap());
        let events: Vec<Value> = lines.collect();
        assert_eq!(
            events.iter().any(|event| event["level"] == "DEBUG"),
            has_traces
        );
        let error = events.iter().find(|event| event["level"] == "ERROR");
        assert_eq!(error.unwrap()["message"], "line 1: no such column: x");
    }
}

/// Types at the prompt, on the pseudo-terminal that `script` provides.
#[test]
fn the_prompt_draws_tables_and_remembers_lines() {
    let sandbox = Sandbox::new();
    let typed = |lines: &[&str]| {
        let session = format!("stty cols 80 rows 24; '{PAGEWAKE}' sql s");
        let mut script = sandbox.program("script", &["-qefc", &session, "screen"]);
        script.env("HOME", sandbox.path("")).env("TERM", "xterm");
        let _ = fs::remove_file(sandbox.path("screen"));
        let mut child = script.spawn().unwrap();
        let screen = || fs::read_to_string(sandbox.path("screen")).unwrap_or_default();
        for (index, line) in lines.iter().chain(&["\x04"]).enumerate() {
            // The editor turns bracketed paste on each time that it starts to read.
            eventually("the prompt", || {
                (screen().matches("\x1b[?2004h").count() > index).then_some(())
            });
            write!(child.stdin.as_mut().unwrap(), "{line}").unwrap();
        }
        eventually("the end", || child.try_wait().unwrap());
        assert!(child.wait().unwrap().success(), "{}", screen());
        screen()
    };
    let screen = typed(&[
        "SELECT nothing at all;\r",
        "PRAGMA key = 'hunter2';\r",
        "SELECT 6 * 7 AS answer,\r",
        "NULL AS other;\r",
    ]);
    assert!(
        screen.contains("error: ") && screen.contains("...> "),
        "{screen}"
    );
    assert!(screen.contains("│ 42     ┆ NULL  │"), "{screen}");
    let history = fs::read_to_string(sandbox.path(".pagewake_history")).unwrap();
    assert!(!history.contains("hunter2"), "{history}");
    assert!(typed(&["\x1b[A\r"]).contains("│ 42 "));
}
