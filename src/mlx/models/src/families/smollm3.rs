//! SmolLM3: Llama with no positions in every fourth layer.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::llama::Llama;
use crate::Decoder;
use crate::config::{ModelConfig, Size};
use crate::layers::{Rotary, windows};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    /// Despite its name, this has a one for each layer with RoPE.
    no_rope_layers: Option<Vec<Size<0, 1>>>,
    no_rope_layer_interval: Size,
    use_sliding_window: Option<bool>,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "rope_theta": 2e6, "num_key_value_heads": 4, "no_rope_layer_interval": 4,
        "sliding_window": null, "tie_word_embeddings": true,
    }));
    let (mut llama, fields): (_, Fields) = (Llama::read(config, 32_768, None)?, config.parse()?);
    let layers = llama.decoder.layers;
    let listed = fields.no_rope_layers.as_ref().map_or(layers, Vec::len);
    ensure!(listed >= layers, "config.json lists {listed} no_rope_layers for {layers} layers");
    let lacks_rope = |layer: usize| match &fields.no_rope_layers {
        Some(flags) => flags[layer].0 == 0,
        None => (layer + 1).is_multiple_of(fields.no_rope_layer_interval.0),
    };
    let slides = |layer| fields.use_sliding_window == Some(true) && lacks_rope(layer);
    llama.windows = windows(config, layers, slides)?;

    let model = llama.build_by_layer(config, weights, |layer, attention| {
        if lacks_rope(layer) {
            attention.uses_second_rope = true;
            attention.spec.frequencies = Rotary::none().frequencies.len();
        }
    })?;
    model.with_second_rope(weights.backend, Rotary::none())
}
