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
    assert_eq!(column(&events, "/content_block/type"), ["text"]);
    assert_eq!(joined(&events, "/delta/text"), message["content"][0]["text"]);
}

#[tokio::test]
async fn text_after_a_call_is_a_block_of_its_own_whole_or_streamed() {
    let reply = r#"A<tool_call>{"name":"w","arguments":{"x":1}}</tool_call>BC"#;
    for (max_tokens, last, status) in
        [(99, "BC", "completed"), (reply.len() - 1, "B", "incomplete")]
    {
        let tools = json!([{"type": "function", "name": "w"}]);
        let request = json!({"input": "a", "tools": tools, "max_output_tokens": max_tokens});
        let whole = answer(reply, RESPONSES, request.clone()).await;
        let streamed = events(reply, RESPONSES, request).await.pop().unwrap()["response"].take();
        for response in [whole, streamed] {
            let items = response["output"].as_array().unwrap();
            assert_eq!(column(items, "/type"), ["message", "function_call", "message"]);
            assert_eq!(column(items, "/content/0/text"), ["A", last]);
            assert_eq!(column(items, "/status"), ["completed", "completed", status]);
        }

        let request = body(json!({"tools": [{"name": "w"}], "max_tokens": max_tokens}));
        let message = answer(reply, MESSAGES, request.clone()).await;
        let blocks = message["content"].as_array().unwrap();
        assert_eq!(column(blocks, "/type"), ["text", "tool_use", "text"]);
        assert_eq!(column(blocks, "/text"), ["A", last]);
        let events = events(reply, MESSAGES, request).await;
        assert_eq!(column(&events, "/content_block/type"), column(blocks, "/type"));
    }
}
