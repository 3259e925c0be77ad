//! Different ways to store one model all give the same answers.

use serde_json::{Value, json};

use crate::bad_checkpoints::assert_refused;
use crate::harness::{
    Daemon, FAMILIES, Folder, HYBRIDS, KERNELS, Tensor, VOCABULARY, WEIGHTS, assert_identical,
    assert_mentions, greedy, prompt,
};

const INDEX: &str = "model.safetensors.index.json";

/// Checks that `variant` answers as the family's fixture does, and returns its log.
async fn assert_same_model(family: &str, variant: Folder, what: &str) -> String {
    let original = Folder::tiny(family);
    let (expected, actual) =
        tokio::join!(Daemon::serve(&original, ""), Daemon::serve(&variant, ""));
    let request = greedy(prompt(150, 0), 8);
    let what = format!("{family}, {what}");
    assert_identical(&actual.generate(&request).await, &expected.generate(&request).await, &what);
    actual.process.log()
}

fn zeroed(tensor: &Tensor) -> Tensor {
    Tensor { values: vec![0.0; tensor.values.len()], ..tensor.clone() }
}

#[tokio::test]
async fn a_stored_head_that_differs_in_any_row_outranks_a_tie_in_the_config() {
    let untied = || {
        Folder::tiny("qwen2").with_own_head(|_, head| {
            head.row(VOCABULARY - 1).iter_mut().for_each(|value| *value *= -3.0);
        })
    };
    let request = greedy(prompt(20, 0), 4);
    let reply = async |model| Daemon::serve(&model, "").await.generate(&request).await;
    let expected = reply(untied()).await;
    let tied = untied().with_config(json!({"tie_word_embeddings": true}));
    assert_identical(&reply(tied).await, &expected, "a tie in the config");
    assert_ne!(reply(Folder::tiny("qwen2")).await.logprobs, expected.logprobs);
}

#[tokio::test]
async fn a_tied_model_does_not_load_a_head_that_is_a_copy_or_misshapen() {
    let loaded =
        |log: &str| log.split_once(" loaded ").unwrap().1.split_once(" of ").unwrap().0.to_owned();
    let plain = loaded(&assert_same_model("qwen2", Folder::tiny("qwen2"), "no head").await);
    for source in ["model.embed_tokens.weight", "model.norm.weight"] {
        let model = Folder::tiny("qwen2").with_tensors(|tensors| {
            tensors.insert("lm_head.weight".into(), tensors[source].clone());
        });
        assert_eq!(loaded(&assert_same_model("qwen2", model, source).await), plain);
    }
}

#[tokio::test]
async fn dynamic_rope_is_served_up_to_the_trained_length_and_refused_past_it() {
    let dynamic = |family| {
        let fields = json!({"max_position_embeddings": 200});
        Folder::tiny(family).with_config(fields).with_json("config.json", |config| {
            let rope = json!({"rope_type": "dynamic", "factor": 4});
            match family {
                "gemma3" => config["rope_parameters"] = json!({"sliding_attention": rope}),
                _ => config["rope_scaling"] = rope,
            }
        })
    };
    for family in ["llama", "cohere2", "gemma3"] {
        let mentions = ["dynamic RoPE", "--ctx-size 200"];
        assert_refused(dynamic(family), "--ctx-size 201", &mentions).await;
        let daemon = Daemon::serve(dynamic(family), "--ctx-size 200").await;
        assert_eq!(daemon.generate(&greedy(prompt(190, 0), 8)).await.token_ids.len(), 8);
    }
}

#[tokio::test]
async fn a_tied_head_is_the_embedding() {
    let untied = json!({"tie_word_embeddings": false});
    let model = Folder::tiny("qwen2").with_config(untied).with_tensors(|tensors| {
        tensors.insert("lm_head.weight".into(), tensors["model.embed_tokens.weight"].clone());
    });
    assert_same_model("qwen2", model, "a copy as its head").await;
}

#[tokio::test]
async fn shards_load_with_or_without_their_index() {
    for family in ["llama", "llama-biased"] {
        assert_same_model(family, Folder::tiny(family).sharded(), "sharded").await;
        assert_same_model(family, Folder::tiny(family).sharded().without(INDEX), "no index").await;
    }
}

#[tokio::test]
async fn the_index_outranks_stray_files() {
    let model = Folder::tiny("llama");
    let mut stray = model.tensors();
    stray.values_mut().for_each(|tensor| *tensor = zeroed(tensor));
    let model = model.sharded().with_weights_file(WEIGHTS, &stray);
    let model = model.with_weights_file("model-old.safetensors", &stray);
    assert_same_model("llama", model, "stray files").await;
}

