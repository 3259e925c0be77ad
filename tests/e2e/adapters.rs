//! LoRA adapters: accuracy, mixed batches, selection by name, and refusals.

use serde_json::{Value, json};
use slabserve_frontend::grpc::proto::{GenerateRequest, GetModelRequest};

use crate::bad_checkpoints::assert_refused;
use crate::harness::adapters::{CONFIG, PEFT_WEIGHTS, cases, flags, folder, picking};
use crate::harness::reference::{self, TOLERANCE, worst_error};
use crate::harness::{
    Daemon, Folder, KERNELS, MixedBatch, Process, Reply, Tensor, assert_identical, assert_mentions,
    cached, greedy, images, prompt, slabserve,
};
use crate::quantized::ROUNDED_TOLERANCE;

const OF_LLAMA: [&str; 4] = ["llama.all", "llama.patterns", "llama.mlx", "llama.head"];

fn path(folder: &Folder) -> String {
    folder.as_ref().display().to_string()
}

#[tokio::test]
async fn accuracy_of_adapters_that_share_steps_with_the_plain_model() {
    let others = [
        "glm4.all",
        "granite4.mixers",
        "lfm2.conv",
        "mamba2.in",
        "qwen3_next.mixers",
        "deepseek_v3.latent",
        "gemma2.head",
    ];
    for names in [&OF_LLAMA[..]].into_iter().chain(others.chunks(1)) {
        let family = names[0].split_once('.').unwrap().0;
        let mut all = Vec::from_iter(names.iter().map(|&name| (name, cases(name))));
        all.push((family, reference::tiny(family)));
        for kernels in KERNELS {
            let flags = format!("{} --kernels {kernels} --alias {family}", flags(names));
            let daemon = Daemon::serve(Folder::tiny(family), &flags).await;
            let check = async |(name, cases): &(&str, Vec<_>)| {
                let requests = reference::requests(cases);
                let requests = Vec::from_iter(requests.iter().map(|it| picking(name, it)));
                let error = worst_error(cases, &daemon.all_at_once(&requests).await);
                println!("{name}, {kernels}: off by {error:.1e}");
                assert!(error < TOLERANCE, "{name}, {kernels}: {error}");
            };
            futures_util::future::join_all(all.iter().map(check)).await;
        }
    }
}

#[tokio::test]
async fn a_prompt_is_scored_under_its_adapter() {
    let daemon = Daemon::serve(Folder::tiny("llama"), &flags(&OF_LLAMA)).await;
    let request = picking("llama.head", &greedy(prompt(9, 0), 5));
    let said = daemon.generate(&request).await;
    let prompt_ids = [&request.prompt_ids[..], &said.token_ids].concat();
    let scored = daemon.generate(&GenerateRequest { prompt_ids, echo: true, ..request }).await;
    let logprobs = scored.echo.unwrap().logprobs.split_off(8);
    assert_identical(&Reply { logprobs, ..said.clone() }, &said, "scored");
}

#[tokio::test]
async fn other_adapters_in_the_step_change_no_bit() {
    let (model, adapters) = (Folder::tiny("llama"), flags(&OF_LLAMA));
    let member = |index: usize| {
        let name = OF_LLAMA.get(index % 5).unwrap_or(&"none");
        picking(name, &greedy(prompt([1, 3, 40, 130][index % 4], index), 30))
    };
    let mixed_batch =
        MixedBatch::of(model.as_ref(), &adapters, (0..15).map(member).collect()).await;
    for flags in ["", "--batch-size 37 --threads 3"] {
        let daemon = Daemon::serve(&model, &format!("{adapters} {flags}")).await;
        mixed_batch.check_in_shared_steps(&daemon, flags).await;
    }
    let plain = Daemon::serve(&model, "").await.generate(&member(4)).await;
    let beside = Daemon::serve(&model, &adapters).await.generate(&member(4)).await;
    assert_identical(&beside, &plain, "without an adapter");
}

#[tokio::test]
async fn the_cache_serves_a_prompt_only_under_the_same_adapter_and_scale() {
    for (family, name) in [("llama", "llama.all"), ("qwen3_next", "qwen3_next.mixers")] {
        let (model, adapter) = (Folder::tiny(family), folder(name));
        let dir = path(&adapter);
        let flags = format!("--lora a={dir} --lora-scaled b={dir}:0.5");
        let daemon = Daemon::serve(&model, &flags).await;
        let cold = Daemon::serve(&model, &format!("{flags} --no-prefix-cache")).await;
        // An adapter is read once, so new weights cannot come under an old name.
        let _changed = adapter.with_bytes(PEFT_WEIGHTS, |bytes| bytes.fill(0));
        let mut answers = Vec::new();
        for is_warm in [false, true] {
            for name in ["a", "none", "b"] {
                let request = picking(name, &greedy(prompt(70, 0), 4));
                let reply = daemon.generate(&request).await;
                assert_eq!(cached(&reply) / 64, usize::from(is_warm), "{family} {name}");
                assert_eq!(cached(&reply) > 0, is_warm, "{family} {name}");
                assert_identical(&reply, &cold.generate(&request).await, family);
                assert_eq!(answers.contains(&reply.logprobs), is_warm, "{family} {name}");
                answers.push(reply.logprobs);
            }
        }
    }
}

