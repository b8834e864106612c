//! The store on a three-node NATS cluster that syncs before it acknowledges.

mod commits;
mod takeover;

use anyhow::{Result, ensure};
use pagewake_tests::network::Nats;

use crate::Group;

pub const GROUPS: &[Group] = &[("nats", commits::commits), ("takeover", takeover::small)];
pub const LONG: &[Group] = &[("takeover_1gb", takeover::large)];

fn cluster() -> Result<Nats> {
    let nats = Nats::cluster();
    ensure!(
        nats.syncs,
        "these benchmarks need NATS 2.10 or later, for sync_interval"
    );
    Ok(nats)
}
