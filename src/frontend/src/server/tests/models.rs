use super::*;
use crate::request::AdapterId;
use crate::server::harness::{Client, status_and_json};
use crate::service::Settings;

async fn serve_adapters(engine: &Arc<ScriptedEngine>) -> (Server, Client) {
    let settings = Settings {
        model_name: "tiny".into(),
        aliases: vec!["small".into()],
        adapters: vec!["sql".into(), "support".into()],
        default_adapter: Some(AdapterId(1)),
        ..Settings::default()
    };
    let (server, client) = listen(&options()).await;
    server.open(engine.service_with(&[], settings));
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
