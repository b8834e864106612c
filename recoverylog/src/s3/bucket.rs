//! The objects below a log's prefix: `log/SLOT`, `horizon`, `lease` and, briefly, `probe/…`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future};
use object_store::path::Path;
use object_store::{
    Error, GetOptions, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion,
};
use pagewake_proto::FORMAT_VERSION;
use serde::Deserialize;
use serde_json::json;

use super::errors::explain;
use super::transport::{Traffic, Transport};
use super::url::S3Url;
use crate::environment::{Environment, Machine};
use crate::error::{LogError, Result, check_format};
use crate::frame::SLOT_HEADER_BYTES;
use crate::ids::Slot;
use crate::network::retry_for;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const RECONNECTION: Duration = Duration::from_secs(1);
/// What S3 lists in one request.
const PAGE_SLOTS: usize = 1000;
const SLOTS: &str = "log";
const HORIZON: &str = "horizon";

pub struct Bucket {
    pub url: S3Url,
    pub traffic: Arc<Traffic>,
    objects: Arc<dyn ObjectStore>,
    /// Set once the server has listed keys out of order, as S3 Express does.
    is_unordered: AtomicBool,
}

/// Slots in order, with their sizes.
#[derive(Default)]
pub struct Listing {
    pub slots: Vec<(Slot, u64)>,
    /// Whether the log had no later slot.
    pub is_complete: bool,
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
        let traffic = Arc::<Traffic>::default();
        let transport = Transport {
            timeout: REQUEST_TIMEOUT,
            traffic: traffic.clone(),
        };
        Ok(Self {
            url: url.clone(),
            traffic,
            objects: url.client(transport, never)?,
            is_unordered: AtomicBool::new(false),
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
        self.unless_absent(found.await)
    }

    /// A slot's first bytes, and its length.
    pub async fn slot_header(&self, slot: Slot) -> Result<Option<(Bytes, u64)>> {
        let found = async {
            let options = GetOptions::new().with_range(Some(0..SLOT_HEADER_BYTES as u64));
            let found = self.objects.get_opts(&slot_path(slot), options).await?;
            let length = found.meta.size;
            Ok((found.bytes().await?, length))
        };
        self.unless_absent(found.await)
    }

    fn unless_absent<T>(&self, found: object_store::Result<T>) -> Result<Option<T>> {
        match found {
            Ok(found) => Ok(Some(found)),
            Err(Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(explain(&self.url, &error)),
        }
    }

    /// Says whether the condition in `mode` held.
    pub async fn put(&self, path: &Path, bytes: Bytes, mode: PutMode) -> Result<bool> {
        let is_create = mode == PutMode::Create;
        match self.objects.put_opts(path, bytes.into(), mode.into()).await {
            Ok(_) => Ok(true),
            Err(Error::AlreadyExists { .. }) if is_create => Ok(false),
            Err(Error::Precondition { .. }) => Ok(false),
            Err(error) => Err(explain(&self.url, &error)),
        }
    }

    pub async fn delete(&self, paths: Vec<Path>) -> Result<()> {
        let paths = futures::stream::iter(paths).map(Ok).boxed();
        let deleted = self.objects.delete_stream(paths);
        deleted
            .map_err(|error| explain(&self.url, &error))
            .try_for_each(|_| future::ok(()))
            .await
    }

    /// At least a page of the slots from `from` on, if there are that many.
    pub async fn list(&self, from: Slot) -> Result<Listing> {
        if !self.is_unordered.load(Ordering::Relaxed) {
            let before = slot_path(Slot(from.0.saturating_sub(1)));
            let listed = self.objects.list_with_offset(Some(&SLOTS.into()), &before);
            let mut slots: Vec<_> = self.slots_of(listed).take(PAGE_SLOTS).try_collect().await?;
            if slots.is_sorted() {
                let is_complete = slots.len() < PAGE_SLOTS;
                // A versioned bucket of SeaweedFS also lists the key that it was to start after.
                slots.retain(|(slot, _)| *slot >= from);
                if is_complete || !slots.is_empty() {
                    return Ok(Listing { slots, is_complete });
                }
            }
            self.is_unordered.store(true, Ordering::Relaxed);
        }
        // Neither a page nor an offset means anything to such a server.
        let mut slots: Vec<_> = self.all_slots().try_collect().await?;
        slots.retain(|(slot, _)| *slot >= from);
        slots.sort_unstable();
        Ok(Listing {
            slots,
            is_complete: true,
        })
    }

    /// Every slot with its size, in any order.
    pub fn all_slots(&self) -> BoxStream<'_, Result<(Slot, u64)>> {
        self.slots_of(self.objects.list(Some(&SLOTS.into())))
    }

    fn slots_of(
        &self,
        objects: BoxStream<'static, object_store::Result<object_store::ObjectMeta>>,
    ) -> BoxStream<'_, Result<(Slot, u64)>> {
        objects
            .map_err(|error| explain(&self.url, &error))
            .try_filter_map(|found| {
                let number = found.location.filename().and_then(|name| name.parse().ok());
                let slot = number
                    .map(Slot)
                    .filter(|&slot| slot_path(slot) == found.location);
                future::ok(slot.map(|slot| (slot, found.size)))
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
        let damaged =
            |cause| LogError::damaged(format!("the object {HORIZON} of {}", self.url), cause);
        let horizon: Horizon = serde_json::from_slice(&bytes).map_err(damaged)?;
        check_format(horizon.version, "the log")?;
        Ok((Slot(horizon.first_slot), PutMode::Update(version)))
    }

    /// Moves the horizon up to `slot`, and never back, whoever else is moving it.
    pub async fn raise_horizon(&self, slot: Slot) -> Result<()> {
        let (current, unchanged) = self.versioned_horizon().await?;
        let bytes = json!({ "version": FORMAT_VERSION, "first_slot": slot.0 }).to_string();
        if current >= slot || self.put(&HORIZON.into(), bytes.into(), unchanged).await? {
            return Ok(());
        }
        let race = format!("another node is trimming {}", self.url);
        Err(LogError::unavailable(race))
    }

    /// Refuses a server that does not enforce the two conditions, or turns down a write that meets
    /// one.
    pub async fn probe(&self) -> Result<()> {
        let path = Path::from(format!("probe/{:016x}", Machine.random()));
        let other_version = UpdateVersion {
            e_tag: Some(format!("\"{:032}\"", 0)),
            version: None,
        };
        let put = |text: &'static str, mode| self.put(&path, text.into(), mode);
        put("first", PutMode::Create).await?;
        // A server may drop the connection on which it has turned down a write, and so fail the
        // next request in every attempt at the whole.
        let third = || put("third", PutMode::Update(other_version.clone()));
        let overwritten =
            put("second", PutMode::Create).await? || retry_for(RECONNECTION, third).await?;
        let get = || retry_for(RECONNECTION, || self.get_versioned(&path));
        let is_replaced = match get().await? {
            // A write that reaches the server twice is turned down the second time.
            Some((_, version)) => {
                put("fourth", PutMode::Update(version)).await?
                    || get().await?.is_some_and(|(bytes, _)| bytes == "fourth")
            }
            None => false,
        };
        self.delete(vec![path]).await?;
        let fault = if overwritten {
            "ignores conditional writes (If-None-Match, If-Match), so it could not fence a writer"
        } else if !is_replaced {
            "turns down a write whose condition holds (If-None-Match, If-Match), so the log could not be trimmed; upgrade it, or use another"
        } else {
            return Ok(());
        };
        let message = format!("cannot keep a log in {}: the server {fault}", self.url);
        Err(LogError::refused(message))
    }
}
