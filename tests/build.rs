//! Finds out which optional things the tests can use here, and sets a `cfg` for each.
//!
//! A test that needs one of them is marked `#[cfg_attr(not(…), ignore = "…")]`. The test runner
//! then reports it as ignored, with the reason, where it cannot run.

use std::env;
use std::process::Command;

fn main() {
    for (name, is_available) in [
        ("has_mssql", is_set("PAGEWAKE_MSSQL_URL")),
        ("has_oracle", is_set("PAGEWAKE_ORACLE_URL")),
        ("has_samples", is_set("PAGEWAKE_SAMPLES")),
        ("can_mount", can_mount()),
        ("is_root", is_root()),
    ] {
        println!("cargo::rustc-check-cfg=cfg({name})");
        if is_available {
            println!("cargo::rustc-cfg={name}");
        }
    }
}

fn is_set(variable: &str) -> bool {
    println!("cargo::rerun-if-env-changed={variable}");
    env::var_os(variable).is_some()
}

fn is_root() -> bool {
    let probe = Command::new("id").arg("-u").output();
    probe.is_ok_and(|output| output.stdout == b"0\n")
}

/// Whether this user can mount a file system in a private namespace, as the full-disk tests do.
fn can_mount() -> bool {
    let probe = Command::new("unshare")
        .args("--map-root-user --mount mount -t tmpfs none".split(' '))
        .args(env::var_os("OUT_DIR"))
        .output();
    probe.is_ok_and(|output| output.status.success())
}
