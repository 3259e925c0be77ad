//! The families beyond Llama's relatives and the hybrids, against transformers in each layout.

use serde_json::{Value, json};

use crate::bad_checkpoints::assert_refused;
use crate::harness::reference::{self, TOLERANCE};
use crate::harness::{Daemon, Folder, KERNELS, MORE_FAMILIES, MixedBatch, cached};

async fn check(family: &str, model: &Folder, flags: &str) {
    let cases = reference::tiny(family);
    let (daemon, requests) = (Daemon::serve(model, flags).await, reference::requests(&cases));
    let batched = reference::worst_error(&cases, &daemon.all_at_once(&requests).await);
    let from_cache = reference::worst_error(&cases, &daemon.one_by_one(&requests).await);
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

/// The converter leaves the names of the others as they are.
#[tokio::test]
async fn accuracy_of_experts_as_mlx_converts_them() {
    for family in ["gpt_oss", "mixtral", "qwen3_moe"] {
        check(family, &Folder::converted(family), "").await;
    }
}

#[tokio::test]
async fn gemma3_loads_from_both_multimodal_layouts() {
    for body in ["language_model.model.", "model.language_model."] {
        let model = Folder::tiny("gemma3")
            .with_json("config.json", |config| {
                *config = json!({"model_type": "gemma3", "text_config": config.take()});
            })
            .with_tensors(|tensors| {
                let all = std::mem::take(tensors).into_iter();
                tensors
                    .extend(all.map(|(name, tensor)| (name.replacen("model.", body, 1), tensor)));
            });
        check("gemma3", &model, "").await;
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
    for family in ["phi3", "gpt_oss"] {
        let model = Folder::tiny(family).with_json("config.json", |config| {
            config["rope_parameters"] = config["rope_scaling"].take();
            config["rope_parameters"]["rope_theta"] = config["rope_theta"].take();
        });
        check(family, &model, "").await;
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
    ] {
        assert_refused(Folder::tiny(family).with_config(fields), "", &[cause]).await;
    }
}
