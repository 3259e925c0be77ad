//! DeepSeek-V3, whose cache holds latents.

use serde_json::json;

use crate::harness::reference::{self, TOLERANCE};
use crate::harness::{Daemon, Folder, KERNELS, MixedBatch, Process, assert_mentions, slabserve};

#[tokio::test]
async fn every_form_matches_transformers() {
    for (name, model) in [
        ("deepseek_v3", Folder::tiny("deepseek_v3")),
        ("deepseek_v3-lite", Folder::tiny("deepseek_v3-lite")),
        ("deepseek_v3-lite", Folder::converted("deepseek_v3-lite")),
    ] {
        let cases = reference::tiny(name);
        for (kernels, batch_size) in KERNELS.into_iter().flat_map(|it| [(it, 7), (it, 256)]) {
            let flags = format!("--kernels {kernels} --batch-size {batch_size}");
            let replies =
                Daemon::serve(&model, &flags).await.all_at_once(&reference::requests(&cases)).await;
            let worst = reference::worst_error(&cases, &replies);
            println!("{name} {flags}: off by {worst:.1e}");
            assert!(worst < TOLERANCE);
        }
    }
}

#[tokio::test]
async fn a_token_takes_one_latent_and_one_rotary_key_in_each_layer() {
    // Two layers of 48 and 16 elements. Keys and values would take 1,152 bytes.
    let model = Folder::tiny("deepseek_v3-lite");
    for (format, bytes) in [("auto", 512), ("q8", 136), ("q4", 72)] {
        let mut estimate = slabserve(&format!("estimate --device cpu --kv-cache-type {format}"));
        let report = Process::run(estimate.arg(model.as_ref())).await.stdout;
        assert_mentions(&report, &[&format!("tokens of {bytes} B")]);
    }
}

#[tokio::test]
async fn batching_changes_no_bit() {
    let model = Folder::tiny("deepseek_v3");
    let daemon = Daemon::serve(&model, "--batch-size 7").await;
    MixedBatch::of_tiny(&model).await.check_in_shared_steps(&daemon, "deepseek_v3").await;
}

#[tokio::test]
async fn a_config_that_cannot_be_honoured_is_refused() {
    for (fields, cause) in [
        (json!({"scoring_func": "softmax"}), "scoring_func"),
        (json!({"qk_rope_head_dim": 7}), "qk_rope_head_dim"),
        (json!({"kv_lora_rank": 16}), "kv_b_proj"),
        (json!({"n_group": 3}), "groups"),
    ] {
        let model = Folder::tiny("deepseek_v3").with_config(fields);
        let ended = Process::spawn(slabserve("generate -p a").arg(model.as_ref())).ended().await;
        assert_mentions(&ended.stderr, &[cause]);
    }
}
