//! Manifests, packs and page deltas.

use std::path::{Component, Path};

use pagewake::internals::{decode_manifest, delta, read_pack};
use pagewake_proto::PackIndex;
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
