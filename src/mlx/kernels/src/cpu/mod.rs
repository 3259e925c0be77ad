//! What the tuned CPU kernels share.
//!
//! Every output element is summed in an order that depends on neither the batch, the chunking nor
//! the thread count. That makes a request's logits bit-identical in any batch.

mod disjoint;
mod dispatch;
pub mod math;
mod node;
mod pages;
mod panel;
mod stored;
mod workers;

pub use disjoint::Disjoint;
#[cfg(target_arch = "x86_64")]
pub use dispatch::WideVectors;
pub use dispatch::{Vectors, from_fn, wide_vectors, with_features};
pub(crate) use dispatch::{vectorized, widest, with_stored, with_tile_rows};
pub use node::node;
pub use pages::PagedBytes;
pub use panel::{CACHE_LINE, Lanes, MAX_TILE_ROWS, PANEL, Prefetch, accumulate, aligned, prefetch};
pub use stored::Stored;
pub use workers::Workers;
