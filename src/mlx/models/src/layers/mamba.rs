//! The mixer of Mamba-2 (arXiv 2405.21060).

use anyhow::{Result, ensure};
use slabserve_kernels::{ConvForm, GatedNormSpec, RecurrenceSpec, Rule};

use super::conv::load_conv;
use super::recurrent::{RecurrentMixer, load_heads};
use crate::config::{TimeStepLimits, derived_size};
use crate::decoder::Layer;
use crate::weights::Weights;

pub struct MambaConfig {
    pub hidden: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub groups: usize,
    pub state_size: usize,
    pub taps: usize,
    pub conv_bias: bool,
    pub projection_bias: bool,
    pub step_limits: Option<TimeStepLimits>,
    pub eps: f32,
    /// What the family's config calls `heads`, `head_dim` and `groups`.
    pub field_names: [&'static str; 3],
}

pub fn load_mamba(weights: &Weights, config: &MambaConfig) -> Result<Box<dyn Layer>> {
    let MambaConfig { hidden, heads, head_dim, groups, state_size, .. } = *config;
    let [heads_name, head_dim_name, groups_name] = config.field_names;
    ensure!(
        heads.is_multiple_of(groups),
        "{heads_name} {heads} is not a multiple of {groups_name} {groups}"
    );
    let values = derived_size(heads * head_dim, &format!("{heads_name} times {head_dim_name}"))?;
    let keys = derived_size(groups * state_size, &format!("{groups_name} times the state's size"))?;
    let spec = RecurrenceSpec {
        rule: Rule::SelectiveScan,
        key_heads: groups,
        key_dim: state_size,
        value_dim: head_dim,
        heads: load_heads(weights, weights.values("D", &[heads])?)?,
        step_limits: config.step_limits.map_or([0.0, f32::MAX], |limits| limits.0),
    };

    // The checkpoint has z, x, B, C, dt, of which the convolution takes x, B, C.
    let (x, b, c) = (0..values, values..values + keys, values + keys..values + 2 * keys);
    let stored =
        weights.projection("in_proj", [values + c.end + heads, hidden], config.projection_bias)?;
    let mut parts =
        Vec::from_iter([&c, &b, &x].map(|part| stored.outputs(values + part.start, part.len())));
    parts.extend([stored.outputs(0, values), stored.outputs(values + c.end, heads)]);
    let channels: Vec<_> = c.chain(b).chain(x).collect();

    Ok(Box::new(RecurrentMixer {
        in_proj: weights.fuse(&parts)?,
        conv1d: load_conv(
            &weights.at("conv1d"),
            &channels,
            config.taps,
            config.conv_bias,
            ConvForm::Silu,
        )?,
        recurrence: weights.backend.recurrence(spec)?,
        norm: weights.backend.gated_norm(GatedNormSpec {
            weight: weights.norm_weight("norm", values)?,
            group: values / groups,
            eps: config.eps,
            first_gate_column: channels.len(),
            gates_first: true,
        })?,
        out_proj: weights.linear("out_proj", [hidden, values], config.projection_bias)?,
    }))
}
