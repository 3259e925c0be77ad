//! The fields of `config.json` that each architecture needs beyond the common ones. A null leaves a
//! field as it is.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::keys::{Config, Keys, fields, ratio};

const RMS_EPSILON: &str = "attention.layer_norm_rms_epsilon";

pub fn nothing(_: &Keys) -> Result<Value> {
    Ok(json!({}))
}

/// Mistral and Mixtral also have this architecture.
pub fn llama(keys: &Keys) -> Result<Value> {
    ensure_whole_heads_rotate(keys)?;
    Ok(json!({"model_type": keys.has("ffn_gate_inp.weight").then_some("mixtral")}))
}

fn ensure_whole_heads_rotate(keys: &Keys) -> Result<()> {
    let head_dim = keys.head_dim()?;
    let rotated = keys.size_or("rope.dimension_count", head_dim)?;
    ensure!(
        rotated == head_dim,
        "it rotates {rotated} of a head's {head_dim}, and must rotate all"
    );
    Ok(())
}

pub fn mistral3(keys: &Keys) -> Result<Value> {
    let Some(beta) = keys.get("attention.temperature_scale")?.as_f64() else { return llama(keys) };
    let mut rope = keys.rope_scaling()?;
    rope["llama_4_scaling_beta"] = beta.into();
    rope["mscale"] = 1.into();
    rope["mscale_all_dim"] = keys.get("rope.scaling.yarn_log_multiplier")?;
    Ok(json!({"model_type": "ministral3", "rope_scaling": rope}))
}

pub fn smollm3(keys: &Keys) -> Result<Value> {
    let has_rope = keys.list("attention.rope_pattern");
    Ok(
        json!({"no_rope_layers": has_rope.map(|list| Vec::from_iter(list.iter().map(|&it| it as u8)))}),
    )
}

pub fn qwen3_moe(_: &Keys) -> Result<Value> {
    Ok(json!({"norm_topk_prob": true}))
}

pub fn qwen3_5(keys: &Keys) -> Result<Value> {
    let ssm = keys.ssm()?;
    Ok(json!({
        "layer_types": keys.layer_types("ssm_a"),
        "linear_num_value_heads": ssm.heads,
        "linear_value_head_dim": ssm.width / ssm.heads,
        "linear_num_key_heads": ssm.groups,
        "linear_key_head_dim": ssm.state,
        "linear_conv_kernel_dim": ssm.taps,
        "shared_expert_intermediate_size": keys.outputs("ffn_up_shexp.weight"),
    }))
}

pub fn gemma2(keys: &Keys) -> Result<Value> {
    Ok(json!({
        "query_pre_attn_scalar": gemma_query_scalar(keys, 46)?,
        "attn_logit_softcapping": keys.get("attn_logit_softcapping")?,
        "sliding_window": keys.or("attention.sliding_window", 4096)?,
    }))
}

pub fn gemma3(keys: &Keys) -> Result<Value> {
    Ok(json!({
        "query_pre_attn_scalar": gemma_query_scalar(keys, 62)?,
        "rope_local_base_freq": keys.get("rope.freq_base_swa")?,
    }))
}

pub fn gemma4(keys: &Keys) -> Result<Value> {
    let slides = keys.list("attention.sliding_window_pattern").unwrap_or_default();
    let first_full = slides.iter().position(|&it| it == 0.0).context("it has no full layer")?;
    let listed_kv_heads = keys.list("attention.head_count_kv").unwrap_or_default();
    let heads_of = |(layer, &slides): (usize, &f64)| {
        let key = if slides == 0.0 { "attention.key_length" } else { "attention.key_length_swa" };
        let kv_heads = listed_kv_heads.get(layer).map(|&it| it as u64);
        let heads = json!({"head_dim": keys.size(key)?, "num_key_value_heads": kv_heads});
        Ok((layer.to_string(), heads))
    };
    let layers = slides.iter().take(keys.layers).enumerate();
    let width = keys.outputs("ffn_up.weight");
    Ok(json!({
        "per_layer_config": layers.map(heads_of).collect::<Result<Config>>()?,
        "attention_k_eq_v": keys.tensor_in(first_full, "attn_v.weight").is_none(),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers")?,
        "intermediate_size": width,
        "use_double_wide_mlp": keys.size("feed_forward_length")? > width,
        "hidden_size_per_layer_input": keys.or("embedding_length_per_layer_input", 0)?,
        "vocab_size_per_layer_input": keys.outputs("per_layer_token_embd.weight"),
        "enable_moe_block": keys.has("ffn_gate_inp.weight"),
        "top_k_experts": keys.get("expert_used_count")?,
        "rope_parameters": {
            "full_attention": {},
            "sliding_attention": {"rope_theta": keys.or("rope.freq_base_swa", 10_000)?},
        },
    }))
}

