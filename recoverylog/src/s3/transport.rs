//! The HTTP beneath the S3 client: time-outs that follow a request's size, and errors without secrets.

use std::time::Duration;

use async_trait::async_trait;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};

/// The slowest upload that is waited for.
const MIN_BYTES_PER_SECOND: usize = 128 << 10;

#[derive(Debug)]
pub struct Transport {
    /// How long the answer to a small request may take to start.
    pub timeout: Duration,
}

#[derive(Debug)]
struct Service {
    client: HttpClient,
    timeout: Duration,
}

impl HttpConnector for Transport {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Service {
            client: ReqwestConnector::default().connect(options)?,
            timeout: self.timeout,
        }))
    }
}

#[async_trait]
impl HttpService for Service {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let sending_seconds = request.body().content_length() / MIN_BYTES_PER_SECOND;
        let limit = self.timeout + Duration::from_secs(sending_seconds as u64);
        let response = tokio::time::timeout(limit, self.client.execute(request)).await;
        let response = response.map_err(|_| {
            let silence = std::io::Error::other(format!("no answer within {limit:?}"));
            HttpError::new(HttpErrorKind::Timeout, silence)
        })??;
        if response.status().is_success() {
            return Ok(response);
        }
        // Only the error's code is kept. The rest can repeat the request, session token included,
        // and the client copies it into its messages.
        let (head, body) = response.into_parts();
        let body = body.bytes().await?;
        let body = String::from_utf8_lossy(&body);
        let code = body.split_once("<Code>").map_or("", |(_, rest)| rest);
        let code: String = code
            .chars()
            .take_while(char::is_ascii_alphanumeric)
            .collect();
        Ok(HttpResponse::from_parts(head, code.into()))
    }
}
