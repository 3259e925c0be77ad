use reqwest::Method;
use serde_json::Value;

use super::*;
use crate::grpc::proto::{GetModelRequest, TokenizeRequest};
use crate::request::AdapterId;
use crate::server::harness::{Client, listen_for, status_and_json};
use crate::service::{ModelSpec, Settings, TenantOptions};
use crate::toml_file::TomlFile;

async fn serve_adapters(engine: &Arc<ScriptedEngine>) -> (Server, Client) {
    let settings = Settings {
        model_name: "tiny".into(),
        adapters: vec!["sql".into(), "support".into()],
        default_adapter: Some(AdapterId(1)),
        ..Settings::default()
    };
    let (server, client) = listen(&options()).await;
    let service = engine.service_with(&[], settings);
    server.open_as(ModelSpec { aliases: vec!["small".into()], ..service.spec() }, service);
    (server, client)
}

fn asking(model: Option<&str>) -> GenerateRequest {
    GenerateRequest { model: model.map(Into::into), prompt_ids: vec![1], ..Default::default() }
}

#[tokio::test]
async fn with_adapters_an_unknown_model_is_not_found_and_the_known_ones_are_listed() {
    let (_server, client) = serve_adapters(&ScriptedEngine::saying("")).await;
    let message = "there is no such model: this server has only tiny, sql, support";
    let messages = json!([{"role": "user", "content": "a"}]);
    let body = json!({"model": "sqll", "prompt": "a", "input": "a", "messages": messages});
    for path in [
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/completion",
        "/apply-template",
    ] {
        let (status, json) = status_and_json(client.post(path, &body).await).await;
        assert_eq!(status, 404, "{path}");
        assert_eq!(
            [&json["error"]["type"], &json["error"]["message"]],
            ["not_found_error", message]
        );
    }
    let whole = client.inference().generate(asking(Some("sqll"))).await.unwrap_err();
    let streamed = client.inference().generate_stream(asking(Some(""))).await.unwrap_err();
    for status in [whole, streamed] {
        assert_eq!((status.code(), status.message()), (Code::NotFound, message));
    }
}

#[tokio::test]
async fn an_alias_means_the_model_and_only_no_name_means_the_default_adapter() {
    let engine = ScriptedEngine::saying("");
    let (_server, client) = serve_adapters(&engine).await;
    let cases =
        [(None, Some(1)), (Some("sql"), Some(0)), (Some("tiny"), None), (Some("small"), None)];
    for (model, adapter) in cases {
        client.inference().generate(asking(model)).await.unwrap();
        assert_eq!(engine.latest().await.request.adapter, adapter.map(AdapterId), "{model:?}");
    }
    assert_eq!(status_and_json(client.get("/v1/models/small").await).await.1["id"], "small");
}

#[tokio::test]
async fn a_lone_model_answers_to_any_name() {
    let (_server, client) = serve(&ScriptedEngine::saying("")).await;
    let reply = client.post("/v1/completions", &json!({"model": "gpt-4o", "prompt": "a"})).await;
    assert_eq!(status_and_json(reply).await.1["model"], "tiny");
}

const TEAM: &str = "[tenants]
    admin = { keys = 'admin', admin = true }
    narrow = { keys = 'narrow', models = ['other', 'sql'] }
    metered = { keys = 'metered', tokens_per_day = 9, tokens_per_minute = 600, requests_per_minute = 5 }";

/// Serves `encoder`, which does not generate, `chat` with the adapters `sql` and `law`, and `second`,
/// whose alias is `other`.
async fn serve_team() -> (Server, Client) {
    let config_file = Some(TomlFile { path: "config".into(), text: TEAM.into() });
    let (server, client) =
        listen_for(TenantOptions { config_file, ..Default::default() }, &options()).await;
    for (name, aliases, adapters) in
        [("encoder", "", ""), ("chat", "", "sql law"), ("second", "other", "")]
    {
        let words = |text: &str| Vec::from_iter(text.split_whitespace().map(String::from));
        let engine = ScriptedEngine::saying("ab");
        *engine.tasks.lock().unwrap() = (name == "encoder").then_some(&[]);
        *engine.cached_tokens.lock().unwrap() = 1;
        let settings =
            Settings { model_name: name.into(), adapters: words(adapters), ..Settings::default() };
        let service = engine.service_with(&[], settings);
        server.open_as(ModelSpec { aliases: words(aliases), ..service.spec() }, service);
    }
    (server, client)
}

async fn complete(client: &Client, key: &str, model: Option<&str>) -> reqwest::Response {
    let body = json!({"model": model, "prompt": [1, 2], "n": 2});
    client
        .request(Method::POST, "/v1/completions")
        .bearer_auth(key)
        .json(&body)
        .send()
        .await
        .unwrap()
}

async fn get(client: &Client, key: &str, path: &str) -> (u16, Value) {
    status_and_json(client.request(Method::GET, path).bearer_auth(key).send().await.unwrap()).await
}

