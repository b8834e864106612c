//! The wheel and the npm package, installed outside the checkout, under the manual's examples.
//!
//! The packages hold the programs of this build. `scripts/check-install` tests the portable ones.

mod node;
mod project;
mod python;
mod traffic;
