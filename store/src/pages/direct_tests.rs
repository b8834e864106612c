//! Loads that bypass RocksDB's memtable, and reads that bypass its lookup, against a model.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use pagewake_proto::{FlushedState, StoredFile};
use pagewake_vfs::{BLOCK_BYTES, Block};

use super::families::{BlockKey, family_name};
use super::layer::Layer;
use super::listing::Listing;
use super::rocks::PageDirectory;
use super::rocks_snapshot::RocksSnapshot;
use crate::directory::Directory;
use crate::{Cache, ErrorKind};

const FILE: u64 = 1;
const LOAD_BLOCKS: u64 = 2100;

/// What each block of the file starts with. `None` is a block that was never written.
type Model = Vec<Option<u64>>;

fn open(path: &Path) -> RocksSnapshot {
    RocksSnapshot::open(path, Cache::new(0), Arc::new(())).unwrap()
}

fn stamped(stamp: u64) -> Block {
    let mut block = Block::zeros();
    block.edit()[..8].copy_from_slice(&stamp.to_le_bytes());
    block
}

fn stamp_of(block: Block) -> u64 {
    u64::from_le_bytes(*block.first_chunk().unwrap())
}

fn flush(
    on_disk: &RocksSnapshot,
    kept_blocks: u64,
    changed: &[u64],
    model: &Model,
) -> RocksSnapshot {
    let file = StoredFile {
        name: "main.db".into(),
        id: FILE,
        size: (model.len() * BLOCK_BYTES) as u64,
        ..StoredFile::default()
    };
    let flushed = FlushedState {
        files: vec![file],
        ..FlushedState::default()
    };
    let block = |index: &u64| Some((*index, stamped(model[*index as usize]?)));
    let blocks = changed.iter().filter_map(block).collect();
    let layers = BTreeMap::from([(
        FILE,
        Layer {
            kept_blocks,
            blocks,
        },
    )]);
    on_disk.advance(flushed, &layers).unwrap()
}

fn loaded(path: &Path) -> (RocksSnapshot, Model) {
    let (all, model) = (
        Vec::from_iter(0..LOAD_BLOCKS),
        (0..LOAD_BLOCKS).map(Some).collect(),
    );
    (flush(&open(path), u64::MAX, &all, &model), model)
}

fn listing(on_disk: &RocksSnapshot) -> Arc<Listing> {
    on_disk.note_lookups(1 << 20);
    on_disk.listing().unwrap()
}

/// As a scan reads it.
fn scan(on_disk: &RocksSnapshot, blocks: usize) -> Model {
    let read = |index| on_disk.block(FILE, index).unwrap().map(stamp_of);
    (0..blocks as u64).map(read).collect()
}

