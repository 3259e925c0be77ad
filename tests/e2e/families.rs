//! The families beyond Llama's relatives and the hybrids, against transformers in each layout.

use serde_json::{Value, json};

use crate::bad_checkpoints::assert_refused;
use crate::harness::reference::{self, TOLERANCE};
use crate::harness::{
    Ask, Daemon, Folder, KERNELS, MORE_FAMILIES, MixedBatch, WEIGHTS, assert_identical, cached,
    greedy,
};

async fn check(family: &str, model: &Folder, flags: &str) {
    let cases = reference::tiny(family);
    let (daemon, requests) = (Daemon::serve(model, flags).await, reference::requests(&cases));
    let batched = reference::worst_error(&cases, &daemon.all_at_once(&requests).await);
    let again = daemon.one_by_one(&requests).await;
    assert!(cached(&again[3]) > 0, "{family} {flags}");
    let from_cache = reference::worst_error(&cases, &again);
    println!("{family} {flags}: off by {batched:.1e} batched, {from_cache:.1e} from the cache");
    assert!(batched < TOLERANCE && from_cache < TOLERANCE, "{family} {flags}");
}

#[tokio::test]
async fn accuracy_of_every_family_with_both_kinds_of_kernel() {
    for family in MORE_FAMILIES {
        for (kernels, batch_size) in KERNELS.into_iter().zip([7, 64]) {
            let flags = format!("--kernels {kernels} --batch-size {batch_size}");
            check(family, &Folder::tiny(family), &flags).await;
        }
    }
}

#[tokio::test]
async fn every_family_is_accurate_alone_and_bit_identical_in_any_batch() {
    for family in MORE_FAMILIES {
        let (model, cases) = (Folder::tiny(family), reference::tiny(family));
        let requests = reference::requests(&cases);
        let alone = Daemon::serve(&model, "--batch-size 256 --no-prefix-cache").await;
        let alone = alone.one_by_one(&requests).await;
        let error = reference::worst_error(&cases, &alone);
        println!("{family}: off by {error:.1e} alone");
        assert!(error < TOLERANCE, "{family}");

        let daemon = Daemon::serve(&model, "--batch-size 13 --spec-type ngram").await;
        // The second round comes from the cache, and the third does not.
        for salt in [0, 0, 1] {
            let salted = Vec::from_iter(requests.iter().map(|request| request.salted(salt)));
            for (reply, alone) in daemon.all_at_once(&salted).await.iter().zip(&alone) {
                assert_identical(reply, alone, family);
            }
        }
    }
}

#[tokio::test]
async fn layers_that_share_kv_give_the_same_bits_under_preemption() {
    let model = Folder::tiny("gemma4");
    let daemon = Daemon::serve(&model, "--batch-size 20 --kv-tokens 256").await;
    let batch = MixedBatch::new(model.as_ref(), &[3, 40, 100], 30).await;
    batch.check_under_preemption(&daemon, "gemma4").await;
}

#[tokio::test]
async fn every_family_runs_on_random_weights() {
    for family in MORE_FAMILIES {
        let model = Folder::tiny(family).without(WEIGHTS);
        let daemon = Daemon::serve(&model, "--random-weights").await;
        assert_eq!(daemon.generate(&greedy(vec![5], 3)).await.token_ids.len(), 3, "{family}");
    }
}

#[tokio::test]
async fn accuracy_of_experts_as_mlx_converts_them() {
    for family in ["gemma4-experts", "gpt_oss", "lfm2_moe", "mixtral", "nemotron_h", "qwen3_moe"] {
        check(family, &Folder::converted(family), "").await;
    }
}

#[tokio::test]
async fn a_text_model_loads_from_both_multimodal_layouts() {
    for (family, wrapper) in [
        ("gemma3", "gemma3"),
        ("gemma4", "gemma4"),
        ("ministral3", "mistral3"),
        ("mistral", "mistral3"),
    ] {
        for (body, head) in [
            ("language_model.model.", "language_model.lm_head."),
            ("model.language_model.", "lm_head."),
        ] {
            let model = Folder::tiny(family)
                .with_json("config.json", |config| {
                    *config = json!({"model_type": wrapper, "text_config": config.take()});
                })
                .with_tensors(|tensors| {
                    for (name, tensor) in std::mem::take(tensors) {
                        let name = name.replacen("model.", body, 1).replace("lm_head.", head);
                        tensors.insert(name, tensor);
                    }
                });
            check(family, &model, "").await;
        }
    }
}

