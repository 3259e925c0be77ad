//! SIGHUP, with a config file.

use std::cell::Cell;

use futures_util::future::join_all;
use serde_json::json;
use tonic::Code;

use crate::harness::adapters::{self, PEFT_WEIGHTS, picking};
use crate::harness::{
    ConfigFile, Daemon, Folder, WEIGHTS, assert_identical, assert_mentions, cached, endless,
    greedy, model_table, prompt, take,
};

const SMALL: &str = "kv_tokens = 1024";

fn with_adapter(name: &str, folder: &Folder) -> String {
    format!("{SMALL}\nadapters.{name} = {:?}", folder.as_ref())
}

#[tokio::test]
async fn a_reload_adds_changes_and_removes_models_and_open_streams_finish_on_their_own() {
    let (llama, qwen) = (Folder::tiny("llama"), Folder::tiny("qwen2"));
    let room = "ctx_size = 500000\nkv_tokens = 500000";
    let stays = model_table("stays", &llama, SMALL);
    let config = ConfigFile::new(&[
        &stays,
        &model_table("changes", &llama, room),
        &model_table("goes", &llama, room),
    ]);
    let daemon = config.serve().await;
    let ask = async |model| daemon.try_generate(&picking(model, &greedy(prompt(40, 0), 30))).await;
    let of_llama = ask("stays").await.unwrap();
    let open = async |model| daemon.stream(&picking(model, &endless(prompt(40, 0)))).await;
    let mut streams = [open("changes").await, open("goes").await];

    let added = model_table("added", &qwen, SMALL);
    config.reload(&daemon, &[&stays, &model_table("changes", &qwen, SMALL), &added]).await;
    let of_qwen = ask("added").await.unwrap();
    assert_ne!(of_qwen.logprobs, of_llama.logprobs);
    assert_identical(&ask("changes").await.unwrap(), &of_qwen, "the changed model");
    assert_eq!(ask("goes").await.unwrap_err().code(), Code::NotFound);
    assert!(cached(&ask("stays").await.unwrap()) > 0, "a model that is the same keeps its cache");

    let steps = r#"steps_total{model="goes"}"#;
    let so_far = daemon.metrics().await.count(steps);
    daemon.await_metrics(|metrics| metrics.count(steps) > so_far + 30).await;
    for stream in &mut streams {
        assert_identical(&take(stream, 30).await, &of_llama, "an open stream");
    }
    drop(streams);
    let free = |model| format!(r#"kv_slab_blocks{{state="free",model="{model}"}}"#);
    daemon
        .await_metrics(|it| {
            it.count(&free("goes")) == 0 && it.count(&free("changes")) == it.count(&free("added"))
        })
        .await;
}

#[tokio::test]
async fn an_adapter_that_is_added_or_trained_further_takes_effect() {
    let (llama, adapter) = (Folder::tiny("llama"), adapters::folder("llama.all"));
    let config = ConfigFile::new(&[&model_table("chat", &llama, SMALL)]);
    let daemon = config.serve().await;
    let request = picking("sql", &greedy(prompt(40, 0), 8));
    assert_eq!(daemon.try_generate(&request).await.unwrap_err().code(), Code::NotFound);

    let table = model_table("chat", &llama, &with_adapter("sql", &adapter));
    for name in ["llama.all", "llama.head"] {
        let source = adapters::folder(name);
        for file in [PEFT_WEIGHTS, adapters::CONFIG] {
            std::fs::copy(source.file(file), adapter.file(file)).unwrap();
        }
        config.reload(&daemon, &[&table]).await;
        let alone = Daemon::serve(&llama, &adapters::flags(&[name])).await;
        let expected = alone.generate(&picking(name, &request)).await;
        assert_identical(&daemon.generate(&request).await, &expected, name);
    }
}

#[tokio::test]
async fn a_bad_file_or_a_model_that_fails_to_load_leaves_the_rest_serving() {
    let llama = Folder::tiny("llama");
    let (no_weights, no_tokenizer) = (
        Folder::tiny("qwen2").without(WEIGHTS),
        Folder::tiny("qwen2").with_text("tokenizer.json", "{"),
    );
    let good = model_table("chat", &llama, SMALL);
    let config = ConfigFile::new(&[&good]);
    let daemon = config.serve().await;
    let ask = async |model| daemon.try_generate(&picking(model, &greedy(prompt(9, 0), 4))).await;
    let before = ask("chat").await.unwrap();

    assert_mentions(
        &config.reload(&daemon, &[&good, "parallel = 0"]).await,
        &["keeping the old config", "line 4"],
    );
    assert_mentions(&config.reload(&daemon, &[]).await, &["it has no [models.NAME]"]);
    for bad in [&no_weights, &no_tokenizer] {
        let tables = [
            model_table("chat", bad, SMALL),
            model_table("bad", bad, SMALL),
            model_table("new", &llama, SMALL),
        ];
        let log = config.reload(&daemon, &[&tables.concat()]).await;
        assert_eq!(log.matches("not changed by the reload").count(), 2, "{log}");
        for model in ["chat", "new"] {
            assert_identical(&ask(model).await.unwrap(), &before, model);
        }
        assert_eq!(ask("bad").await.unwrap_err().code(), Code::NotFound);
    }
    daemon.await_health(200).await;
}

#[tokio::test]
async fn a_model_that_does_not_fit_beside_the_rest_holds_up_no_other_change() {
    let llama = Folder::tiny("llama");
    let small = |name| model_table(name, &llama, SMALL);
    let config = ConfigFile::new(&[&small("stays"), &small("goes")]);
    let daemon = config.serve().await;
    // Its weights would fit, but a step's activations take a terabyte.
    let sizes = json!({"num_hidden_layers": 1, "intermediate_size": 1 << 20});
    let wide = Folder::tiny("llama").with_config(sizes).without(WEIGHTS);
    let huge =
        model_table("huge", &wide, "random_weights = true\nctx_size = 65536\nbatch_size = 65536");
    let log = config.reload(&daemon, &[&small("stays"), &huge, &small("new")]).await;
    assert_mentions(&log, &["[models.huge]", "do not fit"]);
    let request = greedy(prompt(9, 0), 1);
    for (model, is_served) in [("stays", true), ("goes", false), ("huge", false), ("new", true)] {
        assert_eq!(
            daemon.try_generate(&picking(model, &request)).await.is_ok(),
            is_served,
            "{model}"
        );
    }
}

#[tokio::test]
async fn two_hundred_reloads_under_load_fail_no_request() {
    let (llama, adapter) = (Folder::tiny("llama"), adapters::folder("llama.all"));
    let tables = |round: usize| {
        let chat = model_table("chat", &llama, &with_adapter(&format!("a{round}"), &adapter));
        let lazy = format!("load = 'on-demand'\nidle_seconds = 0\nkv_tokens = {}", 512 + round);
        let passing = model_table(&format!("m{}", round % 3), &llama, "load = 'on-demand'");
        [chat, model_table("lazy", &llama, &lazy), passing].concat()
    };
    let config = ConfigFile::new(&[&tables(0)]);
    let daemon = config.serve().await;
    let request = greedy(prompt(20, 0), 6);
    let (expected, is_over) = (daemon.generate(&request).await, Cell::new(false));
    let client = async |model| {
        let mut replies = 0;
        while !is_over.get() {
            assert_identical(&daemon.generate(&picking(model, &request)).await, &expected, model);
            replies += 1;
        }
        replies
    };
    let reloads = async {
        for round in 1..=200 {
            let log = config.reload(&daemon, &[&tables(round)]).await;
            assert!(
                log.contains(&format!("models: chat, lazy, m{}", round % 3))
                    && !log.contains("ERROR"),
                "{log}"
            );
        }
        is_over.set(true);
    };
    let (replies, ()) = tokio::join!(join_all(["chat", "chat", "lazy"].map(client)), reloads);
    assert!(replies.iter().all(|&count| count >= 20), "{replies:?}");
    // Only one version is left of the model that was replaced each time.
    let blocks = |state| format!(r#"kv_slab_blocks{{state="{state}",model="chat"}}"#);
    daemon.await_metrics(|it| it.count(&blocks("free")) + it.count(&blocks("cached")) == 64).await;
}
