//! Accuracy: against transformers in float32, and 16-bit checkpoints against f32 ones.

use half::{bf16, f16};
use safetensors::Dtype;
use serde_json::json;
use slabserve_frontend::grpc::proto::TokenizeRequest;

use crate::harness::reference::{self, TOLERANCE};
use crate::harness::{Daemon, FAMILIES, Folder, KERNELS, greedy, smollm2_folder};

const SMOLLM2_TOLERANCE: f32 = 0.1;

#[tokio::test]
async fn tuned_kernels_match_transformers_on_every_family() {
    check_every_family("tuned").await;
}

#[tokio::test]
async fn portable_kernels_match_transformers_on_every_family() {
    check_every_family("portable").await;
}

async fn check_every_family(kernels: &str) {
    for family in FAMILIES {
        let (model, cases) = (Folder::tiny(family), reference::tiny(family));
        let requests = reference::requests(&cases);
        for batch_size in [1, 7, 256] {
            let flags = format!("--kernels {kernels} --batch-size {batch_size} --no-prefix-cache");
            let daemon = Daemon::serve(&model, &flags).await;
            let alone = reference::worst_error(&cases, &daemon.one_by_one(&requests).await);
            let batched = reference::worst_error(&cases, &daemon.all_at_once(&requests).await);
            println!("{family} {flags}: off by {alone:.1e} alone, {batched:.1e} batched");
            assert!(alone < TOLERANCE && batched < TOLERANCE);
        }
    }
}

/// KV is cached in the checkpoint's type. That is the only difference from the same weights in f32,
/// and the reason for the real bf16 model's tolerance too.
#[tokio::test]
async fn bf16_weights_match_the_same_values_in_f32() {
    check_narrow_type(Dtype::BF16, |value| bf16::from_f32(value).into(), SMOLLM2_TOLERANCE).await;
}

/// An f16 cache keeps three more bits than a bf16 one.
#[tokio::test]
async fn f16_weights_match_the_same_values_in_f32() {
    let tolerance = SMOLLM2_TOLERANCE / 8.0;
    check_narrow_type(Dtype::F16, |value| f16::from_f32(value).into(), tolerance).await;
}

async fn check_narrow_type(dtype: Dtype, round: fn(f32) -> f32, tolerance: f32) {
    // No mixture of experts, where rounding may change which are chosen.
    for family in ["llama", "llama-biased", "qwen3", "granite4-dense", "lfm2", "mamba2", "qwen3_5"]
    {
        let stored_as = |dtype| {
            Folder::tiny(family).with_tensors(|tensors| {
                for tensor in tensors.values_mut() {
                    tensor.values.iter_mut().for_each(|value| *value = round(*value));
                    tensor.dtype = dtype;
                }
            })
        };
        let (narrow, wide) = (stored_as(dtype), stored_as(Dtype::F32));
        let judge = Daemon::serve(&wide, "").await;
        let requests = reference::requests(&reference::tiny(family));
        for kernels in KERNELS {
            let daemon = Daemon::serve(&narrow, &format!("--kernels {kernels}")).await;
            let mut worst = 0f32;
            for (request, reply) in requests.iter().zip(daemon.all_at_once(&requests).await) {
                // Rounding may change a greedy token, so the reference model is given the reply's
                // actual tokens.
                for (at, actual) in reply.logprobs.iter().enumerate() {
                    let so_far = [&request.prompt_ids, &reply.token_ids[..at]].concat();
                    let judged = judge.generate(&greedy(so_far, 1)).await;
                    let top = judged.logprobs[0].top.iter();
                    let expected = top.map(|each| (each.token_id, each.logprob));
                    worst = worst.max(reference::error_at(actual, expected));
                }
            }
            println!("{family} in {dtype}, {kernels} kernels: off by {worst:.1e}");
            assert!(worst < tolerance);
        }
    }
}

#[tokio::test]
async fn the_default_model_matches_transformers() {
    smollm2_folder().await;
    let daemon = Daemon::launch(&mut Daemon::command("--threads 2")).await.ready().await;
    let cases = reference::smollm2();
    let replies = daemon.all_at_once(&reference::requests(&cases)).await;
    let worst = reference::worst_error(&cases, &replies);
    println!("SmolLM2: off by {worst:.3}");
    assert!(worst < SMOLLM2_TOLERANCE);

    for (case, by_ids) in cases.iter().zip(replies) {
        if let Some(text) = case.text.clone() {
            let request = TokenizeRequest { text, add_special_tokens: true, model: None };
            let tokenized = daemon.grpc().tokenize(request).await.unwrap().into_inner();
            assert_eq!(tokenized.token_ids, case.prompt);
        } else {
            // No route shows a chat's ids, but only the same ids give the very same logprob.
            let chat = json!({
                "messages": case.messages, "max_tokens": 1, "temperature": 0, "logprobs": true,
            });
            let reply = daemon.post_ok("/v1/chat/completions", &chat).await;
            let logprob = reply["choices"][0]["logprobs"]["content"][0]["logprob"].as_f64();
            assert_eq!(reply["usage"]["prompt_tokens"], case.prompt.len());
            assert_eq!(logprob.unwrap() as f32, by_ids.logprobs[0].top[0].logprob);
        }
    }
}
