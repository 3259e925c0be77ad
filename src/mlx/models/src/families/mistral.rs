//! Mistral (arXiv 2310.06825): Llama with a sliding window in every layer.

use anyhow::Result;

use super::llama::{Defaults, Layout};
use crate::Architecture;
use crate::config::Config;
use crate::layers::sliding_windows;

pub fn mistral(config: &Config) -> Result<Box<dyn Architecture>> {
    let mut layout = Layout::read(config, &Defaults { context: 131_072, head_dim: None })?;
    layout.windows = sliding_windows(config, layout.windows.len(), 0)?;
    Ok(Box::new(layout))
}
