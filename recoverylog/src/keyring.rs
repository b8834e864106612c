//! The data key of an encrypted log, and the user's key that wraps it.
//!
//! The wrapped key is the object `keys/STORE` beside the log. A node that creates a store writes
//! the object for the identity that it has drawn, and then the first slot. So the fence also
//! decides between data keys, and an object whose slot never landed means nothing.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use pagewake_proto::FORMAT_VERSION;
use parking_lot::Mutex;

use crate::cipher::Cipher;
use crate::error::{KeyFault, LogError, Result, causes, check_format, is_out_of_space};
use crate::ids::StoreId;
use crate::runtime::call;

const KEYS: &str = "keys";

/// What slots and snapshots are encrypted with. It never changes for a store.
#[derive(Clone)]
pub struct DataKey {
    bytes: [u8; 32],
    cipher: Arc<Cipher>,
}

impl DataKey {
    fn new(bytes: [u8; 32]) -> Self {
        let cipher = Arc::new(Cipher::new(&bytes));
        Self { bytes, cipher }
    }

    pub fn generate() -> Self {
        Self::new(Cipher::generate_key())
    }

    pub fn wrap(&self, store: StoreId, user: &Cipher) -> Vec<u8> {
        let mut body = [&[FORMAT_VERSION][..], &self.bytes].concat();
        user.encrypt(path(store).as_ref().as_bytes(), &mut body, 1);
        [&crc32fast::hash(&body).to_le_bytes()[..], &body].concat()
    }

    /// The checksum tells damage from a wrong key.
    pub fn from_wrapped(wrapped: &[u8], store: StoreId, user: &Cipher) -> Result<Self> {
        let checked = (wrapped.split_first_chunk())
            .filter(|(checksum, body)| u32::from_le_bytes(**checksum) == crc32fast::hash(body));
        let Some((_, [version, encrypted @ ..])) = checked else {
            return Err(KeyFault::Damaged(store).into());
        };
        check_format(*version, "the store's wrapped key")?;
        let bytes = user.decrypt(path(store).as_ref().as_bytes(), encrypted);
        let bytes = bytes.ok_or(KeyFault::Wrong)?.try_into();
        Ok(Self::new(bytes.map_err(|_| KeyFault::Damaged(store))?))
    }
}

/// Finds the data key of one log, or supplies one if the log is empty.
pub struct Keyring {
    user: Cipher,
    objects: Arc<dyn ObjectStore>,
    /// The data key if this node is the one that creates the store.
    proposal: DataKey,
    /// The identities under which the proposal has been stored.
    proposed: Mutex<Vec<StoreId>>,
    fetched: Mutex<Option<Vec<(StoreId, Bytes)>>>,
    unlocked: OnceLock<(StoreId, DataKey)>,
}

impl Keyring {
    pub(crate) fn new(user: &[u8; 32], objects: Arc<dyn ObjectStore>, proposal: DataKey) -> Self {
        Self {
            user: Cipher::new(user),
            objects,
            proposal,
            proposed: Mutex::default(),
            fetched: Mutex::default(),
            unlocked: OnceLock::new(),
        }
    }

    /// While the log is empty this is a proposal, which another node's first slot can overrule.
    pub fn data_key(&self) -> &DataKey {
        (self.unlocked.get()).map_or(&self.proposal, |(_, key)| key)
    }

    pub(crate) fn cipher(&self) -> &Arc<Cipher> {
        &self.data_key().cipher
    }

    /// The store whose data key has been unwrapped.
    pub(crate) fn store(&self) -> Option<StoreId> {
        self.unlocked.get().map(|(store, _)| *store)
    }

    /// Fetches the wrapped keys, which can be done while the first slot is being read.
    pub fn prefetch(&self) {
        let mut fetched = self.fetched.lock();
        if self.store().is_none() {
            // Whoever needs them asks again, and reports the error.
            *fetched = fetch_all(&self.objects).ok();
        }
    }

    /// The stores that have a wrapped key here. There are several only after a race or a crash
    /// during creation.
    pub(crate) fn candidates(&self) -> Result<Vec<StoreId>> {
        let mut fetched = self.fetched.lock();
        let all = match fetched.take().filter(|all| !all.is_empty()) {
            Some(all) => all,
            None => fetch_all(&self.objects)?,
        };
        Ok(fetched.insert(all).iter().map(|(id, _)| *id).collect())
    }