/// No adapter reaches the vision encoder, so all adapters may share its cached outputs. The adapter
/// names its layer as transformers does, and the checkpoint as mlx-vlm does.
#[tokio::test]
async fn adapters_share_an_images_features_but_not_its_keys() {
    let updating = |modules: &[&str]| {
        folder("llama.all").with_tensors_in(PEFT_WEIGHTS, |tensors| {
            let all = std::mem::take(tensors);
            for (module, factor) in modules.iter().flat_map(|it| [(it, "A"), (it, "B")]) {
                let name = |module| format!("base_model.model.model.{module}.lora_{factor}.weight");
                tensors.insert(name(*module), all[&name("layers.0.self_attn.q_proj")].clone());
            }
        })
    };
    const TEXT: &str = "language_model.layers.0.self_attn.q_proj";
    let (model, adapter) = (|| images::model("qwen2_5_vl-4bit"), updating(&[TEXT]));
    let flags = format!("--lora a={}", path(&adapter));
    let (daemon, request) =
        (Daemon::serve(model(), &flags).await, images::asking(&["a.png", "Hi"]));
    let encoded = async || daemon.metrics().await.count("encoded_picture_tokens_total");
    let (plain, once) = (daemon.generate(&request).await, encoded().await);
    let adapted = daemon.generate(&picking("a", &request)).await;
    assert_eq!((cached(&adapted), encoded().await), (0, once));
    assert_ne!(adapted.logprobs, plain.logprobs);
    let cold = Daemon::serve(model(), &flags).await.generate(&picking("a", &request)).await;
    assert_identical(&adapted, &cold, "on features that were cached");

    let with_tower = updating(&[TEXT, "visual.merger.mlp.0"]);
    let flags = format!("--lora a={}", path(&with_tower));
    assert_refused(model(), &flags, &["vision tower", "--no-vision"]).await;
    let blind = Daemon::serve(model(), &format!("{flags} --no-vision")).await;
    let words = picking("a", &greedy(prompt(9, 0), 4));
    assert_identical(&blind.generate(&words).await, &daemon.generate(&words).await, "text");
}

#[tokio::test]
async fn a_scale_multiplies_the_adapters_own() {
    let doubled = folder("llama.all").with_json(CONFIG, |config| config["lora_alpha"] = 16.into());
    let flags = format!("--lora-scaled a={}:0.5", path(&doubled));
    let (daemon, cases) = (Daemon::serve(Folder::tiny("llama"), &flags).await, cases("llama.all"));
    let requests = Vec::from_iter(reference::requests(&cases).iter().map(|it| picking("a", it)));
    assert!(worst_error(&cases, &daemon.all_at_once(&requests).await) < TOLERANCE);
}

#[tokio::test]
async fn an_adapter_over_quantised_weights_matches_peft_over_dequantised_ones() {
    let cases = cases("mixed.all");
    let requests = reference::requests(&cases);
    let requests = Vec::from_iter(requests.iter().map(|it| picking("mixed.all", it)));
    let replies = async |kernels: &str| {
        let flags = format!("{} --kernels {kernels}", flags(&["mixed.all"]));
        Daemon::serve(Folder::tiny("mixed"), &flags).await.all_at_once(&requests).await
    };
    let exact = worst_error(&cases, &replies("portable").await);
    let rounded = reference::worst_error_in_chosen(&cases, &replies("tuned").await);
    println!("mixed.all: off by {exact:.1e} with portable kernels, {rounded:.1e} with tuned ones");
    assert!(exact < TOLERANCE && rounded < ROUNDED_TOLERANCE);
}

