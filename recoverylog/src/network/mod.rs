//! What the network backends share: the shape of their URLs, and how they wait.

mod tip;
mod upload_rate;

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use backon::{ExponentialBuilder, Retryable};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

pub use self::tip::{KnownSlot, Tip, replaced_slot};
pub use self::upload_rate::UploadRate;
use crate::error::{LogError, Result};

/// A read stops once it holds this much.
pub const READ_BYTES: usize = 4 << 20;
/// The maximum number of requests that one read has in flight.
pub const READ_WINDOW: usize = 32;
/// Longer than a NATS election, which takes up to 9 s.
const RETRY_LIMIT: Duration = Duration::from_secs(20);

/// Repeats a call that is safe to repeat, until a leader change or a reconnection is over.
pub async fn with_retries<T, F: Future<Output = Result<T>>>(call: impl FnMut() -> F) -> Result<T> {
    retry_for(RETRY_LIMIT, call).await
}

/// The limit counts from the first failure, since a call may run long while it makes progress.
pub async fn retry_for<T, F: Future<Output = Result<T>>>(
    limit: Duration,
    call: impl FnMut() -> F,
) -> Result<T> {
    let mut first_failure = None;
    let pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(20))
        .with_max_delay(Duration::from_millis(500))
        .without_max_times();
    call.retry(pauses)
        .when(|error| {
            matches!(error, LogError::Unavailable(_))
                && first_failure.get_or_insert_with(Instant::now).elapsed() < limit
        })
        .await
}

/// `[USER[:PASSWORD]@]HOSTS[/PATH][?NAME=VALUE&…]`. The `url` crate cannot hold several hosts.
///
/// Any piece of a mistyped URL may be a piece of a password, so no error repeats one.
pub struct UrlParts<'a> {
    pub login: Option<Login>,
    pub hosts: &'a str,
    pub path: &'a str,
    pub options: UrlOptions,
}

#[derive(Clone)]
pub struct Login {
    pub user: String,
    pub password: Option<String>,
}

impl<'a> UrlParts<'a> {
    pub fn parse(text: &'a str, known_options: &[&'static str]) -> Result<Self> {
        let (login, rest) = match text.trim().rsplit_once('@') {
            Some((login, rest)) => (Some(Login::parse(login)?), rest),
            None => (None, text.trim()),
        };
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        Ok(Self {
            login,
            hosts,
            path: path.trim_end_matches('/'),
            options: UrlOptions::parse(query, known_options)?,
        })
    }
}

impl Login {
    fn parse(text: &str) -> Result<Self> {
        if text.contains(['/', '?']) {
            return Err(bad_url(
                "write / and ? in a password as %2F and %3F, and @ elsewhere as %40",
            ));
        }
        let (user, password) = match text.split_once(':') {
            Some((user, password)) => (user, Some(password)),
            None => (text, None),
        };
        if text.contains(&format!(",{user}:")) {
            return Err(bad_url("give the login once, before the first server"));
        }
        Ok(Self {
            user: decode(user)?,
            password: password.map(decode).transpose()?,
        })
    }
}

/// The settings after `?`, none of which is a secret.
#[derive(Clone)]
pub struct UrlOptions(pub BTreeMap<&'static str, String>);

impl UrlOptions {
    fn parse(query: &str, known: &[&'static str]) -> Result<Self> {
        let mut options = BTreeMap::new();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let Some(&name) = known.iter().find(|&&known| known == name) else {
                let known = known.join(", ");
                return Err(bad_url(format!("its options can only be {known}")));
            };
            if value.is_empty() {
                return Err(bad_url(format!("the option {name} needs a value")));
            }
            if options.insert(name, decode(value)?).is_some() {
                return Err(bad_url(format!("the option {name} is given twice")));
            }
        }
        Ok(Self(options))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }
}

impl fmt::Display for UrlOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const RESERVED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'&').add(b'@');
        for (index, (name, value)) in self.0.iter().enumerate() {
            let separator = if index == 0 { '?' } else { '&' };
            let value = utf8_percent_encode(value, RESERVED).to_string();
            // This would be taken for the start of another server.
            let value = value.replace(",nats://", "%2Cnats://");
            write!(f, "{separator}{name}={value}")?;
        }
        Ok(())
    }
}

fn decode(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded
        .map_err(|_| bad_url("write a literal % as %25"))?
        .into())
}

pub fn bad_url(remedy: impl fmt::Display) -> LogError {
    LogError::refused(format!("bad URL: {remedy}"))
}

/// An environment variable, unless it is unset or empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Both clients panic for want of a provider if the program links none, or two.
#[allow(deprecated, reason = "the other provider, aws-lc, is a long C build")]
pub fn choose_tls_provider() {
    // An error means that the program has made its own choice.
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// Parses an `http` or `https` URL that has no login and no query, and so holds no secret.
pub fn plain_http_url(text: &str) -> Option<url::Url> {
    url::Url::parse(text).ok().filter(|url| {
        ["http", "https"].contains(&url.scheme())
            && (url.username(), url.password(), url.query()) == ("", None, None)
    })
}