#[test]
fn every_state_reads_the_same_through_loads_edits_truncations_and_compactions() {
    let (scratch, rng) = (
        tempfile::tempdir().unwrap(),
        &mut fastrand::Rng::with_seed(3),
    );
    let (mut on_disk, mut model) = loaded(&scratch.path().join("pages"));
    let (mut readers, mut direct, mut asked) = (Vec::new(), 0, 0);
    for _ in 0..40 {
        let mut kept = u64::MAX;
        if rng.u8(..8) == 0 || model.len() > 6000 {
            kept = rng.u64(1..=model.len() as u64 / 2 + 1);
            model.truncate(kept as usize);
        }
        let end = model.len() as u64;
        let new_end = end + [0, 3, 300, LOAD_BLOCKS + 50][rng.usize(..4)];
        let mut changed = Vec::from_iter((0..1 << rng.u8(..9)).map(|_| rng.u64(..end)));
        changed.extend((end..new_end).filter(|_| rng.u8(..) > 0));
        model.resize(new_end as usize, None);
        for index in &changed {
            model[*index as usize] = Some(rng.u64(..));
        }
        let next = flush(&on_disk, kept, &changed, &model);
        assert!(next.listing().is_none());
        let earlier = std::mem::replace(&mut on_disk, next);
        // Readers of earlier states make a table keep several versions of a block.
        readers.retain(|_| rng.u8(..4) > 0);
        if let Some((reader, model)) = readers.first() {
            assert!(scan(reader, Vec::len(model)) == *model);
        }
        drop(earlier);
        let tables = listing(&on_disk);
        if rng.bool() {
            let (directory, all) = (on_disk.directory(), None::<&[u8]>);
            let family = family_name(on_disk.stored(FILE).unwrap());
            (directory.rocks).compact_range_cf(&directory.family(&family).unwrap(), all, all);
        }
        for tables in [tables, listing(&on_disk)] {
            for (index, expected) in (0..).zip(&model) {
                let found = tables.read_one(FILE, index);
                (asked, direct) = (asked + 1, direct + usize::from(found.is_some()));
                assert!(found.is_none_or(|block| block.map(stamp_of) == *expected));
            }
        }
        assert!(scan(&on_disk, model.len()) == model);
        let reader = RocksSnapshot::newest(on_disk.directory()).unwrap();
        readers.push((reader, model.clone()));
    }
    assert!(direct > asked / 8, "only {direct} of {asked} were direct");
}

#[test]
fn a_load_is_read_directly_and_damage_to_it_is_reported() {
    let scratch = tempfile::tempdir().unwrap();
    let (on_disk, model) = loaded(&scratch.path().join("pages"));
    let tables = listing(&on_disk);
    let blocks = tables.read_many(FILE, 0..LOAD_BLOCKS).unwrap().into_iter();
    assert!(blocks.map(|(_, block)| Some(stamp_of(block))).eq(model));

    let live = on_disk.directory().rocks.live_files().unwrap();
    let table = live.iter().max_by_key(|table| table.size).unwrap();
    assert_eq!((table.level, table.name.starts_with('/')), (6, true));
    let path = on_disk.directory().path.join(&table.name[1..]);
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(&[1], 2000).unwrap();
    assert!(tables.read_one(FILE, 0).is_none() && tables.read_one(FILE, 1).is_some());
    let kind = on_disk.block(FILE, 0).err().map(|error| error.kind());
    assert_eq!(kind, Some(ErrorKind::Damaged));
}

#[test]
fn a_load_that_fails_leaves_no_file_behind() {
    let scratch = tempfile::tempdir().unwrap();
    let (on_disk, _) = loaded(&scratch.path().join("pages"));
    let (directory, file) = (on_disk.directory(), on_disk.stored(FILE).unwrap());
    let names = || directory.path.read_dir().unwrap().count();
    let (before, family) = (names(), directory.family(&family_name(file)).unwrap());
    let unordered = [5000, 4000].map(|index| (BlockKey::new(file, index), stamped(7)));
    assert!(directory.ingest(&family, unordered.into_iter()).is_err());
    assert_eq!(names(), before);
}

#[test]
fn the_blocks_of_a_load_whose_flush_did_not_finish_never_show() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("pages");
    let (on_disk, mut model) = loaded(&path);
    let (directory, file) = (on_disk.directory(), on_disk.stored(FILE).unwrap());
    let ahead =
        (LOAD_BLOCKS..LOAD_BLOCKS + 9).map(|index| (BlockKey::new(file, index), stamped(7)));
    (directory.ingest(&directory.family(&family_name(file)).unwrap(), ahead)).unwrap();
    model.resize(model.len() + 9, None);

    let copy = Directory::new(scratch.path()).unwrap().scratch().unwrap();
    let observed = RocksSnapshot::newest(&PageDirectory::observe(&path, copy).unwrap()).unwrap();
    assert!(scan(&observed, model.len()) == model);
    drop(on_disk);
    drop(flush(&open(&path), u64::MAX, &[], &model));
    assert!(scan(&open(&path), model.len()) == model);
}
