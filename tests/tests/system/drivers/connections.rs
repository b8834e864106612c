//! Accounts that are turned down, and connections that are lost.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use pagewake_tests::databases::PASSWORD;
use pagewake_tests::drivers::Realm;
use pagewake_tests::network::{Proxy, unused_port};
use serde_json::json;

use super::{Make, RUN, Trial, sinks};

#[test]
fn a_wrong_password_is_not_retried_or_shown() {
    for (make, cause) in [
        (Make::Firebird, "user name and password"),
        (Make::Odbc, "authentication failed"),
    ] {
        let mut t = Trial::new(make).unwrap();
        t.subject.connection = serde_json::from_str(
            &t.subject
                .connection
                .to_string()
                .replace(PASSWORD, "hunter3"),
        )
        .unwrap();
        t.pipe(json!({"type": "tap", "system": "db"}), json!({}));
        let said = t.fails(RUN, cause);
        assert!(
            !said.contains("hunter3") && !said.contains("again"),
            "{said}"
        );
    }
}

#[test]
fn a_cut_connection_loses_and_repeats_nothing() {
    for make in [Make::Firebird, Make::Odbc] {
        let mut t = Trial::new(make).unwrap();
        let url = t.subject.connection["database_url"].as_str().unwrap();
        let port = url
            .split_once("127.0.0.1:")
            .unwrap()
            .1
            .split('/')
            .next()
            .unwrap()
            .to_owned();
        let proxy = Proxy::to(port.parse().unwrap());
        t.replace_in_url(&format!(":{port}/"), &format!(":{}/", proxy.port));
        sinks::fill(&t, 600);
        t.create("id {int} PRIMARY KEY, n {int}");
        let source = |system, table| json!({"type": "sql", "system": system, "table": table, "fetch_size": 5});
        t.pipe(
            source("store", "a"),
            json!({"system": "db", "table": "$t", "load": "append"}),
        );
        assert!(t.interrupt(|_| proxy.cut()).success());
        t.job(json!([{"name": "back", "source": source("db", "$t"), "sink": {"table": "back", "load": "append"}}]));
        assert!(t.interrupt(|_| proxy.cut()).success());
        assert_eq!(t.store("SELECT count(*), sum(n) FROM back"), "600|180300");
    }
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let mut t = Trial::new(Make::Sqlite).unwrap();
    let here = format!("u:secret@127.0.0.1:{}", unused_port());
    let keytab = |keytab| json!({"kerberos": {"principal": "a@B", "keytab": keytab}});
    for (connection, cause) in [
        (
            json!({"database_url": format!("firebird://{here}/a"), "ssl": true}),
            "no TLS",
        ),
        (
            json!({"database_url": format!("firebird://{here}/a?rol=x")}),
            "did you mean \"role\"?",
        ),
        (
            json!({"database_url": format!("odbc://{here}/a?driver=x"), "ssl": true}),
            "cannot be enforced",
        ),
        (
            json!({"database_url": format!("mssql+pymssql://{here}")}),
            "name of a database",
        ),
        (
            json!({"database_url": format!("oracle://{here}/a"), "service_name": "b"}),
            "one of",
        ),
        (
            json!({"database_url": format!("oracle://{here}/a"), "account": keytab("BQI=")}),
            "ODBC",
        ),
        (
            json!({"database_url": format!("mssql://{here}/a"), "account": keytab("c2VjcmV0")}),
            "keytab file",
        ),
    ] {
        t.subject.connection = connection;
        t.pipe(json!({"type": "tap", "system": "db"}), json!({}));
        assert!(!t.fails(RUN, cause).contains("secret"));
    }
}

/// One TDS message, without its packets' headers.
fn tds_message(socket: &mut TcpStream) -> Vec<u8> {
    let mut message = Vec::new();
    loop {
        let mut header = [0; 8];
        socket.read_exact(&mut header).unwrap();
        let length = u16::from_be_bytes([header[2], header[3]]) - 8;
        Read::take(&mut *socket, length.into())
            .read_to_end(&mut message)
            .unwrap();
        if header[1] & 1 == 1 {
            return message;
        }
    }
}

/// There is no SQL Server here, so this goes only as far as the login that one would get.
#[test]
fn sql_server_is_offered_a_ticket_for_its_own_principal() {
    /// A reply with the options VERSION and ENCRYPTION, which is "not supported".
    const PRELOGIN: &[u8] = &[
        4, 1, 0, 26, 0, 0, 1, 0, 0, 0, 11, 0, 6, 1, 0, 17, 0, 1, 0xff, 16, 0, 0, 0, 0, 0, 2,
    ];
    let mut t = Trial::new(Make::Kerberos).unwrap();
    let port = Realm::get().sql_server_port;
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    t.subject.connection["database_url"] = json!(format!("mssql://127.0.0.1:{port}/erp"));
    let server = std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        tds_message(&mut socket);
        socket.write_all(PRELOGIN).unwrap();
        tds_message(&mut socket)
    });
    t.write_step(json!({"sql": "SELECT 1", "fail_on_error": true}));
    std::fs::write(t.sandbox.path("messages"), "{}").unwrap();
    let messages = std::fs::File::open(t.sandbox.path("messages")).unwrap();
    let output = t
        .command(&["exec", "step.json"])
        .stdin(messages)
        .output()
        .unwrap();
    // Ends the wait if the command never came.
    TcpStream::connect(("127.0.0.1", port)).ok();
    let login = server.join().unwrap_or_else(|_| panic!("{output:?}"));
    let login = String::from_utf8_lossy(&login);
    assert!(
        ["PAGEWAKE.TEST", "MSSQLSvc", &format!("127.0.0.1:{port}")]
            .iter()
            .all(|part| login.contains(part))
    );
}
