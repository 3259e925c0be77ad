//! What the CUDA kernels share. They are source text, compiled when first run, so one binary serves
//! the CPU and the CUDA library.

mod card;
mod compiler;
pub mod copies;
mod driver;
mod kernel;
#[cfg(test)]
pub mod recording;
mod staging;
pub mod wgmma;

pub use card::Card;
#[cfg(test)]
pub use compiler::compile_for;
pub use compiler::nvrtc_version;
pub use driver::{Pinned, keep_freed_memory, release_freed_memory};
pub use kernel::{Kernel, Source, TensorBox};
pub use staging::{PendingDownload, Staging};
