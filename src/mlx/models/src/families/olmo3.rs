//! OLMo 3: OLMo 2 with a sliding window in three layers of four. Only the full layers scale their
//! rotary frequencies.

use anyhow::Result;

use super::olmo2;
use crate::Decoder;
use crate::config::ModelConfig;
use crate::layers::{Rotary, patterned_windows};
use crate::weights::Weights;

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let theta = config.0["rope_parameters"]["rope_theta"].as_f64().unwrap_or(5e5);
    let config = &config.or("rope_theta", theta);
    let mut llama = olmo2::read(config)?;
    llama.windows = patterned_windows(config, llama.decoder.layers, 4)?;
    let (head_dim, context) = (llama.attention.spec.head_dim, llama.decoder.context);
    let full = Rotary::read_full(config, head_dim, context)?;
    let sliding = Rotary::read_sliding(config, "rope_theta", head_dim, context)?;
    olmo2::build(config, weights, llama, full)?.with_second_rope(weights.backend, sliding)
}