/// The file does not have this number. It is the head's size in all but the 27B model, which
/// llama.cpp also tells by its layers.
fn gemma_query_scalar(keys: &Keys, layers_of_27b: usize) -> Result<usize> {
    if keys.layers != layers_of_27b {
        return keys.head_dim();
    }
    Ok(keys.size("embedding_length")? / keys.size("attention.head_count")?)
}

pub fn phi3(keys: &Keys) -> Result<Value> {
    let (short, attention_factor) =
        (keys.rope_factors("rope_factors_short")?, keys.get("rope.scaling.attn_factor")?);
    let long_rope = keys.rope_factors("rope_factors_long")?.map(|long| {
        json!({
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": short,
            "attention_factor": attention_factor,
        })
    });
    Ok(json!({
        "rope_scaling": long_rope,
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length")?,
    }))
}

pub fn gpt_oss(keys: &Keys) -> Result<Value> {
    // The first files were made before there was a key for this.
    let mut rope = keys.rope_scaling()?;
    rope["truncate"] = keys.or("rope.scaling.yarn_truncate", false)?;
    Ok(json!({"rope_scaling": rope, "intermediate_size": keys.get("expert_feed_forward_length")?}))
}

/// Granite 3 with experts is Granite 4 with attention in every layer and no shared MLP.
pub fn granite(keys: &Keys) -> Result<Value> {
    ensure_whole_heads_rotate(keys)?;
    let (hidden, has_rope) =
        (keys.size("embedding_length")?, keys.get("rope.scaling.finetuned")? != false);
    let ssm = keys.has("ssm_a").then(|| keys.ssm()).transpose()?;
    let shared_width = keys.outputs("ffn_up_shexp.weight").max(keys.outputs("ffn_up.weight"));
    Ok(json!({
        "model_type": (!has_rope).then_some("granitemoehybrid"),
        "layer_types": keys.layer_types("ssm_a"),
        "position_embedding_type": if has_rope { "rope" } else { "nope" },
        "embedding_multiplier": keys.get("embedding_scale")?,
        "attention_multiplier": keys.or("attention.scale", (keys.head_dim()? as f64).powf(-0.5))?,
        "residual_multiplier": keys.get("residual_scale")?,
        "logits_scaling": keys.get("logit_scale")?,
        "num_local_experts": keys.or("expert_count", 0)?,
        "shared_intermediate_size": shared_width,
        "mamba_n_heads": ssm.map_or(1, |it| it.heads),
        "mamba_expand": ratio(ssm.map_or(hidden, |it| it.width), hidden),
        "mamba_n_groups": ssm.map(|it| it.groups),
        "mamba_d_state": ssm.map(|it| it.state),
        "mamba_d_conv": ssm.map(|it| it.taps),
        "mamba_conv_bias": keys.has("ssm_conv1d.bias"),
        "mamba_proj_bias": keys.has("ssm_in.bias"),
    }))
}

pub fn mamba2(keys: &Keys) -> Result<Value> {
    let ssm = keys.ssm()?;
    Ok(json!({
        "num_heads": ssm.heads,
        "head_dim": ssm.width / ssm.heads,
        "n_groups": ssm.groups,
        "state_size": ssm.state,
        "conv_kernel": ssm.taps,
        "use_conv_bias": keys.has("ssm_conv1d.bias"),
        "use_bias": keys.has("ssm_in.bias"),
        "layer_norm_epsilon": keys.get(RMS_EPSILON)?,
    }))
}

