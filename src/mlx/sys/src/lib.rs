//! MLX's C API for mlx-rs, and the bridge that runs our functions inside the MLX graph.
//!
//! Read `build/main.rs` for how the library is found, and `native/bridge.h` for the bridge.

#[allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;

pub use bindings::*;
