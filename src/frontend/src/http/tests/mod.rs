mod agents;
mod choices;
mod clients;
mod endings;
mod fields;
mod formats;
mod llama_server;
mod messages;
mod openapi;
mod operations;
mod replies;
mod requests;
mod responses;
mod stored_responses;
mod tools;

use std::sync::Arc;

use serde_json::{Value, json};

use super::body::JsonBody;
use super::dialect::Dialect;
use super::job::Job;
use crate::request::{Chat, Message, Prompt, Role, ToolCall};
use crate::server::Server;
use crate::server::harness::{Client, frames, listen, options, status_and_json};
use crate::service::Settings;
use crate::service::scripted::ScriptedEngine;

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const RAW: &str = "/completion";

/// A template for a model that reasons and calls tools, short enough for the scripted engine's
/// context.
const TOOL_TEMPLATE: &str = "{# <think> <tool_call> #}\
    {% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}\
    {% for m in messages %}[{{ m.role }}]{{ m.content }}\
    {% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}\
    {% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}";

/// Reasoning, text and a call of [`weather`].
const BUSY_REPLY: &str =
    concat!("<think>hm</think>ok", r#"<tool_call>{"name":"w","arguments":{"x":1}}</tool_call>"#,);

fn weather() -> Value {
    json!({"type": "function", "function": {"name": "w"}})
}

/// A body that every route but [`RESPONSES`] accepts, with these fields added or replaced.
fn body(fields: Value) -> Value {
    with(json!({"prompt": "a", "messages": [{"role": "user", "content": "a"}]}), fields)
}

fn with(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

async fn serve_tools(engine: &Arc<ScriptedEngine>) -> (Server, Client) {
    let (server, client) = listen(&options()).await;
    let settings = Settings { model_name: "tiny".into(), ..Settings::default() };
    server.open(engine.service_with(&[("chat_template.jinja", TOOL_TEMPLATE)], settings));
    (server, client)
}

/// The answer to `body` from a model that says `reply`.
async fn answer(reply: &str, path: &str, body: Value) -> Value {
    let (_server, client) = serve_tools(&ScriptedEngine::saying(reply)).await;
    let (status, json) = status_and_json(client.post(path, &body).await).await;
    assert_eq!(status, 200, "{json}");
    json
}

/// Like [`answer`], but streamed.
async fn events(reply: &str, path: &str, body: Value) -> Vec<Value> {
    let (_server, client) = serve_tools(&ScriptedEngine::saying(reply)).await;
    frames(client.post(path, &with(body, json!({"stream": true}))).await).await
}

/// Each case adds its fields to `base`, and must get a 400 that starts with the field given.
async fn assert_refusals(path: &str, base: Value, cases: &[(Value, &str)]) {
    let (_server, client) = serve_tools(&ScriptedEngine::saying("")).await;
    for (fields, field) in cases {
        let response = client.post(path, &with(base.clone(), fields.clone())).await;
        let (status, json) = status_and_json(response).await;
        let named = json["error"]["message"].as_str().and_then(|it| it.split(": ").next());
        assert_eq!((status, named), (400, Some(*field)), "{fields} got {json}");
    }
}

fn job<D: Dialect>(body: Value) -> Job {
    let text = body.to_string();
    D::read(&JsonBody::split(text.as_bytes()).unwrap(), &ScriptedEngine::saying("").service())
        .unwrap()
        .0
}

fn chat<D: Dialect>(body: Value) -> Chat {
    let Prompt::Chat(chat) = job::<D>(body).prompts.remove(0) else { panic!("not a chat") };
    chat
}

/// What each API's form of one exchange with a tool must become.
fn exchange() -> Vec<Message> {
    let call = ToolCall { id: "c1".into(), name: "w".into(), arguments: r#"{"x":1}"#.into() };
    let (reasoning, tool_calls) = (Some("hm".into()), vec![call]);
    vec![
        Message::new(Role::System, "Be brief"),
        Message::new(Role::User, "Weather?"),
        Message { reasoning, tool_calls, ..Message::new(Role::Assistant, "Looking") },
        Message { tool_call_id: Some("c1".into()), ..Message::new(Role::Tool, "sun") },
        Message::new(Role::User, "Thanks"),
    ]
}

fn column(chunks: &[Value], pointer: &str) -> Vec<Value> {
    chunks.iter().filter_map(|chunk| chunk.pointer(pointer).cloned()).collect()
}

fn joined(chunks: &[Value], pointer: &str) -> String {
    column(chunks, pointer).iter().filter_map(Value::as_str).collect()
}

/// The events' types, with each run of one type given once.
fn outline(events: &[Value]) -> Vec<&str> {
    let mut types: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    types.dedup();
    types
}
