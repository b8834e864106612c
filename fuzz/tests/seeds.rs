//! An input that once failed joins the seeds, and is a test from then on.

use std::fs;

use pagewake_fuzz::TARGETS;

#[test]
fn every_seed_passes_its_target() {
    let seeds = concat!(env!("CARGO_MANIFEST_DIR"), "/seeds");
    assert_eq!(fs::read_dir(seeds).unwrap().count(), TARGETS.len());
    for (name, target) in TARGETS {
        for seed in fs::read_dir(format!("{seeds}/{name}")).unwrap() {
            let path = seed.unwrap().path();
            println!("{}", path.display());
            target(&fs::read(path).unwrap());
        }
    }
}
