//! `s3://` URLs.

use std::fmt;

use object_store::path::Path;
use url::Url;

use crate::error::Result;
use crate::network::{Login, UrlOptions, UrlParts, bad_url, plain_http_url};

#[derive(Clone)]
pub struct S3Url {
    /// The access key and its secret.
    pub(super) keys: Option<(String, String)>,
    pub(super) bucket: String,
    pub(super) prefix: Path,
    pub(super) options: UrlOptions,
}

impl S3Url {
    /// Parses what follows `s3://`.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let parts = UrlParts::parse(text, &["endpoint", "region"])?;
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if parts.hosts.is_empty() || !parts.hosts.chars().all(allowed) {
            return Err(bad_url(
                "start it with the bucket's name, as in s3://BUCKET/PREFIX",
            ));
        }
        let keys: Option<Result<_>> = parts.login.map(|Login { user, password }| {
            let secret = password.ok_or_else(|| bad_url("give credentials as KEY:SECRET@"))?;
            Ok((user, secret))
        });
        if let Some(endpoint) = parts.options.get("endpoint") {
            parse_endpoint(endpoint)?;
        }
        Ok(Self {
            keys: keys.transpose()?,
            bucket: parts.hosts.into(),
            prefix: Path::parse(parts.path)
                .map_err(|_| bad_url("the prefix has an empty name, a . or a .. in it"))?,
            options: parts.options,
        })
    }
}

pub(super) fn parse_endpoint(text: &str) -> Result<Url> {
    plain_http_url(text)
        .ok_or_else(|| bad_url("an S3 endpoint is http://HOST:PORT or https://HOST:PORT"))
}

impl fmt::Display for S3Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // White space at the very end would be dropped when this is parsed again.
        let is_exposed = self.prefix.as_ref().ends_with(char::is_whitespace);
        let end = if is_exposed && self.options.0.is_empty() {
            "/"
        } else {
            ""
        };
        write!(
            f,
            "s3://{}/{}{end}{}",
            self.bucket, self.prefix, self.options
        )
    }
}
