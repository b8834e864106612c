//! A stream consumer: its rate, its failover, and what its idle shards cost.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use pagewake_consumer::{BoxError, Consumer, Message, Node, Role, ShardStatus, Transaction};
use pagewake_tests::network::{Nats, NatsClient};
use serde_json::json;

use crate::harness::{Bench, median, rate, scratch};

const LEASE: Duration = Duration::from_secs(2);
const FAILOVER_SHARDS: u32 = 16;
/// In this time each shard renews its store's lease once.
const IDLE_FOR: Duration = Duration::from_secs(75);
/// Linux counts a process's time in these.
const TICKS_PER_SECOND: f64 = 100.0;

fn consumer(name: &str, source: &str, directory: &Path) -> Consumer {
    Consumer::new(name, source)
        .directory(directory)
        .lease(LEASE)
        .schema("CREATE TABLE IF NOT EXISTS totals (item INTEGER PRIMARY KEY, sold INTEGER)")
}

fn sharded(source: &str, directory: &Path, shards: u32) -> Result<Node> {
    let consumer = consumer("totals", source, directory);
    Ok(consumer
        .partitions(shards, "orders.{partition}")
        .start(upsert)?)
}

fn upsert(txn: &Transaction<'_>, message: &Message) -> Result<(), BoxError> {
    let item = u16::from_le_bytes(message.value()[..2].try_into()?);
    let sql = "INSERT INTO totals VALUES (?1, 1) ON CONFLICT DO UPDATE SET sold = sold + 1";
    txn.prepare_cached(sql)?.execute([item])?;
    Ok(())
}

/// The stream is in memory, which is the fastest that a client can be served. The logs are on disk.
fn create_orders(nats: &Nats) -> NatsClient {
    let client = nats.client();
    let settings = json!({ "num_replicas": nats.ports.len(), "storage": "memory" });
    client.create_stream("orders", settings);
    client
}

/// Each is 100 bytes, and names one of 1,000 items.
fn send(client: &NatsClient, count: u64, shards: u32) {
    client.publish_all((0..count).map(|id| {
        let mut order = vec![0; 100];
        order[..2].copy_from_slice(&fastrand::u16(..1000).to_le_bytes());
        (format!("orders.{}", id % u64::from(shards)), order)
    }));
}

fn wait_until(node: &Node, is_done: impl Fn(&[ShardStatus]) -> bool) -> Result<()> {
    let start = Instant::now();
    loop {
        let shards = node.status();
        if is_done(&shards) {
            return Ok(());
        }
        let is_failing = shards.iter().any(|shard| shard.is_stopped);
        let error = shards.iter().find_map(|shard| shard.error.as_ref());
        ensure!(
            !is_failing && start.elapsed().as_secs() < 600,
            "the node is stuck: {error:?}"
        );
        thread::sleep(Duration::from_millis(2 + shards.len() as u64 / 10));
    }
}

/// From the opening of the shard's store until the log holds the last message's commit.
pub fn throughput(bench: &mut Bench) -> Result<()> {
    let (nats, count) = (Nats::cluster(), bench.scaled(300_000));
    let client = create_orders(&nats);
    send(&client, count, 1);
    let mut round = 0;
    let [ours, bare] = bench.medians(|| {
        round += 1;
        let (name, directory) = (format!("round{round}"), scratch()?);
        let node = consumer(&name, &nats.url("orders"), directory.path()).start(upsert)?;
        wait_until(&node, |shards| shards[0].lag.is_some())?;
        let ours = rate(count, || {
            wait_until(&node, |shards| shards[0].next_offset > Some(count))
        })?;
        drop(node);
        let bare = rate(count, || {
            ensure!(client.read_all("orders", drop).len() as u64 == count);
            Ok(())
        })?;
        Ok([ours, bare])
    })?;
    bench.compare("consumer_vs_bare", ours, "a bare client's reading", bare);
    Ok(())
}

