//! Quantised weights: checkpoints from mlx-lm's converter, and `--quantize`.

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::json;

use crate::bad_checkpoints::assert_refused;
use crate::harness::reference::{self, Case, TOLERANCE};
use crate::harness::{
    Daemon, Folder, KERNELS, MixedBatch, Process, QUANTIZED, WEIGHTS, assert_identical,
    assert_mentions, greedy, prompt, slabserve,
};

/// The tuned CPU kernels round activations to 8 bits, where the weights have fewer than 8.
pub const ROUNDED_TOLERANCE: f32 = 0.1;

/// The error in the logprob of each token of the cases. Rounding may change a greedy token, so each
/// request follows the reference up to one token.
async fn errors(daemon: &Daemon, cases: &[Case]) -> Vec<f32> {
    let places = || cases.iter().flat_map(|case| (0..case.tokens.len()).map(move |at| (case, at)));
    let ask = |(case, at): (&Case, usize)| greedy([&case.prompt, &case.tokens[..at]].concat(), 1);
    let replies = daemon.all_at_once(&places().map(ask).collect::<Vec<_>>()).await;
    let error = |((case, at), reply): ((&Case, usize), crate::harness::Reply)| {
        reference::error_at(&reply.logprobs[0], case.top_logprobs[at].iter().copied().take(1))
    };
    places().zip(replies).map(error).collect()
}

pub fn worst(errors: Vec<f32>) -> f32 {
    errors.into_iter().max_by(f32::total_cmp).unwrap()
}

/// `mixed` has every width and group size, and a plain matrix among them. `tied-experts` has a
/// quantised embedding for its head. `mxfp4-blocks` has the layout of the published gpt-oss.
#[tokio::test]
async fn a_checkpoint_matches_its_dequantised_weights() {
    for name in QUANTIZED.into_iter().chain(["deepseek_v3-4bit"]) {
        let (model, cases) = (Folder::tiny(name), reference::tiny(name));
        let portable = Daemon::serve(&model, "--kernels portable").await;
        let exact = reference::worst_error(
            &cases,
            &portable.all_at_once(&reference::requests(&cases)).await,
        );
        let rounded = worst(errors(&Daemon::serve(&model, "").await, &cases).await);
        println!("{name}: off by {exact:.1e} with portable kernels, {rounded:.1e} with tuned ones");
        assert!(exact < TOLERANCE && rounded < ROUNDED_TOLERANCE);
    }
}

#[tokio::test]
async fn batching_batch_size_and_threads_change_no_bit() {
    for name in ["mixed", "tied-experts"] {
        let model = Folder::tiny(name);
        let mixed_batch = MixedBatch::new(model.as_ref(), &[1, 3, 40, 300], 20).await;
        for flags in ["--batch-size 3 --threads 1", "--batch-size 101 --threads 3"] {
            mixed_batch
                .check(&Daemon::serve(&model, flags).await, &format!("{name} {flags}"))
                .await;
        }
    }
}

/// Converters name modules as their own models do, which is not always as the checkpoint does.
#[tokio::test]
async fn the_tensors_and_the_true_width_decide_each_modules_scheme() {
    let request = greedy(prompt(20, 0), 4);
    let expected = Daemon::serve(Folder::tiny("mixed"), "").await.generate(&request).await;
    let renamed =
        json!({"quantization": {"bits": 4, "group_size": 32, "text.lm_head": {"bits": 2}}});
    let daemon = Daemon::serve(Folder::tiny("mixed").with_config(renamed), "--quantize q8").await;
    assert_identical(&daemon.generate(&request).await, &expected, "renamed modules");
    assert_mentions(&daemon.process.log(), &["already quantised", "4-bit and 8-bit and"]);

    let mixed = |fields| Folder::tiny("mixed").with_config(fields);
    let wrong_width = mixed(json!({"hidden_size": 160, "head_dim": 32}));
    assert_refused(wrong_width, "", &["q_proj.weight", "[128, 160]"]).await;
    assert_refused(mixed(json!({"quantization": {"bits": 7}})), "", &["bits", "7"]).await;
    assert_refused(mixed(json!({"quantization": {"mode": "ternary"}})), "", &["ternary"]).await;
    for lost in ["lm_head.scales", "lm_head.biases"] {
        let model = with_stored(Folder::tiny("mixed"), |all| all.retain(|(name, _)| name != lost));
        assert_refused(model, "", &[lost]).await;
    }
}

