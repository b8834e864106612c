//! Files that are deleted, cut or changed.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pagewake::{ErrorKind, internals};

use crate::support::{Contents, Place, assert_refused, copy_tree, files_in, number, series};

type Harm = fn(&Path);

pub fn flip_at(file: &Path, at: impl FnOnce(&[u8]) -> usize) {
    let mut bytes = fs::read(file).unwrap();
    let at = at(&bytes);
    bytes[at] ^= 4;
    fs::write(file, bytes).unwrap();
}

const FLIP: Harm = |file| flip_at(file, |bytes| bytes.len().min(160) / 2);
const HARMS: [Harm; 3] = [
    |file| fs::remove_file(file).unwrap(),
    |file| {
        let file = fs::File::options().write(true).open(file).unwrap();
        file.set_len(file.metadata().unwrap().len() / 2).unwrap();
    },
    FLIP,
];

/// A closed store with two snapshots, a trimmed log and a tail of several segments.
pub fn history() -> (Place, Contents) {
    let place = Place::new();
    let store = place.small().retain(Duration::ZERO).open().unwrap();
    let db = store.connect().unwrap();
    db.execute_batch("CREATE TABLE t (body)").unwrap();
    for round in 0..3 {
        for _ in 0..4 {
            db.execute(
                &format!("INSERT INTO t SELECT randomblob(2000) FROM {}", series(20)),
                [],
            )
            .unwrap();
        }
        if round < 2 {
            store.snapshot().unwrap();
        }
    }
    let contents = Contents::of(&db);
    store.close().unwrap();
    (place, contents)
}

/// A copy of the log and the snapshots alone, with one file harmed.
fn harmed(place: &Place, file: &Path, harm: Harm) -> Place {
    let copy = Place::new();
    copy_tree(&place.path("log"), &copy.path("log"));
    harm(
        &copy
            .path("")
            .join(file.strip_prefix(place.path("")).unwrap()),
    );
    copy
}

fn recovered(place: &Place) -> pagewake::Result<Contents> {
    Ok(Contents::of(&*place.builder().open()?.connect()?))
}

fn name(file: &Path) -> &str {
    file.file_name().unwrap().to_str().unwrap()
}

pub fn segments(place: &Place) -> Vec<PathBuf> {
    let files = files_in(&place.path("log")).into_iter();
    files
        .filter(|file| name(file).ends_with(".segment"))
        .collect()
}

#[test]
fn a_harmed_snapshot_file_is_named_or_the_older_snapshot_is_used() {
    let (place, contents) = history();
    let mut fallbacks = 0;
    for file in files_in(&place.path("log/snapshots")) {
        for harm in HARMS {
            let copy = harmed(&place, &file, harm);
            assert_refused(copy.builder().verify(), ErrorKind::Damaged, name(&file));
            match recovered(&copy) {
                Ok(found) => fallbacks += usize::from(found == contents),
                // Both snapshots share it.
                Err(error) => assert!(
                    name(&file).ends_with(".pack") && error.to_string().contains(name(&file)),
                    "{error}"
                ),
            }
        }
    }
    assert_eq!(fallbacks, 9);
}

#[test]
fn a_harmed_segment_is_reported_with_its_place_unless_recovery_does_not_need_it() {
    let (place, contents) = history();
    let mut refusals = 0;
    for (index, file) in segments(&place).into_iter().enumerate() {
        for (kind, harm) in HARMS.into_iter().enumerate() {
            let copy = harmed(&place, &file, harm);
            let is_before_horizon = (index, kind) == (0, 2);
            assert_eq!(
                copy.builder().verify().err().map(|error| error.kind()),
                (!is_before_horizon).then_some(ErrorKind::Damaged)
            );
            match recovered(&copy) {
                Ok(found) => assert_eq!(found, contents, "{}", name(&file)),
                Err(error) => {
                    assert_refused(Err::<(), _>(error), ErrorKind::Damaged, "slot");
                    refusals += 1;
                }
            }
        }
    }
    assert!(refusals >= 5, "{refusals}");
}

#[test]
fn a_damaged_last_append_is_cut_off_unless_it_is_known_to_be_an_acknowledged_commit() {
    for is_closed in [false, true] {
        let place = Place::new();
        let store = place.open();
        let db = store.connect().unwrap();
        db.execute_batch("CREATE TABLE t AS SELECT 1")
            .and(db.execute("INSERT INTO t VALUES (2)", []))
            .unwrap();
        match is_closed {
            true => store.close().unwrap(),
            false => internals::crash(&store),
        }
        place.standby().close().unwrap();
        flip_at(&segments(&place)[0], |bytes| {
            bytes.iter().rposition(|byte| *byte != 0).unwrap() - 9
        });

        if !is_closed {
            let refusal = place.node("standby").open();
            assert_refused(refusal, ErrorKind::Damaged, "position 3 was acknowledged");
            fs::remove_file(place.path("standby/acknowledged")).unwrap();
        }
        let db = place.node("standby").open().unwrap().connect().unwrap();
        assert_eq!(
            number(&db, "SELECT count(*) FROM t"),
            1 + i64::from(is_closed)
        );
        place.node("standby").verify().unwrap();
    }
}