    /// Unwraps the data key of `store`, which the log has shown to be its own.
    pub(crate) fn unlock(&self, store: StoreId) -> Result<&Cipher> {
        if self.store().is_none() {
            let fetched = self.fetched.lock().clone().unwrap_or_default();
            let wrapped = match fetched.into_iter().find(|(id, _)| *id == store) {
                Some((_, wrapped)) => Some(wrapped),
                None => call(fetch(self.objects.clone(), store))?,
            };
            let wrapped = wrapped.ok_or(KeyFault::Lost(store))?;
            self.settle(store, DataKey::from_wrapped(&wrapped, store, &self.user)?);
        }
        match self.store() {
            Some(expected) if expected != store => Err(LogError::Foreign {
                expected,
                found: store,
            }),
            _ => Ok(self.cipher()),
        }
    }

    /// Stores the proposal, before the first slot of `store` is offered.
    pub(crate) fn propose(&self, store: StoreId) -> Result<()> {
        self.proposed.lock().push(store);
        self.put(store, self.data_key().wrap(store, &self.user))
    }

    /// The log has taken the first slot of a proposed store.
    pub(crate) fn accept_proposal(&self, store: StoreId) {
        self.settle(store, self.proposal.clone());
    }

    fn settle(&self, store: StoreId, key: DataKey) {
        self.unlocked.get_or_init(|| (store, key));
        let proposed = std::mem::take(&mut *self.proposed.lock());
        for beaten in proposed.into_iter().filter(|id| *id != store) {
            // One that stays only makes a later opening ask the log which key is right.
            let _ = self.delete(beaten);
        }
    }

    /// Wraps the data key with another user's key, in one atomic write.
    pub fn rewrap(&self, user: &[u8; 32]) -> Result<()> {
        let (store, key) = self.unlocked.get().ok_or(KeyFault::NotEncrypted)?;
        for (other, wrapped) in fetch_all(&self.objects)? {
            // A beaten proposal may hold the same data key, and the old key would still open it.
            let unwrapped = DataKey::from_wrapped(&wrapped, other, &self.user);
            if other != *store && unwrapped.is_ok_and(|found| found.bytes == key.bytes) {
                self.delete(other)?;
            }
        }
        self.put(*store, key.wrap(*store, &Cipher::new(user)))
    }

    fn put(&self, store: StoreId, wrapped: Vec<u8>) -> Result<()> {
        let objects = self.objects.clone();
        let put = async move { objects.put(&path(store), wrapped.into()).await };
        call(async { put.await.map(drop).map_err(explain) })
    }

    fn delete(&self, store: StoreId) -> Result<()> {
        let objects = self.objects.clone();
        call(async move { objects.delete(&path(store)).await.map_err(explain) })
    }
}

fn path(store: StoreId) -> Path {
    format!("{KEYS}/{store}").into()
}

pub(crate) fn fetch_all(objects: &Arc<dyn ObjectStore>) -> Result<Vec<(StoreId, Bytes)>> {
    let objects = objects.clone();
    call(async move {
        let listed = objects.list(Some(&KEYS.into())).try_collect::<Vec<_>>();
        let mut all = Vec::new();
        for object in listed.await.map_err(explain)? {
            let name = object.location.filename().unwrap_or_default();
            if let Ok(store) = u128::from_str_radix(name, 16).map(StoreId) {
                let wrapped = fetch(objects.clone(), store).await?;
                all.extend(wrapped.map(|wrapped| (store, wrapped)));
            }
        }
        Ok(all)
    })
}

async fn fetch(objects: Arc<dyn ObjectStore>, store: StoreId) -> Result<Option<Bytes>> {
    let get = async || objects.get(&path(store)).await?.bytes().await;
    let found = match get().await {
        // On NATS, a read fails if the object is replaced under it.
        Err(_) => get().await,
        found => found,
    };
    match found {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        found => found.map(Some).map_err(explain),
    }
}

fn explain(error: object_store::Error) -> LogError {
    use object_store::Error::{PermissionDenied, Unauthenticated};
    if let Some(ours) = causes(&error).find_map(|cause| cause.downcast_ref::<LogError>()) {
        return ours.clone();
    }
    let is_full = causes(&error).any(|cause| cause.downcast_ref().is_some_and(is_out_of_space));
    let kind = match error {
        PermissionDenied { .. } | Unauthenticated { .. } => LogError::Refused,
        _ if is_full => LogError::Full,
        _ => LogError::Unavailable,
    };
    kind(format!("cannot reach the store's wrapped key: {error}").into())
}
