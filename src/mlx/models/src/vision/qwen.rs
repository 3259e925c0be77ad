//! Loads the vision encoders of Qwen2.5-VL (arXiv 2502.13923) and Qwen3-VL (arXiv 2511.21631).
//! Qwen3.5 has the latter.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use slabserve_kernels::{ActivationFn, AttentionBias, EncoderSpec};

use super::embedding::PatchEmbedding;
use super::{PatchGeometry, PatchMerger, Projector, VisionBlock, VisionTower};
use crate::config::{ModelConfig, Size};
use crate::layers::{Mlp, activation_fn};
use crate::weights::Weights;

const EPS: f32 = 1e-6;

/// An absent field has the default that transformers gives it.
#[derive(Deserialize)]
struct Fields {
    depth: Option<Size<1, 1024>>,
    hidden_size: Size,
    intermediate_size: Option<Size>,
    out_hidden_size: Option<Size>,
    num_heads: Option<Size>,
    hidden_act: Option<String>,
    patch_size: Option<Size<1, 256>>,
    spatial_merge_size: Option<Size<1, 16>>,
    temporal_patch_size: Option<Size<1, 16>>,
    window_size: Option<Size>,
    fullatt_block_indexes: Option<Vec<usize>>,
    num_position_embeddings: Option<Size>,
    deepstack_visual_indexes: Option<Vec<usize>>,
    rope_parameters: Option<RopeFields>,
}

#[derive(Deserialize)]
struct RopeFields {
    rope_theta: Option<f32>,
}

/// The settings that Qwen2.5-VL and Qwen3-VL share.
struct CommonConfig<'a> {
    fields: Fields,
    weights: Weights<'a>,
    geometry: PatchGeometry,
    spec: EncoderSpec,
    hidden: usize,
    /// The width of all the patches of one token, side by side.
    merged: usize,
    outputs: usize,
}

/// Qwen2.5-VL's encoder has RMS norms, gated MLPs, and window attention in most blocks.
pub fn load_qwen2_5(config: &ModelConfig, weights: &Weights) -> Result<Option<VisionTower>> {
    let Some(common) = CommonConfig::read(config, weights, 14)? else { return Ok(None) };
    let CommonConfig { ref fields, ref weights, hidden, merged, outputs, .. } = common;
    let (width, function) = (
        or(fields.intermediate_size, 3420),
        activation_fn(fields.hidden_act.as_deref().unwrap_or("silu"))?,
    );
    let window = or(fields.window_size, 112) / common.geometry.side();
    ensure!(window > 0, "vision_config's window_size is less than one token");
    let full = fields.fullatt_block_indexes.as_deref().unwrap_or(&[7, 15, 23, 31]);

    let block = |index: usize| {
        let block = weights.at("blocks").at(index);
        let norms = [block.rms_norm("norm1", hidden, EPS)?, block.rms_norm("norm2", hidden, EPS)?];
        let mlp = Mlp::gated(&block.at("mlp"), Mlp::GATED_NAMES, [hidden, width], function, true)?;
        Ok(VisionBlock { is_windowed: !full.contains(&index), ..common.block(&block, norms, mlp)? })
    };
    let mlp = Mlp::plain(
        &weights.at("merger.mlp"),
        ["0", "2"],
        [merged, merged, outputs],
        ActivationFn::Gelu,
        true,
    )?;
    let merger = PatchMerger {
        norm: weights.rms_norm("merger.ln_q", hidden, EPS)?,
        norm_width: hidden,
        projector: Projector::Mlp(mlp),
    };
    let blocks = (0..or(fields.depth, 32)).map(block).collect::<Result<_>>()?;
    let tower = common.tower(common.embedding(false)?, blocks, 3 * hidden * width, merger)?;
    Ok(Some(VisionTower { window: Some(window), ..tower }))
}

