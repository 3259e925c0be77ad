//! LFM2: a short gated convolution in most layers and attention in the others.

use anyhow::{Context, Result};
use serde::Deserialize;
use slabserve_kernels::ActivationFn;

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::{ConvKernelSize, Epsilon, ModelConfig, Size, derived_size};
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
    let (taps, width) = (fields.taps.map_or(3, |size| size.0), fields.mlp_width()?);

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
        let (names, sizes) = (["w1", "w3", "w2"], [decoder.hidden, width]);
        let mlp = Mlp::gated(&block.at("feed_forward"), names, sizes, ActivationFn::Silu, false)?;
        Ok([
            decoder.branch(&block, "operator_norm", mixer)?,
            decoder.branch(&block, "ffn_norm", Box::new(mlp))?,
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
