//! Real processes make bank transfers while they, their servers and their connections fail.
//!
//! `PAGEWAKE_FAULTS=100` is the long form on NATS, and `PAGEWAKE_SEED` picks another order.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{env, fs};

use pagewake_tests::network::{Nats, Proxy, eventually};

use super::place::{Kind, Place};
use super::session::{self, Dialogue, Process};

const NODES: usize = 3;
const ACCOUNTS: u32 = 100;
/// Once in this many transfers, one carries more than a NATS message holds. That also makes
/// snapshots and trims fall among the faults.
const LARGE_EVERY: u32 = 25;

const SCHEMA: &str = "
    CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance INTEGER);
    CREATE TABLE transfers (id INTEGER PRIMARY KEY, node, payer, payee, amount);
    CREATE TABLE ballast AS SELECT x'' AS bytes;
    WITH n (i) AS (SELECT 0 UNION SELECT i + 1 FROM n WHERE i < 99) INSERT INTO accounts SELECT i, 1000 FROM n";

/// The total, and how many balances differ from what the transfers add up to.
const AUDIT: &str = "
    SELECT sum(balance), sum(balance != 1000 + coalesce(gain, 0)) FROM accounts LEFT JOIN (
        SELECT id, sum(amount) AS gain FROM (
            SELECT payee AS id, amount FROM transfers UNION ALL SELECT payer, -amount FROM transfers
        ) GROUP BY id
    ) USING (id)";
const SOUND: &str = "100000|0";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillPrimary,
    FreezePrimary,
    DropConnections,
    LoseAcknowledgement,
    KillLeader,
}

const FAULTS: [Fault; 5] = [
    Fault::KillPrimary,
    Fault::FreezePrimary,
    Fault::DropConnections,
    Fault::LoseAcknowledgement,
    Fault::KillLeader,
];

#[derive(Clone)]
struct Acknowledged {
    id: u64,
    node: u64,
    /// As the table of transfers must show it.
    row: String,
}

struct Bank<'a> {
    place: &'a Place,
    proxies: Vec<Proxy>,
    url: String,
    nodes: BTreeMap<u64, Process>,
    tellers: Vec<JoinHandle<()>>,
    acknowledged: Arc<Mutex<Vec<Acknowledged>>>,
    fenced: usize,
}

impl<'a> Bank<'a> {
    fn open(place: &'a Place) -> Self {
        let proxies: Vec<_> = place.ports.iter().map(|&port| Proxy::to(port)).collect();
        let ports: Vec<_> = proxies.iter().map(|proxy| proxy.port).collect();
        place.ok(&["sql", "founder", "--log", &place.url(), SCHEMA]);
        Self {
            url: place.url_at(&ports, place.name),
            place,
            proxies,
            nodes: BTreeMap::new(),
            tellers: Vec::new(),
            acknowledged: Arc::default(),
            fenced: 0,
        }
    }

    /// Replaces the nodes that have ended, for which being fenced is the only good reason.
    fn keep_staffed(&mut self) {
        self.nodes.retain(|_, process| {
            let has_ended = process.status().is_some();
            if has_ended {
                process.assert_replaced();
                self.fenced += 1;
            }
            !has_ended
        });
        while self.nodes.len() < NODES {
            let node = self.tellers.len() as u64;
            let lease = if self.place.kind == Kind::S3 {
                "2s"
            } else {
                "500ms"
            };
            let options = ["--standby", "--lease", lease, "--commit-timeout", "80s"];
            let (process, dialogue) =
                session::start(self.place, &format!("node{node}"), &self.url, &options);
            let acknowledged = self.acknowledged.clone();
            self.tellers.push(thread::spawn(move || {
                transfer(node, dialogue, &acknowledged)
            }));
            self.nodes.insert(node, process);
        }
    }

    fn newest(&self) -> Option<Acknowledged> {
        let acknowledged = self.acknowledged.lock().unwrap();
        acknowledged
            .iter()
            .max_by_key(|transfer| transfer.id)
            .cloned()
    }

    /// Waits for this many more transfers, and returns the node that made the last.
    fn await_transfers(&mut self, count: u64) -> u64 {
        let goal = self.newest().map_or(0, |newest| newest.id) + count;
        eventually("more transfers", || {
            self.keep_staffed();
            let newest = self.newest()?;
            (newest.id >= goal && self.nodes.contains_key(&newest.node)).then_some(newest.node)
        })
    }

    fn count_of(&self, node: u64) -> usize {
        let acknowledged = self.acknowledged.lock().unwrap();
        acknowledged
            .iter()
            .filter(|transfer| transfer.node == node)
            .count()
    }