/// Qwen3-VL's encoder has layer norms, plain MLPs and learned positions. DeepStack features come
/// from the blocks in `default_indexes`, unless the config lists others.
pub fn load_qwen3(
    config: &ModelConfig,
    weights: &Weights,
    default_indexes: &[usize],
) -> Result<Option<VisionTower>> {
    const MLP: [&str; 2] = ["linear_fc1", "linear_fc2"];
    let Some(common) = CommonConfig::read(config, weights, 16)? else { return Ok(None) };
    let CommonConfig { ref fields, ref weights, hidden, merged, outputs, .. } = common;
    let (width, function) = (
        or(fields.intermediate_size, 4304),
        activation_fn(fields.hidden_act.as_deref().unwrap_or("gelu_pytorch_tanh"))?,
    );
    let deepstack_indexes = fields
        .deepstack_visual_indexes
        .as_deref()
        .filter(|_| !default_indexes.is_empty())
        .unwrap_or(default_indexes);

    let merger = |weights: Weights, norm_width| {
        let mlp = Mlp::plain(&weights, MLP, [merged, merged, outputs], ActivationFn::Gelu, true)?;
        anyhow::Ok(PatchMerger {
            norm: weights.layer_norm("norm", norm_width, EPS, true)?,
            norm_width,
            projector: Projector::Mlp(mlp),
        })
    };
    let block = |index: usize| {
        let block = weights.at("blocks").at(index);
        let norm = |name| block.layer_norm(name, hidden, EPS, true);
        let mlp = Mlp::plain(&block.at("mlp"), MLP, [hidden, width, hidden], function, true)?;
        let deepstack = deepstack_indexes.iter().position(|&after| after == index);
        let deepstack = deepstack
            .map(|deepstack| merger(weights.at("deepstack_merger_list").at(deepstack), merged));
        Ok(VisionBlock {
            deepstack: deepstack.transpose()?,
            ..common.block(&block, [norm("norm1")?, norm("norm2")?], mlp)?
        })
    };
    let side = or(fields.num_position_embeddings, 2304).isqrt();
    let embedding = common.embedding(true)?.with_positions(weights, "pos_embed", side, hidden)?;
    let blocks = (0..or(fields.depth, 27)).map(block).collect::<Result<_>>()?;
    common
        .tower(embedding, blocks, 2 * hidden * width, merger(weights.at("merger"), hidden)?)
        .map(Some)
}

impl<'a> CommonConfig<'a> {
    /// Returns `None` if there is no encoder. Text-only converters keep its config and drop its
    /// weights.
    fn read(
        config: &ModelConfig,
        weights: &Weights<'a>,
        default_patch: usize,
    ) -> Result<Option<Self>> {
        let weights = weights.find_module("blocks", "patch_embed", "visual");
        let (Some(vision), Some(weights)) = (config.of_vision_model(), weights) else {
            return Ok(None);
        };
        let fields: Fields = vision.parse().context("in vision_config")?;
        let (hidden, heads) = (fields.hidden_size.0, or(fields.num_heads, 16));
        ensure!(
            hidden.is_multiple_of(4 * heads),
            "vision_config's hidden_size must be a multiple of four times num_heads"
        );
        let geometry = PatchGeometry {
            patch: or(fields.patch_size, default_patch),
            merge: or(fields.spatial_merge_size, 2),
            frames: or(fields.temporal_patch_size, 2),
        };
        Ok(Some(Self {
            weights: weights.without_norm_offset(),
            spec: EncoderSpec { heads, head_dim: hidden / heads, frequencies: hidden / heads / 2 },
            merged: hidden * geometry.patches_per_token(),
            outputs: or(fields.out_hidden_size, 3584),
            fields,
            geometry,
            hidden,
        }))
    }

    fn embedding(&self, biased: bool) -> Result<PatchEmbedding> {
        let PatchGeometry { patch, frames, .. } = self.geometry;
        PatchEmbedding::load(
            &self.weights.at("patch_embed.proj"),
            self.geometry,
            self.hidden,
            &[frames, patch, patch],
            biased,
        )
    }

    fn block(
        &self,
        block: &Weights,
        [norm1, norm2]: [Box<dyn slabserve_kernels::Norm>; 2],
        mlp: Mlp,
    ) -> Result<VisionBlock> {
        Ok(VisionBlock {
            norm1,
            qkv: block.linear("attn.qkv", [3 * self.hidden, self.hidden], true)?.matrix,
            attention: block.backend.encoder_attention(self.spec, AttentionBias::None)?,
            is_windowed: false,
            proj: block.linear("attn.proj", [self.hidden, self.hidden], true)?.matrix,
            norm2,
            mlp,
            deepstack: None,
        })
    }

    /// Half of a head's pairs turn with the patch's row, and half with its column.
    fn tower(
        &self,
        embedding: PatchEmbedding,
        blocks: Vec<VisionBlock>,
        mlp_parameters: usize,
        merger: PatchMerger,
    ) -> Result<VisionTower> {
        let theta = self
            .fields
            .rope_parameters
            .as_ref()
            .and_then(|rope| rope.rope_theta)
            .unwrap_or(10_000.0);
        let half = self.spec.frequencies / 2;
        let pair =
            |index: usize| (1 + index / half, theta.powf(-((index % half) as f32) / half as f32));
        let (axes, frequencies) = (0..2 * half).map(pair).unzip();
        Ok(VisionTower {
            geometry: self.geometry,
            tile_tokens: None,
            is_bidirectional: false,
            hidden: self.hidden,
            outputs: self.outputs,
            embedding,
            rope: self.weights.backend.axial_rope(axes, frequencies, 1.0)?,
            window: None,
            blocks,
            block_parameters: 4 * self.hidden * self.hidden + mlp_parameters,
            merger,
        })
    }
}

fn or<const MAX: usize>(size: Option<Size<1, MAX>>, default: usize) -> usize {
    size.map_or(default, |size| size.0)
}
