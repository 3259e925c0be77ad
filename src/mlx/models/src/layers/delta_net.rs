//! Gated DeltaNet (arXiv 2412.06464), as Qwen stores it.

use anyhow::{Result, ensure};
use serde::Deserialize;
use slabserve_kernels::{ConvForm, GatedNormSpec, RecurrenceSpec, Rule};

use super::conv::load_conv;
use super::recurrent::{RecurrentMixer, load_heads};
use crate::config::{ConvKernelSize, Size, StateSize, derived_size};
use crate::decoder::Layer;
use crate::weights::{Projection, Weights};

#[derive(Deserialize)]
pub struct DeltaNetConfig {
    hidden_size: Size,
    linear_num_key_heads: Size,
    linear_num_value_heads: Size,
    linear_key_head_dim: StateSize,
    linear_value_head_dim: Size,
    linear_conv_kernel_dim: ConvKernelSize,
}

pub fn load_delta_net(
    weights: &Weights,
    config: &DeltaNetConfig,
    eps: f32,
) -> Result<Box<dyn Layer>> {
    let (heads, key_heads) = (config.linear_num_value_heads.0, config.linear_num_key_heads.0);
    ensure!(
        heads.is_multiple_of(key_heads),
        "linear_num_value_heads {heads} is not a multiple of linear_num_key_heads {key_heads}"
    );
    let (key_dim, value_dim) = (config.linear_key_head_dim.0, config.linear_value_head_dim.0);
    derived_size(key_heads * key_dim, "linear_num_key_heads times linear_key_head_dim")?;
    derived_size(heads * value_dim, "linear_num_value_heads times linear_value_head_dim")?;
    let spec = RecurrenceSpec {
        rule: Rule::GatedDelta,
        key_heads,
        key_dim,
        value_dim,
        heads: load_heads(weights, vec![0.0; heads])?,
        step_limits: [0.0, f32::MAX],
    };
    // Unlike the family's other norms, this norm is stored with no offset.
    let norm = weights.without_norm_offset().norm_weight("norm", spec.value_dim)?.repeat(heads);
    let (hidden, channels) = (config.hidden_size.0, Vec::from_iter(0..spec.qkv_width()));
    let taps = config.linear_conv_kernel_dim.0;
    Ok(Box::new(RecurrentMixer {
        in_proj: weights.fuse(&projections(weights, &spec, hidden)?)?,
        conv1d: load_conv(&weights.at("conv1d"), &channels, taps, false, ConvForm::Silu)?,
        norm: weights.backend.gated_norm(GatedNormSpec {
            weight: norm,
            group: spec.value_dim,
            eps,
            first_gate_column: spec.qkv_width(),
            gates_first: false,
        })?,
        out_proj: weights.linear("out_proj", [hidden, spec.output_width()], false)?,
        recurrence: weights.backend.recurrence(spec)?,
    }))
}

/// Returns the input projections in the order q, k, v, z, b, a.
fn projections(weights: &Weights, spec: &RecurrenceSpec, hidden: usize) -> Result<Vec<Projection>> {
    let (heads, values) = (spec.heads.len(), spec.output_width());
    let project = |name, outputs| weights.projection(name, [outputs, hidden], false);
    if !(weights.has_under("in_proj_qkvz") || weights.has_under("in_proj_ba")) {
        let parts = [
            ("in_proj_qkv", spec.qkv_width()),
            ("in_proj_z", values),
            ("in_proj_b", heads),
            ("in_proj_a", heads),
        ];
        return parts.into_iter().map(|(name, outputs)| project(name, outputs)).collect();
    }

    // Qwen3-Next stores the rows of each key head together.
    let mut parts = Vec::new();
    let mut separate = |name, widths: &[usize]| -> Result<()> {
        let (stride, mut first) = (widths.iter().sum::<usize>(), 0);
        let interleaved = project(name, stride * spec.key_heads)?;
        for &width in widths {
            parts.extend(
                (0..spec.key_heads).map(|head| interleaved.outputs(head * stride + first, width)),
            );
            first += width;
        }
        Ok(())
    };
    let (key_dim, share) = (spec.key_dim, values / spec.key_heads);
    separate("in_proj_qkvz", &[key_dim, key_dim, share, share])?;
    separate("in_proj_ba", &[heads / spec.key_heads; 2])?;
    Ok(parts)
}
