//! Stores that start from another's packs.

use std::fs;
use std::time::Duration;

use pagewake::{Builder, ErrorKind, Position, Store, internals};

use crate::support::{
    Contents, Place, SMALL, Twin, assert_refused, copy_tree, files_in, series, wait_until,
};

fn parent(place: &Place) -> (Store, Contents) {
    let store = place.small().retain(Duration::ZERO).open().unwrap();
    let db = store.connect().unwrap();
    let rows = format!("SELECT n, randomblob(500) AS body FROM {}", series(4000));
    db.execute_batch(&format!("CREATE TABLE t AS {rows}"))
        .unwrap();
    store.snapshot().unwrap();
    db.execute("DELETE FROM t WHERE n % 1000 = 0", []).unwrap();
    (store.clone(), Contents::of(&db))
}

/// A store with its log inside.
fn named(place: &Place, name: &str) -> Builder {
    internals::tune(Store::builder(place.path(name)), SMALL)
}

/// What a cold node finds.
fn cold(place: &Place, name: &str) -> pagewake::Result<Contents> {
    let reader = named(place, name).open_read_only()?;
    Ok(Contents::of(&*reader.connect()?))
}

fn bytes_in(place: &Place, directory: &str) -> u64 {
    let files = files_in(&place.path(directory));
    files
        .iter()
        .map(|file| file.metadata().unwrap().len())
        .sum()
}

/// Replaces every page, and gives up all earlier snapshots.
fn rewrite(store: &Store) {
    let db = store.connect().unwrap();
    db.execute_batch("DELETE FROM t; VACUUM").unwrap();
    store.snapshot().and(store.snapshot()).unwrap();
}

fn branch_names(store: &Store) -> Vec<String> {
    let branches = store.status().unwrap().branches;
    let mut names = Vec::from_iter(branches.into_iter().map(|branch| branch.name));
    names.sort();
    names
}

#[test]
fn a_branch_copies_no_data_goes_its_own_way_and_outlives_its_parents_history() {
    let place = Place::new();
    let (store, contents) = parent(&place);
    let position = store.position();
    store
        .connect()
        .unwrap()
        .execute("DELETE FROM t WHERE n < 9", [])
        .unwrap();
    let branched = place
        .small()
        .branch(named(&place, "trial"), Some(position.into()));
    assert_eq!(branched.unwrap(), position);
    assert!(bytes_in(&place, "trial") < 200_000);
    assert_eq!(branch_names(&store), ["trial"]);

    rewrite(&store);
    assert_eq!(cold(&place, "trial").unwrap(), contents);
    let trial = named(&place, "trial").open().unwrap();
    assert_eq!(
        trial.status().unwrap().depends_on,
        [place.url("log/snapshots")]
    );
    let db = trial.connect().unwrap();
    db.execute("UPDATE t SET body = 'mine' WHERE n < 50", [])
        .unwrap();
    trial.snapshot().unwrap();
    assert!(bytes_in(&place, "trial/log/snapshots") < 200_000);
    assert_eq!(cold(&place, "trial").unwrap(), Contents::of(&db));
    named(&place, "trial").verify().unwrap();
    place.builder().verify().unwrap();
}

#[test]
fn a_branch_has_the_last_whole_commit_at_every_position() {
    let (place, twin) = (Place::new(), Twin::new());
    let store = place.small().open().unwrap();
    let db = store.connect().unwrap();
    twin.run(
        &db,
        &format!(
            "CREATE TABLE t AS SELECT n, printf('%0500d', n) AS body FROM {}",
            series(400)
        ),
    );
    let mut history = vec![(store.position(), twin.contents())];
    for mode in ["DELETE", "WAL"] {
        db.execute_batch(&format!(
            "PRAGMA journal_mode = {mode}; PRAGMA cache_size = 2"
        ))
        .unwrap();
        twin.run(
            &db,
            &format!("UPDATE t SET body = '{mode}' || body WHERE n < 60"),
        );
        history.push((store.position(), twin.contents()));
        store.snapshot().unwrap();
    }
    for position in (history[0].0.get()..=store.position().get()).map(Position::new) {
        let name = position.to_string();
        place
            .small()
            .branch(named(&place, &name), Some(position.into()))
            .unwrap();
        let (_, expected) = history.iter().rfind(|(at, _)| *at <= position).unwrap();
        let branch = named(&place, &name).open().unwrap();
        assert_eq!(
            &Contents::of(&branch.connect().unwrap()),
            expected,
            "at {position}"
        );
    }
}

