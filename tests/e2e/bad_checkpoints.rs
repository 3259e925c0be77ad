//! A model that cannot be served ends the process with an error that names the cause.

use std::path::Path;

use safetensors::Dtype;
use serde_json::json;

use crate::harness::{Daemon, Ended, Folder, Process, WEIGHTS, assert_mentions, eventually};

const SHARD: &str = "model-00002-of-00003.safetensors";
const TENSOR: &str = "model.layers.1.self_attn.k_proj.weight";

fn llama() -> Folder {
    Folder::tiny("llama")
}

pub async fn assert_refused(model: impl AsRef<Path>, flags: &str, mentions: &[&str]) {
    let mut process = Process::spawn(Daemon::command(flags).arg(model.as_ref()));
    eventually(async || {
        let log = process.log();
        assert!(!log.contains("INFO serving "), "{mentions:?}: it was not refused");
        process.has_closed_its_log().then_some(()).ok_or(log)
    })
    .await;
    assert_mentions(&process.logged("error: ").await, mentions);
    let Ended { code, stdout, stderr } = process.ended().await;
    assert_eq!((code, &*stdout), (Some(1), ""));
    assert!(!stderr.contains("panicked"));
}

#[tokio::test]
async fn a_bad_shard_is_named() {
    let damaged = |damage: fn(&mut Vec<u8>)| llama().sharded().with_bytes(SHARD, damage);
    for model in [
        llama().sharded().without(SHARD),
        llama().sharded().without(SHARD).without("model.safetensors.index.json"),
        damaged(Vec::clear),
        damaged(|bytes| bytes.truncate(20)),
        damaged(|bytes| _ = bytes.pop()),
        damaged(|bytes| bytes.fill(0xff)),
        damaged(|bytes| bytes[8..40].fill(b'?')),
        damaged(|bytes| *bytes = b"version https://git-lfs.github.com/spec/v1\n".into()),
    ] {
        assert_refused(model, "", &[SHARD]).await;
    }
}

#[tokio::test]
async fn a_missing_or_unreadable_file_is_named() {
    for file in [WEIGHTS, "config.json", "tokenizer.json"] {
        assert_refused(llama().without(file), "", &[file]).await;
        assert_refused(llama().with_bytes(file, |bytes| bytes.truncate(50)), "", &[file]).await;
    }
}

#[tokio::test]
async fn a_missing_or_misshapen_tensor_is_named() {
    for name in [TENSOR, "model.norm.weight", "lm_head.weight"] {
        assert_refused(llama().with_tensors(|all| _ = all.remove(name)), "", &[name]).await;
    }
    let transposed = llama().with_tensors(|all| all.get_mut(TENSOR).unwrap().shape.reverse());
    assert_refused(transposed, "", &[TENSOR, "[64, 32]", "[32, 64]"]).await;
    let integers = llama().with_tensors(|all| all.get_mut(TENSOR).unwrap().dtype = Dtype::I8);
    assert_refused(integers, "", &[TENSOR, "I8"]).await;
}

#[tokio::test]
async fn a_config_that_cannot_be_honoured_is_named() {
    let cases: [(_, &[_]); _] = [
        (json!({"model_type": "gpt-nine"}), &["gpt-nine", "llama"]),
        (json!({"quantization": {"bits": 4, "group_size": 64}}), &["quantization"]),
        (json!({"quantization_config": {"quant_method": "awq"}}), &["quantization_config"]),
        (json!({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}), &["spiral"]),
        (json!({"hidden_act": "gelu"}), &["gelu"]),
        (json!({"hidden_size": "wide"}), &["hidden_size"]),
        (json!({"num_attention_heads": 0}), &["num_attention_heads"]),
        (json!({"num_key_value_heads": 3}), &["num_key_value_heads"]),
        (json!({"head_dim": null, "num_attention_heads": 128}), &["num_attention_heads"]),
        (json!({"max_position_embeddings": 0}), &["max_position_embeddings"]),
        (json!({"rms_norm_eps": -1}), &["rms_norm_eps"]),
        (json!({"num_hidden_layers": 3}), &["model.layers.2"]),
        (json!({"model_type": "mistral", "sliding_window": 0}), &["sliding_window"]),
    ];
    for (fields, mentions) in cases {
        assert_refused(llama().with_config(fields), "", mentions).await;
    }
}