#[tokio::test]
async fn the_spellings_of_transformers_5_mean_the_same() {
    let respelt = |family, gone: &[&str], fields: Value| {
        Folder::tiny(family).with_config(fields).with_json("config.json", |config| {
            gone.iter().for_each(|key| _ = config.as_object_mut().unwrap().remove(*key).unwrap());
        })
    };
    let gemma3 = respelt(
        "gemma3",
        &["rope_theta", "rope_scaling", "rope_local_base_freq", "sliding_window_pattern"],
        json!({
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 1000},
                "sliding_attention": {"rope_type": "default", "rope_theta": 50},
            },
        }),
    );
    check("gemma3", &gemma3, "").await;
    let qwen = respelt("qwen3_moe", &["num_experts"], json!({"num_local_experts": 5}));
    check("qwen3_moe", &qwen, "").await;
    let olmo3 = respelt(
        "olmo3",
        &["rope_theta", "rope_scaling"],
        json!({"rope_parameters": {
            "full_attention": {
                "rope_type": "yarn", "factor": 64, "attention_factor": 1.2, "rope_theta": 5e5,
                "original_max_position_embeddings": 32,
            },
            "sliding_attention": {"rope_type": "default", "rope_theta": 5e5},
        }}),
    );
    check("olmo3", &olmo3, "").await;
    let gemma4 = respelt(
        "gemma4-experts",
        &["global_head_dim", "num_global_key_value_heads"],
        json!({"per_layer_config": {"01": {"head_dim": 32, "num_key_value_heads": 1}}}),
    );
    check("gemma4-experts", &gemma4, "").await;
    let listed = json!({"mlp_layer_types": ["dense", "sparse"], "first_k_dense_replace": 0});
    check("glm4_moe_lite", &respelt("glm4_moe_lite", &[], listed), "").await;
    let listed = json!({"layers_block_type": [
        "linear_attention", "mlp", "full_attention", "moe", "linear_attention",
    ]});
    let nemotron = respelt("nemotron_h", &["hybrid_override_pattern", "num_hidden_layers"], listed);
    check("nemotron_h", &nemotron, "").await;
    for family in ["phi3", "gpt_oss", "olmo3"] {
        let model = Folder::tiny(family).with_json("config.json", |config| {
            config["rope_parameters"] = config["rope_scaling"].take();
            config["rope_parameters"]["rope_theta"] = config["rope_theta"].take();
        });
        check(family, &model, "").await;
    }
}

#[tokio::test]
async fn defaults_and_fields_without_effect_change_no_answer() {
    for (family, fields) in [
        ("smollm3", json!({"no_rope_layers": null, "sliding_window": 8})),
        ("nemotron_h", json!({"time_step_min": 0.5, "expand": 4})),
        ("granite", json!({"position_embedding_type": null})),
        ("gemma4", json!({"num_global_key_value_heads": 2})),
    ] {
        check(family, &Folder::tiny(family).with_config(fields), "").await;
    }
}

/// The short context is 43 tokens, so some requests in the batch outgrow it.
#[tokio::test]
async fn phi3_keeps_its_two_sets_of_frequencies_apart() {
    let model = Folder::tiny("phi3");
    let daemon = Daemon::serve(&model, "--batch-size 50 --spec-type ngram").await;
    let long = reference::requests(&reference::tiny("phi3")).remove(3);
    daemon.generate(&long).await;
    let mut short = long.clone();
    short.prompt_ids.truncate(33);
    assert_eq!(cached(&daemon.generate(&short).await), 0);
    assert_eq!(cached(&daemon.generate(&short).await), 32);
    MixedBatch::new(model.as_ref(), &[3, 30, 43, 44], 20).await.check(&daemon, "phi3").await;
}

#[tokio::test]
async fn a_config_that_cannot_be_honoured_is_refused() {
    let few_factors = json!({"type": "longrope", "short_factor": [1], "long_factor": [1]});
    for (family, fields, cause) in [
        ("gemma2", json!({"final_logit_softcapping": 0}), "final_logit_softcapping"),
        ("gemma2", json!({"hidden_activation": "relu"}), "relu"),
        ("gemma3", json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        ("cohere2", json!({"sliding_window_pattern": 0}), "sliding_window_pattern"),
        ("phi3", json!({"rope_scaling": few_factors}), "short_factor has 1 entries, not 6"),
        ("gpt_oss", json!({"num_experts_per_tok": 5}), "5 of 4 experts"),
        ("mixtral", json!({"num_experts_per_tok": 0}), "num_experts_per_tok"),
        ("deepseek_v2", json!({"topk_method": "noaux_tc"}), "topk_method"),
        ("deepseek_v2", json!({"norm_topk_prob": true}), "norm_topk_prob"),
        ("gemma4", json!({"use_bidirectional_attention": "all"}), "use_bidirectional_attention"),
        ("gemma4", json!({"num_kv_shared_layers": 4}), "num_kv_shared_layers"),
        ("gemma4", json!({"vocab_size_per_layer_input": 9}), "vocab_size_per_layer_input"),
        ("gemma4", json!({"per_layer_config": {"1": {"head_dim": 32}}}), "per_layer_config"),
        ("gemma4-experts", json!({"top_k_experts": 5}), "top_k_experts"),
        ("glm4_moe_lite", json!({"mlp_layer_types": ["dense"]}), "mlp_layer_types"),
        ("ministral3", json!({"rope_parameters": {"llama_4_scaling_beta": 1}}), "original_max"),
        (
            "ministral3",
            json!({"model_type": "mistral3", "text_config": {"model_type": "x"}}),
            "\"x\"",
        ),
        ("nemotron_h", json!({"hybrid_override_pattern": "M-*Ex"}), "hybrid_override_pattern"),
        ("smollm3", json!({"no_rope_layers": [1]}), "no_rope_layers"),
    ] {
        assert_refused(Folder::tiny(family).with_config(fields), "", &[cause]).await;
    }
}
