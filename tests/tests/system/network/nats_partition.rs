//! Partitions that a store on NATS has to outlast.

use pagewake::Store;
use pagewake_tests::network::Nats;

use super::*;

#[test]
fn a_writer_leaves_a_server_that_is_cut_off_from_its_cluster() {
    let nats = Nats::partitionable_cluster();
    fill(&*settled(|| try_writer(&nats.url("log"))).unwrap(), [1]);
    let isolated = (nats.settled_leader("log") + 1) % 3;

    // Each connection goes to a server chosen at random, so the proxy makes the choice here.
    let proxy = Proxy::to(nats.ports[isolated]);
    let writer = settled(|| try_writer(&Nats::url_at(&[proxy.port], "log"))).unwrap();
    fill(&*writer, [2]);
    nats.set_isolated(isolated, true);

    // A server that is merely silent would lose its connection for that reason.
    eventually("the server to turn clients away", || {
        let error = writer.read(Slot(3), Duration::ZERO).err()?.to_string();
        (error.contains("no leader") || error.contains("unavailable")).then_some(())
    });
    proxy.redirect(nats.ports[(isolated + 1) % 3]);
    fill(&*writer, [3]);
    assert_eq!(settled(|| numbers(&*writer, 1)), Ok(vec![1, 2, 3]));
}

#[test]
fn a_server_that_cannot_be_asked_whether_it_syncs_is_an_outage_and_no_mistake() {
    let nats = Nats::cluster_with(|text| text.replace("imports:", "# imports:"));
    let hidden = Proxy::to(nats.monitors[2]);
    let monitors = [nats.monitors[0], nats.monitors[1], hidden.port];
    let monitors = monitors.map(|port| format!("http://127.0.0.1:{port}"));
    let url = format!("{}?monitor={}", nats.url("log"), monitors.join(","));
    drop(settled(|| try_writer(&url)).unwrap());
    nats.settled_leader("log");

    hidden.set_down(true);
    let standby = open(&url);
    let is_named = |error: &LogError| error.to_string().contains("cannot tell whether");
    let error = eventually("the grace to end", || {
        standby.audit().err().filter(is_named)
    });
    assert!(matches!(error, LogError::Unavailable(_)), "{error:?}");
    hidden.set_down(false);
    assert_eq!(settled(|| standby.audit()), Ok(()));
}

#[test]
fn closing_frees_the_directory_although_a_snapshot_waits_for_its_server() {
    let (nats, directory) = (Nats::single(), tempfile::tempdir().unwrap());
    let proxy = Proxy::to(nats.ports[0]);
    let builder = Store::builder(directory.path()).commit_timeout(Duration::from_secs(5));
    let proxied = builder.clone().log(Nats::url_at(&[proxy.port], "log"));
    let store = proxied.open().unwrap();
    store
        .connect()
        .unwrap()
        .execute_batch("CREATE TABLE t (n)")
        .unwrap();
    // No chunk of the snapshot reaches its stream.
    proxy.set_replacement(Some((
        "PUB pagewake.log.snapshots.chunk",
        "PUB pagewake.log.elsewhere.chunk",
    )));
    std::thread::scope(|scope| {
        let (snapshot, store) = (scope.spawn(|| store.snapshot()), store.clone());
        eventually("the upload to start", || {
            let pause = || std::thread::sleep(Duration::from_millis(200));
            proxy
                .requests_during(pause)
                .contains(".chunk.")
                .then_some(())
        });
        let takeover = tempfile::tempdir().unwrap();
        let successor = Store::builder(takeover.path()).log(nats.url("log"));
        let _successor = successor.takeover(true).open().unwrap();
        eventually("the fence", || store.check().err());
        let _ = store.close();

        builder.log(nats.url("log")).open_standby().unwrap();
        snapshot.join().unwrap().unwrap_err();
    });
}
