//! The bytes of a slot and of the records in it. `docs/format.md` has the layout.

use std::cell::RefCell;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use lz4_flex::block::{compress_into, get_maximum_output_size};
use pagewake_proto::record::Body;
use pagewake_proto::{FORMAT_VERSION, Record};
use prost::Message;

use crate::buffers;
use crate::chain::Chain;
use crate::cipher::Cipher;
use crate::error::Violation;
use crate::ids::{Slot, StoreId, WriterId};

pub const SLOT_HEADER_BYTES: usize = 38;
/// The largest record, before compression.
pub const MAX_RECORD_BYTES: usize = 1536 << 20;

const RECORD_HEADER_BYTES: usize = 8;
/// A record's position, writer and times.
const MAX_HEAD_BYTES: usize = 42;
const SHARED_BODIES_BYTES: usize = 32 << 10;
/// A smaller record shares a disk block with its neighbours, so compressing it saves nothing.
const COMPRESS_FROM_BYTES: usize = 2048;
/// Below this, setting zstd up costs more than its smaller output saves.
const ZSTD_FROM_BYTES: usize = 16 << 10;
const ZSTD_LEVEL: i32 = 1;
/// LZ4 cannot shrink its input by more than this factor, and zstd is not used where it would. So
/// a few stored bytes cannot claim much memory.
const MAX_RATIO: usize = 255;
const PLAIN: u8 = 0;
const LZ4: u8 = 1;
const ZSTD: u8 = 2;
/// A batch of this many small records is compressed as a whole.
const COMPRESS_TOGETHER_FROM: usize = 32;
/// Starts such a payload. No record has this length.
const TOGETHER: [u8; 4] = [0; 4];
/// Added to a slot's [`Part`].
const ENCRYPTED: u8 = 128;

/// What matters most for a log's large records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    /// LZ4, since a local disk takes bytes faster than zstd saves them.
    Fast,
    /// zstd, for bytes that cross a network and are stored several times.
    Small,
}

/// What a slot's payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Whole = 0,
    First = 1,
    Middle = 2,
    Last = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotHeader {
    pub part: Part,
    pub slot: Slot,
    pub store: StoreId,
    pub writer: WriterId,
    pub is_encrypted: bool,
}

impl SlotHeader {
    /// All that follows the checksum and the version. It is the associated data of the payload.
    fn fields(&self) -> [u8; SLOT_HEADER_BYTES - 5] {
        let mut bytes = [0; _];
        let mut fields = &mut bytes[..];
        fields.put_u8(self.part as u8 | if self.is_encrypted { ENCRYPTED } else { 0 });
        fields.put_u64_le(self.slot.0);
        fields.put_u128_le(self.store.0);
        fields.put_u64_le(self.writer.0);
        bytes
    }

    /// Encrypts a payload that has room for the header before it.
    pub fn encrypt(&self, cipher: &Cipher, bytes: &mut Vec<u8>) {
        cipher.encrypt(&self.fields(), bytes, SLOT_HEADER_BYTES);
    }

