//! MLX's product of floats is near the card's limit for many tokens. Its quantised ones are not.

mod floats;
mod product;
mod quantized;
mod weights;

pub use floats::Floats;
pub use product::{Product, Tiles, tile_for};
pub use quantized::Quantized;
pub use weights::Weights;
