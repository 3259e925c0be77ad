//! Which layers attend through a sliding window.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::config::Config;

#[derive(Deserialize)]
struct Fields {
    /// Null is no window, but absent is the usual one.
    #[serde(default = "usual_window")]
    sliding_window: Option<NonZeroUsize>,
    layer_types: Option<Vec<LayerType>>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

fn usual_window() -> Option<NonZeroUsize> {
    NonZeroUsize::new(4096)
}

/// The window of each layer. Unless the config lists `layer_types`, those from `first` on slide.
pub fn sliding_windows(config: &Config, layers: usize, first: usize) -> Result<Vec<Option<usize>>> {
    let Fields { sliding_window, layer_types } = config.parse()?;
    let listed = layer_types.as_ref().map_or(layers, Vec::len);
    ensure!(listed == layers, "config.json lists {listed} layer_types for {layers} layers");
    let slides = |layer: usize| match &layer_types {
        Some(types) => types[layer] == LayerType::SlidingAttention,
        None => layer >= first,
    };
    let window = sliding_window.map(NonZeroUsize::get);
    Ok((0..layers).map(|layer| window.filter(|_| slides(layer))).collect())
}
