//! The same random SQL through the socket, in turns with the owner's own connection.

use fastrand::Rng;
use pagewake::{Connection, internals};

use super::seeds;
use super::workload::{self, NOISE_BYTES, SCHEMA, Settings, execute};
use crate::support::{Contents, Place, Twin};

const STEPS: usize = 20;

#[test]
fn clients_and_the_owner_take_turns_and_match_plain_sqlite() {
    seeds().for_each(run);
}

fn run(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let settings = Settings::new(seed, &mut rng);
    let noise: Vec<u8> = (0..NOISE_BYTES).map(|_| rng.u8(..)).collect();
    println!("seed {seed}: {settings:?}");
    let (place, twin) = (Place::new(), Twin::new());
    let (owner, client) = (place.open(), place.open());
    let mut connections = vec![client.connect().unwrap()];
    connections[0].execute_batch(&settings.pragmas()).unwrap();
    twin.run(&connections[0], SCHEMA);
    // An owner without connections of its own never uses a WAL.
    let others = [&client, &owner].into_iter().take(rng.usize(1..=2));
    for store in others.filter(|_| !settings.is_exclusive()) {
        connections.push(store.connect().unwrap());
        let db = connections.last().unwrap();
        db.execute_batch(&settings.pragmas()).unwrap();
    }
    for _ in 0..STEPS {
        let [writer, reader] = [(); 2].map(|()| &connections[rng.usize(..connections.len())]);
        match rng.u8(..8) {
            0 => writer.execute_batch(&workload::upkeep(&mut rng)).unwrap(),
            _ => transact(writer, &twin, &settings, &noise, &mut rng),
        }
        assert_eq!(Contents::of(reader), twin.contents());
    }
    let on_standby = place.standby().connect().unwrap();
    assert_eq!(Contents::of(&on_standby), twin.contents());
    internals::crash(&owner);
    drop((connections, client));
    place.lose_directory();
    let recovered = place.open().connect().unwrap();
    assert_eq!(Contents::of(&recovered), twin.contents());
}

fn transact(db: &Connection, twin: &Twin, settings: &Settings, noise: &[u8], rng: &mut Rng) {
    twin.run(db, ["BEGIN", "BEGIN IMMEDIATE"][rng.usize(..2)]);
    for sql in workload::transaction(rng, settings) {
        assert_eq!(
            execute(db, &sql, noise),
            execute(&twin.0, &sql, noise),
            "{sql}"
        );
    }
    match settings.can_roll_back() && rng.u8(..6) == 0 {
        true => twin.run(db, "ROLLBACK"),
        false => twin.run(db, "COMMIT"),
    }
}
