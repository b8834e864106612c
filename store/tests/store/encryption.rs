//! Encrypted stores: keys that do not fit, logs that were tampered with, and creation.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use pagewake::ErrorKind::{Config, Damaged};
use pagewake::{Builder, Key, Position, Store, internals};
use pagewake_recoverylog::file::FileLog;
use pagewake_recoverylog::frame::{self, SlotHeader};
use pagewake_recoverylog::{Backend, Slot};

use crate::support::{Place, SMALL, assert_refused, files_in, fill, number, series};

const COUNT: &str = "SELECT count(*) FROM t";

fn key(digit: char) -> Key {
    String::from(digit).repeat(64).parse().unwrap()
}

fn create(builder: Builder) {
    let store = builder.open().unwrap();
    let db = store.connect().unwrap();
    db.execute_batch(&fill(10)).unwrap();
    drop(db);
    store.close().unwrap();
}

/// As [`create`], with records that span slots, and a log that has lost its beginning.
fn create_trimmed(place: &Place, builder: Builder) {
    create(builder.clone());
    let store = builder.retain(Duration::ZERO).open().unwrap();
    let churn = format!(
        "CREATE TABLE big AS SELECT randomblob(1000) FROM {}; DROP TABLE big",
        series(300)
    );
    for _ in 0..3 {
        store.connect().unwrap().execute_batch(&churn).unwrap();
        store.snapshot().unwrap();
    }
    store.close().unwrap();
    let first = FileLog::new(place.path("log")).read(Slot::FIRST, Duration::ZERO);
    assert!(first.is_err());
}

#[track_caller]
fn rows(builder: Builder) -> i64 {
    let reader = builder.open_read_only().unwrap();
    number(&reader.connect().unwrap(), COUNT)
}

fn wrapped_keys(place: &Place) -> Vec<PathBuf> {
    files_in(&place.path("log/snapshots/keys"))
}

#[track_caller]
fn assert_every_opening_is_refused(place: &Place, builder: Builder, words: &str) {
    let new = || Store::builder(place.path("new"));
    let at = Position::new(2);
    for outcome in [
        builder.clone().open().map(drop),
        builder.clone().open_standby().map(drop),
        builder.clone().open_read_only().map(drop),
        builder.clone().open_at(at).map(drop),
        builder.clone().entries().map(drop),
        builder.clone().verify().map(drop),
        builder.clone().rekey(&key('f')),
        builder.clone().restore_into(new(), at).map(drop),
        builder.clone().branch(new(), None).map(drop),
        builder.salvage(new()).map(drop),
    ] {
        assert_refused(outcome, Config, words);
    }
    assert!(!place.path("new").exists());
}

#[test]
fn a_missing_wrong_or_needless_key_is_named() {
    for is_trimmed in [false, true] {
        let (secret, plain) = (Place::new(), Place::new());
        let whole_records = internals::Tuning {
            record_bytes: 1 << 20,
            ..SMALL
        };
        let keyed = secret.tuned(whole_records).0.key(key('a'));
        for (place, builder) in [(&secret, keyed), (&plain, plain.small())] {
            match is_trimmed {
                true => create_trimmed(place, builder),
                false => create(builder),
            }
        }
        for node in ["store", "cold"] {
            for (place, builder, words) in [
                (&secret, secret.node(node).key(key('b')), "wrong key"),
                (&plain, plain.node(node).key(key('a')), "not encrypted"),
                (&secret, secret.node(node), "no key was given"),
            ] {
                assert_every_opening_is_refused(place, builder, words);
            }
            assert_eq!(rows(secret.node(node).key(key('a'))), 10);
        }
        secret.builder().key(key('a')).verify().unwrap();
    }
}

#[test]
fn a_lost_or_damaged_wrapped_key_is_named_and_the_pages_can_be_salvaged() {
    let place = Place::new();
    create(place.builder().key(key('a')));
    let [path] = &wrapped_keys(&place)[..] else {
        panic!("there is one wrapped key");
    };
    let assert_named = |words| {
        for node in ["store", "cold"] {
            let opened = place.node(node).key(key('a')).open();
            assert_refused(opened.map(drop), Damaged, words);
        }
    };
    let mut bytes = fs::read(path).unwrap();
    bytes[20] ^= 1;
    for damaged in [&bytes[..], &bytes[..3], &[]] {
        fs::write(path, damaged).unwrap();
        assert_named("wrapped key is damaged");
    }
    fs::remove_file(path).unwrap();
    assert_named("wrapped key is missing");

    let new = || Store::builder(place.path("new"));
    let salvaged = place.builder().key(key('a')).salvage(new()).unwrap();
    assert!(salvaged.obstacle.unwrap().contains("wrapped key"));
    assert_eq!(rows(new().key(key('a'))), 10);

    fs::remove_dir_all(place.path("log")).unwrap();
    let without_key = place.builder().salvage(Store::builder(place.path("other")));
    assert_refused(without_key, Config, "no key was given");
}