#[tokio::test]
async fn every_api_picks_by_name_and_says_which_answered() {
    let flags = format!("--alias base,gpt-4o {}", flags(&OF_LLAMA[..2]));
    let daemon = Daemon::serve(Folder::tiny("llama"), &flags).await;
    let listed: Value = daemon.get("/v1/models").await.json().await.unwrap();
    let entries =
        listed["data"].as_array().unwrap().iter().map(|it| json!([it["id"], it["parent"]]));
    let expected = json!([["base", null], ["llama.all", "base"], ["llama.patterns", "base"]]);
    assert_eq!(Value::from_iter(entries), expected);
    let alone: Value = daemon.get("/v1/models/llama.all").await.json().await.unwrap();
    assert_eq!(alone, listed["data"][1]);
    let described = daemon.grpc().get_model(GetModelRequest::default()).await.unwrap().into_inner();
    assert_eq!(described.adapters, OF_LLAMA[..2]);

    let messages = json!([{"role": "user", "content": "Hi"}]);
    for (route, field, input, text) in [
        ("/v1/completions", "prompt", json!("Hi"), "/choices/0/text"),
        ("/completion", "prompt", json!("Hi"), "/content"),
        ("/v1/chat/completions", "messages", messages.clone(), "/choices/0/message/content"),
        ("/v1/messages", "messages", messages, "/content/0/text"),
        ("/v1/responses", "input", json!("Hi"), "/output/0/content/0/text"),
    ] {
        let ask = async |model: Value| {
            let body = json!({"model": model, field: input, "temperature": 0, "max_tokens": 12, "ignore_eos": true});
            let reply = daemon.post_ok(route, &body).await;
            (reply["model"].clone(), reply.pointer(text).unwrap().clone())
        };
        let plain = ask(json!(null)).await;
        let [one, other] = [ask(json!(OF_LLAMA[0])).await, ask(json!(OF_LLAMA[1])).await];
        assert_eq!([&plain.0, &one.0, &other.0], ["base", OF_LLAMA[0], OF_LLAMA[1]], "{route}");
        assert!(plain.1 != one.1 && one.1 != other.1 && other.1 != plain.1, "{route}");
        assert_eq!(ask(json!("gpt-4o")).await, plain, "{route}");
    }
}

#[tokio::test]
async fn a_bare_folder_applies_under_the_models_names_as_in_llama_server() {
    let (model, adapter) = (Folder::tiny("llama"), folder("llama.all"));
    let (dir, name) = (path(&adapter), adapter.as_ref().file_name().unwrap().to_str().unwrap());
    for (flags, default, as_model) in [
        (format!("--lora {dir}/"), name, name),
        (format!("--adapter {dir} --lora-init-without-apply"), "base", "base"),
        (format!("--lora other={dir},{dir} --default-lora other"), "other", "base"),
    ] {
        let daemon = Daemon::serve(&model, &format!("--alias base,second {flags}")).await;
        for (asked, answering) in [
            (json!(null), default),
            (json!("base"), as_model),
            (json!("second"), as_model),
            (json!(path(&model)), as_model),
            (json!(name), name),
        ] {
            let body = json!({"model": asked, "prompt": "Hi", "max_tokens": 1});
            let reply = daemon.post_ok("/v1/completions", &body).await;
            assert_eq!(reply["model"], answering, "{flags}: {asked}");
        }
    }
}

#[tokio::test]
async fn the_terminal_uses_a_lone_adapter_or_the_one_that_is_chosen() {
    let (model, both) = (Folder::tiny("llama"), flags(&OF_LLAMA[..2]));
    let daemon = Daemon::serve(&model, &both).await;
    let generate = async |flags: &str| {
        let line = format!("generate --device cpu --raw -p Hi --temp 0 -n 12 --ignore-eos {flags}");
        Process::spawn(slabserve(&line).arg(model.as_ref())).ended().await
    };
    let chosen = format!("{both} --default-lora {}", OF_LLAMA[1]);
    for (flags, name) in [(flags(&OF_LLAMA[..1]), OF_LLAMA[0]), (chosen, OF_LLAMA[1])] {
        let request = GenerateRequest { prompt: Some("Hi".into()), ..greedy(vec![], 12) };
        let served = daemon.generate(&picking(name, &request)).await.text;
        assert_eq!(generate(&flags).await.stdout.trim_end(), served.trim_end());
    }
    assert_mentions(&generate(&both).await.stderr, &["several adapters", "--default-lora"]);
}

#[tokio::test]
async fn the_estimate_counts_adapters() {
    const RANK: usize = 1 << 13;
    let (model, mut bytes) = (Folder::tiny("llama"), 0);
    let large = folder("llama.all").with_json(CONFIG, |config| config["r"] = RANK.into());
    let large = large.with_tensors_in(PEFT_WEIGHTS, |tensors| {
        tensors.retain(|name, _| name.contains("q_proj"));
        for (name, Tensor { shape, values, .. }) in tensors {
            shape[usize::from(name.contains("lora_B"))] = RANK;
            values.resize(shape.iter().product(), 0.0);
            bytes += size_of_val(&values[..]);
        }
    });
    let mut command = slabserve(&format!("estimate --device cpu --lora {}", path(&large)));
    let report = Process::run(command.arg(model.as_ref())).await.stdout;
    let report = Vec::from_iter(report.split_whitespace()).join(" ");
    assert_mentions(&report, &[&format!("adapters {} MiB", bytes >> 20)]);
}

