//! LFM2: a short gated convolution in most layers and attention in the others.

use anyhow::{Context, Result};
use serde::Deserialize;
use slabserve_kernels::ActivationFn;

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::{ConvKernelSize, Epsilon, ModelConfig, Size, derived_size};
use crate::decoder::Layer;
use crate::layers::{
    AttentionConfig, LayerKind, Mlp, Rotary, SelfAttention, ShortConv, layers_of_kind,
};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    norm_eps: Option<Epsilon>,
    tie_embedding: Option<bool>,
    tie_word_embeddings: Option<bool>,
    full_attn_idxs: Option<Vec<usize>>,
    #[serde(rename = "conv_L_cache")]
    taps: Option<ConvKernelSize>,
    conv_bias: Option<bool>,
    block_ff_dim: Option<Size>,
    intermediate_size: Option<Size>,
    block_auto_adjust_ff_dim: Option<bool>,
    /// A null also turns off the rounding to `block_multiple_of`, but an absent field does not.
    #[serde(default = "one")]
    block_ffn_dim_multiplier: Option<f64>,
    block_multiple_of: Option<Size>,
}

fn one() -> Option<f64> {
    Some(1.0)
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let width = config.parse::<Fields>()?.mlp_width()?;
    build(config, weights, |_, mlp, hidden| load_mlp(mlp, [hidden, width]))
}

/// MLX's converter gives the projections their usual names if the model has experts.
pub fn load_mlp(weights: &Weights, sizes: [usize; 2]) -> Result<Box<dyn Layer>> {
    let names = if weights.has_under("gate_proj") { Mlp::GATED_NAMES } else { ["w1", "w3", "w2"] };
    Ok(Box::new(Mlp::gated(weights, names, sizes, ActivationFn::Silu, false)?))
}

/// `feed_forward` loads a layer's MLP from its index, its weights and the hidden size.
pub fn build(
    config: &ModelConfig,
    weights: &Weights,
    feed_forward: impl Fn(usize, &Weights, usize) -> Result<Box<dyn Layer>>,
) -> Result<Decoder> {
    let (mut decoder, fields): (_, Fields) =
        (DecoderConfig::read(config, 128_000)?, config.parse()?);
    decoder.eps = fields.norm_eps.map_or(1e-5, |eps| eps.0);
    decoder.tied = fields.tie_embedding.or(fields.tie_word_embeddings).unwrap_or(true);
    decoder.names.norm = "model.embedding_norm".into();

    let mut attention = AttentionConfig::read(config, None)?;
    attention.head_norms = Some((["q_layernorm", "k_layernorm"], decoder.eps));
    attention.o_name = "out_proj";
    let unlisted =
        |index| fields.full_attn_idxs.as_ref().is_some_and(|listed| !listed.contains(&index));
    let convolves = layers_of_kind(config, decoder.layers, LayerKind::Recurrent, unlisted)?;
    let taps = fields.taps.map_or(3, |size| size.0);

    let rotary =
        Rotary::read(&config.or("rope_theta", 1e6), attention.spec.head_dim, decoder.context)?;
    decoder.build(weights, rotary, |index| {
        let block = weights.at("model.layers").at(index);
        let mixer = if convolves[index] {
            ShortConv::load(
                &block.at("conv"),
                decoder.hidden,
                taps,
                fields.conv_bias == Some(true),
            )?
        } else {
            SelfAttention::load(&block.at("self_attn"), &attention, None)?
        };
        let mlp = feed_forward(index, &block.at("feed_forward"), decoder.hidden)?;
        Ok([
            decoder.branch(&block, "operator_norm", mixer)?,
            decoder.branch(&block, "ffn_norm", mlp)?,
        ])
    })
}

impl Fields {
    fn mlp_width(&self) -> Result<usize> {
        let Size(stated) = self
            .block_ff_dim
            .or(self.intermediate_size)
            .context("config.json has no block_ff_dim")?;
        if self.block_auto_adjust_ff_dim == Some(false) {
            return Ok(stated);
        }
        let (shrunk, multiple) =
            (2 * stated / 3, self.block_multiple_of.map_or(256, |size| size.0));
        let scaled =
            |factor: f64| ((factor * shrunk as f64) as u32 as usize).next_multiple_of(multiple);
        let width = self.block_ffn_dim_multiplier.map_or(shrunk, scaled);
        derived_size(width, "two thirds of block_ff_dim, times block_ffn_dim_multiplier")
    }
}
