//! Loads SigLIP (arXiv 2303.15343) with Idefics3's connector, which is a pixel shuffle and one
//! matrix.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use slabserve_kernels::PatchSpec;

use super::embedding::PatchEmbedding;
use super::{PatchGeometry, PatchMerger, Projector, VisionBlock, VisionTower};
use crate::config::{Epsilon, ModelConfig, Size};
use crate::layers::{Mlp, Rotary, activation_fn};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    hidden_size: Size,
    intermediate_size: Size,
    num_hidden_layers: Size<1, 1024>,
    num_attention_heads: Size,
    image_size: Size,
    patch_size: Size<1, 256>,
    hidden_act: Option<String>,
    layer_norm_eps: Option<Epsilon>,
}

#[derive(Deserialize)]
struct ConnectorFields {
    scale_factor: Option<Size<1, 16>>,
}

pub fn load(
    config: &ModelConfig,
    weights: &Weights,
    outputs: usize,
) -> Result<Option<VisionTower>> {
    let tower = weights.find_module("encoder", "embeddings", "model.vision_model");
    let (Some(vision), Some(tower)) = (config.of_vision_model(), tower) else { return Ok(None) };
    // Configs leave out what equals transformers' defaults.
    let default = [
        ("hidden_size", 1152),
        ("intermediate_size", 3072),
        ("num_hidden_layers", 12),
        ("num_attention_heads", 16),
        ("image_size", 224),
        ("patch_size", 32),
    ];
    let vision = default.into_iter().fold(vision, |vision, (key, value)| vision.or(key, value));
    let fields: Fields = vision.parse().context("in vision_config")?;
    let (Size(hidden), Size(width), Size(heads)) =
        (fields.hidden_size, fields.intermediate_size, fields.num_attention_heads);
    let (patch, side) = (fields.patch_size.0, fields.image_size.0 / fields.patch_size.0);
    let merge = config.parse::<ConnectorFields>()?.scale_factor.map_or(2, |size| size.0);
    ensure!(
        hidden.is_multiple_of(heads),
        "vision_config's hidden_size is not a multiple of its heads"
    );
    ensure!(
        side > 0 && side.is_multiple_of(merge),
        "scale_factor does not divide an image's patches"
    );
    let function = activation_fn(fields.hidden_act.as_deref().unwrap_or("gelu_pytorch_tanh"))?;
    let eps = fields.layer_norm_eps.map_or(1e-6, |eps| eps.0);

    let geometry = PatchGeometry { patch, merge, frames: 1 };
    let block = |index: usize| {
        let block = tower.at("encoder.layers").at(index);
        let project = |name| block.at("self_attn").projection(name, [hidden, hidden], true);
        Ok(VisionBlock {
            norm1: block.layer_norm("layer_norm1", hidden, eps, true)?,
            qkv: block.matrix(&[project("q_proj")?, project("k_proj")?, project("v_proj")?])?,
            attention: weights.backend.patch_attention(PatchSpec {
                heads,
                head_dim: hidden / heads,
                frequencies: 1,
            })?,
            is_windowed: false,
            proj: block.matrix(&[project("out_proj")?])?,
            norm2: block.layer_norm("layer_norm2", hidden, eps, true)?,
            mlp: Mlp::plain(
                &block.at("mlp"),
                ["fc1", "fc2"],
                [hidden, width, hidden],
                function,
                true,
            )?,
            deepstack: None,
        })
    };
    let prefix = weights.find_prefix("connector", "vision_model").unwrap_or("model.");
    let connector = format!("{prefix}connector.modality_projection.proj");
    let connector = weights.linear(&connector, [outputs, hidden * merge * merge], false)?.matrix;
    Ok(Some(VisionTower {
        geometry,
        tile_tokens: Some((side / merge).pow(2)),
        hidden,
        outputs,
        embedding: PatchEmbedding::load(
            &tower.at("embeddings.patch_embedding"),
            geometry,
            hidden,
            &[patch, patch],
            true,
        )?
        .with_positions(&tower, "embeddings.position_embedding", side, hidden)?,
        rope: weights.backend.rope(Rotary::none().frequencies, 1.0)?,
        window: None,
        blocks: (0..fields.num_hidden_layers.0).map(block).collect::<Result<_>>()?,
        block_parameters: 4 * hidden * hidden + 2 * hidden * width,
        merger: PatchMerger {
            norm: tower.layer_norm("post_layernorm", hidden, eps, true)?,
            norm_width: hidden,
            projector: Projector::Linear(connector),
        },
    }))
}
