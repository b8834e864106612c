//! The first query of a node with an empty directory, at two sizes and behind a slow link.

mod litestream;
mod node;
mod orders;
mod timing;

use crate::harness::Group;

pub const GROUPS: &[Group] = &[("cold", timing::cold)];
