//! A store's settings, to and from the form in which they pass between processes.

use std::path::Path;

use pagewake_client::protocol::Settings;
use pagewake_recoverylog::Location;

use crate::cache::Cache;
use crate::config::Config;
use crate::directory::Directory;
use crate::error::Result;
use crate::key::{Key, KeyChoice};

pub fn of(config: &Config) -> Result<Settings> {
    Ok(Settings {
        directory: Directory::new(&config.directory)?.path.into(),
        working_directory: std::env::current_dir().unwrap_or_default().into(),
        log: config.log.clone(),
        snapshots: config.snapshots.clone(),
        key: config.key.resolve()?.map(|key| key.reveal().into()),
        create: config.create,
        takeover: config.takeover,
        lease: config.lease,
        retain: config.retain,
        commit_timeout: Some(config.commit_timeout),
        is_supervised: true,
        ..Settings::default()
    })
}

/// Makes `config` open the store as a client with these settings would have it.
pub fn apply(settings: &Settings, config: &mut Config) -> Result<()> {
    config.directory = settings.directory.clone().into();
    config.log = absolute_url(settings, &settings.log)?;
    config.snapshots = absolute_url(settings, &settings.snapshots)?;
    config.key = key(settings);
    (config.create, config.takeover) = (settings.create, settings.takeover);
    (config.lease, config.retain) = (settings.lease, settings.retain);
    config.commit_timeout = settings.commit_timeout();
    config.succeeds = settings.succeeds;
    if let Some(bytes) = settings.cache_bytes {
        config.cache = Some(Cache::new(bytes.try_into().unwrap_or(usize::MAX)));
    }
    Ok(())
}

/// The client's key. This process's environment has no say in it.
pub fn key(settings: &Settings) -> KeyChoice {
    match &settings.key {
        Some(text) => KeyChoice::Given(Key::parse(text, "key_file or PAGEWAKE_KEY")),
        None => KeyChoice::Unencrypted,
    }
}

/// A client's URL, in a form that does not depend on the working directory.
pub fn absolute_url(settings: &Settings, url: &Option<String>) -> Result<Option<String>> {
    let is_relative = |path: &&str| {
        let host = path.split_once('/').map(|(host, _)| host);
        !path.is_empty()
            && host.is_none_or(|host| !["", "localhost"].contains(&&*host.to_lowercase()))
    };
    let path = url.as_deref().and_then(|url| url.strip_prefix("file://"));
    let Some(path) = path.filter(is_relative) else {
        return Ok(url.clone());
    };
    let base = Location::directory(Path::new(&settings.working_directory))?;
    Ok(Some(format!("{base}/{path}")))
}
