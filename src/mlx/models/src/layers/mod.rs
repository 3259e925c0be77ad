//! The parts that families share. Fields carry the names that checkpoints use.

mod attention;
mod combined;
mod conv;
mod deepseek_mlp;
mod delta_net;
mod gate;
mod kinds;
mod latent_attention;
mod linear;
mod mamba;
mod mlp;
mod moe;
mod mrope;
mod per_layer_embedding;
mod qkv;
mod recurrent;
mod rotary;
mod vocabulary;

pub use attention::{AttentionConfig, SelfAttention};
pub use combined::{NoNorm, ParallelLayers, PostNormed};
pub use conv::{ShortConv, is_raw_conv};
pub use deepseek_mlp::{DeepseekMlp, DeepseekRouting};
pub use delta_net::load_delta_net;
pub use gate::OutputGate;
pub use kinds::{LayerKind, layers_of_kind, patterned_windows, sliding_windows, windows};
pub use latent_attention::{LatentAttention, LatentConfig};
pub use linear::Linear;
pub use mamba::{MambaConfig, load_mamba};
pub use mlp::{Mlp, activation_fn};
pub use moe::{MoeConfig, SparseLayers, SparseMoe};
pub use mrope::MropeSections;
pub use per_layer_embedding::{PerLayerEmbedding, PerLayerInput};
pub use qkv::QkForm;
pub use rotary::Rotary;
pub use vocabulary::EmbeddingAndHead;
