//! The rival that also reads on demand: Litestream's VFS, in the `sqlite3` shell.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use pagewake_tests::network::Seaweed;

use crate::harness::run;

pub struct Litestream {
    extension: String,
    prefix: String,
}

impl Litestream {
    /// Copies `file` to the S3 server at `port`. `None` if Litestream is not installed.
    pub fn replicate(file: &Path, port: u16, prefix: &str) -> Result<Option<Self>> {
        let (Ok(program), Ok(extension)) =
            (std::env::var("LITESTREAM"), std::env::var("LITESTREAM_VFS"))
        else {
            return Ok(None);
        };
        let this = Self {
            extension,
            prefix: format!("{prefix}-litestream"),
        };
        let mut command = with_credentials(&program);
        run(command
            .args(["replicate", "-once"])
            .arg(file)
            .arg(this.url(port)))?;
        Ok(Some(this))
    }

    /// A shell that has the copy open.
    pub fn shell(&self, port: u16, directory: &Path) -> Command {
        let mut command = with_credentials("sqlite3");
        command.env("LITESTREAM_REPLICA_URL", self.url(port));
        command.env("LITESTREAM_LOG_LEVEL", "error");
        command.args(["-bail", "-cmd", &format!(".load '{}'", self.extension)]);
        command.args(["-cmd", ".open file:orders.db?vfs=litestream"]);
        command.current_dir(directory);
        command
    }

    fn url(&self, port: u16) -> String {
        let (bucket, prefix) = (Seaweed::BUCKET, &self.prefix);
        format!("s3://{bucket}/{prefix}?endpoint=http://127.0.0.1:{port}&region=us-east-1")
    }
}

fn with_credentials(program: &str) -> Command {
    let mut command = Command::new(program);
    // Litestream does not start with this set, and the server speaks plain HTTP.
    command.env_remove("AWS_CA_BUNDLE");
    command.envs([
        ("AWS_ACCESS_KEY_ID", Seaweed::KEY),
        ("AWS_SECRET_ACCESS_KEY", Seaweed::SECRET),
        ("AWS_REGION", "us-east-1"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ]);
    command
}
