//! Lists the cases of a setting, and runs all of them or a sample.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::anyhow;

use crate::fault::{Call, Case, Effect, Fault, Phase};
use crate::place::{Place, Setting};
use crate::scenario::Scenario;

/// `all`, or texts that pick cases, such as `Delay, Trim|Quota`. Without it, a sample is run.
const CHOICE: &str = "PAGEWAKE_CALL_FAULTS";
const SAMPLE_SEED: u64 = 1;
const SAMPLES_PER_FAULT: usize = 3;
const HANG: Duration = Duration::from_secs(240);
const BUSY_LANES: usize = 8;
/// For the cases that wait seconds for a time-out.
const WAITING_LANES: usize = 16;

pub struct Sweep {
    setting: Arc<Setting>,
    /// The calls of a run without a fault.
    pub calls: Vec<(Call, Effect)>,
}

/// What a run did.
struct Run {
    injected: Option<Call>,
    calls: Vec<(Call, Effect)>,
}

impl Sweep {
    pub fn new(setting: Setting) -> Self {
        let setting = Arc::new(setting);
        let mut calls = run_case(&setting, None).expect("with no fault").calls;
        calls.retain(|(call, _)| call.phase < Phase::Overtime);
        let phases = BTreeSet::from_iter(calls.iter().map(|(call, _)| call.phase));
        assert_eq!(phases.len(), Phase::Overtime as usize, "only {phases:?}");
        Self { setting, calls }
    }

    /// Each of the faults on each call that it applies to.
    pub fn cases(&self, faults: &[Fault]) -> Vec<Case> {
        let cases_of = |&fault: &Fault| {
            let calls = self.calls.iter();
            let suitable = calls.filter(move |(_, effect)| fault.applies_to(*effect));
            suitable.cloned().map(move |(call, _)| Case { fault, call })
        };
        faults.iter().flat_map(cases_of).collect()
    }

    /// `regressions` are run with any sample.
    pub fn run(&self, cases: Vec<Case>, regressions: &[Case]) {
        for case in regressions {
            let first = Call {
                nth: 1,
                ..case.call.clone()
            };
            let is_made = self.calls.iter().any(|(call, _)| *call == first);
            assert!(is_made, "the scenario no longer has such a call: {case}");
        }
        let (start, total) = (Instant::now(), cases.len());
        let (waiting, busy) = (choose(cases, regressions).into_iter())
            .partition::<Vec<_>, _>(|case| case.fault == Fault::Delay);
        let queues = [(waiting, WAITING_LANES), (busy, BUSY_LANES)];
        let queues = queues.map(|(cases, lanes)| (Mutex::new(cases), lanes));
        let outcomes = Mutex::new(BTreeMap::new());
        thread::scope(|scope| {
            for (queue, lanes) in &queues {
                let (next, outcomes) = (|| queue.lock().unwrap().pop(), &outcomes);
                for _ in 0..*lanes {
                    scope.spawn(move || {
                        while let Some(case) = next() {
                            let outcome = self.run_one(&case);
                            outcomes.lock().unwrap().insert(case, outcome);
                        }
                    });
                }
            }
        });
        let outcomes = outcomes.into_inner().unwrap();
        let count = |wanted| outcomes.values().filter(|found| **found == wanted).count();
        println!(
            "{} calls, {total} cases; ran {} in {:.0?}, of which {} hit a later call",
            self.calls.len(),
            outcomes.len(),
            start.elapsed(),
            count(Outcome::Displaced),
        );
        assert!(!outcomes.is_empty(), "{CHOICE} picks no case");
        assert_eq!(count(Outcome::Failed), 0, "cases have failed");
    }

    fn run_one(&self, case: &Case) -> Outcome {
        let failure = match run_case(&self.setting, Some(case.clone())).map(|run| run.injected) {
            Ok(Some(call)) if call == case.call => return Outcome::Passed,
            Ok(Some(_)) => return Outcome::Displaced,
            Ok(None) => anyhow!("the fault was never injected"),
            Err(failure) => failure,
        };
        println!("FAILED {case}:\n  {failure}");
        Outcome::Failed
    }
}

#[derive(PartialEq)]
enum Outcome {
    Passed,
    /// It passed, with the fault on a later call.
    Displaced,
    Failed,
}

fn choose(mut cases: Vec<Case>, regressions: &[Case]) -> BTreeSet<Case> {
    let choice = env::var(CHOICE).ok();
    if choice.is_none() {
        cases.sort();
        fastrand::Rng::with_seed(SAMPLE_SEED).shuffle(&mut cases);
        let mut taken = std::collections::HashMap::<_, usize>::new();
        cases.retain(|case| {
            let count = taken.entry(std::mem::discriminant(&case.fault));
            *count.and_modify(|count| *count += 1).or_insert(1) <= SAMPLES_PER_FAULT
        });
    }
    let text = choice.filter(|text| text != "all").unwrap_or_default();
    let is_picked = |case: &Case| text.split('|').any(|text| case.to_string().contains(text));
    (cases.into_iter().chain(regressions.to_vec()))
        .filter(is_picked)
        .collect()
}

/// On a thread of its own, which is left behind if it hangs.
fn run_case(setting: &Arc<Setting>, case: Option<Case>) -> anyhow::Result<Run> {
    let (setting, (sender, receiver)) = (setting.clone(), mpsc::channel());
    thread::spawn(move || {
        let place = Place::new(&setting, case);
        let run = Scenario::run(&place).map(|()| Run {
            injected: place.injector.injected(),
            calls: place.injector.finish(),
        });
        // The server stops when the last holder of its setting lets go, which must be the test.
        drop(place);
        drop(setting);
        sender.send(run)
    });
    (receiver.recv_timeout(HANG)).map_err(|cause| anyhow!("it hangs or has panicked: {cause}"))?
}