#[tokio::test]
async fn an_index_of_absent_files_is_ignored_with_a_warning() {
    let stale = json!({"weight_map": {"lm_head.weight": "model-00001-of-00009.safetensors"}});
    let model = Folder::tiny("llama").with_bytes(INDEX, |index| *index = stale.to_string().into());
    assert_mentions(&assert_same_model("llama", model, "a stale index").await, &["WARN", INDEX]);
}

#[tokio::test]
async fn the_older_rope_spellings_change_nothing() {
    let respell = |config: &mut Value, type_key: &str| {
        let mut rope = config.as_object_mut().unwrap().remove("rope_parameters").unwrap();
        let fields = rope.as_object_mut().unwrap();
        config["rope_theta"] = fields.remove("rope_theta").unwrap();
        let rope_type = fields.remove("rope_type").unwrap();
        let is_scaled = rope_type != "default";
        rope[type_key] = rope_type;
        config["rope_scaling"] = if is_scaled { rope } else { Value::Null };
    };
    for family in FAMILIES {
        for type_key in ["type", "rope_type"] {
            let model = Folder::tiny(family).with_json("config.json", |it| respell(it, type_key));
            assert_same_model(family, model, type_key).await;
        }
    }
}

#[tokio::test]
async fn raw_and_converted_hybrids_are_the_same_model() {
    for family in HYBRIDS {
        assert_same_model(family, Folder::converted(family), "converted for MLX").await;
    }
}

#[tokio::test]
async fn a_draft_head_does_not_tell_raw_from_converted() {
    const DRAFT_HEAD: &str = "mtp.fc.weight";
    for family in ["qwen3_5", "qwen3_5_moe", "qwen3_next"] {
        let mut draft_head = None;
        let raw = Folder::tiny(family).with_tensors(|all| draft_head = all.remove(DRAFT_HEAD));
        assert_same_model(family, raw, "raw, without a draft head").await;
        let converted = Folder::converted(family)
            .with_tensors(|all| _ = all.insert(DRAFT_HEAD.into(), draft_head.unwrap()));
        assert_same_model(family, converted, "converted, with a draft head").await;
    }
}

#[tokio::test]
async fn every_spelling_of_infinity_means_no_limit() {
    // The fixture's config has an unquoted `Infinity`.
    for spelling in [r#"{"__float__": "Infinity"}"#, "1e30"] {
        let model = Folder::tiny("mamba2").with_bytes("config.json", |bytes| {
            let text = str::from_utf8(bytes).unwrap();
            assert_mentions(text, &["Infinity"]);
            *bytes = text.replace("Infinity", spelling).into();
        });
        assert_same_model("mamba2", model, spelling).await;
    }
}

#[tokio::test]
async fn files_saved_by_a_windows_editor_load() {
    let extra = json!({"_comment": "é", "task_specific_params": {"nested": [1, null]}});
    let mut model = Folder::tiny("llama").with_config(extra).sharded();
    let tokenizer = ["tokenizer.json", "tokenizer_config.json"];
    for file in ["config.json", "generation_config.json", INDEX].into_iter().chain(tokenizer) {
        model = model.with_bytes(file, |bytes| {
            let text = str::from_utf8(bytes).unwrap().replace('\n', "\r\n");
            *bytes = format!("\u{feff}{text}").into();
        });
    }
    assert_same_model("llama", model, "a BOM, CRLF and extra keys").await;
}

#[tokio::test]
async fn random_weights_need_only_a_config_and_a_tokenizer() {
    let plain = ["float32", "bfloat16", "float16"]
        .map(|dtype| (Folder::tiny("qwen3").without("generation_config.json"), dtype));
    let hybrids = HYBRIDS.map(|family| (Folder::tiny(family), "bfloat16"));
    for (model, dtype) in plain.into_iter().chain(hybrids) {
        let model = model.with_config(json!({"dtype": dtype})).without(WEIGHTS);
        for kernels in KERNELS {
            let flags = format!("--random-weights --kernels {kernels}");
            let reply = Daemon::serve(&model, &flags).await.generate(&greedy(vec![5], 8)).await;
            assert_eq!(reply.token_ids.len(), 8);
            let top = &reply.logprobs[7].top;
            assert!(top[0].logprob > top[19].logprob, "the weights must not be constant");
        }
    }
}