#[tokio::test]
async fn a_tied_model_uses_a_stored_head_and_an_untied_one_needs_it() {
    let tied = || Folder::tiny("mixed").with_config(json!({"tie_word_embeddings": true}));
    let headless =
        |model| with_stored(model, |all| all.retain(|(name, _)| !name.starts_with("lm_head")));
    let copied = with_stored(headless(Folder::tiny("mixed")), |all| {
        let copy = |(name, view): (String, _)| {
            Some((format!("lm_head{}", name.strip_prefix("model.embed_tokens")?), view))
        };
        all.extend(all.clone().into_iter().filter_map(copy));
    });
    let request = greedy(prompt(20, 0), 4);
    let expected = Daemon::serve(copied, "").await.generate(&request).await;
    let reply = async |model: Folder| Daemon::serve(model, "").await.generate(&request).await;
    assert_identical(&reply(headless(tied())).await, &expected, "tied, with no head");
    let untied = reply(Folder::tiny("mixed")).await;
    assert_identical(&reply(tied()).await, &untied, "tied, with a head of its own");
    assert_refused(headless(Folder::tiny("mixed")), "", &["lm_head.weight"]).await;
}

/// No group divides any width of `llama-biased`, so it stays as it is.
#[tokio::test]
async fn quantising_at_load_stays_near_the_plain_model() {
    for (family, format, tolerance) in [("llama", "8-bit", 0.1), ("llama-biased", "F32", TOLERANCE)]
    {
        for kernels in KERNELS {
            let flags = format!("--quantize q8 --kernels {kernels}");
            let daemon = Daemon::serve(Folder::tiny(family), &flags).await;
            let error = worst(errors(&daemon, &reference::tiny(family)).await);
            println!("{family} {flags}: off by {error:.1e}");
            assert!(error < tolerance);
            assert_mentions(&daemon.process.log(), &[&format!(" of {format} weights")]);
        }
    }
}

#[tokio::test]
async fn both_kinds_of_kernels_round_a_model_to_the_same_weights() {
    for (family, target, format, tolerance) in [
        ("qwen3_5_moe", "q4", "4-bit", ROUNDED_TOLERANCE),
        ("qwen3_5_moe", "fp8", "fp8", TOLERANCE),
        ("llama-biased", "fp8", "fp8", TOLERANCE),
    ] {
        let (model, request) = (Folder::tiny(family), greedy(prompt(30, 0), 1));
        let flags = format!("--quantize {target}");
        let portable = Daemon::serve(&model, &format!("{flags} --kernels portable")).await;
        let best = portable.generate(&request).await.logprobs[0].top[0].clone();
        let tuned = Daemon::serve(&model, &flags).await;
        let actual = &tuned.generate(&request).await.logprobs[0];
        let error = reference::error_at(actual, [(best.token_id, best.logprob)].into_iter());
        assert!(error < tolerance, "{family} {flags}: {error}");
        assert_mentions(&tuned.process.log(), &[format]);
    }
}

#[tokio::test]
async fn the_estimate_counts_quantised_bytes() {
    let shape = json!({
        "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
        "tie_word_embeddings": false, "dtype": "bfloat16",
    });
    let declared = json!({"bits": 4, "group_size": 64, "lm_head": false});
    // 8.03 billion parameters at 4.5 or 8.5 bits, of which the head has 0.53 billion. `q4` gives
    // the head 6.5 bits, and `fp8` leaves the embedding as it is.
    for (flags, quantization, expected) in [
        ("--quantize q4", json!(null), "4433 MiB  4-bit and 6-bit\n"),
        ("--quantize q8", json!(null), "8137 MiB  8-bit\n"),
        ("--quantize fp8", json!(null), "8165 MiB  fp8 and Bf16\n"),
        ("", declared, "5028 MiB  4-bit and Bf16\n"),
    ] {
        let model = Folder::tiny("llama").with_config(shape.clone()).without(WEIGHTS);
        let model = model.with_config(json!({"quantization": quantization}));
        let mut command = slabserve(&format!("estimate --device gpu --memory 80GiB {flags}"));
        assert_mentions(&Process::run(command.arg(model.as_ref())).await.stdout, &[expected]);
    }
}

/// Edits the list of tensors, whatever their types.
pub fn with_stored(model: Folder, edit: impl FnOnce(&mut Vec<(String, TensorView)>)) -> Folder {
    model.with_bytes(WEIGHTS, |bytes| {
        let mut tensors = SafeTensors::deserialize(bytes).unwrap().tensors();
        edit(&mut tensors);
        *bytes = safetensors::serialize(tensors, None).unwrap();
    })
}
