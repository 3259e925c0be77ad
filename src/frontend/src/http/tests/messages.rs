use reqwest::Method;

use super::*;
use crate::http::anthropic::Messages;
use crate::request::{ChatEnding, Failure, TokenEvent, ToolChoice};
use crate::server::harness::MAX_BODY;

fn offering_weather() -> Value {
    body(json!({"tools": [{"name": "w", "input_schema": {"type": "object"}}]}))
}

#[test]
fn blocks_are_gathered_into_turns() {
    let chat = chat::<Messages>(json!({
        "system": [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "hm", "signature": ""},
                {"type": "text", "text": "Looking"},
                {"type": "tool_use", "id": "c1", "name": "w", "input": {"x": 1}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "c1", "content": "sun"},
                {"type": "text", "text": "Thanks"},
            ]},
        ],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": true},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "output_config": {"effort": "low"},
    }));
    assert_eq!(chat.messages, exchange());
    assert_eq!((chat.tool_choice, chat.single_call), (ToolChoice::Required, true));
    let variables =
        json!({"enable_thinking": true, "thinking_budget": 1024, "reasoning_effort": "low"});
    assert_eq!(json!(chat.template_variables), variables);
}

#[test]
fn a_last_turn_of_the_assistants_is_continued_unless_it_is_empty() {
    for (words, ending, turns) in
        [("It", ChatEnding::LastWords, 2), ("", ChatEnding::ReplyHeader, 1)]
    {
        let messages =
            json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": words}]);
        let chat = chat::<Messages>(json!({"messages": messages}));
        assert_eq!((chat.ending, chat.messages.len()), (ending, turns));
    }
}

#[tokio::test]
async fn a_whole_message_has_a_block_for_each_part() {
    let message = answer(BUSY_REPLY, MESSAGES, offering_weather()).await;
    let id = message["content"][2]["id"].as_str().unwrap();
    let content = json!([
        {"type": "thinking", "thinking": "hm", "signature": ""},
        {"type": "text", "text": "ok"},
        {"type": "tool_use", "id": id, "name": "w", "input": {"x": 1}},
    ]);
    assert_eq!(message["content"], content);
    assert_eq!([&message["type"], &message["stop_reason"]], ["message", "tool_use"]);
}

#[tokio::test]
async fn a_stream_starts_fills_and_stops_each_block() {
    let events = events(BUSY_REPLY, MESSAGES, offering_weather()).await;
    let blocks = ["content_block_start", "content_block_delta", "content_block_stop"].repeat(3);
    let expected = [&["message_start"][..], &blocks, &["message_delta", "message_stop"]].concat();
    assert_eq!(outline(&events), expected);
    assert_eq!(events[0]["message"]["content"], json!([]));
    let parts = [("thinking", "hm"), ("text", "ok"), ("partial_json", r#"{"x":1}"#)];
    for (index, (field, text)) in parts.into_iter().enumerate() {
        let own = Vec::from_iter(events.iter().filter(|it| it["index"] == index).cloned());
        assert_eq!(joined(&own, &format!("/delta/{field}")), text);
    }
    assert_eq!(column(&events, "/content_block/input"), [json!({})]);
    assert_eq!(column(&events, "/usage/output_tokens"), [BUSY_REPLY.len() + 1]);
}

#[tokio::test]
async fn each_ending_has_its_stop_reason() {
    for (fields, stop_reason, stop_sequence) in [
        (json!({}), "end_turn", None),
        (json!({"max_tokens": 0}), "max_tokens", None),
        (json!({"stop_sequences": ["x", "b"]}), "stop_sequence", Some("b")),
    ] {
        let events = events("abc", MESSAGES, body(fields)).await;
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        assert_eq!(events[0]["type"], "message_start");
        assert_eq!(events[events.len() - 2]["delta"], delta);
    }
}

#[tokio::test]
async fn the_count_is_the_prompt_that_usage_splits_by_the_cache() {
    let engine = ScriptedEngine::saying("");
    *engine.cached_tokens.lock().unwrap() = 2;
    let (_server, client) = serve_tools(&engine).await;
    let post = async |path| status_and_json(client.post(path, &offering_weather()).await).await.1;
    let usage = post(MESSAGES).await["usage"].take();
    let prompt = engine.latest().await.request.prompt.len();
    assert_eq!([&usage["input_tokens"], &usage["cache_read_input_tokens"]], [prompt - 2, 2]);
    assert_eq!(post("/v1/messages/count_tokens").await, json!({"input_tokens": prompt}));
}

#[tokio::test]
async fn errors_have_anthropics_shape_wherever_they_arise() {
    let engine = ScriptedEngine::stalling_after("");
    let (_server, client) = serve_tools(&engine).await;
    for path in [MESSAGES, "/v1/messages/count_tokens"] {
        let oversized = " ".repeat(MAX_BODY + 1);
        for (text, kind) in
            [("{}".into(), "invalid_request_error"), (oversized, "request_too_large")]
        {
            let response = client.request(Method::POST, path).body(text).send().await.unwrap();
            let (_, json) = status_and_json(response).await;
            assert_eq!([&json["type"], &json["error"]["type"]], ["error", kind]);
        }
    }
    let response = client.post(MESSAGES, &body(json!({"stream": true}))).await;
    engine.latest().await.events.send(TokenEvent::Failed(Failure::Internal("NaN".into()))).unwrap();
    let error = json!({"type": "error", "error": {"type": "api_error", "message": "NaN"}});
    assert_eq!(frames(response).await, [error]);
}

#[tokio::test]
async fn a_bad_or_unsupported_field_is_named() {
    let saying = |block| json!({"messages": [{"role": "user", "content": [block]}]});
    let pdf = json!({"type": "document", "source": {"type": "base64", "data": ""}});
    let image = json!({"type": "tool_result", "tool_use_id": "c", "content": [{"type": "image"}]});
    let cases = [
        (saying(json!({"type": "image"})), "messages[0].content[0].source"),
        (saying(json!({"type": "audio"})), "messages[0].content[0].type"),
        (saying(pdf), "messages[0].content[0].source.type"),
        (saying(json!({"type": "tool_use"})), "messages[0].content[0].type"),
        (saying(image), "messages[0].content[0].content[0].source"),
        (json!({"tools": [{"type": "bash_20250124", "name": "bash"}]}), "tools[0].type"),
        (json!({"tool_choice": {"type": "tool"}}), "tool_choice.name"),
        (json!({"thinking": {"type": "maybe"}}), "thinking.type"),
        (json!({"stop_sequences": vec!["a"; 65]}), "stop_sequences"),
        (json!({"mcp_servers": [{}]}), "mcp_servers"),
    ];
    assert_refusals(MESSAGES, body(json!({})), &cases).await;
}