/// Random weights fit any config, so there no tensor's shape can catch the fault.
#[tokio::test]
async fn a_bad_field_of_a_hybrid_is_named() {
    let cases = [
        ("qwen3_5", "linear_num_key_heads", json!([0, 3])),
        ("qwen3_5", "linear_num_value_heads", json!([0, 3, 1 << 20])),
        ("qwen3_5", "linear_key_head_dim", json!([0, null, 1 << 12])),
        ("qwen3_5", "linear_value_head_dim", json!([0, 1 << 20])),
        ("qwen3_5", "linear_conv_kernel_dim", json!([0, 1, 1 << 20])),
        ("qwen3_5", "num_key_value_heads", json!([3])),
        ("qwen3_5", "layer_types", json!([["full_attention"], vec!["sliding_attention"; 4]])),
        ("qwen3_5_moe", "num_experts_per_tok", json!([0, 6])),
        ("qwen3_5_moe", "moe_intermediate_size", json!([0])),
        ("qwen3_next", "full_attention_interval", json!([0])),
        ("qwen3_next", "decoder_sparse_step", json!([0])),
        ("qwen3_next", "partial_rotary_factor", json!([0, 2, 0.2])),
        ("lfm2", "conv_L_cache", json!([0, 1, 99])),
        ("lfm2", "block_multiple_of", json!([0])),
        ("lfm2", "block_ffn_dim_multiplier", json!([0, -1, 1e30])),
        ("lfm2", "full_attn_idxs", json!([[-1]])),
        ("lfm2", "layer_types", json!([[], vec!["telepathy"; 4]])),
        ("mamba2", "num_heads", json!([0, 5, 1 << 20])),
        ("mamba2", "n_groups", json!([0, 4])),
        ("mamba2", "head_dim", json!([0, 1 << 20])),
        ("mamba2", "state_size", json!([0, 1 << 12])),
        ("mamba2", "conv_kernel", json!([0, 1, 99])),
        ("mamba2", "time_step_limit", json!([[2, 1], [0]])),
        ("granite4", "mamba_n_heads", json!([0, 5, 128])),
        ("granite4", "mamba_n_groups", json!([0, 3])),
        ("granite4", "mamba_expand", json!([0, -1, 1e30])),
        ("granite4", "mamba_d_state", json!([0, 1 << 12])),
        ("granite4", "mamba_d_conv", json!([0, 1, 99])),
        ("granite4", "num_experts_per_tok", json!([0, 7])),
        ("granite4", "logits_scaling", json!([0])),
        ("granite4", "residual_multiplier", json!([0, 1e300])),
        ("granite4", "position_embedding_type", json!(["alibi"])),
        ("granite4", "layer_types", json!([["mamba"]])),
    ];
    for (family, field, values) in cases {
        for value in values.as_array().unwrap() {
            let model = Folder::tiny(family).with_config(json!({field: value}));
            assert_refused(model, "--random-weights", &[field]).await;
        }
    }
}

#[tokio::test]
async fn a_missing_tensor_of_a_hybrid_is_named() {
    let raw = [
        ("qwen3_next", "model.layers.0.mlp.experts.4.up_proj.weight"),
        ("qwen3_next", "model.layers.0.linear_attn.in_proj_qkvz.weight"),
        ("qwen3_next", "model.layers.0.linear_attn.in_proj_ba.weight"),
        ("qwen3_5", "model.language_model.embed_tokens.weight"),
        ("qwen3_5", "model.language_model.layers.1.linear_attn.conv1d.weight"),
        ("qwen3_5_moe", "model.language_model.layers.0.mlp.experts.down_proj"),
        ("qwen3_5_moe", "model.language_model.layers.0.mlp.experts.gate_up_proj"),
        ("granite4", "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("granite4", "model.layers.0.block_sparse_moe.output_linear.weight"),
        ("lfm2", "model.layers.0.conv.conv.bias"),
        ("mamba2", "backbone.layers.2.mixer.A_log"),
    ];
    let converted = [
        ("qwen3_next", "model.layers.0.mlp.switch_mlp.up_proj.weight"),
        ("qwen3_next", "model.layers.0.mlp.switch_mlp.down_proj.weight"),
        ("granite4-dense", "model.layers.0.mlp.up_proj.weight"),
    ];
    let raw = raw.map(|(family, name)| (Folder::tiny(family), name));
    let converted = converted.map(|(family, name)| (Folder::converted(family), name));
    for (model, name) in raw.into_iter().chain(converted) {
        let model = model.with_tensors(|all| _ = all.remove(name).unwrap());
        assert_refused(model, "", &[name]).await;
    }
}

#[tokio::test]
async fn a_model_too_large_for_memory_is_refused_before_loading() {
    let petabytes =
        json!({"hidden_size": 1 << 19, "intermediate_size": 1 << 20, "num_hidden_layers": 999});
    assert_refused(llama().with_config(petabytes), "--random-weights", &["too large"]).await;
}

#[tokio::test]
async fn memory_is_wired_only_for_a_macs_gpu() {
    assert_refused(llama(), "--wire-memory", &["--wire-memory is only for a Mac's GPU"]).await;
}

#[cfg(all(target_os = "linux", not(feature = "cuda")))]
#[tokio::test]
async fn the_cpu_build_never_pretends_to_have_a_gpu() {
    assert_refused(llama(), "--device gpu", &["no GPU", "--features cuda"]).await;
}
