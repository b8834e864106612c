//! Records, segments and the chain.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use pagewake_proto::Record;
use pagewake_proto::record::Body;
use pagewake_recoverylog::file::{FileLog, FileLogLimits, Fs};
use pagewake_recoverylog::{
    Appended, Backend, Chain, Cipher, DataKey, LogError, Slot, StoreId, frame,
};
use pagewake_simulator::machine::Process;
use pagewake_simulator::machine::disk::SimulatedFs;

/// A record that is accepted must be written and read back as the same record.
pub fn record(input: &[u8]) {
    let sealed = [&crc32fast::hash(input).to_le_bytes()[..], input].concat();
    if let Ok((header, payload)) = frame::decode_slot(sealed.into()) {
        assert_eq!(
            frame::decode_slot(frame::encode_slot(header, &payload)),
            Ok((header, payload))
        );
    }
    encrypted(input);
    if let Ok(records) = frame::expand_payload([&[0; 4], input].concat().into()) {
        assert!((1..=input.len() * 255).contains(&records.len()));
    }
    let mut framed = Vec::new();
    framed.put_u32_le(input.len() as u32);
    framed.put_u32_le(Chain::default().checksum_of(input));
    framed.put_slice(input);
    for bytes in [input.to_vec(), framed] {
        let take = |bytes: Vec<u8>| frame::take_record(&mut bytes.into(), &mut Chain::default());
        if let Ok(record) = take(bytes) {
            let mut again = Vec::new();
            frame::put_record(&mut again, &mut Chain::default(), &record).unwrap();
            assert_eq!(take(again), Ok(record));
        }
    }
}

/// The input as a key file, a wrapped key and an encrypted slot. Nobody has encrypted it, so it
/// must not decrypt.
fn encrypted(input: &[u8]) {
    if let Ok(key) = pagewake::internals::parse_key(input) {
        let again: pagewake::Key = key.reveal().parse().unwrap();
        assert_eq!(again.reveal(), key.reveal());
    }
    let sealed = [&crc32fast::hash(input).to_le_bytes()[..], input].concat();
    let cipher = Cipher::new(&[7; 32]);
    for wrapped in [input, &sealed] {
        assert!(DataKey::from_wrapped(wrapped, StoreId(1), &cipher).is_err());
    }
    if let Ok((header, payload)) = frame::decode_slot(sealed.into()) {
        assert!(header.decrypt(&cipher, &payload).is_err());
        let mut bytes = frame::encode_slot(header, &payload).to_vec();
        header.encrypt(&cipher, &mut bytes);
        let decrypted = header.decrypt(&cipher, &bytes[frame::SLOT_HEADER_BYTES..]);
        assert_eq!(decrypted, Ok(payload));
    }
}

/// The first line's bytes are the sizes of appends, and the rest is damage to the files. What is
/// read must be a prefix of what was written, and a writer must go on from just there.
pub fn segment(input: &[u8]) {
    let mut parts = input.splitn(2, |byte| *byte == b'\n');
    let (sizes, damage) = (
        parts.next().unwrap_or_default(),
        parts.next().unwrap_or_default(),
    );
    let disk = Arc::new(SimulatedFs {
        state: Arc::default(),
        process: Process::new(0, Arc::default(), 1),
    });
    let limits = FileLogLimits {
        slot_bytes: 1024,
        segment_bytes: 512,
    };
    let open = || FileLog::on_fs(disk.clone(), "/log".into(), limits);
    let payload = |size: &u8| Bytes::from(vec![*size; usize::from(*size) + 1]);
    let written: Vec<_> = sizes.iter().take(12).map(payload).collect();
    let log = open();
    log.prepare_to_write("the fuzzer").unwrap();
    for (slot, bytes) in (1..).map(Slot).zip(&written) {
        log.append(slot, bytes.clone()).unwrap();
    }
    log.release();

    let mut names = disk.list(Path::new("/log")).unwrap();
    names.retain(|name| name.ends_with(".segment"));
    for &[file, high, low, length, byte] in damage.as_chunks().0.iter().take(names.len() * 8) {
        let file = disk
            .open(Path::new(&names[usize::from(file) % names.len()]), true)
            .unwrap();
        let offset = usize::from(u16::from_be_bytes([high, low])) % 512;
        file.write(
            &vec![byte; usize::from(length).min(512 - offset)],
            offset as u64,
        )
        .unwrap();
    }

    let (mut read, log) = (Vec::new(), open());
    let is_whole = loop {
        match log.read(Slot(read.len() as u64 + 1), Duration::ZERO) {
            Ok(slots) if slots.is_empty() => break true,
            Ok(slots) => read.extend(slots),
            Err(LogError::Damaged { .. }) => break false,
            Err(error) => panic!("{error}"),
        }
    };
    assert!(written.starts_with(&read));
    if log.prepare_to_write("the fuzzer").is_ok() && is_whole {
        let (next, bytes) = (Slot(read.len() as u64 + 1), Bytes::from("more"));
        assert_eq!(log.append(next, bytes.clone()), Ok(Appended::Written));
        assert_eq!(open().read(next, Duration::ZERO), Ok(vec![bytes]));
    }
}

/// Each four bytes offer a record. The chain must take exactly those that the rules allow.
pub fn chain(input: &[u8]) {
    let (mut chain, mut accepted) = (Chain::default(), Vec::<Record>::new());
    for offer @ &[kind, writer, step, time] in input.as_chunks().0 {
        let body = match kind % 5 {
            0 => Some(Body::Handoff(Default::default())),
            1 => Some(Body::Changes(Default::default())),
            2 => Some(Body::Catalog(Default::default())),
            3 => Some(Body::Close(Default::default())),
            _ => None,
        };
        let record = Record {
            position: accepted.len() as u64 + u64::from(step % 3),
            writer: (writer % 3).into(),
            time_micros: time.into(),
            body,
            ..Record::default()
        };
        let is_forged = kind >= 200;
        let last = accepted.last();
        let goes_on = last.is_some_and(|last| {
            last.writer == record.writer && !matches!(last.body, Some(Body::Close(_)))
        });
        let is_allowed = !is_forged
            && step % 3 == 1
            && last.is_none_or(|last| last.time_micros <= record.time_micros)
            && (kind % 5 == 0 || record.body.is_some() && goes_on);

        let before = chain;
        let outcome = chain.accept(
            &record,
            offer,
            chain.checksum_of(offer) ^ u32::from(is_forged),
        );
        assert_eq!(outcome.is_ok(), is_allowed);
        assert_eq!(chain == before, !is_allowed);
        accepted.extend(is_allowed.then_some(record));
    }
}