/// From the killing of a node until each of its shards has committed a new message.
pub fn failover(bench: &mut Bench) -> Result<()> {
    let (nats, directory) = (Nats::cluster(), scratch()?);
    let (client, source) = (create_orders(&nats), nats.url("orders"));
    let survivor = sharded(&source, &directory.path().join("survivor"), FAILOVER_SHARDS)?;
    let mut delays = Vec::new();
    for _ in 0..bench.rounds {
        let victim = Process::start(&source, &directory.path().join("victim"), FAILOVER_SHARDS)?;
        wait_until(&survivor, |shards| {
            shards.iter().all(|shard| shard.role != Role::None)
        })?;
        send(&client, 10_000, FAILOVER_SHARDS);
        thread::sleep(LEASE / 2 + Duration::from_millis(fastrand::u64(..500)));
        let before = client.count("orders");
        ensure!(
            survivor
                .status()
                .iter()
                .any(|shard| shard.role == Role::Standby)
        );
        let killed = Instant::now();
        drop(victim);
        send(&client, FAILOVER_SHARDS.into(), FAILOVER_SHARDS);
        let has_committed = |shard: &ShardStatus| shard.next_offset > Some(before + 1);
        wait_until(&survivor, |shards| shards.iter().all(has_committed))?;
        delays.push((killed.elapsed().as_secs_f64() - LEASE.as_secs_f64()) * 1000.0);
    }
    let worst = delays.iter().copied().fold(f64::MIN, f64::max);
    bench.report(
        "consumer_failover_ms",
        median(delays),
        format_args!(
            "ms beyond the lease until a dead node's shards commit; at worst {worst:.0} ms"
        ),
    );
    Ok(())
}

/// Every shard has committed a message. The server's own share is not counted.
pub fn idle(bench: &mut Bench) -> Result<()> {
    let (nats, directory, shards) = (Nats::single(), scratch()?, bench.scaled(1000) as u32);
    send(&create_orders(&nats), shards.into(), shards);
    let node = Process::start(&nats.url("orders"), directory.path(), shards)?;
    let read = |file| fs::read_to_string(format!("/proc/{}/{file}", node.0.id()));
    let seconds = || -> Result<f64> {
        let stat = read("stat")?;
        let fields = Vec::from_iter(stat.rsplit(") ").next().unwrap_or_default().split(' '));
        Ok((fields[11].parse::<f64>()? + fields[12].parse::<f64>()?) / TICKS_PER_SECOND)
    };
    thread::sleep(LEASE);
    let before = seconds()?;
    thread::sleep(IDLE_FOR);
    let percent = (seconds()? - before) / IDLE_FOR.as_secs_f64() * 100.0;
    let status = read("status")?;
    let mut words = status
        .split_whitespace()
        .skip_while(|word| *word != "VmRSS:");
    let kilobytes: f64 = words.nth(1).context("no VmRSS")?.parse()?;
    let what = format!("for {shards} idle shards in one process");
    bench.report(
        "idle_shards_mb",
        kilobytes * 1024.0 / 1e6,
        format_args!("MB {what}"),
    );
    bench.report(
        "idle_shards_cpu_percent",
        percent,
        format_args!("% of a core {what}"),
    );
    Ok(())
}

/// A node in a process of its own, which is killed when this is dropped.
struct Process(Child);

impl Process {
    fn start(source: &str, directory: &Path, shards: u32) -> Result<Self> {
        let mut command = Command::new("sh");
        // Each shard keeps several files open.
        command.args(["-c", "ulimit -n \"$(ulimit -Hn)\" && exec \"$@\"", "sh"]);
        command
            .arg(std::env::current_exe()?)
            .args(["--consumer-node", source]);
        command.arg(directory).arg(shards.to_string());
        let mut process = Self(command.stdout(Stdio::piped()).spawn()?);
        let output = process.0.stdout.take().context("no output")?;
        BufReader::new(output)
            .lines()
            .next()
            .context("the node has failed")??;
        Ok(process)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Runs a node until it is killed, and prints a line once it has settled.
pub fn node_here(arguments: &[String]) -> Result<()> {
    let node = sharded(&arguments[0], arguments[1].as_ref(), arguments[2].parse()?)?;
    let is_settled = |shard: &ShardStatus| match shard.role {
        Role::Primary => shard.next_offset.is_some() && shard.lag == Some(0),
        role => role == Role::Standby,
    };
    wait_until(&node, |shards| shards.iter().all(is_settled))?;
    println!("settled");
    Ok(node.wait()?)
}
