//! The objects below a log's prefix: `log/SLOT`, `horizon`, `lease` and, briefly, `probe/…`.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion};
use pagewake_proto::FORMAT_VERSION;
use serde::Deserialize;
use serde_json::json;

use super::S3Url;
use super::errors::{explain, is_absent};
use crate::{Environment, LogError, Machine, Result, Slot};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const SLOTS: &str = "log";
const HORIZON: &str = "horizon";

pub struct Bucket {
    pub url: S3Url,
    objects: Arc<dyn ObjectStore>,
}

#[derive(Deserialize)]
struct Horizon {
    version: u8,
    first_slot: u64,
}

pub fn slot_path(slot: Slot) -> Path {
    format!("{SLOTS}/{:020}", slot.0).into()
}

impl Bucket {
    pub fn new(url: &S3Url) -> Result<Self> {
        // A create that the client repeated by itself would be taken for another writer's.
        let never = RetryConfig {
            max_retries: 0,
            ..RetryConfig::default()
        };
        Ok(Self {
            url: url.clone(),
            objects: url.client(REQUEST_TIMEOUT, never)?,
        })
    }

    pub async fn get(&self, path: &Path) -> Result<Option<Bytes>> {
        Ok(self.get_versioned(path).await?.map(|(bytes, _)| bytes))
    }

    async fn get_versioned(&self, path: &Path) -> Result<Option<(Bytes, UpdateVersion)>> {
        let found = async {
            let found = self.objects.get(path).await?;
            let version = UpdateVersion {
                e_tag: found.meta.e_tag.clone(),
                version: None,
            };
            Ok((found.bytes().await?, version))
        };
        match found.await {
            Ok(found) => Ok(Some(found)),
            Err(error) if is_absent(&error) => Ok(None),
            Err(error) => Err(explain(&self.url, &error)),
        }
    }

    /// Says whether the condition in `mode` held.
    pub async fn put(&self, path: &Path, bytes: Bytes, mode: PutMode) -> Result<bool> {
        match self.objects.put_opts(path, bytes.into(), mode.into()).await {
            Ok(_) => Ok(true),
            Err(Error::AlreadyExists { .. } | Error::Precondition { .. }) => Ok(false),
            Err(error) => Err(explain(&self.url, &error)),
        }
    }

    pub async fn delete(&self, paths: Vec<Path>) -> Result<()> {
        let paths = futures::stream::iter(paths).map(Ok).boxed();
        let deleted = self.objects.delete_stream(paths).try_collect::<Vec<_>>();
        deleted
            .await
            .map(drop)
            .map_err(|error| explain(&self.url, &error))
    }

    /// The slots from `from` on, in order, with their sizes. Pages are fetched as they are needed.
    pub fn slots(&self, from: Slot) -> BoxStream<'_, Result<(Slot, u64)>> {
        let before = slot_path(Slot(from.0.saturating_sub(1)));
        self.objects
            .list_with_offset(Some(&SLOTS.into()), &before)
            .map_err(|error| explain(&self.url, &error))
            .try_filter_map(|found| {
                let number = found.location.filename().and_then(|name| name.parse().ok());
                let slot = number
                    .map(Slot)
                    .filter(|&slot| slot_path(slot) == found.location);
                futures::future::ok(slot.map(|slot| (slot, found.size)))
            })
            .boxed()
    }

    /// The first slot that has not been given up.
    pub async fn horizon(&self) -> Result<Slot> {
        Ok(self.versioned_horizon().await?.0)
    }

    /// With the condition under which it may be replaced.
    async fn versioned_horizon(&self) -> Result<(Slot, PutMode)> {
        let Some((bytes, version)) = self.get_versioned(&HORIZON.into()).await? else {
            return Ok((Slot::FIRST, PutMode::Create));
        };
        let horizon: Horizon =
            serde_json::from_slice(&bytes).map_err(|cause| LogError::Damaged {
                place: format!("the object {HORIZON} of {}", self.url),
                what: cause.to_string(),
            })?;
        if horizon.version > FORMAT_VERSION {
            return Err(LogError::NewerFormat {
                what: "the log".into(),
                found: horizon.version,
            });
        }
        Ok((Slot(horizon.first_slot), PutMode::Update(version)))
    }

    /// Moves the horizon up to `slot`, and never back, whoever else is moving it.
    pub async fn raise_horizon(&self, slot: Slot) -> Result<()> {
        let (current, unchanged) = self.versioned_horizon().await?;
        let bytes = json!({ "version": FORMAT_VERSION, "first_slot": slot.0 }).to_string();
        if current >= slot || self.put(&HORIZON.into(), bytes.into(), unchanged).await? {
            return Ok(());
        }
        Err(LogError::Unavailable(format!(
            "another node is trimming {}",
            self.url
        )))
    }

    /// Refuses a server that accepts the two conditions without enforcing them.
    pub async fn probe(&self) -> Result<()> {
        let path = Path::from(format!("probe/{:016x}", Machine.random()));
        let other_version = UpdateVersion {
            e_tag: Some(format!("\"{:032}\"", 0)),
            version: None,
        };
        self.put(&path, "first".into(), PutMode::Create).await?;
        let overwritten = self.put(&path, "second".into(), PutMode::Create).await?
            || self
                .put(&path, "third".into(), PutMode::Update(other_version))
                .await?;
        self.delete(vec![path]).await?;
        if overwritten {
            return Err(LogError::Refused(format!(
                "cannot keep a log in {}: the server ignores conditional writes (If-None-Match, If-Match), so it could not fence a writer",
                self.url
            )));
        }
        Ok(())
    }
}
