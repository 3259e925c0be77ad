//! What the CUDA kernels share. They are source text, compiled by MLX when first run, so one binary
//! serves the CPU and the CUDA library.

mod driver;
mod kernel;
mod staging;

pub use driver::keep_freed_memory;
pub use kernel::{Kernel, Source};
pub use staging::{Receipt, Staging};
