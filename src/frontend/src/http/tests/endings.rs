//! What may end a reply, and what counts as a finished call.

use super::*;

const BROKEN_CALL: &str = r#"<tool_call>{"name":"w","arguments":{"x":a b}}</tool_call>"#;

#[tokio::test]
async fn stop_strings_match_only_in_the_answer() {
    let cases = [
        (json!(["hm", "x", "}"]), "ok", 1, "tool_calls"),
        (json!(["k!"]), "ok", 1, "tool_calls"),
        (json!(["k"]), "o", 0, "stop"),
    ];
    for (stop, content, calls, reason) in cases {
        let reply =
            answer(BUSY_REPLY, CHAT, body(json!({"tools": [weather()], "stop": stop}))).await;
        let choice = &reply["choices"][0];
        let message = &choice["message"];
        assert_eq!([&message["reasoning_content"], &message["content"]], ["hm", content]);
        assert_eq!(message["tool_calls"].as_array().map_or(0, Vec::len), calls);
        assert_eq!(choice["finish_reason"], reason);
    }
}

#[tokio::test]
async fn arguments_that_do_not_parse_are_neither_replaced_nor_complete() {
    let chat = answer(BROKEN_CALL, CHAT, body(json!({"tools": [weather()]}))).await;
    assert_eq!(chat["choices"][0]["finish_reason"], "stop");
    let call = &chat["choices"][0]["message"]["tool_calls"][0];
    assert_eq!(call["function"]["arguments"], r#"{"x":a b}"#);

    let tools = json!([{"type": "function", "name": "w"}]);
    let response = answer(BROKEN_CALL, RESPONSES, json!({"input": "a", "tools": tools})).await;
    assert_eq!(response["output"][0]["status"], "incomplete");

    let request = body(json!({"tools": [{"name": "w"}]}));
    let message = answer(BROKEN_CALL, MESSAGES, request.clone()).await;
    assert_eq!(message["content"], json!([{"type": "text", "text": r#"w({"x":a b})"#}]));
    assert_eq!(message["stop_reason"], "end_turn");
    let events = events(BROKEN_CALL, MESSAGES, request).await;
    assert_eq!(column(&events, "/delta/stop_reason"), ["end_turn"]);
}
