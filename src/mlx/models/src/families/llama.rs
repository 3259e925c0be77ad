//! Llama (arXiv 2302.13971): rotary attention and a gated MLP in each layer.

use anyhow::Result;
use serde::Deserialize;
use slabserve_kernels::Curve;

use super::outline::Outline;
use crate::Model;
use crate::config::{Config, Size};
use crate::layers::{AttentionConfig, Mlp, Rotary, SelfAttention};
use crate::weights::Weights;

pub fn load(config: &Config, weights: &Weights) -> Result<Model> {
    Llama::read(config, 2048, None)?.build(config, weights)
}

/// Its relatives change a few of these fields.
pub struct Llama {
    pub outline: Outline,
    pub attention: AttentionConfig,
    /// One for each layer.
    pub windows: Vec<Option<usize>>,
}

#[derive(Deserialize)]
struct MlpFields {
    intermediate_size: Size,
    mlp_bias: Option<bool>,
}

impl Llama {
    pub fn read(
        config: &Config,
        usual_context: usize,
        usual_head_dim: Option<usize>,
    ) -> Result<Self> {
        let outline = Outline::read(config, usual_context)?;
        Ok(Self {
            attention: AttentionConfig::read(config, usual_head_dim)?,
            windows: vec![None; outline.layers],
            outline,
        })
    }

    pub fn build(self, config: &Config, weights: &Weights) -> Result<Model> {
        let Self { outline, attention, windows } = self;
        let MlpFields { intermediate_size: Size(width), mlp_bias } = config.parse()?;
        let rotary = Rotary::read(config, attention.spec.head_dim, outline.context)?;
        outline.build(weights, rotary, |index| {
            let block = weights.at(&outline.names.layers).at(index);
            let self_attn =
                SelfAttention::load(&block.at("self_attn"), &attention, windows[index])?;
            let (sizes, biased) = ([outline.hidden, width], mlp_bias == Some(true));
            let mlp = Mlp::gated(&block.at("mlp"), Mlp::GATED_NAMES, sizes, Curve::Silu, biased)?;
            outline.block(&block, self_attn, Box::new(mlp))
        })
    }
}
