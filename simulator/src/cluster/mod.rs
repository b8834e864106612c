//! A simulation of several nodes in time: a primary, two standbys and readers, around one server.
//!
//! Leases, timeouts and promotion go wrong only when threads on different machines meet at a bad
//! moment. So each node here runs the store's real threads and loops through the public API, under
//! a scheduler that runs one thread at a time on a simulated clock (`time`). Only the server and the
//! links to it are models (`network`).
//!
//! A *cycle* injects one fault while clients read and write, lets it end, and then waits until the
//! nodes have recovered. A failure's message names the check that found it.

mod archive;
mod faults;
mod history;
mod network;
mod node;
mod nodes;
mod session;
mod setup;
mod time;
mod world;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use pagewake_recoverylog::Environment;
use parking_lot::Mutex;

use self::archive::Archive;
use self::faults::{Fault, Kind};
use self::history::History;
use self::node::Duty;
use self::nodes::{Call, Fit, Nodes};
use self::session::Session;
use self::setup::Setup;
use self::time::clock::TRUE_RATE;
use self::time::process::Process;
use self::time::timeline::Timeline;
use self::world::World;
use crate::tally::{CLUSTER_CYCLES, Tally};

const CYCLES_PER_SEED: u64 = 500;
/// In real time. Simulated time stands still only if a thread waits outside the scheduler, or spins.
const PATIENCE: Duration = Duration::from_secs(120);
/// In simulated time, for a cycle whose own thread is stuck in a call.
const STUCK_AFTER: Duration = Duration::from_secs(600);

/// A run that has kept every promise.
#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub tally: Tally,
    /// Of every event's time and thread, and of every append's bytes.
    pub digest: u64,
}

/// With `is_traced`, it prints what happens to standard error.
pub fn run(seed: u64, is_traced: bool) -> Result<Outcome> {
    let (timeline, scratch) = (Timeline::new(seed), tempfile::tempdir()?);
    let (verdict, verdicts) = mpsc::channel();
    let world = Arc::new(World {
        setup: Setup::choose(&mut timeline.random()),
        timeline: timeline.clone(),
        server: Arc::default(),
        history: Mutex::new(History::new()),
        tally: Mutex::default(),
        scratch: scratch.path().into(),
        verdict,
        is_traced,
    });
    world.trace(format_args!("{:?}", world.setup));
    // Its threads would otherwise inherit the one core of the first run.
    pagewake_recoverylog::runtime::start()?;
    let shared = world.clone();
    timeline.begin(Box::new(move || {
        shared.check(|| direct(&shared));
        shared.finish(Ok(()));
    }));
    await_verdict(&timeline, &verdicts)?;
    timeline.clear();
    let mut tally = std::mem::take(&mut *world.tally.lock());
    let server = world.server.lock();
    tally.0.insert("takeovers".into(), server.takeovers);
    tally.0.insert("slots trimmed".into(), server.first().0 - 1);
    tally
        .0
        .insert("simulated seconds".into(), timeline.now().as_secs());
    tally.count("seeds");
    let digest = timeline.digest();
    Ok(Outcome { tally, digest })
}

fn await_verdict(timeline: &Timeline, verdicts: &Receiver<Result<()>>) -> Result<()> {
    loop {
        let before = timeline.now();
        match verdicts.recv_timeout(PATIENCE) {
            Ok(verdict) => return verdict,
            Err(_) => ensure!(timeline.now() > before, "a thread is stuck at {before:?}"),
        }
    }
}

fn direct(world: &Arc<World>) -> Result<()> {
    let manager = Process::new(&world.timeline, TRUE_RATE, Arc::default());
    let rng = &mut world.timeline.random();
    manager.enter(|| {
        let nodes = unless_stuck(world, Duration::ZERO, || Nodes::start(world, &manager))?;
        let mut archive = Archive::new(world)?;
        nodes.settle(rng)?;
        for _ in 0..CYCLES_PER_SEED {
            let fault = Fault::choose(rng, &world.setup);
            unless_stuck(world, fault.length, || {
                run_cycle(&nodes, &mut archive, fault, rng)
            })?;
        }
        archive.release_pin();
        nodes.shut_down();
        anyhow::Ok(())
    })?;
    // Every other thread ends before this one wakes.
    manager.sleep(world.setup.lease);
    manager.kill();
    manager.wait_until(None, world.now() + world.setup.lease);
    Ok(())
}

