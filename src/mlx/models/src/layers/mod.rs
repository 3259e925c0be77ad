//! The parts that families share. Fields carry the names that checkpoints use.

mod attention;
mod mlp;
mod residual;
mod rotary;
mod vocabulary;
mod window;

pub use attention::{AttentionConfig, SelfAttention};
pub use mlp::GatedMlp;
pub use residual::Residual;
pub use rotary::Rotary;
pub use vocabulary::Vocabulary;
pub use window::sliding_windows;
