//! An application's directory, into which the packages are installed.

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use pagewake_tests::network::Nats;

use crate::command::{PAGEWAKE, Sandbox};
use crate::extension::library;

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// The command and the extension, without their debugging information, which is slow to pack.
static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("packages");
    let _ = fs::remove_dir_all(&directory);
    fs::create_dir_all(&directory).unwrap();
    for (built, name) in [(PAGEWAKE, "pagewake"), (&library(), "libpagewake.so")] {
        output(
            Command::new("strip")
                .args([built, "-o"])
                .arg(directory.join(name)),
        );
    }
    directory
});

/// Runs `scripts/wheel` or `scripts/npm`, and returns the package's path.
pub fn pack(script: &str) -> String {
    let mut script = Command::new(format!("{CHECKOUT}/scripts/{script}"));
    output(script.args([&*PROGRAMS, &*PROGRAMS])).trim().into()
}

#[track_caller]
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [printed, errors] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{command:?}: {printed}{errors}");
    printed.into_owned()
}

/// The block of code on a page of the manual that starts with `start`.
#[track_caller]
pub fn example(page: &str, start: &str) -> String {
    let text = fs::read_to_string(format!("{CHECKOUT}/docs/{page}.md")).unwrap();
    let blocks = text.split("```").skip(1).step_by(2);
    let mut code = blocks.filter_map(|block| Some(block.split_once('\n')?.1));
    let found = code.find(|code| code.starts_with(start));
    found.expect("the manual has no such example").into()
}

/// The application is in `first`, and what is installed for it is in the directory above.
pub struct Project {
    pub sandbox: Sandbox,
    /// The directory in which scripts run.
    pub node: &'static str,
    nats: Nats,
    path: OsString,
}

impl Project {
    /// `programs` goes first on `PATH`. It may be relative to the sandbox.
    pub fn new(programs: &Path) -> Self {
        let sandbox = Sandbox::new();
        fs::create_dir(sandbox.path("first")).unwrap();
        let mut path = sandbox.path("").join(programs).into_os_string();
        path.extend([":".into(), std::env::var_os("PATH").unwrap()]);
        Self {
            sandbox,
            node: "first",
            nats: Nats::single(),
            path,
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.sandbox.path(self.node).join(name)
    }

    pub fn shell(&self, script: &str) -> Command {
        let mut shell = self.sandbox.program("sh", &["-ec", script]);
        (shell.current_dir(self.path("")))
            .env_remove("PAGEWAKE_COMMAND")
            .env_remove("SQLITE_USE_URI")
            .env("PATH", &self.path)
            .env("SHOP_LOG", self.nats.url("shop"))
            .env(
                "TESTS",
                format!("{CHECKOUT}/tests/tests/system/applications"),
            );
        shell
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        output(&mut self.shell(script))
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    pub fn append(&self, name: &str, text: &str) {
        let file = fs::File::options().append(true).open(self.path(name));
        file.unwrap().write_all(text.as_bytes()).unwrap();
    }

    /// Saves the example whose first line is a comment with this file's name.
    pub fn copy_example(&self, page: &str, name: &str) {
        let comment = if name.ends_with(".py") { "#" } else { "//" };
        self.write(name, &example(page, &format!("{comment} {name}")));
    }
}
