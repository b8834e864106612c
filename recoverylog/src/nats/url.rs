//! `nats://` URLs, and the credentials and certificates that go with them.

use std::fmt;
use std::path::PathBuf;

use async_nats::{ConnectOptions, ServerAddr};
use url::Url;

use crate::error::{LogError, Result};
use crate::network::{Login, UrlOptions, UrlParts, bad_url, plain_http_url, variable};

const DEFAULT_PORT: u16 = 4222;
const MAX_NAME_BYTES: usize = 200;
const OPTIONS: &[&str] = &[
    "creds", "nkey", "tls", "ca", "cert", "key", "domain", "monitor", "sync",
];

#[derive(Clone)]
pub struct NatsUrl {
    login: Option<Login>,
    /// Each is `HOST:PORT`.
    servers: Vec<String>,
    pub name: String,
    options: UrlOptions,
}

impl NatsUrl {
    /// Parses what follows `nats://`.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        // Other NATS tools repeat the scheme before each server.
        let text = text.replace(", ", ",").replace(",nats://", ",");
        let mut parts = UrlParts::parse(&text, OPTIONS)?;
        let servers = parts.hosts.split(',').map(server).collect::<Option<_>>();
        let servers = servers.ok_or_else(|| bad_url("name each NATS server as HOST:PORT"))?;
        let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        if !(1..=MAX_NAME_BYTES).contains(&parts.path.len()) || !parts.path.chars().all(allowed) {
            return Err(bad_url(format!(
                "end it with the log's name, as in nats://HOST:PORT/orders: up to {MAX_NAME_BYTES} letters, digits, - and _"
            )));
        }
        for (&name, value) in &mut parts.options.0 {
            match name {
                "tls" if value != "true" && value != "false" => {
                    return Err(bad_url("the option tls is true or false"));
                }
                "sync" if value != "always" && value != "unchecked" => {
                    return Err(bad_url("the option sync is always or unchecked"));
                }
                "domain"
                    if value.contains(['.', '*', '>']) || value.contains(char::is_whitespace) =>
                {
                    return Err(bad_url("a JetStream domain has no dot, space, * or >"));
                }
                "monitor" => drop(parse_monitors(value)?),
                "creds" | "nkey" | "ca" | "cert" | "key" => {
                    // The URL is remembered, and may next be used from another directory.
                    let path = PathBuf::from(&value);
                    let path =
                        std::path::absolute(&path).map_err(LogError::io("resolve", &path))?;
                    *value = path.display().to_string();
                }
                _ => {}
            }
        }
        Ok(Self {
            login: parts.login,
            servers,
            name: parts.path.into(),
            options: parts.options,
        })
    }

    pub(super) fn servers(&self) -> String {
        self.servers.join(",")
    }

    pub(super) fn unavailable(&self, cause: impl fmt::Display) -> LogError {
        LogError::unavailable(format!("NATS at {}: {cause}", self.servers()))
    }

    pub(super) fn refused(&self, cause: impl fmt::Display) -> LogError {
        LogError::refused(format!("NATS at {}: {cause}", self.servers()))
    }

    pub(super) fn addresses(&self) -> Result<Vec<ServerAddr>> {
        let addresses = self.servers.iter().map(|server| server.parse());
        addresses.collect::<Result<_, _>>().map_err(bad_url)
    }

    pub(super) fn domain(&self) -> Option<&str> {
        self.options.get("domain")
    }

    pub(super) fn monitors(&self) -> Result<Vec<Url>> {
        (self.options.get("monitor")).map_or(Ok(Vec::new()), parse_monitors)
    }

    /// Whether the servers must be shown to sync before they acknowledge.
    pub(super) fn requires_sync(&self) -> Result<bool> {
        let chosen = self.options.get("sync").map(String::from);
        match chosen.or_else(|| variable("NATS_SYNC")).as_deref() {
            None | Some("always") => Ok(true),
            Some("unchecked") => Ok(false),
            Some(_) => Err(LogError::refused("NATS_SYNC is always or unchecked")),
        }
    }

    pub(super) fn authority(&self) -> Result<Option<PathBuf>> {
        self.file("ca", "NATS_CA")
    }

    /// Reads the files afresh, so that each new connection uses the latest credentials.
    pub(super) async fn connect_options(&self) -> Result<ConnectOptions> {
        let mut options = self.credentials().await?;
        if let Some(ca) = self.authority()? {
            options = options.add_root_certificates(ca);
        }
        let certificate = self.file("cert", "NATS_CERT")?;
        match (certificate, self.file("key", "NATS_KEY")?) {
            (Some(cert), Some(key)) => options = options.add_client_certificate(cert, key),
            (None, None) => {}
            _ => {
                return Err(LogError::refused(
                    "a client certificate for NATS needs both cert and key",
                ));
            }
        }
        Ok(options.require_tls(self.options.get("tls") == Some("true")))
    }

    async fn credentials(&self) -> Result<ConnectOptions> {
        let mut options = ConnectOptions::new();
        // A server prefers a key to a password, so a key in the environment must not be sent at all
        // if the URL says who the user is.
        let in_url = |option| self.options.get(option).is_some();
        let url_names_user = self.login.is_some() || in_url("creds") || in_url("nkey");
        let key_file = |option, variable_name| match url_names_user && !in_url(option) {
            true => Ok(None),
            false => self.file(option, variable_name),
        };
        if let Some(path) = key_file("creds", "NATS_CREDS")? {
            options = (options.credentials_file(&path).await).map_err(|_| {
                LogError::refused(format!("{} is not a NATS credentials file", path.display()))
            })?;
        }
        if let Some(path) = key_file("nkey", "NATS_NKEY")? {
            let seed = std::fs::read_to_string(&path).map_err(LogError::io("read", &path))?;
            options = options.nkey(seed.trim_start_matches('\u{feff}').trim().into());
        }
        let login = self.login.clone().or_else(|| {
            Some(Login {
                user: variable("NATS_USER").or_else(|| variable("NATS_TOKEN"))?,
                password: variable("NATS_USER").and(variable("NATS_PASSWORD")),
            })
        });
        Ok(match login {
            Some(Login { user, password }) => match password {
                Some(password) => options.user_and_password(user, password),
                None => options.token(user),
            },
            None => options,
        })
    }

    /// The file that the URL names, or else the environment.
    fn file(&self, option: &str, variable_name: &str) -> Result<Option<PathBuf>> {
        let named = self.options.get(option).map(String::from);
        let Some(path) = named.or_else(|| variable(variable_name)) else {
            return Ok(None);
        };
        match std::fs::File::open(&path) {
            Ok(_) => Ok(Some(path.into())),
            // The path is left out, because people sometimes put the secret itself in its place.
            Err(cause) => Err(LogError::refused(format!(
                "cannot read the file named by the option {option} or by {variable_name}: {cause}"
            ))),
        }
    }
}

fn parse_monitors(list: &str) -> Result<Vec<Url>> {
    (list.split(',').map(plain_http_url).collect::<Option<_>>())
        .ok_or_else(|| bad_url("the option monitor is http://HOST:PORT[,http://HOST:PORT…]"))
}

fn server(text: &str) -> Option<String> {
    let url = Url::parse(&format!("nats://{text}")).ok()?;
    let host = url.host_str().filter(|_| url.fragment().is_none())?;
    Some(format!("{host}:{}", url.port().unwrap_or(DEFAULT_PORT)))
}

impl fmt::Display for NatsUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "nats://{}/{}{}", self.servers(), self.name, self.options)
    }
}
