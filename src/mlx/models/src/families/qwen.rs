//! Qwen2 (arXiv 2407.10671) and Qwen3 (arXiv 2505.09388): Llama with changes to attention.

use anyhow::Result;
use serde::Deserialize;

use super::llama::{Defaults, Layout};
use crate::Architecture;
use crate::config::Config;
use crate::layers::sliding_windows;

/// Queries, keys and values have biases.
pub fn qwen2(config: &Config) -> Result<Box<dyn Architecture>> {
    let mut layout = layout(config, None)?;
    (layout.attention.qkv_bias, layout.attention.o_bias) = (true, false);
    Ok(Box::new(layout))
}

/// Each query and key head is normalised.
pub fn qwen3(config: &Config) -> Result<Box<dyn Architecture>> {
    let mut layout = layout(config, Some(128))?;
    layout.attention.head_norm_eps = Some(layout.eps);
    Ok(Box::new(layout))
}

#[derive(Deserialize)]
struct Fields {
    use_sliding_window: Option<bool>,
    /// Despite its name, how many layers come before the first that slides.
    max_window_layers: Option<usize>,
}

fn layout(config: &Config, head_dim: Option<usize>) -> Result<Layout> {
    let mut layout = Layout::read(config, &Defaults { context: 32_768, head_dim })?;
    let fields: Fields = config.parse()?;
    if fields.use_sliding_window == Some(true) {
        let first = fields.max_window_layers.unwrap_or(28);
        layout.windows = sliding_windows(config, layout.windows.len(), first)?;
    }
    Ok(layout)
}
