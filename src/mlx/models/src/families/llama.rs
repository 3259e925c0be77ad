//! Llama (arXiv 2302.13971): rotary attention and a gated MLP in each layer.

use anyhow::Result;
use serde::Deserialize;
use slabserve_kernels::ActivationFn;

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::{ModelConfig, Size};
use crate::layers::{AttentionConfig, Mlp, Rotary, SelfAttention};
use crate::weights::Weights;

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    Llama::read(config, 2048, None)?.build(config, weights)
}

/// Llama's settings, of which related families change a few.
pub struct Llama {
    pub decoder: DecoderConfig,
    pub attention: AttentionConfig,
    /// The sliding window of each layer.
    pub windows: Vec<Option<usize>>,
}

#[derive(Deserialize)]
struct MlpFields {
    intermediate_size: Size,
    mlp_bias: Option<bool>,
}

impl Llama {
    pub fn read(
        config: &ModelConfig,
        default_context: usize,
        default_head_dim: Option<usize>,
    ) -> Result<Self> {
        let decoder = DecoderConfig::read(config, default_context)?;
        Ok(Self {
            attention: AttentionConfig::read(config, default_head_dim)?,
            windows: vec![None; decoder.layers],
            decoder,
        })
    }

    pub fn build(self, config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
        self.build_by_layer(config, weights, |_, _| ())
    }

    /// `adjust` changes the attention of the layer with the given index.
    pub fn build_by_layer(
        self,
        config: &ModelConfig,
        weights: &Weights,
        adjust: impl Fn(usize, &mut AttentionConfig),
    ) -> Result<Decoder> {
        let Self { decoder, attention, windows } = self;
        let MlpFields { intermediate_size: Size(width), mlp_bias } = config.parse()?;
        let rotary = Rotary::read(config, attention.spec.head_dim, decoder.context)?;
        decoder.build(weights, rotary, |index| {
            let block = weights.at(&decoder.names.layers).at(index);
            let mut attention = attention.clone();
            adjust(index, &mut attention);
            let self_attn =
                SelfAttention::load(&block.at("self_attn"), &attention, windows[index])?;
            let (sizes, biased) = ([decoder.hidden, width], mlp_bias == Some(true));
            let mlp =
                Mlp::gated(&block.at("mlp"), Mlp::GATED_NAMES, sizes, ActivationFn::Silu, biased)?;
            decoder.block(&block, self_attn, Box::new(mlp))
        })
    }
}