#[tokio::test]
async fn what_is_more_than_plain_lora_is_refused_with_the_reason() {
    for (name, key, value) in [
        ("llama.all", "use_dora", json!(true)),
        ("llama.all", "modules_to_save", json!(["lm_head"])),
        ("llama.all", "bias", json!("all")),
        ("llama.all", "alora_invocation_tokens", json!([5, 6])),
        ("llama.all", "layer_replication", json!([[0, 2], [1, 2]])),
        ("llama.all", "init_lora_weights", json!("pissa_niter_4")),
        ("llama.all", "peft_type", json!("IA3")),
        ("llama.all", "lora_alpha", json!("high")),
        ("llama.all", "rank_pattern", json!({"q_proj(": 4})),
        ("llama.mlx", "fine_tune_type", json!("dora")),
        ("llama.mlx", "lora_parameters", json!({"rank": 8, "alpha": 16})),
    ] {
        let adapter = folder(name).with_json(CONFIG, |config| config[key] = value);
        let flags = format!("--lora mine={}", path(&adapter));
        assert_refused(Folder::tiny("llama"), &flags, &["adapter mine", key]).await;
    }
}

#[tokio::test]
async fn an_adapter_that_does_not_fit_is_refused_with_the_reason() {
    let renamed = |from: &str, to: &str| {
        folder("llama.all").with_tensors_in(PEFT_WEIGHTS, |tensors| {
            let all = std::mem::take(tensors).into_iter();
            *tensors = all.map(|(name, tensor)| (name.replace(from, to), tensor)).collect();
        })
    };
    let halved = folder("llama.all").with_tensors_in(PEFT_WEIGHTS, |tensors| {
        tensors.retain(|name, _| !name.contains("1.mlp.up_proj.lora_B"));
    });
    let other_head = folder("llama.head").with_tensors_in(PEFT_WEIGHTS, |tensors| {
        tensors.get_mut("base_model.model.lm_head.base_layer.weight").unwrap().row(300)[0] += 1.0;
    });
    let cases: [(_, &[_]); _] = [
        (renamed("layers.1.", "layers.7."), &["does not fit", "model.layers.7.mlp.down_proj"]),
        (renamed("0.self_attn.q_proj", "0.self_attn.qkv_proj"), &["does not fit", "qkv_proj"]),
        (renamed("1.mlp.up_proj", "1.mlp.experts.0.up_proj"), &["routed experts"]),
        (renamed("layers.1.mlp.up_proj", "embed_tokens"), &["the embedding"]),
        (renamed("1.mlp.up_proj.lora_A", "1.mlp.up_proj"), &["up_proj"]),
        (folder("glm4.all"), &["does not fit", "made for", "model.layers.0."]),
        (other_head, &["does not fit", "other weights", "lm_head"]),
        (halved, &["up_proj.lora_B"]),
        (folder("llama.all").with_json(CONFIG, |it| it["r"] = 5.into()), &["[4, 4]", "says 5"]),
        (folder("llama.all").without(CONFIG), &[CONFIG]),
        (folder("llama.all").without(PEFT_WEIGHTS), &[PEFT_WEIGHTS]),
        (folder("llama.all").with_bytes(PEFT_WEIGHTS, |it| it.truncate(900)), &["corrupt"]),
    ];
    for (adapter, mentions) in cases {
        let flags = format!("--lora mine={}", path(&adapter));
        assert_refused(Folder::tiny("llama"), &flags, &[&["adapter mine"], mentions].concat())
            .await;
    }
    let one = flags(&["llama.all"]);
    for (flags, mention) in [
        ("--lora /no/such/folder".into(), "/no/such/folder is not a folder"),
        ("--lora tuned.gguf".into(), "GGUF"),
        (one.repeat(2), "two adapters are named llama.all"),
        (format!("{one} --alias llama.all"), "the model's name"),
        (format!("{one} --alias base,llama.all"), "the model's name"),
        ("--lora first --lora-scaled second:2".into(), "several adapters have no name"),
        (format!("{one} --default-lora other"), "no --lora has that name"),
    ] {
        assert_refused(Folder::tiny("llama"), &flags, &[mention]).await;
    }
}