    fn suffer(&mut self, fault: Fault, primary: u64, nats: Option<&mut Nats>) {
        match fault {
            Fault::KillPrimary => {
                self.nodes.remove(&primary);
                fs::remove_dir_all(self.place.path(&format!("node{primary}"))).unwrap();
            }
            Fault::FreezePrimary => {
                let mut frozen = self.nodes.remove(&primary).unwrap();
                frozen.signal("STOP");
                self.await_transfers(3);
                let before = self.count_of(primary);
                frozen.signal("CONT");
                frozen.assert_replaced();
                self.fenced += 1;
                // One transfer can be in the log, with its acknowledgement not yet printed.
                assert!(self.count_of(primary) <= before + 1);
            }
            Fault::DropConnections => self.proxies.iter().for_each(Proxy::cut),
            Fault::LoseAcknowledgement => {
                let lost =
                    |bank: &Self| bank.proxies.iter().map(Proxy::lost_answers).sum::<usize>();
                let (before, request) = (lost(self), self.place.append_request());
                self.proxies
                    .iter()
                    .for_each(|proxy| proxy.lose_answer_to(&request));
                while lost(self) == before {
                    self.await_transfers(1);
                }
            }
            Fault::KillLeader => {
                let nats = nats.unwrap();
                let leader = nats.settled_leader(self.place.name);
                nats.kill(leader);
                self.await_transfers(3);
                nats.restart(leader);
            }
        }
    }

    /// Kills every node, and compares what they acknowledged with what a new one recovers.
    fn close(mut self) -> String {
        self.nodes.clear();
        self.tellers
            .drain(..)
            .for_each(|teller| teller.join().unwrap());
        let url = self.place.url();
        let run = |arguments: &[&str]| self.place.ok(&[arguments, &["--log", &url]].concat());
        assert_eq!(run(&["sql", "heir", "--takeover", AUDIT]).trim(), SOUND);
        let table = run(&["sql", "heir", "SELECT * FROM transfers ORDER BY id"]);
        let rows: BTreeSet<_> = table.lines().collect();
        let acknowledged = self.acknowledged.lock().unwrap();
        for transfer in &*acknowledged {
            assert!(rows.contains(&*transfer.row), "lost: {}", transfer.row);
        }
        let mut reigns: Vec<_> = table.lines().map(|row| row.split('|').nth(1)).collect();
        reigns.dedup();
        assert_eq!(
            BTreeSet::from_iter(&reigns).len(),
            reigns.len(),
            "a fenced node wrote again"
        );
        run(&["verify", "heir"]);
        format!(
            "{} transfers acknowledged and {} in the log, by {} primaries, {} of them fenced; the horizon is at {}",
            acknowledged.len(),
            rows.len(),
            reigns.len(),
            self.fenced,
            self.place
                .node("heir")
                .open_read_only()
                .unwrap()
                .status()
                .unwrap()
                .horizon,
        )
    }
}

/// Makes one transfer after another, from when the node takes over until it ends.
fn transfer(node: u64, mut dialogue: Dialogue, acknowledged: &Mutex<Vec<Acknowledged>>) {
    let mut random = fastrand::Rng::with_seed(node);
    loop {
        let [payer, payee, amount] = [(); 3].map(|()| random.u32(..ACCOUNTS));
        let is_large = random.u32(..LARGE_EVERY) == 0;
        let Some(id) = dialogue.ask(&format!(
            "BEGIN;
             UPDATE accounts SET balance = balance - {amount} WHERE id = {payer};
             UPDATE ballast SET bytes = randomblob(1200000) WHERE {is_large};
             UPDATE accounts SET balance = balance + {amount} WHERE id = {payee};
             INSERT INTO transfers VALUES (NULL, {node}, {payer}, {payee}, {amount});
             COMMIT;
             SELECT last_insert_rowid()"
        )) else {
            return;
        };
        acknowledged.lock().unwrap().push(Acknowledged {
            row: format!("{id}|{node}|{payer}|{payee}|{amount}"),
            id: id.parse().unwrap(),
            node,
        });
    }
}

fn setting(name: &str) -> Option<u64> {
    Some(env::var(name).ok()?.parse().expect("a number"))
}

fn run(place: &Place, mut faults: Vec<Fault>, mut nats: Option<&mut Nats>) {
    let mut random = fastrand::Rng::with_seed(setting("PAGEWAKE_SEED").unwrap_or(4));
    random.shuffle(&mut faults);
    let mut bank = Bank::open(place);
    let (reader, mut auditor) = session::start(place, "auditor", &bank.url, &["--read-only"]);
    let mut suffered = BTreeMap::<_, usize>::new();
    for fault in faults {
        let audit = auditor.ask(AUDIT);
        assert_eq!(audit.as_deref(), Some(SOUND), "{}", reader.messages());
        let primary = bank.await_transfers(3);
        thread::sleep(Duration::from_micros(random.u64(..20_000)));
        bank.suffer(fault, primary, nats.as_deref_mut());
        *suffered.entry(fault).or_default() += 1;
    }
    bank.await_transfers(3);
    let last = bank.newest().unwrap().id;
    eventually("the reader to catch up", || {
        let seen = auditor.ask(&format!("SELECT count(*) FROM transfers WHERE id = {last}"));
        (seen.unwrap() == "1").then_some(())
    });
    println!("{suffered:?}: {}", bank.close());
}

#[test]
fn on_a_nats_cluster() {
    let mut nats = Nats::cluster();
    let count = setting("PAGEWAKE_FAULTS").map_or(FAULTS.len(), |count| count as usize);
    let place = Place::new(Kind::Nats, "bank", &nats.ports);
    run(
        &place,
        FAULTS.into_iter().cycle().take(count).collect(),
        Some(&mut nats),
    );
}

pub fn on_s3(place: &Place) {
    let faults = FAULTS
        .into_iter()
        .filter(|fault| *fault != Fault::KillLeader);
    run(place, faults.collect(), None);
}
