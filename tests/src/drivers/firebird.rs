//! One Firebird for a whole process, on 127.0.0.1.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use super::feed;
use crate::databases::{PASSWORD, Server, Site};
use crate::network::eventually;

static SERVER: LazyLock<Server> = LazyLock::new(start);

fn start() -> Server {
    let site = Site::new();
    let mut installed = fs::read_dir("/usr/lib")
        .unwrap()
        .flatten()
        .map(|entry| entry.path().join("firebird/3.0"));
    let installed = installed
        .find(|path| path.exists())
        .expect("scripts/setup-servers installs Firebird");
    for name in ["plugins", "plugins.conf", "firebird.msg"] {
        symlink(installed.join(name), site.path(name)).unwrap();
    }
    // The character sets' library is known by its real path, which has to be under the root.
    fs::create_dir(site.path("intl")).unwrap();
    fs::copy(
        installed.join("intl/libfbintl.so"),
        site.path("intl/fbintl"),
    )
    .unwrap();
    let security = site.path("security.fdb");
    let settings = format!(
        "RemoteBindAddress = 127.0.0.1\nRemoteServicePort = {}\nSecurityDatabase = {security}\n",
        site.port
    );
    site.write("firebird.conf", &settings);
    let environment = ["FIREBIRD", "FIREBIRD_LOCK", "FIREBIRD_TMP"]
        .map(|name| format!("{name}={}", site.path("")));
    let accounts = format!(
        "CREATE DATABASE '{security}'; CREATE USER etl PASSWORD '{PASSWORD}'; COMMIT; GRANT CREATE DATABASE TO USER etl; COMMIT;"
    );
    feed(
        site.command("env")
            .args(&environment)
            .args(["isql-fb", "-q", "-bail", "-user", "SYSDBA"]),
        accounts.as_bytes(),
    );
    let arguments = [&environment[..], &["/usr/sbin/firebird".to_owned()]].concat();
    let server = site.serve("KILL", Path::new("env"), &arguments, "");
    eventually("Firebird to listen", || {
        TcpStream::connect(("127.0.0.1", server.port)).ok()
    });
    server
}

fn isql(script: &str) -> String {
    let mut command = Command::new("isql-fb");
    command.args([
        "-q",
        "-bail",
        "-ch",
        "UTF8",
        "-user",
        "etl",
        "-password",
        PASSWORD,
    ]);
    String::from_utf8_lossy(&feed(&mut command, script.as_bytes()))
        .trim()
        .to_owned()
}

/// The server's port, and the path of a new database.
pub(super) fn create() -> (u16, String) {
    static CREATED: AtomicU32 = AtomicU32::new(0);
    let name = format!("scratch{}.fdb", CREATED.fetch_add(1, Ordering::Relaxed));
    let path = SERVER.directory.join(name).display().to_string();
    isql(&format!(
        "CREATE DATABASE '127.0.0.1/{}:{path}' DEFAULT CHARACTER SET UTF8;",
        SERVER.port
    ));
    (SERVER.port, path)
}

pub(super) fn run(path: &str, statements: &[String]) -> String {
    let (port, statements) = (SERVER.port, statements.join("^\n"));
    isql(&format!(
        "CONNECT '127.0.0.1/{port}:{path}'; SET HEADING OFF; SET TERM ^;\n{statements}^\nCOMMIT^\n"
    ))
}
