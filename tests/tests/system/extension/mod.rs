//! The loadable extension, in Debian's `sqlite3` shell and Debian's Python.

mod attached;
mod processes;
pub mod python;
mod shell;

use std::process::Child;

use crate::command::{PAGEWAKE, Sandbox};

const SHELL: &str = "/usr/bin/sqlite3";

/// Cargo builds it into the directory of this test binary.
pub fn library() -> String {
    let library = std::env::current_exe()
        .unwrap()
        .with_file_name("libpagewake.so");
    library.to_str().unwrap().into()
}

/// A shell that has loaded the extension and run the dot-command `open`, and reads SQL.
fn shell(sandbox: &Sandbox, open: &str) -> Child {
    let load = format!(".load '{}'", library());
    let arguments = ["-init", "/dev/null", "-batch", "-cmd", &load, "-cmd", open];
    sandbox.program(SHELL, &arguments).spawn().unwrap()
}

/// Ends the shell's input, expects it to have met no error, and waits for it.
#[track_caller]
fn finish(shell: Child) {
    let output = shell.wait_with_output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert!(output.status.success(), "{}", output.status);
}

#[test]
fn the_library_holds_no_sqlite_and_links_none() {
    let mentions = |file: &str, text: &str| {
        let mut grep = Sandbox::new().program("grep", &["-qF", text, file]);
        let status = grep.current_dir("/").status().unwrap().code();
        assert!(matches!(status, Some(0 | 1)), "cannot read {file}");
        status == Some(0)
    };
    // A message of SQLite's parser, and one of its pager.
    for text in ["unrecognized token", "recovered %d pages from"] {
        assert!(mentions(PAGEWAKE, text), "SQLite no longer says {text:?}");
        assert!(!mentions(&library(), text), "the library says {text:?}");
    }
    let sandbox = Sandbox::new();
    let arguments = ["--wide", "--dynamic", "--dyn-syms", &library()];
    let listing = sandbox.program("readelf", &arguments).output().unwrap();
    let listing = String::from_utf8(listing.stdout).unwrap();
    let words = listing.split_whitespace();
    let named: Vec<_> = words.filter(|word| word.contains("sqlite3")).collect();
    assert_eq!(named, ["sqlite3_pagewake_init"]);
    // A host such as Node.js brings a C++ runtime of its own, which another would have to match.
    for library in ["libstdc++", "librocksdb", "GLIBCXX"] {
        assert!(!listing.contains(library), "{listing}");
    }
}