#[test]
fn detached_branches_need_no_parent_and_keep_their_history() {
    let place = Place::new();
    let (store, contents) = parent(&place);
    place.small().branch(named(&place, "child"), None).unwrap();
    let child = named(&place, "child").open().unwrap();
    let db = child.connect().unwrap();
    db.execute("DELETE FROM t WHERE n < 100", []).unwrap();
    child.snapshot().unwrap();
    named(&place, "child")
        .branch(named(&place, "grandchild"), None)
        .unwrap();
    assert_eq!(branch_names(&store), ["child", "grandchild"]);

    assert!(named(&place, "child").detach().unwrap() > 2_000_000);
    assert_eq!(named(&place, "child").detach().unwrap(), 0);
    assert_eq!(branch_names(&store), ["grandchild"]);
    rewrite(&store);
    assert_eq!(cold(&place, "grandchild").unwrap(), Contents::of(&db));
    named(&place, "grandchild").detach().unwrap();
    assert!(branch_names(&store).is_empty() && branch_names(&child).is_empty());
    assert_refused(place.builder().detach(), ErrorKind::Config, "not a branch");
    store.close().unwrap();
    fs::remove_dir_all(place.path("log")).unwrap();

    assert!(child.status().unwrap().depends_on.is_empty());
    child.snapshot().unwrap();
    for name in ["child", "grandchild"] {
        assert_eq!(cold(&place, name).unwrap(), Contents::of(&db));
        named(&place, name).verify().unwrap();
    }
    let start = named(&place, "child").open_at(Position::new(1)).unwrap();
    assert_eq!(Contents::of(&start.connect().unwrap()), contents);
}

#[test]
fn a_dropped_branch_frees_its_packs_and_then_fails_rather_than_look_empty() {
    let place = Place::new();
    let (store, _) = parent(&place);
    for name in ["a/trial", "b/trial"] {
        place.small().branch(named(&place, name), None).unwrap();
    }
    assert_refused(
        place.builder().drop_branch("trial"),
        ErrorKind::Config,
        "several",
    );
    assert_refused(
        place.builder().drop_branch("trail"),
        ErrorKind::Config,
        "no branch",
    );
    let first = store.status().unwrap().branches.remove(0);
    place.builder().drop_branch(&first.id).unwrap();
    rewrite(&store);
    assert!(bytes_in(&place, "log/snapshots") > 2_000_000);
    place.builder().drop_branch("trial").unwrap();
    store.snapshot().unwrap();
    assert!(bytes_in(&place, "log/snapshots") < 100_000);

    assert_refused(
        cold(&place, "a/trial"),
        ErrorKind::Damaged,
        "this branch borrows",
    );
    fs::remove_dir_all(place.path("b/trial/log/snapshots")).unwrap();
    assert_refused(
        named(&place, "b/trial").open(),
        ErrorKind::Damaged,
        "no snapshot",
    );
}

#[test]
fn a_copy_of_a_branch_gets_a_pin_of_its_own() {
    let place = Place::new();
    let (store, contents) = parent(&place);
    place.small().branch(named(&place, "trial"), None).unwrap();
    copy_tree(&place.path("trial"), &place.path("copy"));
    named(&place, "copy").open().unwrap().close().unwrap();
    named(&place, "trial").detach().unwrap();
    assert_eq!(branch_names(&store), ["copy"]);
    rewrite(&store);
    assert_eq!(cold(&place, "copy").unwrap(), contents);
}

#[test]
fn a_branch_that_is_open_goes_on_reading_when_it_is_detached() {
    let place = Place::new();
    let (store, contents) = parent(&place);
    place.small().branch(named(&place, "trial"), None).unwrap();
    let reader = named(&place, "trial").open_at(Position::new(1)).unwrap();
    named(&place, "trial").detach().unwrap();
    rewrite(&store);
    assert_eq!(Contents::of(&reader.connect().unwrap()), contents);
}

#[test]
fn a_snapshot_leaves_the_upload_of_a_detach_alone() {
    let place = Place::new();
    let (store, _) = parent(&place);
    let upload = |name| place.path(&format!("log/snapshots/files/{:020}-{name}.pack#1", 0));
    fs::write(upload("live"), "").unwrap();
    let dead = fs::File::create(upload("dead")).unwrap();
    dead.set_modified(std::time::UNIX_EPOCH).unwrap();
    store.snapshot().unwrap();
    assert!(upload("live").exists() && !upload("dead").exists());
}

#[test]
fn a_whole_branch_that_has_lost_its_parent_takes_a_snapshot_before_any_commit() {
    let place = Place::new();
    let (store, contents) = parent(&place);
    place.small().branch(named(&place, "trial"), None).unwrap();
    let trial = named(&place, "trial").open().unwrap();
    wait_until(|| trial.status().unwrap().unfetched_bytes == 0);
    trial.close().and(store.close()).unwrap();
    fs::remove_dir_all(place.path("log")).unwrap();

    internals::crash(&named(&place, "trial").open().unwrap());
    assert!(!place.path("log").exists());
    fs::remove_dir_all(place.path("trial/pages")).unwrap();
    assert_eq!(cold(&place, "trial").unwrap(), contents);
}

#[test]
fn pins_that_cannot_be_read_keep_every_pack_but_not_the_log() {
    let place = Place::new();
    let (store, _) = parent(&place);
    fs::create_dir_all(place.path("log/snapshots/pins")).unwrap();
    fs::write(place.path("log/snapshots/pins/0123"), "damaged").unwrap();
    rewrite(&store);
    assert!(bytes_in(&place, "log/snapshots") > 2_000_000);
    assert!(store.status().unwrap().horizon > Position::new(3));
}