type Slots = Vec<(SlotHeader, Bytes)>;

fn slots(place: &Place) -> Slots {
    let read = FileLog::new(place.path("log")).read(Slot::FIRST, Duration::ZERO);
    let decode = |bytes| frame::decode_slot(bytes).unwrap();
    read.unwrap().into_iter().map(decode).collect()
}

/// Writes the log anew, with every checksum right.
fn rewrite(place: &Place, slots: &Slots) {
    for file in files_in(&place.path("log")) {
        if file.extension().is_some_and(|suffix| suffix == "segment") {
            fs::remove_file(file).unwrap();
        }
    }
    let log = FileLog::new(place.path("log"));
    log.prepare_to_write("a test").unwrap();
    for (header, payload) in slots {
        let bytes = frame::encode_slot(*header, payload);
        log.append(header.slot, bytes).unwrap();
    }
}

#[test]
fn slots_that_are_changed_swapped_or_foreign_are_refused() {
    let (place, sibling, plain) = (Place::new(), Place::new(), Place::new());
    create(place.builder().key(key('a')));
    create(plain.builder());
    // Even the data key is the same.
    let parent = place.builder().key(key('a'));
    create(internals::with_data_key_of(sibling.builder(), parent).unwrap());
    let (sound, foreign, clear) = (slots(&place), slots(&sibling), slots(&plain));
    let changes: [&dyn Fn(&mut Slots); 6] = [
        &|slots| slots[2].1 = [&[!slots[2].1[0]], &slots[2].1[1..]].concat().into(),
        &|slots| slots[2].1.truncate(10),
        &|slots| slots[2].0.writer.0 ^= 1,
        &|slots| (slots[1].1, slots[2].1) = (sound[2].1.clone(), sound[1].1.clone()),
        &|slots| slots[2].1 = foreign[2].1.clone(),
        &|slots| (slots[2].0.is_encrypted, slots[2].1) = (false, clear[2].1.clone()),
    ];
    let open = || place.node("cold").key(key('a')).open_read_only().map(drop);
    for change in changes {
        let mut slots = sound.clone();
        change(&mut slots);
        rewrite(&place, &slots);
        assert_refused(open(), Damaged, "not written with this store's key");
    }
    rewrite(&place, &[&sound[..2], &foreign[2..]].concat());
    assert_refused(open(), Config, "belongs to store");
    rewrite(&place, &clear);
    assert_refused(open(), Config, "not encrypted");
    rewrite(&place, &sound);
    open().unwrap();
}

#[test]
fn a_creation_that_ends_before_its_first_record_is_harmless() {
    for next in [Some('a'), Some('b'), None] {
        let place = Place::new();
        let (builder, log) = place.hurried(SMALL);
        log.fail_after(0, false);
        assert!(builder.key(key('a')).open().is_err());
        assert_eq!(wrapped_keys(&place).len(), 1);

        let keyed = |builder: Builder| match next {
            Some(digit) => builder.key(key(digit)),
            None => builder,
        };
        create_trimmed(&place, keyed(place.small()));
        assert_eq!(rows(keyed(place.node("cold"))), 10);
    }
}

#[test]
fn an_append_without_an_answer_is_recognised() {
    let place = Place::new();
    let (builder, log) = place.hurried(SMALL);
    let store = builder.key(key('a')).open().unwrap();
    let db = store.connect().unwrap();
    db.execute_batch(&fill(10)).unwrap();
    log.fail_after(0, true);
    assert!(db.execute_batch("DELETE FROM t WHERE id > 4").is_err());
    log.heal();
    crate::support::wait_until(|| store.check().is_ok());
    db.execute_batch("DELETE FROM t WHERE id = 1").unwrap();
    assert_eq!(rows(place.node("cold").key(key('a'))), 3);
}

#[test]
fn a_standby_of_an_empty_log_takes_the_creators_data_key() {
    for is_trimmed in [false, true] {
        let place = Place::new();
        let builder = internals::tune(place.node("standby"), SMALL);
        let standby = builder.key(key('a')).open_standby().unwrap();
        match is_trimmed {
            true => create_trimmed(&place, place.small().key(key('a'))),
            false => create(place.builder().key(key('a'))),
        }
        let store = standby.promote().unwrap();
        let db = store.connect().unwrap();
        db.execute_batch("DELETE FROM t WHERE id > 4").unwrap();
        assert_eq!(rows(place.node("cold").key(key('a'))), 4);
    }
}

