//! Nemotron-H (arXiv 2504.03624) and Nemotron 3: each layer is one of Mamba-2, attention with no
//! positions, an MLP and a mixture of experts. MLPs and experts have no gate.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::json;
use slabserve_kernels::{Activation, ActivationFn, Expert};

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::{ConvKernelSize, Epsilon, ModelConfig, Size, StateSize, TimeStepLimits};
use crate::decoder::Layer;
use crate::layers::{
    AttentionConfig, DeepseekRouting, MambaConfig, Mlp, MoeConfig, Rotary, SelfAttention,
    SparseMoe, activation_fn, load_mamba,
};
use crate::weights::Weights;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mixer {
    #[serde(alias = "linear_attention")]
    Mamba,
    #[serde(alias = "full_attention")]
    Attention,
    Mlp,
    Moe,
}

#[derive(Deserialize)]
struct Fields {
    layers_block_type: Option<Vec<Mixer>>,
    hybrid_override_pattern: Option<String>,
    layer_norm_epsilon: Epsilon,
    intermediate_size: Size,
    mlp_hidden_act: String,
    mlp_bias: bool,
}

/// The fields that begin with `mamba_` and are optional are older names, which outrank the newer.
#[derive(Deserialize)]
struct MambaFields {
    mamba_num_heads: Size,
    mamba_head_dim: Size,
    mamba_hidden_act: String,
    ssm_state_size: StateSize,
    use_bias: bool,
    n_groups: Size,
    mamba_n_groups: Option<Size>,
    conv_kernel: ConvKernelSize,
    mamba_d_conv: Option<ConvKernelSize>,
    use_conv_bias: bool,
    mamba_conv_bias: Option<bool>,
    time_step_limit: Option<TimeStepLimits>,
    mamba_dt_limit: Option<TimeStepLimits>,
}

#[derive(Deserialize)]
struct ExpertFields {
    moe_intermediate_size: Size,
    moe_shared_expert_intermediate_size: Size,
    moe_latent_size: Option<Size>,
}

/// What the MLPs and the experts share.
#[derive(Clone, Copy)]
struct MlpConfig {
    hidden: usize,
    function: ActivationFn,
    biased: bool,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let mut config = config.with_defaults(json!({
        "layer_norm_epsilon": 1e-5, "num_key_value_heads": 8, "intermediate_size": 21_504,
        "mlp_hidden_act": "relu2", "mlp_bias": false, "mamba_num_heads": 128, "mamba_head_dim": 64,
        "mamba_hidden_act": "silu", "ssm_state_size": 128, "use_bias": false, "n_groups": 8,
        "conv_kernel": 4, "use_conv_bias": true, "num_experts_per_tok": 2, "norm_topk_prob": true,
        "routed_scaling_factor": 1,
    }));
    let fields: Fields = config.parse()?;
    let mixers = fields.mixers()?;
    config.0["num_hidden_layers"] = mixers.len().into();
    let mut decoder = DecoderConfig::of_any_activation(&config, 4096)?;
    let (hidden, body) = (decoder.hidden, weights.find_prefix("layers", "norm_f"));
    let body = body.unwrap_or("backbone.");
    let is_singular = weights.has_under(&format!("{body}embedding"));
    decoder.names.embedding = format!("{body}embedding{}", if is_singular { "" } else { "s" });
    (decoder.names.norm, decoder.eps) = (format!("{body}norm_f"), fields.layer_norm_epsilon.0);

    let mamba = mamba_config(config.parse()?, &decoder)?;
    let mut attention = AttentionConfig::read(&config, Some(128))?;
    attention.spec.frequencies = Rotary::none().frequencies.len();
    let function = activation_fn(&fields.mlp_hidden_act)?;
    let mlp = MlpConfig { hidden, function, biased: fields.mlp_bias };

    decoder.build(weights, Rotary::none(), |index| {
        let block = weights.at(format!("{body}layers")).at(index);
        let mixer = &block.at("mixer");
        let layer = match mixers[index] {
            Mixer::Mamba => load_mamba(mixer, &mamba)?,
            Mixer::Attention => SelfAttention::load(mixer, &attention, None)?,
            Mixer::Mlp => mlp.load(mixer, fields.intermediate_size)?,
            Mixer::Moe => mlp.load_moe(mixer, config.parse()?, config.parse()?)?,
        };
        Ok([decoder.branch(&block, "norm", layer)?])
    })
}

