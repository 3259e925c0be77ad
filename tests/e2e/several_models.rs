//! Several models in one daemon, from a config file.

use futures_util::future::join_all;
use serde_json::Value;

use crate::harness::adapters::picking;
use crate::harness::{
    ConfigFile, Daemon, Folder, Process, WEIGHTS, assert_identical, assert_mentions, endless,
    greedy, model_table, prompt, take,
};

const ENDLESS: &str = "ctx_size = 2000000\nkv_tokens = 2000000";

#[tokio::test]
async fn busy_models_give_the_bits_that_each_gives_in_a_daemon_of_its_own() {
    let families = ["llama", "qwen3_5", "gemma2"];
    let folders = families.map(Folder::tiny);
    let tables = [0, 1, 2].map(|at| model_table(families[at], &folders[at], "batch_size = 24"));
    let config = ConfigFile::new(&tables.each_ref().map(String::as_str));
    let daemon = config.serve().await;
    let requests = |family| {
        Vec::from_iter((0..4).map(|at| picking(family, &greedy(prompt(5 + 9 * at, at), 12))))
    };
    let all = families.map(requests);
    let together = join_all(all.iter().map(|requests| daemon.all_at_once(requests))).await;
    for ((family, folder), together) in families.into_iter().zip(&folders).zip(together) {
        let alone = Daemon::serve(folder, "").await.one_by_one(&requests(family)).await;
        together
            .iter()
            .zip(&alone)
            .for_each(|(together, alone)| assert_identical(together, alone, family));
        let metrics = daemon.metrics().await;
        assert_eq!(
            metrics
                .count(&format!(r#"generated_tokens_total{{tenant="default",model="{family}"}}"#)),
            48
        );
        assert_eq!(
            metrics.count(&format!(r#"queue_seconds_count{{tenant="default",model="{family}"}}"#)),
            4
        );
    }
    let slots = async |query| {
        daemon.get(&format!("/pool{query}")).await.json::<Value>().await.unwrap()["slots"]["total"]
            .as_u64()
    };
    assert!(slots("").await == Some(0) && slots("?model=qwen3_5").await > Some(0));
}

#[tokio::test]
async fn a_model_that_is_always_busy_lets_another_answer_and_a_tenants_limit_counts_both() {
    let folder = Folder::tiny("llama");
    let models = [model_table("a", &folder, ENDLESS), model_table("b", &folder, ENDLESS)].concat();
    let tenant = "[tenants.default]\nkeys = 'sk-a'\nmax_concurrent = 3\nmax_queued = 0";
    let config = ConfigFile::new(&[&models, tenant]);
    let daemon = config.serve().await;
    let open = async |model, request| {
        let mut request = tonic::Request::new(picking(model, &request));
        request.metadata_mut().insert("x-api-key", "sk-a".parse().unwrap());
        daemon.grpc().generate_stream(request).await.map(tonic::Response::into_inner)
    };
    let _busy = [
        open("a", endless(prompt(9, 0))).await.unwrap(),
        open("a", endless(prompt(9, 1))).await.unwrap(),
    ];
    let mut other = open("b", endless(prompt(9, 2))).await.unwrap();
    assert_eq!(take(&mut other, 50).await.token_ids.len(), 50);
    for model in ["a", "b"] {
        let refusal = open(model, greedy(prompt(9, 3), 1)).await.unwrap_err();
        assert_mentions(refusal.message(), &["max_queued"]);
    }
}

#[tokio::test]
async fn an_on_demand_model_is_listed_unloaded_and_holds_its_pools_only_while_it_is_used() {
    let folder = Folder::tiny("llama");
    let lazy = format!("load = 'on-demand'\nidle_seconds = 0\n{ENDLESS}");
    let config = ConfigFile::new(&[&model_table("lazy", &folder, &lazy)]);
    let daemon = config.serve().await;
    let listed: Value = daemon.get("/v1/models").await.json().await.unwrap();
    assert_eq!(listed["data"][0]["max_model_len"], 2_000_000);
    assert!(!daemon.process.log().contains(" weights on the "));
    let free = r#"kv_slab_blocks{state="free",model="lazy"}"#;
    for loads in 1..=2 {
        let mut open = daemon.stream(&endless(prompt(9, 0))).await;
        take(&mut open, 20).await;
        daemon.generate(&greedy(prompt(9, 1), 3)).await;
        assert!(daemon.metrics().await.count(free) > 0);
        assert_eq!(daemon.process.log().matches(" weights on the ").count(), loads);
        drop(open);
        daemon.await_metrics(|metrics| metrics.count(free) == 0).await;
    }
    daemon.await_health(200).await;
}

#[tokio::test]
async fn checking_a_config_needs_no_weights_and_gives_the_pools_that_a_daemon_then_has() {
    let (with, without) = (Folder::tiny("llama"), Folder::tiny("llama").without(WEIGHTS));
    let config = |folder: &Folder, more: &str| {
        let tables = [model_table("a", folder, "kv_tokens = 4096"), model_table("b", folder, more)];
        ConfigFile::new(&[&tables.concat()])
    };
    let sizes = "ctx_size = 160\nparallel = 3";
    let checked = Process::run(&mut config(&without, sizes).command("--check-config")).await;
    let kv_tokens =
        |line: &str| line.split_whitespace().nth_back(2).unwrap().parse::<usize>().unwrap();
    assert_eq!(Vec::from_iter(checked.stdout.lines().skip(1).take(2).map(kv_tokens)), [4096, 480]);
    let metrics = config(&with, sizes).serve().await.metrics().await;
    assert_eq!(metrics.count(r#"kv_slab_blocks{state="free",model="b"}"#) * 16, 480);

    let folder =
        Folder::tiny("llama").with_text("t.toml", "[tenants.a]\nkeys = 'k'\nmodels = ['c']");
    let tenants = format!("[server]\ntenants = {:?}", folder.file("t.toml"));
    for (more, mentions) in [
        (&*tenants, &["t.toml: line 3", "no model or adapter named"][..]),
        ("adapters.x = 'absent'", &["config.toml: line 4: [models.b]", "absent"]),
        ("[tenants.a]\nkeys = 'k'\nweigth = 1", &["config.toml: line 8", "did you mean weight"]),
        ("[server]\nhost = '0.0.0.0'", &["--no-auth"]),
    ] {
        let config = config(&with, more);
        let ended = Process::spawn(&mut config.command("--check-config")).ended().await;
        assert_eq!(ended.code, Some(1), "{more}");
        assert_mentions(&ended.stderr, mentions);
    }
}
