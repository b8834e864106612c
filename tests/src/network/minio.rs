//! MinIO, as an S3 server.

use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use super::daemon::{Daemon, installed};
use super::ports::unused_port;
use super::seaweed::{Seaweed, signed_put, takes_a_log};

/// A running server with the same bucket and key as [`Seaweed`], so that their URLs are alike.
pub struct Minio {
    daemon: Daemon,
    /// Where it speaks S3 over HTTP.
    pub port: u16,
    _directory: TempDir,
}

impl Minio {
    /// Returns once the bucket takes objects.
    pub fn start() -> Self {
        let (directory, port) = (TempDir::new().unwrap(), unused_port());
        let mut command = Command::new(installed("minio-server-2025.01.20.14.49.07", "minio"));
        command
            .current_dir(&directory)
            .args(["server", "data", "--certs-dir=certs"])
            .arg(format!("--address=127.0.0.1:{port}"))
            .env("MINIO_ROOT_USER", Seaweed::KEY)
            .env("MINIO_ROOT_PASSWORD", Seaweed::SECRET)
            .envs([("MINIO_BROWSER", "off"), ("MINIO_UPDATE", "off")]);
        let daemon = Daemon::start(command, directory.path().join("output"));
        daemon.wait_until(|| signed_put(port, &format!("/{}", Seaweed::BUCKET), ""));
        daemon.wait_until(|| takes_a_log(port));
        Self {
            daemon,
            port,
            _directory: directory,
        }
    }

    /// The URL of a log, with endpoint and credentials.
    pub fn url(&self, prefix: &str) -> String {
        Seaweed::url_at(self.port, prefix)
    }

    /// Limits the bucket. MinIO counts its use only now and then, but at once refuses any object
    /// that is larger than the whole quota.
    pub fn set_quota(&self, bytes: Option<u64>) {
        let path = format!(
            "/minio/admin/v3/set-bucket-quota?bucket={}",
            Seaweed::BUCKET
        );
        let quota = json!({ "quota": bytes.unwrap_or(0), "quotatype": "hard" }).to_string();
        (self.daemon).wait_until(|| signed_put(self.port, &path, &quota));
    }

    /// Sends a signal, such as `STOP` or `CONT`, to the server.
    pub fn signal(&self, name: &str) {
        self.daemon.signal(name);
    }

    /// Kills the server with SIGKILL.
    pub fn kill(&mut self) {
        self.daemon.kill();
    }

    /// Starts it again, on the same port and the data that it had.
    pub fn restart(&mut self) {
        self.daemon.restart();
        self.daemon.wait_until(|| takes_a_log(self.port));
    }
}
