use reqwest::Method;

use super::*;
use crate::request::{SamplingOptions, Task};
use crate::server::harness::serve;

const PATHS: &str = "/v1/chat/completions /chat/completions /v1/completions /v1/responses \
    /responses /v1/responses/{id} /responses/{id} /v1/responses/{id}/input_items \
    /responses/{id}/input_items /v1/embeddings /v1/models /models /v1/models/{id} /v1/rerank \
    /rerank /v2/rerank /v1/messages /v1/messages/count_tokens \
    /completion /completions /tokenize /detokenize /apply-template /props /slots /v1/usage /health \
    /v1/health /metrics /pool / /page.css /page.js /openapi.json";

async fn document() -> Value {
    let (_server, client) = listen(&options()).await;
    status_and_json(client.get("/openapi.json").await).await.1
}

fn resolve<'a>(document: &'a Value, reference: &str) -> &'a Value {
    document.pointer(&reference[1..]).unwrap_or_else(|| panic!("{reference} leads nowhere"))
}

#[tokio::test]
async fn the_document_lists_every_route_and_each_one_answers() {
    let document = document().await;
    let paths = document["paths"].as_object().unwrap();
    assert_eq!(Vec::from_iter(paths.keys()), Vec::from_iter(PATHS.split(' ')));

    let engine = ScriptedEngine::saying("");
    *engine.tasks.lock().unwrap() = Some(&[Task::Generate, Task::Embed, Task::Score]);
    let (_server, client) = serve(&engine).await;
    let (_, stored) = status_and_json(client.post(RESPONSES, &json!({"input": "a"})).await).await;
    for (path, item) in paths {
        let id = if path.contains("responses") { stored["id"].as_str().unwrap() } else { "tiny" };
        let method = if item["post"].is_object() { Method::POST } else { Method::GET };
        let request = match path.rsplit('/').next().unwrap() {
            "responses" | "embeddings" => json!({"input": "a"}),
            "rerank" => json!({"query": "a", "documents": ["b"]}),
            _ => body(json!({"content": "a", "tokens": [1]})),
        };
        let response = client.request(method, &path.replace("{id}", id)).json(&request).send();
        assert_eq!(response.await.unwrap().status(), 200, "{path}");
    }
}

#[tokio::test]
async fn every_reference_leads_to_a_schema() {
    let document = document().await;
    let text = document.to_string();
    let references = text.split(r#""$ref":""#).skip(1).filter_map(|rest| rest.split('"').next());
    let schemas: Vec<_> = references.map(|reference| resolve(&document, reference)).collect();
    assert!(!schemas.is_empty() && schemas.into_iter().all(Value::is_object));
}

#[tokio::test]
async fn every_route_that_generates_documents_every_sampling_option() {
    let document = document().await;
    let sampling = schemars::schema_for!(SamplingOptions).to_value();
    let options = sampling["properties"].as_object().unwrap();
    for path in [CHAT, COMPLETIONS, RESPONSES, MESSAGES, RAW] {
        let content = &document["paths"][path]["post"]["requestBody"]["content"];
        let parts = content["application/json"]["schema"]["allOf"].as_array().unwrap().iter();
        let parts: Vec<_> =
            parts.map(|it| resolve(&document, it["$ref"].as_str().unwrap())).collect();
        for option in options.keys() {
            assert!(parts.iter().any(|it| it["properties"][option].is_object()), "{path} {option}");
        }
    }
}

#[test]
fn the_manual_lists_every_route_and_no_other() {
    let (_, section) =
        include_str!("../../../../../docs/api.md").split_once("## HTTP routes").unwrap();
    let cells =
        section.split("\n## ").next().unwrap().lines().filter_map(|it| it.strip_prefix("| "));
    let words = cells.flat_map(|row| row.split(" | ").next().unwrap().split(['`', ' ']));
    let listed = Vec::from_iter(words.filter(|word| word.starts_with('/')));
    let mut served = Vec::new();
    for route in crate::http::routes::all() {
        let paths = Vec::from_iter(route.paths.iter().map(|path| path.replace('*', "")));
        assert!(listed.contains(&&*paths[0]), "docs/api.md lacks {}", paths[0]);
        served.extend(paths);
    }
    for path in listed {
        assert!(served.iter().any(|it| it == path), "{path} is not served");
    }
}
