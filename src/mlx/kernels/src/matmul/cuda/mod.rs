//! CUDA matmuls. MLX's is near the GPU's limit for floats and many tokens, but not for
//! quantised weights.

mod floats;
mod product;
mod quantized;
mod weights;

pub use floats::Floats;
pub use product::{TensorCoreMatmul, Tiles, tile_for};
pub use quantized::Quantized;
pub use weights::Weights;
