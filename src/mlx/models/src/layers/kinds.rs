//! Reads which layers have full attention, a sliding window or recurrent state.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::config::{ModelConfig, Size};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
pub enum LayerKind {
    #[serde(rename = "full_attention", alias = "attention")]
    Full,
    #[serde(rename = "sliding_attention")]
    Sliding,
    #[serde(rename = "linear_attention", alias = "mamba", alias = "conv")]
    Recurrent,
}

#[derive(Deserialize)]
struct Lists {
    layer_types: Option<Vec<LayerKind>>,
    layers_block_type: Option<Vec<LayerKind>>,
}

/// Says for each layer whether it is of `kind`; the others have full attention. `by_default`
/// decides if the config has no list.
pub fn layers_of_kind(
    config: &ModelConfig,
    layers: usize,
    kind: LayerKind,
    by_default: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let lists: Lists = config.parse()?;
    let Some(listed) = lists.layer_types.or(lists.layers_block_type) else {
        return Ok((0..layers).map(by_default).collect());
    };
    ensure!(
        listed.len() == layers,
        "config.json lists {} layer_types for {layers} layers",
        listed.len()
    );
    let known = listed.iter().all(|&each| each == kind || each == LayerKind::Full);
    ensure!(known, "config.json's layer_types has a kind of layer that this family lacks");
    Ok(listed.into_iter().map(|each| each == kind).collect())
}

#[derive(Deserialize)]
struct Window {
    /// Null means no window, and an absent field means the default window.
    #[serde(default = "default_window")]
    sliding_window: Option<NonZeroUsize>,
}

fn default_window() -> Option<NonZeroUsize> {
    NonZeroUsize::new(4096)
}

/// Returns the window of each layer. Unless the config lists them, layers from `first` on slide.
pub fn sliding_windows(
    config: &ModelConfig,
    layers: usize,
    first: usize,
) -> Result<Vec<Option<usize>>> {
    windows(config, layers, |layer| layer >= first)
}

#[derive(Deserialize)]
struct Pattern {
    sliding_window_pattern: Option<Size>,
}

/// Returns the window of each layer, where the last layer of each period has full attention.
pub fn patterned_windows(
    config: &ModelConfig,
    layers: usize,
    default: usize,
) -> Result<Vec<Option<usize>>> {
    let period = config.parse::<Pattern>()?.sliding_window_pattern.map_or(default, |size| size.0);
    windows(config, layers, |layer| !(layer + 1).is_multiple_of(period))
}

/// Returns the window of each layer. `by_default` says which slide if the config has no list.
pub fn windows(
    config: &ModelConfig,
    layers: usize,
    by_default: impl Fn(usize) -> bool,
) -> Result<Vec<Option<usize>>> {
    let window = config.parse::<Window>()?.sliding_window.map(NonZeroUsize::get);
    let slides = layers_of_kind(config, layers, LayerKind::Sliding, by_default)?;
    Ok(slides.into_iter().map(|slides| window.filter(|_| slides)).collect())
}
