//! Manifests and their envelopes, packs and page deltas.

use std::path::{Component, Path};

use pagewake::internals::{decode_manifest, delta, read_pack};
use pagewake_proto::{FORMAT_VERSION, PackIndex};
use pagewake_recoverylog::{Cipher, DataKey, StoreId};
use prost::Message;

const BLOCK_BYTES: usize = 4096;

pub fn manifest(input: &[u8]) {
    let sealed = [&crc32fast::hash(input).to_le_bytes()[..], input].concat();
    for manifest in [input, &sealed]
        .into_iter()
        .flat_map(|bytes| decode_manifest("fuzzed", bytes, None))
    {
        for name in manifest
            .files
            .iter()
            .flat_map(|file| [&file.name, &file.object])
        {
            let parts: Vec<_> = Path::new(name).components().collect();
            assert!(
                matches!(parts[..], [Component::Normal(_)]),
                "{name:?} leaves its directory"
            );
        }
    }
}

/// The first line is edits, each a place and bits to flip, and the rest is a manifest. Encrypted, it
/// must read as it does in the clear, but not once it has been edited or moved. The same goes for a
/// wrapped key. Pins have this envelope too.
pub fn envelope(input: &[u8]) {
    let mut parts = input.splitn(2, |byte| *byte == b'\n');
    let [edits, message] = [(); 2].map(|()| parts.next().unwrap_or_default());
    let seal = |body: &[u8]| [&crc32fast::hash(body).to_le_bytes()[..], body].concat();
    let edited = |body: &[u8]| {
        let mut copy = body.to_vec();
        for [at, bits] in edits.as_chunks().0 {
            copy[usize::from(*at) % body.len()] ^= bits;
        }
        copy.truncate(body.len().saturating_sub(edits.len() % 2 * edits.len()));
        (copy != body).then(|| seal(&copy))
    };
    let (cipher, other) = (Cipher::new(&[7; 32]), Cipher::new(&[8; 32]));
    let read = |name, bytes: &[u8], cipher| decode_manifest(name, bytes, cipher).ok();

    let plain = seal(&[&[FORMAT_VERSION, 0], message].concat());
    let mut body = [&[FORMAT_VERSION, 1], message].concat();
    cipher.encrypt(b"manifests/a", &mut body, 2);
    let encrypted = seal(&body);
    let expected = read("a", &plain, None);
    assert_eq!(read("a", &encrypted, Some(&cipher)), expected);
    for (name, bytes, cipher) in [
        ("a", &plain, Some(&cipher)),
        ("a", &encrypted, None),
        ("a", &encrypted, Some(&other)),
        ("b", &encrypted, Some(&cipher)),
    ] {
        assert_eq!(read(name, bytes, cipher), None);
    }
    if let Some(edited) = edited(&body) {
        assert_eq!(read("a", &edited, Some(&cipher)), None);
    }

    let wrapped = DataKey::generate().wrap(StoreId(1), &cipher);
    let opens = |bytes: &[u8], store| DataKey::from_wrapped(bytes, StoreId(store), &cipher).is_ok();
    assert!(opens(&wrapped, 1) && !opens(&wrapped, 2));
    // The version is not authenticated, and every older one reads alike.
    let is_new = |edited: &Vec<u8>| edited.get(5..) != wrapped.get(5..);
    assert!(!(edited(&wrapped[4..]).filter(is_new)).is_some_and(|edited| opens(&edited, 1)));
}

/// The input's first byte says how long the index is, which ends the rest.
pub fn pack(input: &[u8]) {
    let Some((index_bytes, pack)) = input.split_first() else {
        return;
    };
    let _ = read_pack(pack, usize::from(*index_bytes));
    let (frames, index) = pack.split_at(pack.len().saturating_sub(usize::from(*index_bytes)));
    let (Ok(mut index), mut rest) = (PackIndex::decode(index), frames) else {
        return;
    };
    for file in &mut index.files {
        let frames = (file.frame_bytes.iter()).map(|bytes| rest.split_off(..*bytes as usize));
        file.frame_checksums = frames.flatten().map(crc32fast::hash).collect();
    }
    let lengths = (index.files.iter()).flat_map(|file| file.runs.iter().skip(1).step_by(2));
    let index_bytes = index.encode_to_vec();
    if let Ok(count) = read_pack(&[frames, &index_bytes].concat(), index_bytes.len()) {
        assert_eq!(count, lengths.sum::<u64>());
    }
}

/// The input is edits, sound or not. Whatever block they leave must round-trip, both ways.
pub fn delta(input: &[u8]) {
    let used = 64 * usize::from(input.last().copied().unwrap_or(0) % 65);
    let old: [u8; BLOCK_BYTES] =
        std::array::from_fn(|at| if at < used { (at * at / 7) as u8 } else { 0 });
    let mut new = old;
    let _ = delta::apply(&old, input, &mut new);
    for (from, to) in [(&old, &new), (&new, &old)] {
        let (edits, mut rebuilt) = (delta::diff(from, to), *from);
        assert_eq!(delta::apply(from, &edits, &mut rebuilt), Some(()));
        assert!(rebuilt == *to && edits.is_empty() == (from == to));
    }
}
