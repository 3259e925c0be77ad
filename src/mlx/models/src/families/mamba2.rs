//! Mamba-2 (arXiv 2405.21060): one recurrent mixer in each layer, and no attention or MLP.

use anyhow::Result;
use serde::Deserialize;

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::{ConvKernelSize, Epsilon, ModelConfig, Size, StateSize, TimeStepLimits};
use crate::layers::{MambaConfig, Rotary, load_mamba};
use crate::weights::Weights;

/// Mamba-2 has no context limit of its own, so this one applies.
const CONTEXT: usize = 1 << 20;

#[derive(Deserialize)]
struct Fields {
    num_heads: Option<Size>,
    head_dim: Option<Size>,
    n_groups: Option<Size>,
    state_size: Option<StateSize>,
    conv_kernel: Option<ConvKernelSize>,
    use_conv_bias: Option<bool>,
    use_bias: Option<bool>,
    time_step_limit: Option<TimeStepLimits>,
    layer_norm_epsilon: Option<Epsilon>,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let (mut decoder, fields): (_, Fields) =
        (DecoderConfig::read(config, CONTEXT)?, config.parse()?);
    decoder.eps = fields.layer_norm_epsilon.map_or(1e-5, |eps| eps.0);
    let embedding = if weights.has("backbone.embedding.weight") {
        "backbone.embedding"
    } else {
        "backbone.embeddings"
    };
    (decoder.names.embedding, decoder.names.norm) = (embedding.into(), "backbone.norm_f".into());

    let mamba = MambaConfig {
        hidden: decoder.hidden,
        heads: fields.num_heads.map_or(128, |size| size.0),
        head_dim: fields.head_dim.map_or(64, |size| size.0),
        groups: fields.n_groups.map_or(8, |size| size.0),
        state_size: fields.state_size.map_or(128, |size| size.0),
        taps: fields.conv_kernel.map_or(4, |size| size.0),
        conv_bias: fields.use_conv_bias != Some(false),
        projection_bias: fields.use_bias == Some(true),
        step_limits: fields.time_step_limit,
        eps: decoder.eps,
        field_names: ["num_heads", "head_dim", "n_groups"],
    };
    decoder.build(weights, Rotary::none(), |index| {
        let block = weights.at("backbone.layers").at(index);
        Ok([decoder.branch(&block, "norm", load_mamba(&block.at("mixer"), &mamba)?)?])
    })
}
