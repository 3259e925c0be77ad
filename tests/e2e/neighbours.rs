//! One tenant or request beside another that asks for too much.

use std::time::Duration;

use reqwest::Response;
use serde_json::{Value, json};

use crate::harness::{Daemon, Folder, ROOM_FOR_ENDLESS, prompt};

const TENANTS: &str = "\
[tenants.greedy]
keys = ['sk-greedy']
[tenants.modest]
keys = ['sk-modest']
[tenants.nightly]
keys = ['sk-nightly']
class = 'Background'
";

async fn serve(model: Folder, flags: &str) -> (Folder, Daemon) {
    let model = model.with_text("tenants.toml", TENANTS);
    let mut command = Daemon::command(&format!("-m . --tenants tenants.toml {flags}"));
    let daemon = Daemon::launch(command.current_dir(&model)).await.ready().await;
    (model, daemon)
}

async fn post(daemon: &Daemon, key: &str, fields: Value) -> Response {
    let mut body = json!({"prompt": prompt(40, 0), "temperature": 0, "ignore_eos": true});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let request = daemon.posting("/v1/completions").bearer_auth(key).json(&body);
    request.send().await.unwrap().error_for_status().unwrap()
}

async fn usage(daemon: &Daemon, key: &str, fields: Value) -> Value {
    post(daemon, key, fields).await.json::<Value>().await.unwrap()["usage"].take()
}

#[tokio::test]
async fn a_newcomer_is_served_beside_endless_replies_that_hold_every_sequence() {
    let (_model, daemon) =
        serve(Folder::tiny("llama"), &format!("{ROOM_FOR_ENDLESS} --parallel 2")).await;
    let _endless = post(&daemon, "sk-greedy", json!({"stream": true, "n": 3})).await;
    daemon.await_metrics(|now| now.running() == 2).await;
    assert_eq!(usage(&daemon, "sk-modest", json!({"max_tokens": 5})).await["completion_tokens"], 5);
    let metrics = daemon.await_metrics(|now| now.running() == 2).await;
    assert_eq!(metrics.count("preemptions_total"), 1);
}

#[tokio::test]
async fn background_requests_outwait_the_queue_timeout() {
    let flags = format!("{ROOM_FOR_ENDLESS} --parallel 1 --queue-seconds 1");
    let (_model, daemon) = serve(Folder::tiny("llama"), &flags).await;
    let endless = post(&daemon, "sk-greedy", json!({"stream": true})).await;
    let hang_up = async {
        daemon.await_metrics(|now| now.waiting() == 2).await;
        tokio::time::sleep(Duration::from_millis(1500)).await;
        assert_eq!(daemon.metrics().await.waiting(), 2);
        drop(endless);
    };
    let (by_tenant, by_field, ()) = tokio::join!(
        usage(&daemon, "sk-nightly", json!({"max_tokens": 3})),
        usage(&daemon, "sk-modest", json!({"max_tokens": 3, "service_tier": "flex"})),
        hang_up,
    );
    assert_eq!([&by_tenant["completion_tokens"], &by_field["completion_tokens"]], [3, 3]);
}

#[tokio::test]
async fn one_off_prompts_do_not_evict_another_tenants_much_used_prompt() {
    let (_model, daemon) = serve(Folder::tiny("llama"), "--kv-tokens 512").await;
    let cached = async || {
        let fields = json!({"prompt": prompt(200, 0), "max_tokens": 1});
        usage(&daemon, "sk-modest", fields).await["prompt_tokens_details"]["cached_tokens"].take()
    };
    assert_eq!([cached().await, cached().await], [0, 192]);
    for index in 1..=12 {
        let fields =
            json!({"prompt": prompt(150, index), "max_tokens": 1, "cache_prompt": index % 2 == 0});
        usage(&daemon, "sk-greedy", fields).await;
    }
    assert_eq!(cached().await, 192);
}

#[tokio::test]
async fn an_eos_id_past_the_logits_harms_no_request() {
    let eos = json!({"eos_token_id": [2, 4_000_000_000_u32]}).to_string();
    let (_model, daemon) =
        serve(Folder::tiny("llama").with_text("generation_config.json", &eos), "").await;
    for format in [json!(null), json!({"regex": "a{9}"})] {
        let fields = json!({"ignore_eos": false, "min_tokens": 3, "max_tokens": 3, "structured_outputs": format});
        assert_eq!(usage(&daemon, "sk-modest", fields).await["completion_tokens"], 3);
    }
}