#[test]
fn a_log_that_has_lost_acknowledged_commits_is_refused_though_the_pages_lag() {
    let place = Place::new();
    let store = place.open();
    let db = store.connect().unwrap();
    db.execute_batch("CREATE TABLE t (n)").unwrap();
    copy_tree(&place.path("log"), &place.path("older"));
    for _ in 0..20 {
        db.execute("INSERT INTO t VALUES (1)", []).unwrap();
    }
    // What a standby's directory holds when its process is killed.
    let standby = place.standby();
    copy_tree(&place.path("standby"), &place.path("killed"));
    standby.close().unwrap();
    internals::crash(&store);
    fs::remove_dir_all(place.path("log")).unwrap();
    fs::rename(place.path("older"), place.path("log")).unwrap();

    let killed = || place.node("killed");
    let pages = files_in(&place.path("killed/pages"));
    for words in ["position 22 was acknowledged", "ends at position 2:"] {
        assert_refused(killed().open(), ErrorKind::Damaged, words);
        assert_refused(killed().open_standby(), ErrorKind::Damaged, words);
        assert_refused(killed().open_read_only(), ErrorKind::Damaged, words);
        assert_refused(killed().verify(), ErrorKind::Damaged, words);
    }
    assert_eq!(files_in(&place.path("killed/pages")), pages);

    // Another node, which knows nothing of the loss, writes past that position.
    let other = place.node("other").open().unwrap();
    let rows = "INSERT INTO t VALUES (2);".repeat(30);
    other.connect().unwrap().execute_batch(&rows).unwrap();
    other.close().unwrap();
    assert_refused(killed().open(), ErrorKind::Damaged, "another record there");

    // A torn note is no evidence.
    flip_at(&place.path("killed/acknowledged"), |_| 30);
    let db = killed().open().unwrap().connect().unwrap();
    assert_eq!(number(&db, "SELECT sum(n) FROM t"), 60);
}

#[test]
fn a_damaged_page_directory_is_named_by_verify_and_rebuilt_from_the_log() {
    let (original, contents) = history();
    let place = Place::new();
    copy_tree(&original.path(""), &place.path(""));
    for file in files_in(&place.path("store/pages"))
        .iter()
        .filter(|file| name(file).ends_with(".sst"))
    {
        FLIP(file);
    }
    assert_refused(
        place.builder().verify(),
        ErrorKind::Damaged,
        "page directory",
    );
    assert_eq!(recovered(&place).unwrap(), contents);
    place.builder().verify().unwrap();
}

#[test]
fn damage_to_the_page_directory_does_not_reach_the_snapshots() {
    let (original, contents) = history();
    let place = Place::new();
    copy_tree(&original.path(""), &place.path(""));
    for table in files_in(&place.path("store/pages")) {
        if name(&table).ends_with(".sst") && table.metadata().unwrap().len() > 100_000 {
            flip_at(&table, |bytes| bytes.len() * 3 / 4);
        }
    }

    let store = place.open();
    for _ in 0..2 {
        assert_refused(store.snapshot(), ErrorKind::Damaged, "page directory");
    }
    internals::crash(&store);

    fs::remove_dir_all(place.path("store/pages")).unwrap();
    assert_eq!(recovered(&place).unwrap(), contents);
    place.builder().verify().unwrap();
}

#[test]
fn requested_snapshots_replace_damaged_files() {
    let (original, contents) = history();
    let place = Place::new();
    copy_tree(&original.path(""), &place.path(""));
    files_in(&place.path("log/snapshots/files"))
        .iter()
        .for_each(|file| FLIP(file));

    let store = place.open();
    store.snapshot().and(store.snapshot()).unwrap();

    place.builder().verify().unwrap();
    place.assert_everywhere(&store, &contents);
}

#[test]
fn a_log_that_is_older_than_the_page_directory_is_refused() {
    let (place, _) = history();
    copy_tree(&place.path("log"), &place.path("older"));
    place
        .open()
        .connect()
        .unwrap()
        .execute("DELETE FROM t", [])
        .unwrap();
    fs::remove_dir_all(place.path("log"))
        .and(fs::rename(place.path("older"), place.path("log")))
        .unwrap();

    assert_refused(place.builder().open(), ErrorKind::Damaged, "older copy");
    fs::remove_file(place.path("store/acknowledged")).unwrap();
    assert_refused(place.builder().open(), ErrorKind::Damaged, "only copy");
    assert_refused(
        place.builder().verify(),
        ErrorKind::Damaged,
        "page directory",
    );
}

#[test]
fn a_newer_format_is_refused_by_name_and_left_alone() {
    let place = Place::new();
    place.open().close().unwrap();
    let segment = &segments(&place)[0];
    let mut bytes = fs::read(segment).unwrap();
    bytes[8] = 200;
    let checksum = crc32fast::hash(&bytes[..36]);
    bytes[36..40].copy_from_slice(&checksum.to_le_bytes());
    fs::write(segment, &bytes).unwrap();

    assert_refused(
        place.builder().open(),
        ErrorKind::Config,
        "format version 200",
    );
    assert!(fs::read(segment).unwrap() == bytes);
}