#[tokio::test]
async fn a_request_gets_its_model_or_the_first_that_can_and_may_answer_it() {
    let (_server, client) = serve_team().await;
    for (key, model, expected) in [
        ("admin", None, Ok("chat")),
        ("admin", Some("other"), Ok("second")),
        ("admin", Some("law"), Ok("law")),
        ("admin", Some("encoder"), Err(400)),
        ("admin", Some("gpt-4o"), Err(404)),
        ("narrow", None, Ok("second")),
        ("narrow", Some("sql"), Ok("sql")),
        ("narrow", Some("law"), Err(404)),
        ("narrow", Some("chat"), Err(404)),
        ("narrow", Some("encoder"), Err(404)),
    ] {
        let (status, json) = status_and_json(complete(&client, key, model).await).await;
        assert_eq!(json["model"].as_str().ok_or(status), expected, "{key}, {model:?}");
    }
}

#[tokio::test]
async fn a_tenant_sees_only_its_own_models_on_either_port() {
    let (_server, client) = serve_team().await;
    for (key, expected) in [("admin", "encoder chat sql law second"), ("narrow", "sql second")] {
        let listed = get(&client, key, "/v1/models").await.1;
        let ids = listed["data"].as_array().unwrap().iter().map(|it| it["id"].as_str().unwrap());
        assert_eq!(Vec::from_iter(ids).join(" "), expected);
    }
    for path in ["/v1/models/chat", "/props?model=chat", "/slots?model=chat"] {
        let (status, json) = get(&client, "narrow", path).await;
        assert_eq!((status, get(&client, "admin", path).await.0), (404, 200), "{path}");
        assert_eq!(
            json["error"]["message"],
            "there is no such model: this server has only sql, second"
        );
    }
    fn keyed<T>(message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        request.metadata_mut().insert("x-api-key", "narrow".parse().unwrap());
        request
    }
    let model =
        client.inference().get_model(keyed(GetModelRequest { model: Some("sql".into()) })).await;
    let model = model.unwrap().into_inner();
    assert_eq!((model.adapters, model.models), (vec!["sql".to_owned()], vec!["second".to_owned()]));
    let request = TokenizeRequest { model: Some("chat".into()), ..Default::default() };
    assert_eq!(
        client.inference().tokenize(keyed(request)).await.unwrap_err().code(),
        Code::NotFound
    );
}

#[tokio::test]
async fn usage_adds_up_the_replies_and_a_key_sees_only_its_tenants_unless_it_is_an_admins() {
    let (_server, client) = serve_team().await;
    for (key, model) in
        [("narrow", "other"), ("narrow", "second"), ("narrow", "chat"), ("admin", "law")]
    {
        complete(&client, key, Some(model)).await.bytes().await.unwrap();
    }
    let rows = async |key, query: &str| {
        let mut rows = get(&client, key, &format!("/v1/usage{query}")).await.1["data"].take();
        let dates = rows
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .map(|row| row.as_object_mut().unwrap().remove("date"));
        assert!(dates.flatten().all(|date| date.as_str().unwrap().len() == "2030-01-31".len()));
        rows
    };
    let row = |tenant, model, calls: u64| {
        json!({"tenant": tenant, "model": model, "requests": calls, "prompt_tokens": 2 * calls,
               "completion_tokens": 6 * calls, "cached_tokens": calls})
    };
    assert_eq!(rows("narrow", "?start=2020-02-29").await, json!([row("narrow", "second", 2)]));
    assert_eq!(
        rows("admin", "").await,
        json!([row("admin", "law", 1), row("narrow", "second", 2)])
    );
    assert_eq!(rows("admin", "?end=2020-02-29").await, json!([]));
    for (query, field) in [
        ("start=2021-02-29", "start"),
        ("end=1", "end"),
        ("start=2030-01-02&end=2030-01-01", "end"),
    ] {
        let (status, json) = get(&client, "admin", &format!("/v1/usage?{query}")).await;
        assert_eq!((status, json["error"]["param"].as_str()), (400, Some(field)), "{query}");
    }
}

#[tokio::test]
async fn a_daily_budget_holds_across_models_and_the_headers_count_it_down() {
    let (_server, client) = serve_team().await;
    let mut last = None;
    for (model, status, remaining) in [("chat", 200, "1"), ("second", 200, "0"), ("chat", 429, "0")]
    {
        let response = complete(&client, "metered", Some(model)).await;
        let header =
            |name| response.headers()[format!("x-ratelimit-{name}").as_str()].to_str().unwrap();
        assert_eq!([header("limit-tokens"), header("remaining-tokens")], ["9", remaining]);
        assert_eq!((response.status().as_u16(), header("limit-requests")), (status, "5"));
        assert!(header("reset-tokens").ends_with('s') && header("reset-requests").ends_with('s'));
        last = Some(response);
    }
    let refusal = last.unwrap();
    let wait: u32 = refusal.headers()["retry-after"].to_str().unwrap().parse().unwrap();
    assert!(wait <= 86_400 && refusal.text().await.unwrap().contains("tokens_per_day"));
    assert_eq!(get(&client, "metered", "/v1/usage").await.0, 200);
    assert!(
        !complete(&client, "admin", None).await.headers().contains_key("x-ratelimit-limit-tokens")
    );
}
