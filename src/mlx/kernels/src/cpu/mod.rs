//! What the tuned CPU kernels share.
//!
//! Every output element is summed in an order that depends on neither the batch, the chunking nor
//! the thread count. That makes a request's logits bit-identical in any company.

mod disjoint;
pub mod math;
mod node;
mod panel;
mod workers;

pub use disjoint::Disjoint;
pub use node::node;
pub use panel::{
    Lanes, MAX_TILE_ROWS, PANEL, Prefetch, Stored, accumulate, aligned, with_features,
};
pub(crate) use panel::{vectorized, with_stored, with_tile_rows};
#[cfg(target_arch = "aarch64")]
pub use pulp::aarch64::Neon as Vectors;
#[cfg(target_arch = "x86_64")]
pub use pulp::x86::V3 as Vectors;
pub use workers::Workers;
