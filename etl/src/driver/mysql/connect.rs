//! Connects to MySQL or MariaDB.

use std::sync::Arc;

use mysql::prelude::Queryable;
use mysql::{Conn, Opts, OptsBuilder, SslOpts};

use super::transaction::MysqlTransaction;
use super::{MARIADB, MYSQL, Mysql, explain};
use crate::driver::{Access, Address, Dialect, Driver, Session, Use, Work};
use crate::error::{Error, Result};
use crate::job::Fields;

const OPTIONS: &[&str] = &[
    "ssl",
    "ssl_mode",
    "useSSL",
    "ssl_ca",
    "connect_timeout",
    "unix_socket",
    "charset",
    "user",
    "password",
];

/// Modes under which a value would not be read, or written, as it is.
const UNWANTED_MODES: &[&str] = &[
    "TRADITIONAL",
    "NO_ZERO_DATE",
    "NO_ZERO_IN_DATE",
    "NO_BACKSLASH_ESCAPES",
    "EMPTY_STRING_IS_NULL",
    "PAD_CHAR_TO_FULL_LENGTH",
];
const WANTED_MODES: [&str; 3] = [
    "STRICT_ALL_TABLES",
    "NO_AUTO_VALUE_ON_ZERO",
    "ALLOW_INVALID_DATES",
];

struct Server {
    options: Opts,
    identity: String,
}

pub(super) fn configure(
    mut address: Address,
    fields: &Fields<'_>,
    _: Use,
) -> Result<Arc<dyn Driver>> {
    let mut read = || {
        address.take_ssl(&["ssl", "ssl_mode", "ssl-mode", "sslMode", "useSSL"])?;
        let authority = address
            .take(&["ssl_ca", "ssl-ca"])
            .map(|path| fields.directory().join(path));
        let ssl = address.ssl || authority.is_some();
        let roots = || authority.or_else(|| openssl_probe::probe().cert_file);
        let socket = address.take(&["unix_socket"]);
        if ssl && socket.is_some() {
            return Err(Error::config("a unix_socket cannot use TLS"));
        }
        if address
            .take(&["charset"])
            .is_some_and(|name| !name.to_ascii_lowercase().starts_with("utf8"))
        {
            return Err(Error::config(
                "the only charset is utf8mb4, to which the server converts all text",
            ));
        }
        let (host, port) = (
            address
                .host
                .take()
                .unwrap_or_else(|| "localhost".to_owned()),
            address.port.unwrap_or(3306),
        );
        let database = address
            .database
            .take()
            .ok_or_else(|| Error::config("a MySQL connection needs the name of a database"))?;
        let identity = format!(
            "mysql://{}/{database}",
            socket.clone().unwrap_or_else(|| format!("{host}:{port}"))
        );
        let options = OptsBuilder::new()
            .ip_or_hostname(Some(host))
            .tcp_port(port)
            .socket(socket)
            .prefer_socket(false)
            .user(address.username.take())
            .pass(address.password.take())
            .db_name(Some(database))
            .ssl_opts(ssl.then(|| SslOpts::default().with_root_cert_path(roots())))
            .tcp_keepalive_time_ms(Some(60_000))
            .tcp_connect_timeout(Some(address.take_connect_timeout()?));
        address.refuse_other_options(OPTIONS)?;
        Ok(Server {
            options: options.into(),
            identity,
        })
    };
    Ok(Arc::new(
        read().map_err(|error| error.within(fields.place()))?,
    ))
}

/// Instants are in UTC, a value that does not fit is an error, and a slow sink does not time a read out.
fn set_up(connection: &mut Conn) -> mysql::Result<&'static Mysql> {
    let (modes, version): (String, String) = connection
        .query_first("SELECT @@sql_mode, @@version")?
        .unwrap_or_default();
    let kept = modes
        .split(',')
        .filter(|mode| !mode.is_empty() && !UNWANTED_MODES.contains(mode));
    connection.query_drop(
        "SET NAMES utf8mb4, time_zone = '+00:00', autocommit = 0, net_write_timeout = 86400",
    )?;
    connection.exec_drop(
        "SET sql_mode = ?",
        (kept.chain(WANTED_MODES).collect::<Vec<_>>().join(","),),
    )?;
    Ok(if version.contains("MariaDB") {
        &MARIADB
    } else {
        &MYSQL
    })
}

impl Driver for Server {
    fn dialect(&self) -> &'static dyn Dialect {
        &MYSQL
    }

    fn identity(&self) -> String {
        self.identity.clone()
    }

    fn connect(&self) -> Result<Box<dyn Session>> {
        // The client asks for the process's provider, and there is none if two are compiled in.
        crate::driver::tls_provider().install_default().ok();
        let mut connection =
            Conn::new(self.options.clone()).map_err(|error| explain(error).blame_job())?;
        let dialect = set_up(&mut connection).map_err(explain)?;
        Ok(Box::new(MysqlSession {
            connection,
            dialect,
            options: self.options.clone(),
        }))
    }
}

struct MysqlSession {
    connection: Conn,
    dialect: &'static Mysql,
    options: Opts,
}

impl Session for MysqlSession {
    fn transact(&mut self, access: Access, work: Work<'_>) -> Result<()> {
        let begin = if access == Access::Read {
            "START TRANSACTION READ ONLY"
        } else {
            "START TRANSACTION"
        };
        self.connection.query_drop(begin).map_err(explain)?;
        let mut tx = MysqlTransaction {
            connection: &mut self.connection,
            dialect: self.dialect,
            options: &self.options,
            locked: false,
        };
        let result = work(&mut tx);
        let locked = tx.locked;
        let ended = self
            .connection
            .query_drop(if result.is_ok() { "COMMIT" } else { "ROLLBACK" });
        let unlocked = if locked {
            self.connection.query_drop("DO RELEASE_ALL_LOCKS()")
        } else {
            Ok(())
        };
        result.and(ended.and(unlocked).map_err(explain))
    }

    fn is_alive(&mut self) -> bool {
        self.connection.ping().is_ok()
    }
}