impl Fields {
    fn mixers(&self) -> Result<Vec<Mixer>> {
        if let Some(listed) = &self.layers_block_type {
            return Ok(listed.clone());
        }
        let mixer = |sign| match sign {
            'M' => Ok(Mixer::Mamba),
            '*' => Ok(Mixer::Attention),
            '-' => Ok(Mixer::Mlp),
            'E' => Ok(Mixer::Moe),
            _ => bail!("hybrid_override_pattern has {sign:?}, which is none of M, *, - and E"),
        };
        let pattern = (self.hybrid_override_pattern.as_ref())
            .context("config.json has neither layers_block_type nor hybrid_override_pattern")?;
        pattern.chars().map(mixer).collect()
    }
}

/// As in NVIDIA's own code, `time_step_min` does not limit the time step. It only sets where
/// training starts.
fn mamba_config(fields: MambaFields, decoder: &DecoderConfig) -> Result<MambaConfig> {
    let activation = fields.mamba_hidden_act;
    ensure!(
        activation_fn(&activation)? == ActivationFn::Silu,
        "mamba_hidden_act {activation:?} is not supported"
    );
    Ok(MambaConfig {
        hidden: decoder.hidden,
        heads: fields.mamba_num_heads.0,
        head_dim: fields.mamba_head_dim.0,
        groups: fields.mamba_n_groups.unwrap_or(fields.n_groups).0,
        state_size: fields.ssm_state_size.0,
        taps: fields.mamba_d_conv.unwrap_or(fields.conv_kernel).0,
        conv_bias: fields.mamba_conv_bias.unwrap_or(fields.use_conv_bias),
        projection_bias: fields.use_bias,
        step_limits: fields.mamba_dt_limit.or(fields.time_step_limit),
        eps: decoder.eps,
        field_names: ["mamba_num_heads", "mamba_head_dim", "n_groups"],
    })
}

impl MlpConfig {
    fn load(self, weights: &Weights, Size(width): Size) -> Result<Box<dyn Layer>> {
        let (names, sizes) = (["up_proj", "down_proj"], [self.hidden, width, self.hidden]);
        Ok(Box::new(Mlp::plain(weights, names, sizes, self.function, self.biased)?))
    }

    fn load_moe(
        self,
        weights: &Weights,
        fields: ExpertFields,
        routing: DeepseekRouting,
    ) -> Result<Box<dyn Layer>> {
        let (Size(count), Size(width)) = (routing.n_routed_experts, fields.moe_intermediate_size);
        let inner = fields.moe_latent_size.map_or(self.hidden, |size| size.0);
        let routing = routing.load(weights)?;
        let config = MoeConfig { hidden: inner, experts: count, width, routing };
        let experts = find_experts(weights, &config)?;
        let experts =
            weights.experts(&experts, config.routing, Activation::Plain(self.function))?;
        let router = weights.linear("gate", [count, self.hidden], false)?;
        let latent = fields.moe_latent_size.map(|_| {
            anyhow::Ok([
                weights.linear("fc1_latent_proj", [inner, self.hidden], self.biased)?,
                weights.linear("fc2_latent_proj", [self.hidden, inner], self.biased)?,
            ])
        });
        let shared_width = fields.moe_shared_expert_intermediate_size;
        Ok(Box::new(SparseMoe {
            latent: latent.transpose()?,
            shared_expert: Some(self.load(&weights.at("shared_experts"), shared_width)?),
            ..SparseMoe::new(router, experts)
        }))
    }
}

/// The experts are stored one by one, or stacked by MLX's converter or by transformers.
fn find_experts(weights: &Weights, config: &MoeConfig) -> Result<Vec<Expert>> {
    let stacks = [
        ["switch_mlp.fc1.weight", "switch_mlp.fc2.weight"],
        ["experts.up_proj", "experts.down_proj"],
    ];
    let stacks = stacks.into_iter().find(|names| names.iter().any(|name| weights.has(name)));
    let [ups, downs] = stacks.map_or([None; 2], |names| names.map(Some));
    let MoeConfig { hidden, width, .. } = *config;
    let expert = |id| {
        let up = config.find_matrix(weights, ups, id, "up_proj", [width, hidden])?;
        let down = config.find_matrix(weights, downs, id, "down_proj", [hidden, width])?;
        Ok(Expert { gate: None, up, down, biases: None })
    };
    (0..config.experts).map(expert).collect()
}
