//! Connects to PostgreSQL. Each session drives its own client on the calling thread.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::runtime::Runtime;
use tokio_postgres::config::SslMode;
use tokio_postgres::{Client, Config, NoTls};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::transaction::PostgresqlTransaction;
use super::{Postgresql, explain};
use crate::driver::{Access, Address, Dialect, Driver, Session, Use, Work};
use crate::error::{Error, Result};
use crate::job::Fields;

const OPTIONS: &[&str] = &[
    "sslmode",
    "ssl",
    "sslrootcert",
    "connect_timeout",
    "application_name",
    "options",
    "currentSchema",
    "host",
    "user",
    "password",
];

/// Whatever the server's defaults, values are spelled one way and instants are in UTC.
const SETTINGS: &str =
    "SET TimeZone = 'UTC'; SET DateStyle = 'ISO'; SET IntervalStyle = 'iso_8601';
    SET extra_float_digits = 3; SET bytea_output = 'hex'; SET standard_conforming_strings = on";

#[derive(Clone)]
struct Server {
    config: Config,
    identity: String,
    ssl: bool,
    root_certificates: Option<PathBuf>,
    search_path: Option<String>,
}

pub(super) fn configure(
    mut address: Address,
    fields: &Fields<'_>,
    _: Use,
) -> Result<Arc<dyn Driver>> {
    let mut read = || {
        address.take_ssl(&["sslmode", "ssl"])?;
        let host = address
            .take(&["host"])
            .or(address.host.take())
            .unwrap_or_else(|| "localhost".to_owned());
        let port = address.port.unwrap_or(5432);
        let mut config = Config::new();
        config
            .host(&host)
            .port(port)
            .connect_timeout(address.take_connect_timeout()?);
        config.keepalives_idle(Duration::from_secs(60));
        config.application_name(
            address
                .take(&["application_name", "ApplicationName"])
                .as_deref()
                .unwrap_or("pagewake"),
        );
        address.username.as_ref().map(|name| config.user(name));
        address
            .password
            .as_ref()
            .map(|password| config.password(password));
        address.database.as_ref().map(|name| config.dbname(name));
        address
            .take(&["options"])
            .map(|options| config.options(options));
        let root_certificates = address.take(&["sslrootcert"]);
        let ssl = address.ssl || root_certificates.is_some();
        config.ssl_mode(if ssl {
            SslMode::Require
        } else {
            SslMode::Disable
        });
        let search_path = address.take(&["currentSchema"]);
        address.refuse_other_options(OPTIONS)?;
        let database = address
            .database
            .as_ref()
            .or(address.username.as_ref())
            .map_or("", String::as_str);
        let schema = search_path
            .as_ref()
            .map(|path| format!("?currentSchema={path}"))
            .unwrap_or_default();
        Ok(Server {
            config,
            identity: format!("postgresql://{host}:{port}/{database}{schema}"),
            ssl,
            root_certificates: root_certificates
                .filter(|path| path != "system")
                .map(|path| fields.directory().join(path)),
            search_path,
        })
    };
    Ok(Arc::new(
        read().map_err(|error: Error| error.within(fields.place()))?,
    ))
}

pub(super) struct Connection {
    pub client: Client,
    pub runtime: Runtime,
}

impl Connection {
    pub fn wait<T>(
        &self,
        request: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T> {
        self.runtime.block_on(request).map_err(explain)
    }

    pub fn run(&self, sql: &str) -> Result<()> {
        self.wait(self.client.batch_execute(sql))
    }
}

impl Server {
    fn tls(&self) -> Result<MakeRustlsConnect> {
        let certificates = match &self.root_certificates {
            Some(path) => CertificateDer::pem_file_iter(path)
                .and_then(Iterator::collect)
                .map_err(|error| {
                    Error::config(format!(
                        "cannot read sslrootcert {}: {error}",
                        path.display()
                    ))
                })?,
            None => rustls_native_certs::load_native_certs().certs,
        };
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(certificates);
        let builder =
            rustls::ClientConfig::builder_with_provider(Arc::new(crate::driver::tls_provider()));
        let builder = builder
            .with_safe_default_protocol_versions()
            .map_err(Error::config)?;
        Ok(MakeRustlsConnect::new(
            builder.with_root_certificates(roots).with_no_client_auth(),
        ))
    }

    fn open(&self) -> Result<Connection> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(Error::unavailable)?;
        let refused = |error| explain(error).blame_job();
        let client = if self.ssl {
            let (client, socket) = runtime
                .block_on(self.config.connect(self.tls()?))
                .map_err(refused)?;
            runtime.spawn(socket);
            client
        } else {
            let (client, socket) = runtime
                .block_on(self.config.connect(NoTls))
                .map_err(refused)?;
            runtime.spawn(socket);
            client
        };
        let connection = Connection { client, runtime };
        connection.run(SETTINGS)?;
        if let Some(path) = &self.search_path {
            connection.wait(
                connection
                    .client
                    .execute("SELECT set_config('search_path', $1, false)", &[path]),
            )?;
        }
        Ok(connection)
    }
}

impl Driver for Server {
    fn dialect(&self) -> &'static dyn Dialect {
        &Postgresql
    }

    fn identity(&self) -> String {
        self.identity.clone()
    }

    fn connect(&self) -> Result<Box<dyn Session>> {
        Ok(Box::new(PostgresqlSession {
            connection: Some(self.open()?),
            server: self.clone(),
        }))
    }
}

struct PostgresqlSession {
    server: Server,
    /// Closed when a query's rows are abandoned, which is quicker than reading them all.
    connection: Option<Connection>,
}

impl PostgresqlSession {
    fn connection(&mut self) -> Result<&Connection> {
        let open = self
            .connection
            .take()
            .map_or_else(|| self.server.open(), Ok)?;
        Ok(self.connection.insert(open))
    }
}

impl Session for PostgresqlSession {
    fn transact(&mut self, access: Access, work: Work<'_>) -> Result<()> {
        let connection = self.connection()?;
        connection.run(match access {
            Access::Read => "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
            Access::Write => "BEGIN",
        })?;
        let mut tx = PostgresqlTransaction::new(connection, true);
        let result = work(&mut tx);
        if tx.abandoned {
            self.connection = None;
        } else if result.is_ok() {
            return connection.run("COMMIT");
        } else {
            // If the connection is lost, the server has rolled back.
            connection.run("ROLLBACK").ok();
        }
        result
    }

    fn autocommit(&mut self, work: Work<'_>) -> Result<()> {
        let mut tx = PostgresqlTransaction::new(self.connection()?, false);
        let result = work(&mut tx);
        if tx.abandoned {
            self.connection = None;
        }
        result
    }

    fn is_alive(&mut self) -> bool {
        self.connection.as_ref().is_some_and(|connection| {
            connection
                .wait(connection.client.check_connection())
                .is_ok()
        })
    }
}
