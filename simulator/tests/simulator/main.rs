//! The simulation at a size for every change. `planted.rs` shows that its checks can fail.

mod late_renewal;

use std::ops::Range;

use pagewake_simulator::{Script, Tally, cluster, migration, reference, run};

const SEEDS: Range<u64> = 0..60;
/// With 200131, a standby had not fetched what a new WAL referred to, and stopped at a failed fetch.
/// With 300069, one that was behind took its swept snapshot for damage.
/// With 300393, a connection reports damage that an export does not meet.
/// With 900109, a page store that a standby had replaced kept the directory locked after closing.
/// With 1900328, a replaced primary took the snapshot that its successor had swept for damage.
/// With 1900769, the simulator expected a process to heal that had died in its background work.
const ONCE_FAILED: [u64; 6] = [200_131, 300_069, 300_393, 900_109, 1_900_328, 1_900_769];
const CLUSTER_SEEDS: Range<u64> = 0..12;
/// With 13, a late renewal once hid a live one, and a standby took over too early.
/// With 1451, a primary with a slow clock renewed its lease after a standby had found it lapsed.
const CLUSTER_ONCE_FAILED: [u64; 2] = [13, 1451];

fn run_seeds(seeds: impl Iterator<Item = u64>) {
    let mut total = Tally::default();
    for seed in seeds {
        let tally = run(&Script::generate(seed));
        total.add(&tally.unwrap_or_else(|failure| panic!("seed {seed}: {failure:#}")));
    }
    assert!(total.cycles() > 200, "{total}");
    for covered in [
        "partial page directories started",
        "failed fetches on a standby",
        "snapshots that merged packs",
        "pinned reads after sweeps",
    ] {
        assert!(total.0.contains_key(covered), "no {covered} in {total}");
    }
}

#[test]
fn a_version_1_store_moves_over_whatever_call_it_is_killed_at() {
    let fixture = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../tests/fixtures/format-1/store"
    );
    let crashes = migration::crash_at_every_call(fixture.as_ref(), &["main.db", "wal.db"]);
    assert!(crashes.unwrap() > 40);
}

#[test]
fn even_seeds_keep_every_promise() {
    run_seeds(SEEDS.step_by(2));
}

#[test]
fn odd_seeds_keep_every_promise() {
    run_seeds(SEEDS.skip(1).step_by(2).chain(ONCE_FAILED));
}

fn run_cluster(seed: u64) -> cluster::Outcome {
    cluster::run(seed, false).unwrap_or_else(|failure| panic!("seed {seed}: {failure:#}"))
}

#[test]
fn several_nodes_keep_every_promise() {
    let mut total = Tally::default();
    for seed in CLUSTER_SEEDS.chain(CLUSTER_ONCE_FAILED) {
        total.add(&run_cluster(seed).tally);
    }
    for covered in [
        "cycles by outcome: another primary took over",
        "commits: OutcomeUnknown",
        "commits: Fenced",
        "reads on a primary: Unavailable",
        "pinned commits read after their log was trimmed",
        "restores of the oldest commit that is retained",
    ] {
        assert!(total.0.contains_key(covered), "no {covered} in {total}");
    }
}

#[test]
fn a_seed_gives_several_nodes_the_same_run_each_time() {
    let [first, again, other] = [100, 100, 101].map(run_cluster);
    assert_eq!(first, again);
    assert_ne!(first.digest, other.digest);
}

#[test]
fn every_page_equals_plain_sqlites_on_the_reference_file_system() {
    for seed in 0..12 {
        reference::compare_pages(seed).unwrap_or_else(|failure| panic!("seed {seed}: {failure:#}"));
    }
}

#[test]
fn a_sqlite_file_sink_gets_each_row_once_through_power_cuts() {
    for seed in 0..12 {
        let tally = reference::append_through_power_cuts(seed);
        assert_ne!(
            tally.unwrap(),
            Default::default(),
            "seed {seed} met no power cut"
        );
    }
}