pub fn nemotron_h(keys: &Keys) -> Result<Value> {
    let mixers =
        [("ssm_a", "mamba"), ("attn_output.weight", "attention"), ("ffn_up.weight", "mlp")];
    let mixer = |layer| mixers.iter().find(|(tensor, _)| keys.tensor_in(layer, tensor).is_some());
    let kinds = (0..keys.layers).map(|layer| mixer(layer).map_or("moe", |(_, kind)| *kind));
    let (mamba, mut settings) = (mamba2(keys)?, routing(keys)?);
    settings.extend(fields(mamba.clone()));
    settings.extend(fields(json!({
        "layers_block_type": Vec::from_iter(kinds),
        "head_dim": keys.head_dim()?,
        "mamba_num_heads": mamba["num_heads"],
        "mamba_head_dim": mamba["head_dim"],
        "ssm_state_size": mamba["state_size"],
        "layer_norm_epsilon": keys.or(RMS_EPSILON, keys.get("attention.layer_norm_epsilon")?)?,
        "intermediate_size": keys.tensor("ffn_up.weight").map(|view| view.shape()[0]),
        "mlp_bias": keys.has("ffn_up.bias") || keys.has("ffn_up_shexp.bias"),
        "moe_shared_expert_intermediate_size": keys.outputs("ffn_up_shexp.weight"),
        "moe_latent_size": keys.get("moe_latent_size")?,
    })));
    Ok(settings.into())
}

pub fn lfm2(keys: &Keys) -> Result<Value> {
    Ok(json!({
        "layer_types": keys.layer_types("shortconv.conv.weight"),
        "norm_eps": keys.get(RMS_EPSILON)?,
        "conv_L_cache": keys.size("shortconv.l_cache")?,
        "conv_bias": keys.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": false,
        "num_dense_layers": keys.or("leading_dense_block_count", 0)?,
        "use_expert_bias": keys.has("exp_probs_b.bias"),
        "routed_scaling_factor": keys.get("expert_weights_scale")?,
    }))
}

/// GLM-4.7-Flash also has this architecture.
pub fn deepseek(keys: &Keys) -> Result<Value> {
    // A file that has `attn_kv_b` whole gives a head's sizes under the usual keys.
    let of_head = |key: &str| keys.size_or(&format!("{key}_mla"), keys.size(key)?);
    let (mut rope, rotated) = (keys.rope_scaling()?, keys.size("rope.dimension_count")?);
    // The file has a tenth of `mscale_all_dim`, which published models make equal to `mscale`.
    let strength = keys.get("rope.scaling.yarn_log_multiplier")?.as_f64().map(|it| 10.0 * it);
    (rope["mscale"], rope["mscale_all_dim"]) = (strength.into(), strength.into());
    let mut settings = routing(keys)?;
    settings.extend(fields(json!({
        "model_type": (!keys.has("exp_probs_b.bias")).then_some("deepseek_v2"),
        "topk_method": "group_limited_greedy",
        "rope_scaling": rope,
        "attention_bias": keys.has("attn_kv_a_mqa.bias"),
        "kv_lora_rank": keys.size("attention.kv_lora_rank")?,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": of_head("attention.key_length")?.saturating_sub(rotated),
        "v_head_dim": of_head("attention.value_length")?,
    })));
    Ok(settings.into())
}

/// Returns the fields of DeepSeek's experts. An absent key means that the feature is off.
fn routing(keys: &Keys) -> Result<Config> {
    Ok(fields(json!({
        "first_k_dense_replace": keys.or("leading_dense_block_count", 0)?,
        "n_shared_experts": keys.or("expert_shared_count", 0)?,
        "n_group": keys.size_or("expert_group_count", 1)?.max(1),
        "topk_group": keys.size_or("expert_group_used_count", 1)?.max(1),
        "norm_topk_prob": keys.or("expert_weights_norm", false)?,
        "routed_scaling_factor": keys.or("expert_weights_scale", 1)?,
    })))
}

pub fn glm4(keys: &Keys) -> Result<Value> {
    ensure!(
        keys.list("rope.dimension_sections").is_none(),
        "GLM's vision models are not supported; GLM-4-0414 would work"
    );
    nothing(keys)
}

pub fn glm4_moe(keys: &Keys) -> Result<Value> {
    let mut settings = routing(keys)?;
    settings.insert("use_qk_norm".into(), keys.has("attn_q_norm.weight").into());
    Ok(settings.into())
}

/// OLMo 3 also has this architecture.
pub fn olmo2(keys: &Keys) -> Result<Value> {
    let slides = keys.size_or("attention.sliding_window", 0)? > 0;
    Ok(json!({"model_type": slides.then_some("olmo3")}))
}

pub fn cohere2(keys: &Keys) -> Result<Value> {
    Ok(json!({
        "layer_norm_eps": keys.get("attention.layer_norm_epsilon")?,
        "logit_scale": keys.get("logit_scale")?,
    }))
}

pub fn starcoder2(keys: &Keys) -> Result<Value> {
    Ok(json!({
        "norm_epsilon": keys.get("attention.layer_norm_epsilon")?,
        "use_bias": keys.has("ffn_up.bias"),
    }))
}
