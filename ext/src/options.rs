//! The parameters of a database's URI.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use bytesize::ByteSize;
use pagewake_client::NOT_SETTINGS;
use pagewake_client::protocol::Settings;
use pagewake_vfs::{OpenRequest, Result, VfsError};

const MAX_SHOWN_NAME_BYTES: usize = 32;
const KEY_VARIABLE: &str = "PAGEWAKE_KEY";
/// More than any key file has.
const MAX_KEY_BYTES: u64 = 2048;

fn refusal(message: impl ToString) -> VfsError {
    VfsError::CannotOpen(message.to_string())
}

/// The settings for the store in `directory`.
pub fn parse(directory: &Path, request: &OpenRequest<'_>) -> Result<Settings> {
    let here = match std::env::current_dir() {
        Err(cause) if directory.is_relative() => {
            return Err(refusal(format_args!(
                "cannot find the working directory: {cause}"
            )));
        }
        here => here.unwrap_or_default(),
    };
    let mut settings = Settings {
        directory: here.join(directory).into(),
        working_directory: here.into(),
        key: std::env::var_os(KEY_VARIABLE).map(OsStringExt::into_vec),
        read_only: request.read_only,
        create: request.create,
        ..Settings::default()
    };
    for (index, (name, value)) in request.parameters.iter().enumerate() {
        let mut earlier = request.parameters[..index].iter();
        if !name.starts_with('_') && earlier.any(|(earlier, _)| earlier == name) {
            return Err(refusal(format_args!("the URI gives {name} twice")));
        }
        // An `&` in a password makes the rest of the log's URL look like parameters.
        let mut rest = request.parameters[index..].iter();
        let may_be_secret = rest.any(|(name, value)| name.contains('@') || value.contains('@'));
        set(&mut settings, name, value, may_be_secret)?;
    }
    settings.read_only |= settings.at.is_some();
    let for_writers = [
        ("standby", settings.standby),
        ("takeover", settings.takeover),
        ("lease", settings.lease.is_some()),
        ("retain", settings.retain.is_some()),
    ];
    match for_writers
        .iter()
        .find(|(_, is_given)| *is_given && settings.read_only)
    {
        Some((name, _)) => Err(refusal(format_args!(
            "{name} cannot be used with a read-only connection"
        ))),
        None => Ok(settings),
    }
}

fn set(settings: &mut Settings, name: &str, value: &str, may_be_secret: bool) -> Result<()> {
    let needs = |what: &str| refusal(format_args!("the URI parameter {name} must be {what}"));
    let time = || humantime::parse_duration(value).map_err(|_| needs("a time such as 2s"));
    let flag = || match value.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(needs("1 or 0")),
    };
    match name {
        "log" => settings.log = Some(value.into()),
        "snapshots" => settings.snapshots = Some(value.into()),
        "takeover" => settings.takeover = flag()?,
        "standby" => settings.standby = flag()?,
        "at" => settings.at = Some(value.into()),
        "key_file" => settings.key = Some(read_key(value)?),
        "linger" => settings.linger = Some(time()?),
        "cache_bytes" => {
            let size = value.parse().map_err(|_| needs("a size such as 64MiB"))?;
            settings.cache_bytes = Some(ByteSize::as_u64(&size));
        }
        "lease" => settings.lease = Some(time()?),
        "retain" => settings.retain = Some(time()?),
        "commit_timeout" => settings.commit_timeout = Some(time()?),
        "nolock" | "immutable" if flag()? => {
            return Err(needs("0: a store tells transactions apart by their locks"));
        }
        "nolock" | "immutable" => {}
        // Drivers start their own with an underscore.
        _ if name.starts_with('_') || NOT_SETTINGS.contains(&name) => {}
        // Ignoring a mistyped `log` would quietly keep the log on this machine's disk.
        _ => return Err(unknown(name, may_be_secret)),
    }
    Ok(())
}

fn read_key(path: &str) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_KEY_BYTES).read_to_end(&mut text));
    // The name is left out, since it may be the key itself.
    read.map_err(|cause| {
        refusal(format_args!(
            "cannot read the file named by key_file: {cause}"
        ))
    })?;
    Ok(text)
}

fn unknown(name: &str, may_be_secret: bool) -> VfsError {
    let is_word = name.len() <= MAX_SHOWN_NAME_BYTES
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let is_shown = is_word && !may_be_secret;
    let shown = if is_shown { name } else { "…" };
    refusal(format_args!(
        "unknown URI parameter \"{shown}\": there are log, snapshots, key_file, mode, at, \
         standby, takeover, cache_bytes, lease, retain, commit_timeout and linger. \
         Inside a log's URL, write & as %26"
    ))
}
