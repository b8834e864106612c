//! The bytes around a manifest or a pin: a checksum, the format version, and encryption.

use pagewake_proto::FORMAT_VERSION;
use pagewake_recoverylog::{Cipher, check_format};
use prost::Message;

use crate::error::{Error, Result};

const CHECKSUM_BYTES: usize = 4;
const PLAIN: u8 = 0;
const ENCRYPTED: u8 = 1;

/// An encrypted message decodes only under the same `path`.
pub fn encode(path: &str, message: &impl Message, cipher: Option<&Cipher>) -> Vec<u8> {
    let mut bytes = vec![0; CHECKSUM_BYTES];
    bytes.extend([FORMAT_VERSION, cipher.map_or(PLAIN, |_| ENCRYPTED)]);
    let start = bytes.len();
    bytes.extend(message.encode_to_vec());
    if let Some(cipher) = cipher {
        cipher.encrypt(path.as_bytes(), &mut bytes, start);
    }
    let checksum = crc32fast::hash(&bytes[CHECKSUM_BYTES..]);
    bytes[..CHECKSUM_BYTES].copy_from_slice(&checksum.to_le_bytes());
    bytes
}

pub fn decode<M: Message + Default>(
    path: &str,
    bytes: &[u8],
    cipher: Option<&Cipher>,
) -> Result<M> {
    let damaged = |what: &str| Error::damaged(format!("{path} among the snapshots {what}"));
    let checked = bytes.split_first_chunk();
    let body =
        checked.filter(|(checksum, body)| u32::from_le_bytes(**checksum) == crc32fast::hash(body));
    let Some((_, [version, rest @ ..])) = body else {
        return Err(damaged("fails its checksum"));
    };
    check_format(*version, format!("{path} among the snapshots"))?;
    let decoded = match (version, rest, cipher) {
        (1, message, None) | (_, [PLAIN, message @ ..], None) => M::decode(message),
        (2.., [ENCRYPTED, encrypted @ ..], Some(cipher)) => {
            let plain = cipher.decrypt(path.as_bytes(), encrypted);
            M::decode(&*plain.ok_or_else(|| damaged("has been changed, or is another store's"))?)
        }
        (_, [ENCRYPTED, ..], None) => {
            return Err(Error::config(format!(
                "{path} among the snapshots is encrypted, and the store was opened without its key"
            )));
        }
        _ => return Err(damaged("is not encrypted as this store is")),
    };
    decoded.map_err(|_| damaged("cannot be decoded"))
}
