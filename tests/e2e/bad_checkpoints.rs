//! A model that cannot be served ends the process with an error that names the cause.

use safetensors::Dtype;
use serde_json::json;

use crate::harness::{Daemon, Ended, Folder, Process, WEIGHTS, assert_mentions};

const SHARD: &str = "model-00002-of-00003.safetensors";
const TENSOR: &str = "model.layers.1.self_attn.k_proj.weight";

fn llama() -> Folder {
    Folder::tiny("llama")
}

async fn assert_refused(model: Folder, flags: &str, mentions: &[&str]) {
    let mut process = Process::spawn(Daemon::command(flags).arg(model.as_ref()));
    assert_mentions(&process.logged("error: ").await, mentions);
    let Ended { code, stdout, stderr } = process.ended().await;
    assert_eq!((code, &*stdout), (Some(1), ""));
    assert!(!stderr.contains("panicked"));
}

#[tokio::test]
async fn k2_a_bad_shard_is_named() {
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
async fn k1_a_missing_or_misshapen_tensor_is_named() {
    for name in [TENSOR, "model.norm.weight", "lm_head.weight"] {
        assert_refused(llama().with_tensors(|all| _ = all.remove(name)), "", &[name]).await;
    }
    let transposed = llama().with_tensors(|all| all.get_mut(TENSOR).unwrap().shape.reverse());
    assert_refused(transposed, "", &[TENSOR, "[64, 32]", "[32, 64]"]).await;
    let integers = llama().with_tensors(|all| all.get_mut(TENSOR).unwrap().dtype = Dtype::I8);
    assert_refused(integers, "", &[TENSOR, "I8"]).await;
}

#[tokio::test]
async fn k3_a_config_that_cannot_be_honoured_is_named() {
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

#[tokio::test]
async fn m5_a_model_too_large_for_memory_is_refused_before_loading() {
    let petabytes =
        json!({"hidden_size": 1 << 19, "intermediate_size": 1 << 20, "num_hidden_layers": 999});
    assert_refused(llama().with_config(petabytes), "--random-weights", &["too large"]).await;
}

#[cfg(all(target_os = "linux", not(feature = "cuda")))]
#[tokio::test]
async fn the_cpu_build_never_pretends_to_have_a_gpu() {
    assert_refused(llama(), "--device gpu", &["no GPU", "--features cuda"]).await;
}