fn unless_stuck<T>(world: &Arc<World>, extra: Duration, work: impl FnOnce() -> T) -> T {
    let (is_done, shared) = (Arc::new(AtomicBool::new(false)), world.clone());
    let seen = is_done.clone();
    world.timeline.after(extra + STUCK_AFTER, move || {
        shared.check(|| match seen.load(Relaxed) {
            true => Ok(()),
            false => bail!("progress: a call has not returned"),
        })
    });
    scopeguard::defer!(is_done.store(true, Relaxed));
    work()
}

fn run_cycle(nodes: &Nodes, archive: &mut Archive, fault: Fault, rng: &mut Rng) -> Result<()> {
    let (world, setup) = (&nodes.world, &nodes.world.setup);
    let takeovers = world.server.lock().takeovers;
    // Otherwise the primary's last sign of life would always be the last cycle's commit.
    if rng.u8(..3) == 0 {
        (nodes.manager).sleep((setup.lease / 2).mul_f32(rng.f32()));
    }
    // The fault meets a commit or a snapshot at any of its requests, or an idle primary.
    let requests = match rng.u8(..100) {
        0 => call_now(nodes, Session::snapshot, 30),
        1..50 => call_now(nodes, Session::write, 2),
        _ => 4,
    };
    (nodes.manager).sleep((setup.latency * requests).mul_f32(rng.f32()));
    let mut end = begin_fault(nodes, archive, fault, rng);
    if rng.u8(..setup.cycles_per_overlap) == 0 {
        (nodes.manager).sleep(fault.length.min(setup.lease * 2).mul_f32(rng.f32()));
        let second = Fault::choose(rng, setup);
        if second.kind != Kind::LongSuspend {
            end = end.max(begin_fault(nodes, archive, second, rng));
            world.count("cycles in which a second fault overlapped");
        }
    }
    nodes
        .manager
        .wait_until(None, end + Duration::from_nanos(1));
    nodes.settle(rng)?;
    archive.check(nodes, rng)?;
    world.count(CLUSTER_CYCLES);
    world.count(format!("cycles by fault: {}", fault.kind));
    world.count(format!("cycles by target: {}", fault.target));
    world.count(match world.server.lock().takeovers > takeovers {
        true => "cycles by outcome: another primary took over",
        false => "cycles by outcome: the primary stayed",
    });
    Ok(())
}

/// Returns `requests`, the number of messages that the call takes.
fn call_now(nodes: &Nodes, call: Call, requests: u32) -> u32 {
    nodes.call_after(Duration::ZERO, Session::is_primary, call);
    requests
}

/// Injects the fault, and plans the calls that clients make meanwhile.
fn begin_fault(nodes: &Nodes, archive: &mut Archive, fault: Fault, rng: &mut Rng) -> Duration {
    let lease = nodes.world.setup.lease;
    let some_time = |rng: &mut Rng| fault.length.mul_f32(rng.f32());
    if fault.kind == Kind::FarJump {
        archive.allow_for_far_jump(fault.aftermath);
        nodes.call_after(some_time(rng), Session::is_primary, Session::write);
        nodes.call_after(some_time(rng), Session::is_primary, Session::snapshot);
    }
    // Now and then two standbys race.
    if fault.length > lease && rng.u8(..8) == 0 {
        let idle = nodes
            .all
            .iter()
            .filter(|node| node.duty() == Duty::Follow && node.session().is_some());
        idle.for_each(|node| node.reassign(Duty::Promote));
    }
    let end = fault.inject(nodes, rng);
    if fault.length > lease * 2 && rng.u8(..8) == 0 {
        nodes.call_after(lease * 5 / 4, Session::is_writer, Session::outrun_others);
    }
    let calls = if fault.length > lease { 8 } else { 3 };
    for _ in 0..rng.u8(1..=calls) {
        // Clients cannot know which primary is the true one.
        let (fit, call): (Fit, Call) = match rng.u8(..5) {
            0 | 1 => (Session::is_primary, Session::write),
            2 | 3 => (Session::is_primary, Session::read),
            _ => (Session::is_follower, Session::read),
        };
        nodes.call_after(some_time(rng), fit, call);
    }
    end
}
