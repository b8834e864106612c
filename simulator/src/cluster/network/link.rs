//! One machine's link to the server, and what it does to messages.

use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;

/// What a request is for. A fault can hit some of these and spare the others, as when they go to
/// different servers of a cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Channel {
    Append,
    Read,
    Lease,
    Snapshots,
}

pub const CHANNELS: [Channel; 4] = [
    Channel::Append,
    Channel::Read,
    Channel::Lease,
    Channel::Snapshots,
];

#[derive(Clone, Copy, Debug, PartialEq, derive_more::Display)]
pub enum Trouble {
    #[display("a cut link")]
    Cut,
    #[display("refused connections")]
    Refusing,
    #[display("a link that loses requests only")]
    LosesRequests,
    #[display("a link that loses answers only")]
    LosesAnswers,
    #[display("a slow link")]
    Slow,
    #[display("late requests")]
    LateRequests,
    #[display("late answers")]
    LateAnswers,
    #[display("a link that loses and repeats some messages")]
    Flaky,
}

#[derive(Clone, Debug)]
pub struct LinkFault {
    pub trouble: Trouble,
    pub channels: Vec<Channel>,
    /// True times.
    pub start: Duration,
    pub end: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Request,
    Answer,
}

pub struct Link {
    /// The most that a message takes without a fault.
    latency: Duration,
    faults: Mutex<Vec<LinkFault>>,
}

impl Link {
    pub fn new(latency: Duration) -> Self {
        let faults = Mutex::default();
        Self { latency, faults }
    }

    pub fn add(&self, fault: LinkFault) {
        let mut faults = self.faults.lock();
        faults.retain(|earlier| earlier.end > fault.start);
        faults.push(fault);
    }

    pub fn fault(&self, channel: Channel, now: Duration) -> Option<LinkFault> {
        let applies = |fault: &&LinkFault| now < fault.end && fault.channels.contains(&channel);
        self.faults.lock().iter().rfind(applies).cloned()
    }

    /// After how long a message arrives, and a copy of it. A late one can arrive after its fault has
    /// ended, by half of that fault's length.
    pub fn delays(
        &self,
        channel: Channel,
        direction: Direction,
        now: Duration,
        rng: &mut Rng,
    ) -> [Option<Duration>; 2] {
        let usual = self.latency / 4 + (self.latency * 3 / 4).mul_f32(rng.f32());
        let Some(fault) = self.fault(channel, now) else {
            return [Some(usual), None];
        };
        let share = ((fault.end - fault.start) / 2).mul_f32(rng.f32());
        match (fault.trouble, direction) {
            (Trouble::Cut | Trouble::Refusing, _)
            | (Trouble::LosesRequests, Direction::Request)
            | (Trouble::LosesAnswers, Direction::Answer) => [None, None],
            (Trouble::Slow, _) => [Some(usual + share / 2), None],
            (Trouble::LateRequests, Direction::Request)
            | (Trouble::LateAnswers, Direction::Answer) => [Some(fault.end - now + share), None],
            (Trouble::Flaky, _) => [usual, usual + share].map(|at| rng.bool().then_some(at)),
            _ => [Some(usual), None],
        }
    }
}
