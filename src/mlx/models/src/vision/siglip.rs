//! Loads SigLIP (arXiv 2303.15343), with the connector of Idefics3 or of Gemma 3.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use slabserve_kernels::{AttentionBias, EncoderSpec};

use super::embedding::PatchEmbedding;
use super::{PatchGeometry, PatchMerger, Projector, VisionBlock, VisionTower};
use crate::config::{Epsilon, ModelConfig, Size};
use crate::layers::{Mlp, Rotary, activation_fn};
use crate::weights::{Projection, Weights};

#[derive(Deserialize)]
struct Fields {
    hidden_size: Size,
    intermediate_size: Size,
    num_hidden_layers: Size<1, 1024>,
    num_attention_heads: Size,
    image_size: Size,
    patch_size: Size<1, 256>,
    hidden_act: Option<String>,
    layer_norm_eps: Epsilon,
}

#[derive(Deserialize)]
struct ConnectorFields {
    scale_factor: Option<Size<1, 16>>,
    mm_tokens_per_image: Option<Size>,
}

/// Idefics3's connector is a pixel shuffle and one matrix.
pub fn load_idefics3(
    config: &ModelConfig,
    weights: &Weights,
    outputs: usize,
) -> Result<Option<VisionTower>> {
    let Some((tower, fields)) = find(config, weights, [1152, 16, 32])? else { return Ok(None) };
    let merge = config.parse::<ConnectorFields>()?.scale_factor.map_or(2, |size| size.0);
    ensure!(fields.side().is_multiple_of(merge), "scale_factor does not divide an image's patches");
    let prefix = weights.find_prefix("connector", "vision_model").unwrap_or("model.");
    let name = format!("{prefix}connector.modality_projection.proj");
    let connector =
        weights.linear(&name, [outputs, fields.hidden_size.0 * merge * merge], false)?;
    load(&tower, &fields, merge, Projector::Linear(connector.matrix), outputs).map(Some)
}

/// Gemma 3's connector pools squares of patches, and then has a norm and one matrix.
pub fn load_gemma3(
    config: &ModelConfig,
    weights: &Weights,
    outputs: usize,
) -> Result<Option<VisionTower>> {
    const NAME: &str = "multi_modal_projector";
    let Some((tower, fields)) = find(config, weights, [768, 12, 16])? else { return Ok(None) };
    let Some(parent) = weights.find_module(NAME, "vision_tower", "model") else { return Ok(None) };
    let tokens = config.parse::<ConnectorFields>()?.mm_tokens_per_image.map_or(256, |size| size.0);
    ensure!(
        tokens.isqrt().pow(2) == tokens && fields.side().is_multiple_of(tokens.isqrt()),
        "an image's patches cannot be pooled into the {tokens} of mm_tokens_per_image"
    );
    let (mut connector, Size(hidden)) = (parent.at(NAME), fields.hidden_size);
    connector.norm_offset = 1.0;
    let weight = connector.transposed("mm_input_projection_weight", &[outputs, hidden])?;
    let projector = Projector::Pooled(
        connector.rms_norm("mm_soft_emb_norm", hidden, fields.layer_norm_eps.0)?,
        connector.matrix(&[Projection { weight, bias: None, lora_target: None }])?,
    );
    let tower = load(&tower, &fields, fields.side() / tokens.isqrt(), projector, outputs)?;
    Ok(Some(VisionTower { is_bidirectional: true, ..tower }))
}

impl Fields {
    /// The side of an image, in patches.
    fn side(&self) -> usize {
        self.image_size.0 / self.patch_size.0
    }
}

/// Finds the encoder and reads its config. The last argument has the defaults in which families
/// differ, since configs leave out what equals them.
fn find<'a>(
    config: &ModelConfig,
    weights: &Weights<'a>,
    [hidden, heads, patch]: [usize; 3],
) -> Result<Option<(Weights<'a>, Fields)>> {
    let tower = weights.find_module("encoder", "embeddings", "model.vision_model");
    let (Some(vision), Some(tower)) = (config.of_vision_model(), tower) else { return Ok(None) };
    let default = [
        ("hidden_size", hidden),
        ("intermediate_size", 3072),
        ("num_hidden_layers", 12),
        ("num_attention_heads", heads),
        ("image_size", 224),
        ("patch_size", patch),
    ];
    let vision = default.into_iter().fold(vision, |vision, (key, value)| vision.or(key, value));
    let fields: Fields = vision.or("layer_norm_eps", 1e-6).parse().context("in vision_config")?;
    ensure!(
        fields.hidden_size.0.is_multiple_of(fields.num_attention_heads.0),
        "vision_config's hidden_size is not a multiple of its heads"
    );
    ensure!(fields.side() > 0, "vision_config's image_size is less than its patch_size");
    Ok(Some((tower, fields)))
}

/// `merge` is the side of a token, in patches.
fn load(
    tower: &Weights,
    fields: &Fields,
    merge: usize,
    projector: Projector,
    outputs: usize,
) -> Result<VisionTower> {
    let (Size(hidden), Size(width), Size(heads)) =
        (fields.hidden_size, fields.intermediate_size, fields.num_attention_heads);
    let (Size(patch), side) = (fields.patch_size, fields.side());
    let function = activation_fn(fields.hidden_act.as_deref().unwrap_or("gelu_pytorch_tanh"))?;
    let eps = fields.layer_norm_eps.0;

    let geometry = PatchGeometry { patch, merge, frames: 1 };
    let block = |index: usize| {
        let block = tower.at("encoder.layers").at(index);
        let project = |name| block.at("self_attn").projection(name, [hidden, hidden], true);
        Ok(VisionBlock {
            norm1: block.layer_norm("layer_norm1", hidden, eps, true)?,
            qkv: block.matrix(&[project("q_proj")?, project("k_proj")?, project("v_proj")?])?,
            attention: tower.backend.encoder_attention(
                EncoderSpec { heads, head_dim: hidden / heads, frequencies: 1 },
                AttentionBias::None,
            )?,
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
    Ok(VisionTower {
        geometry,
        tile_tokens: Some((side / merge).pow(2)),
        is_bidirectional: false,
        hidden,
        outputs,
        embedding: PatchEmbedding::load(
            &tower.at("embeddings.patch_embedding"),
            geometry,
            hidden,
            &[patch, patch],
            true,
        )?
        .with_positions(tower, "embeddings.position_embedding", side, hidden)?,
        rope: tower.backend.rope(Rotary::none().frequencies, 1.0)?,
        window: None,
        blocks: (0..fields.num_hidden_layers.0).map(block).collect::<Result<_>>()?,
        block_parameters: 4 * hidden * hidden + 2 * hidden * width,
        merger: PatchMerger {
            norm: tower.layer_norm("post_layernorm", hidden, eps, true)?,
            norm_width: hidden,
            projector,
        },
    })
}