#[test]
fn copies_are_encrypted_unless_told_otherwise() {
    let place = Place::new();
    let source = || place.builder().key(key('a'));
    create(source());
    let at = source().open_read_only().unwrap().position();
    let new = |name| Store::builder(place.path(name));
    source().restore_into(new("restored"), at).unwrap();
    source().salvage(new("salvaged")).unwrap();
    for name in ["restored", "salvaged"] {
        assert_refused(new(name).open().map(drop), Config, "no key was given");
        assert_eq!(rows(new(name).key(key('a'))), 10);
    }
    (source().restore_into(new("other").key(key('b')), at)).unwrap();
    assert_eq!(rows(new("other").key(key('b'))), 10);
    (source().restore_into(new("clear").unencrypted(), at)).unwrap();
    assert_eq!(rows(new("clear")), 10);
    let onto_itself = source().restore_into(place.node("again").unencrypted(), at);
    assert_refused(onto_itself, Config, "already holds a store");
}

/// A store that a cold node can only read from its one pack, whose path is returned.
fn create_packed(place: &Place) -> PathBuf {
    let builder = place.tuned(Default::default()).0.key(key('a'));
    let store = builder.retain(Duration::ZERO).open().unwrap();
    store.connect().unwrap().execute_batch(&fill(1000)).unwrap();
    store.snapshot().and(store.snapshot()).unwrap();
    store.close().unwrap();
    let [pack] = &files_in(&place.path("log/snapshots/files"))[..] else {
        panic!("there is not just one pack");
    };
    pack.clone()
}

#[test]
fn a_branch_reads_its_parents_packs_under_a_key_of_its_own() {
    let (parent, child) = (Place::new(), Place::new());
    create_packed(&parent);
    let source = || parent.builder().key(key('a'));
    let clear = source().branch(child.builder().unencrypted(), None);
    assert_refused(clear, Config, "only then");
    let cold = |digit| child.node("cold").key(key(digit));
    source()
        .branch(child.builder().key(key('b')), None)
        .unwrap();
    source().rekey(&key('c')).unwrap();
    assert_eq!(rows(cold('b')), 1000);
    assert_refused(cold('a').open().map(drop), Config, "wrong key");
    assert!(cold('b').detach().unwrap() > 0);
    drop(parent);
    cold('b').verify().unwrap();
}

#[test]
fn snapshot_files_that_are_changed_swapped_or_foreign_are_refused() {
    let (place, stranger) = (Place::new(), Place::new());
    let (pack, foreign) = (create_packed(&place), create_packed(&stranger));
    let verify = || place.node("cold").key(key('a')).verify().map(drop);
    let sound = fs::read(&pack).unwrap();
    let (mut flipped, mut swapped, mut mixed) = (sound.clone(), sound.clone(), sound.clone());
    flipped[100] ^= 1;
    swapped[..sound.len() / 2].rotate_left(sound.len() / 4);
    mixed[..1000].copy_from_slice(&fs::read(foreign).unwrap()[..1000]);
    for bytes in [flipped, swapped, mixed] {
        fs::write(&pack, bytes).unwrap();
        assert_refused(verify(), Damaged, ".pack");
    }
    fs::write(&pack, sound).unwrap();

    // Their checksums are right, so only the cipher can tell.
    let manifests = |place: &Place| files_in(&place.path("log/snapshots/manifests"));
    let (ours, theirs) = (manifests(&place), manifests(&stranger));
    let sound = fs::read(&ours[1]).unwrap();
    for other in [&ours[0], &theirs[1]] {
        fs::copy(other, &ours[1]).unwrap();
        assert_refused(verify(), Damaged, "changed, or is another store's");
    }
    fs::write(&ours[1], sound).unwrap();
    verify().unwrap();
}

#[test]
fn key_files_are_read_as_people_save_them_and_never_shown() {
    let (place, key) = (Place::new(), Key::generate());
    let (text, path) = (key.reveal(), place.path("key"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        let text = format!("\u{feff}{text}\r\n");
        text.encode_utf16().flat_map(bytes).collect()
    };
    let saved: [Vec<u8>; 6] = [
        text.clone().into(),
        format!("{text}\n").into(),
        format!(" {}\r\n\r\n", text.to_uppercase()).into(),
        format!("\u{feff}{text}\r\n").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ];
    for bytes in saved {
        fs::write(&path, bytes).unwrap();
        assert_eq!(Key::from_file(&path).unwrap().reveal(), text);
    }
    let mut shown = format!("{key:?} {:?}", place.builder().key(key.clone()));
    for bad in [
        "",
        &text[1..],
        &format!("{text}00"),
        &format!("{text}\n{text}"),
    ] {
        fs::write(&path, bad).unwrap();
        let opened = place.builder().key_file(&path).open().map(drop);
        shown += &format!("{opened:?}");
        assert_refused(opened, Config, "does not hold a key");
    }
    assert_refused(Key::from_file("/dev/zero"), Config, "does not hold a key");
    assert_refused(Key::from_file(place.path("absent")), Config, "cannot read");
    shown += &format!("{:?}", Key::from_file(&text).unwrap_err());
    assert!(!shown.contains(&text[8..24]), "{shown}");
    assert!(!place.path("store").exists());
}