    pub fn decrypt(&self, cipher: &Cipher, payload: &[u8]) -> Result<Bytes, Violation> {
        let plain = cipher.decrypt(&self.fields(), payload);
        plain.map(Bytes::from).ok_or(Violation::NotAuthentic)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum SlotError {
    Newer(u8),
    Invalid(Violation),
}

pub fn encode_slot(header: SlotHeader, payload: &[u8]) -> Bytes {
    seal_slot(header, [&[0; SLOT_HEADER_BYTES], payload].concat())
}

/// As [`encode_slot`], for a payload that has room for the header before it.
pub fn seal_slot(header: SlotHeader, mut bytes: Vec<u8>) -> Bytes {
    bytes[4] = FORMAT_VERSION;
    bytes[5..SLOT_HEADER_BYTES].copy_from_slice(&header.fields());
    let checksum = crc32fast::hash(&bytes[4..]);
    bytes[..4].copy_from_slice(&checksum.to_le_bytes());
    bytes.into()
}

/// The checksum that a slot's bytes start with.
pub fn slot_checksum(bytes: &[u8]) -> u32 {
    bytes
        .first_chunk()
        .map_or(0, |four| u32::from_le_bytes(*four))
}

/// Returns the header and the payload.
pub fn decode_slot(mut bytes: Bytes) -> Result<(SlotHeader, Bytes), SlotError> {
    // The checksum comes first in every version, so that damage is never taken for a newer format.
    if bytes.len() < 5 || bytes.get_u32_le() != crc32fast::hash(&bytes) {
        return Err(SlotError::Invalid(Violation::SlotChecksum));
    }
    let version = bytes.get_u8();
    if version > FORMAT_VERSION {
        return Err(SlotError::Newer(version));
    }
    if bytes.len() < SLOT_HEADER_BYTES - 5 {
        return Err(SlotError::Invalid(malformed("its header is cut short")));
    }
    let kind = bytes.get_u8();
    let header = SlotHeader {
        is_encrypted: kind & ENCRYPTED != 0,
        part: match kind & !ENCRYPTED {
            0 => Part::Whole,
            1 => Part::First,
            2 => Part::Middle,
            3 => Part::Last,
            _ => return Err(SlotError::Invalid(malformed("unknown kind of part"))),
        },
        slot: Slot(bytes.get_u64_le()),
        store: StoreId(bytes.get_u128_le()),
        writer: WriterId(bytes.get_u64_le()),
    };
    Ok((header, bytes))
}

/// A record whose body is encoded already.
pub struct Prepared {
    /// Without its files, which the chain does not look at.
    pub record: Record,
    body: Bytes,
}

thread_local! {
    /// Small bodies share allocations. Another thread frees them, which takes this one's lock in
    /// the allocator.
    static BODIES: RefCell<BytesMut> = RefCell::default();
}

impl Prepared {
    /// Frees the body's many small allocations here: on another thread that slows the allocator.
    pub fn new(mut record: Record) -> Self {
        let body_bytes = record.body.as_ref().map_or(0, Body::encoded_len);
        let share = |bodies: &RefCell<BytesMut>| {
            let bodies = &mut *bodies.borrow_mut();
            if !bodies.try_reclaim(body_bytes) {
                *bodies = BytesMut::with_capacity(SHARED_BODIES_BYTES);
            }
            record.body.iter().for_each(|found| found.encode(bodies));
            bodies.split().freeze()
        };
        let shared = (body_bytes < COMPRESS_FROM_BYTES).then(|| BODIES.try_with(share).ok());
        let body = shared.flatten().unwrap_or_else(|| {
            let mut own = Vec::with_capacity(body_bytes + MAX_HEAD_BYTES);
            record.body.iter().for_each(|found| found.encode(&mut own));
            own.into()
        });
        if let Some(Body::Changes(changes)) = &mut record.body {
            changes.files = Vec::new();
        }
        Self { record, body }
    }

    pub fn body_bytes(&self) -> usize {
        self.body.len()
    }

    /// The room that it may need in a payload.
    pub fn max_stored_bytes(&self) -> usize {
        RECORD_HEADER_BYTES + 5 + get_maximum_output_size(self.body.len() + MAX_HEAD_BYTES)
    }
}

/// Adds `record` to a payload and moves `chain` past it.
pub fn put_record(
    payload: &mut Vec<u8>,
    chain: &mut Chain,
    record: &Record,
) -> Result<(), Violation> {
    let prepared = &mut Prepared::new(record.clone());
    put_prepared(payload, chain, prepared, Some(Compression::Fast))
}

/// As [`put_record`]. This uses up the body.
pub fn put_prepared(
    payload: &mut Vec<u8>,
    chain: &mut Chain,
    Prepared { record, body }: &mut Prepared,
    compression: Option<Compression>,
) -> Result<(), Violation> {
    let start = payload.len();
    // A message is the concatenation of its fields, in any order.
    let head = Record {
        body: None,
        ..*record
    };
    let body = std::mem::take(body);
    if body.len() + head.encoded_len() > MAX_RECORD_BYTES {
        return Err(malformed("it is too large"));
    }
    payload.put_bytes(0, RECORD_HEADER_BYTES);
    match compression.filter(|_| body.len() >= COMPRESS_FROM_BYTES) {
        Some(compression) => {
            let mut plain = Vec::from(body);
            head.encode(&mut plain).map_err(malformed)?;
            put_compressed(payload, &plain, compression)?;
        }
        None => {
            payload.put_u8(PLAIN);
            payload.put_slice(&body);
            head.encode(payload).map_err(malformed)?;
        }
    }
    let (header, stored) = payload[start..].split_at_mut(RECORD_HEADER_BYTES);
    let checksum = chain.checksum_of(stored);
    header[..4].copy_from_slice(&(stored.len() as u32).to_le_bytes());
    header[4..].copy_from_slice(&checksum.to_le_bytes());
    chain.accept(record, stored, checksum)
}

fn put_compressed(
    payload: &mut Vec<u8>,
    plain: &[u8],
    compression: Compression,
) -> Result<(), Violation> {
    let start = payload.len();
    payload.put_u8(LZ4);
    payload.put_u32_le(plain.len() as u32);
    let at = payload.len();
    payload.put_bytes(0, get_maximum_output_size(plain.len()));
    let length = if compression == Compression::Small
        && plain.len() >= ZSTD_FROM_BYTES
        && let Ok(length) = zstd::bulk::compress_to_buffer(plain, &mut payload[at..], ZSTD_LEVEL)
        && plain.len() <= length * MAX_RATIO
    {
        payload[start] = ZSTD;
        length
    } else {
        compress_into(plain, &mut payload[at..]).map_err(malformed)?
    };
    payload.truncate(at + length);
    Ok(())
}

/// Small commits have much in common with each other, and little within themselves.
pub fn are_compressed_together(records: &[Prepared]) -> bool {
    let bytes: usize = records.iter().map(Prepared::body_bytes).sum();
    records.len() >= COMPRESS_TOGETHER_FROM && bytes < records.len() * COMPRESS_FROM_BYTES
}

/// Compresses the payload that starts at `start`, unless that would gain nothing.
pub fn compress_payload(bytes: &mut Vec<u8>, start: usize) {
    let plain_bytes = bytes.len() - start;
    let mut packed = buffers::take(plain_bytes);
    let length = zstd::bulk::Compressor::new(ZSTD_LEVEL)
        .and_then(|mut zstd| zstd.compress_to_buffer(&bytes[start..], &mut packed));
    if length.is_ok_and(|length| (length + 8..=length * MAX_RATIO).contains(&plain_bytes)) {
        bytes.truncate(start);
        bytes.put_slice(&TOGETHER);
        bytes.put_u32_le(plain_bytes as u32);
        bytes.put_slice(&packed);
    }
    buffers::give_back(packed);
}

/// The records of a payload, whether or not it is compressed as a whole.
pub fn expand_payload(payload: Bytes) -> Result<Bytes, Violation> {
    let Some(compressed) = payload.strip_prefix(&TOGETHER) else {
        return Ok(payload);
    };
    match decompress(ZSTD, compressed)? {
        records if records.is_empty() => Err(malformed("it has no records")),
        records => Ok(records.into()),
    }
}

/// Takes the next record off a payload and moves `chain` past it.
pub fn take_record(payload: &mut Bytes, chain: &mut Chain) -> Result<Record, Violation> {
    let length = payload.try_get_u32_le().map_err(malformed)? as usize;
    let checksum = payload.try_get_u32_le().map_err(malformed)?;
    if length > payload.len() {
        return Err(malformed("it is cut short"));
    }
    let stored = payload.split_to(length);
    let record = decode_record(&stored)?;
    chain.accept(&record, &stored, checksum)?;
    Ok(record)
}

fn decode_record(mut stored: &[u8]) -> Result<Record, Violation> {
    match stored.try_get_u8().map_err(malformed)? {
        PLAIN => Record::decode(stored).map_err(malformed),
        method @ (LZ4 | ZSTD) => Record::decode(&*decompress(method, stored)?).map_err(malformed),
        _ => Err(malformed("unknown compression")),
    }
}

fn decompress(method: u8, mut stored: &[u8]) -> Result<Vec<u8>, Violation> {
    let plain_bytes = stored.try_get_u32_le().map_err(malformed)? as usize;
    if plain_bytes > MAX_RECORD_BYTES.min(stored.len() * MAX_RATIO) {
        return Err(malformed("it claims an impossible size"));
    }
    match method {
        LZ4 => lz4_flex::decompress(stored, plain_bytes).map_err(malformed),
        _ => zstd::bulk::decompress(stored, plain_bytes).map_err(malformed),
    }
}

fn malformed(cause: impl ToString) -> Violation {
    Violation::Malformed(cause.to_string())
}

#[cfg(test)]
mod tests {
    use pagewake_proto::Handoff;

    use super::*;

    fn record(node: String) -> Record {
        let handoff = Handoff {
            node,
            ..Handoff::default()
        };
        Record {
            position: 1,
            body: Some(Body::Handoff(handoff)),
            ..Record::default()
        }
    }

    /// The record as it is stored, after a check that it reads back.
    fn stored(record: &Record, compression: Compression) -> Vec<u8> {
        let (mut payload, prepared) = (Vec::new(), &mut Prepared::new(record.clone()));
        put_prepared(
            &mut payload,
            &mut Chain::default(),
            prepared,
            Some(compression),
        )
        .unwrap();
        let read = take_record(&mut payload.clone().into(), &mut Chain::default());
        assert_eq!(read.as_ref(), Ok(record));
        payload.split_off(RECORD_HEADER_BYTES)
    }

    fn digits(count: usize) -> Record {
        let mut random = fastrand::Rng::with_seed(1);
        record((0..count).map(|_| random.digit(10)).collect())
    }

    #[test]
    fn zstd_is_for_large_records_of_logs_that_ask_for_it() {
        let [fast, small] =
            [Compression::Fast, Compression::Small].map(|how| stored(&digits(100_000), how));
        assert_eq!((fast[0], small[0]), (LZ4, ZSTD));
        assert!(small.len() < fast.len() * 2 / 3);
        assert_eq!(stored(&digits(4000), Compression::Small)[0], LZ4);
        assert_eq!(stored(&digits(100), Compression::Small)[0], PLAIN);
        let uniform = record("a".repeat(1 << 20));
        assert_eq!(stored(&uniform, Compression::Small)[0], LZ4);
    }

    #[test]
    fn a_payload_is_compressed_only_if_it_shrinks_within_the_ratio() {
        let mut random = fastrand::Rng::with_seed(1);
        let noise = Vec::from_iter((0..9000).map(|_| random.u8(..)));
        let text = digits(9000).encode_to_vec();
        for (payload, shrinks) in [(text, true), (noise, false), (vec![1; 1 << 20], false)] {
            let mut bytes = [b"head", &*payload].concat();
            compress_payload(&mut bytes, 4);
            let stored = Bytes::from(bytes).split_off(4);
            assert_eq!(stored.len() < payload.len(), shrinks);
            assert_eq!(expand_payload(stored.clone()), Ok(payload.into()));
            assert_eq!(expand_payload(stored.slice(..99)).is_err(), shrinks);
        }
    }

    #[test]
    fn a_record_cannot_grow_past_its_stated_size_or_the_ratio() {
        let plain = record("a".repeat(1 << 20)).encode_to_vec();
        let bomb = zstd::bulk::compress(&plain, ZSTD_LEVEL).unwrap();
        for claimed in [plain.len() as u32, 1000] {
            let stored = [&[ZSTD][..], &claimed.to_le_bytes(), &bomb].concat();
            assert!(decode_record(&stored).is_err());
        }
    }
}
