//! `slabserve estimate`. A benchmark measures how close it comes to the real peak.

use serde_json::json;

use crate::harness::{Daemon, Folder, Process, WEIGHTS, assert_mentions, slabserve};

async fn estimate(model: &Folder, command: &str) -> String {
    let report = Process::run(slabserve(command).arg(model.as_ref())).await.stdout;
    report.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// The config of Llama 3.1 8B, and nothing else.
fn llama_8b() -> Folder {
    let shape = json!({
        "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
        "max_position_embeddings": 131072, "tie_word_embeddings": false, "dtype": "bfloat16",
    });
    Folder::tiny("llama").with_config(shape).without(WEIGHTS).without("tokenizer.json")
}

#[tokio::test]
async fn a_config_is_enough_to_plan_for_another_machine() {
    let model = llama_8b();
    let report = estimate(&model, "estimate --device gpu --memory 80GiB --kv-tokens 65536").await;
    // 8.03 billion parameters, and 32 layers of 2 by 8 by 128 values a token.
    let sizes = ["weights 15316 MiB", "KV pool 8192 MiB 65536 tokens of 128.0 KiB"];
    assert_mentions(&report, &sizes);
    assert_mentions(&report, &["128 of 512 tokens 32 of 2048 tokens 8 of 8192 tokens"]);

    let mut small = slabserve("estimate --device gpu --memory 8GiB");
    let ended = Process::spawn(small.arg(model.as_ref())).ended().await;
    assert_mentions(&ended.stderr, &["too large for the GPU", "--quantize"]);
}

#[tokio::test]
async fn a_4_bit_8b_model_fits_every_mac_and_leaves_most_of_a_large_one_alone() {
    let model = llama_8b();
    for (mac, parts) in [
        ("8", ["KV pool 336 MiB 2688 tokens", "steps of 128 tokens", "--parallel 8:"]),
        ("16GB", ["KV pool 2048 MiB 16384 tokens", "steps of 256 tokens", "--parallel 16:"]),
        ("36gb", ["KV pool 4608 MiB 36864 tokens", "steps of 512 tokens", "--parallel 32:"]),
        ("128GiB", ["KV pool 16384 MiB 131072 tokens", "steps of 512 tokens", "--parallel 32:"]),
    ] {
        let report = estimate(&model, &format!("estimate --quantize q4 --mac {mac}")).await;
        assert_mentions(&report, &parts);
    }
    for (flags, cause) in [
        ("--mac 16", "too large for the Mac's GPU"),
        ("--mac 16MB", "whole number of GB"),
        ("--mac 16 --device cpu", "cannot be used with"),
    ] {
        let mut command = slabserve(&format!("estimate {flags}"));
        assert_mentions(
            &Process::spawn(command.arg(model.as_ref())).ended().await.stderr,
            &[cause],
        );
    }
}

#[tokio::test]
async fn a_large_kv_pool_on_a_mac_takes_nothing_from_the_state_slots() {
    let report = estimate(&Folder::tiny("qwen3_5"), "estimate --mac 8 --kv-memory 2GiB").await;
    assert_mentions(&report, &["KV pool 2048 MiB", " 32 slots of"]);
}

#[tokio::test]
async fn a_vision_encoder_that_takes_tiles_needs_room_for_only_one() {
    let mut command = slabserve("estimate --device cpu --memory 2GiB --kv-tokens 4096");
    let report = Process::run(command.arg("HuggingFaceTB/SmolVLM-256M-Instruct")).await.stdout;
    assert_mentions(&report, &["4096 tokens of"]);
}

#[tokio::test]
async fn it_gives_the_pools_that_serving_then_makes() {
    let (model, flags) = (Folder::tiny("qwen3_5"), "--parallel 3 --ctx-size 160");
    let report = estimate(&model, &format!("serve --device cpu --estimate-memory {flags}")).await;
    let [blocks, slots] = Daemon::serve(&model, flags).await.metrics().await.spare();
    assert_mentions(
        &report,
        &[&format!(" {} tokens of", blocks * 16), &format!(" {slots} slots of")],
    );
    assert_mentions(&report, &["3 of 160 tokens"]);
}
