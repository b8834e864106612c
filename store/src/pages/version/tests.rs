use std::path::Path;

use pagewake_vfs::{BLOCK_BYTES, Change, Overlay};

use super::*;
use crate::Cache;

const USUAL_BYTES: usize = 10 * BLOCK_BYTES;

fn cache(blocks: usize) -> Cache {
    Cache::new(blocks * Block::MEMORY_BYTES)
}

fn open(scratch: &Path, cache: &Cache) -> RocksSnapshot {
    RocksSnapshot::open(&scratch.join("pages"), cache.clone(), Arc::new(())).unwrap()
}

fn append(version: &mut Version, index: u64, new_bytes: usize) -> Changes {
    let block = Block::copy_of(&std::array::from_fn(|at| u8::from(at < new_bytes)));
    let overlay = Some(Overlay {
        created: index == 0,
        kept_blocks: None,
        blocks: [(index, block)].into(),
        origins: BTreeMap::new(),
        size: (index + 1) * BLOCK_BYTES as u64,
    });
    let name = names::MAIN.into();
    let changes = Changes {
        files: version.record(vec![Change { name, overlay }]).unwrap(),
        commit: true,
    };
    version.advance(&Body::Changes(changes.clone()));
    changes
}

/// Writes `new_bytes` to one block after another, and counts the blocks of two flushes.
fn flushed_blocks(cache: &Cache, new_bytes: usize) -> [u64; 2] {
    let scratch = tempfile::tempdir().unwrap();
    let mut version = Version::new(open(scratch.path(), cache));
    let mut written = 0;
    [(); 2].map(|()| {
        let before = written;
        while !version.is_flush_due(USUAL_BYTES) {
            append(&mut version, written, new_bytes);
            written += 1;
        }
        version.freeze();
        written - before
    })
}

#[test]
fn only_lightly_edited_blocks_gather_beyond_the_usual_flush() {
    assert_eq!(flushed_blocks(&cache(1000), BLOCK_BYTES), [10; 2]);
    assert_eq!(flushed_blocks(&cache(1000), BLOCK_BYTES / 2), [19; 2]);
    assert_eq!(flushed_blocks(&cache(1000), 8), [40; 2]);
    assert_eq!(flushed_blocks(&cache(128), 8), [32; 2]);
    assert_eq!(flushed_blocks(&cache(0), 8), [10; 2]);
}

#[test]
fn pages_that_trade_places_are_logged_once_for_each_cycle_and_replay() {
    let rng = &mut fastrand::Rng::with_seed(1);
    let [(mut primary, _a), (mut standby, _b)] = [(); 2].map(|()| {
        let scratch = tempfile::tempdir().unwrap();
        (Version::new(open(scratch.path(), &cache(0))), scratch)
    });
    let (mut pages, mut tail) = (Vec::<Block>::new(), Tail::new(&[]));
    for _ in 0..40 {
        let mut order = Vec::from_iter(0..=pages.len());
        rng.shuffle(&mut order);
        let cycle_starts = (0..order.len()).filter(|start| {
            let mut cycle = std::iter::successors(Some(order[*start]), |at| Some(order[*at]));
            cycle.find(|at| at <= start) == Some(*start)
        });
        let cycles = cycle_starts.count();
        pages.push(Block::copy_of(&std::array::from_fn(|_| rng.u8(..))));
        pages = order.iter().map(|at| pages[*at].clone()).collect();
        pages[0].edit()[rng.usize(..BLOCK_BYTES)] ^= 1;
        let overlay = Some(Overlay {
            created: pages.len() == 1,
            kept_blocks: None,
            blocks: (0..).zip(pages.clone()).collect(),
            origins: BTreeMap::new(),
            size: (pages.len() * BLOCK_BYTES) as u64,
        });
        let name = names::MAIN.into();
        let files = primary.record(vec![Change { name, overlay }]).unwrap();
        let bytes: usize = files[0].patches.iter().map(|patch| patch.edits.len()).sum();
        assert!(bytes < cycles * BLOCK_BYTES + 200, "{bytes} for {cycles}");
        tail.add(&files[0]);
        let commit = true;
        standby.replay(&Changes { files, commit }).unwrap();
    }
    let indexes = Vec::from_iter(0..40);
    let deferred = tail.read(names::MAIN, &indexes, |_, _| unreachable!());
    for blocks in [deferred, standby.read_all(names::MAIN, &indexes)] {
        let blocks = blocks.unwrap().into_iter().flatten();
        assert!(
            blocks
                .map(|block| *block)
                .eq(pages.iter().map(|page| **page))
        );
    }
}

#[test]
fn a_replay_flushes_at_the_usual_size() {
    let [mut primary, mut standby] = [(); 2].map(|()| {
        let scratch = tempfile::tempdir().unwrap();
        (Version::new(open(scratch.path(), &cache(1000))), scratch)
    });
    for index in 0..10 {
        assert!(!standby.0.is_flush_due(USUAL_BYTES));
        standby.0.replay(&append(&mut primary.0, index, 8)).unwrap();
    }
    assert!(standby.0.is_flush_due(USUAL_BYTES) && !primary.0.is_flush_due(USUAL_BYTES));
}

#[test]
fn a_changed_block_frees_its_cached_version_which_older_views_can_still_read() {
    let (scratch, cache) = (tempfile::tempdir().unwrap(), cache(1000));
    let mut version = Version::new(open(scratch.path(), &cache));
    let flush = |version: &mut Version| {
        let on_disk = version.freeze().flush(Bookmark::default()).unwrap();
        version.finish_flush(on_disk);
    };
    let new_bytes = |block: Option<Block>| Some(block?.iter().filter(|byte| **byte > 0).count());
    let cached = |version: &Version| new_bytes(version.on_disk.cached(1, 1));
    let read = |version: &Version| new_bytes(version.block(names::MAIN, 1).unwrap());
    append(&mut version, 0, 8);
    append(&mut version, 1, 8);
    flush(&mut version);
    let older = version.clone();
    assert_eq!(cached(&version), Some(8));

    append(&mut version, 1, 16);
    assert_eq!((cached(&version), cache.0.len()), (None, 2));
    assert_eq!((read(&older), read(&version)), (Some(8), Some(16)));
    flush(&mut version);
    assert_eq!((cached(&version), read(&older)), (Some(16), Some(8)));
}

#[test]
fn stores_on_one_cache_divide_what_may_gather() {
    let (scratch, cache) = (tempfile::tempdir().unwrap(), cache(128));
    let neighbour = open(scratch.path(), &cache);
    assert_eq!(flushed_blocks(&cache, 8), [16; 2]);
    drop(neighbour);
    assert_eq!(flushed_blocks(&cache, 8), [32; 2]);
}
