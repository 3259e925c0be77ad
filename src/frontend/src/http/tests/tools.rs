//! Tools, reasoning and template options in chat completions.

use super::*;
use crate::http::openai::{ChatCompletion, Choices};
use crate::request::{ChatEnding, Tool, ToolChoice};

const TWO_CALLS: &str = concat!(
    r#"<tool_call>{"name":"w","arguments":{"x":1}}</tool_call>"#,
    r#"<tool_call>{"name":"w","arguments":{}}</tool_call>"#,
);

fn read(fields: Value) -> Chat {
    chat::<Choices<ChatCompletion>>(body(fields))
}

fn offering_weather() -> Value {
    body(json!({"tools": [weather()]}))
}

#[test]
fn past_arguments_may_be_text_or_an_object() {
    for arguments in [json!(r#"{"x":1}"#), json!({"x": 1})] {
        let call = json!({"id": "c1", "function": {"name": "w", "arguments": arguments}});
        let messages = json!([
            {"role": "system", "content": "Be brief"},
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": "Looking", "reasoning": "hm", "tool_calls": [call]},
            {"role": "tool", "content": "sun", "tool_call_id": "c1"},
            {"role": "user", "content": "Thanks"},
        ]);
        assert_eq!(read(json!({"messages": messages})).messages, exchange());
    }
}

#[test]
fn tools_and_the_choice_among_them_arrive() {
    let function = json!({"name": "w", "description": "d", "parameters": {}, "strict": true});
    let chat = read(json!({"tools": [{"function": function}], "parallel_tool_calls": false}));
    let (description, parameters) = (Some("d".into()), Some(json!({})));
    assert_eq!(
        chat.tools,
        [Tool { name: "w".into(), description, parameters, strict: true, grammar: None }]
    );
    assert!(chat.single_call);
    for (wire, choice) in [
        (json!(null), ToolChoice::Auto),
        (json!("none"), ToolChoice::None),
        (json!("required"), ToolChoice::Required),
        (weather(), ToolChoice::Named("w".into())),
    ] {
        assert_eq!(read(json!({"tool_choice": wire})).tool_choice, choice);
    }
}

#[test]
fn template_options_arrive() {
    for (fields, ending) in [
        (json!({"add_generation_prompt": true}), ChatEnding::ReplyHeader),
        (json!({"add_generation_prompt": false}), ChatEnding::LastTurn),
        (json!({"continue_final_message": true}), ChatEnding::LastWords),
    ] {
        assert_eq!(read(fields).ending, ending);
    }
    let own = json!({"reasoning_effort": "high", "x": 1});
    for (fields, variables) in [
        (json!({"reasoning_effort": "low"}), json!({"reasoning_effort": "low"})),
        (json!({"reasoning_effort": "none"}), json!({"enable_thinking": false})),
        (json!({"reasoning_effort": "low", "chat_template_kwargs": own}), own),
    ] {
        assert_eq!(json!(read(fields).template_variables), variables);
    }
}

#[tokio::test]
async fn a_whole_reply_keeps_reasoning_words_and_calls_apart() {
    let choice = answer(BUSY_REPLY, CHAT, offering_weather()).await["choices"][0].take();
    let id = choice["message"]["tool_calls"][0]["id"].as_str().unwrap();
    let function = json!({"name": "w", "arguments": r#"{"x":1}"#});
    let message = json!({
        "role": "assistant", "content": "ok", "reasoning_content": "hm",
        "tool_calls": [{"id": id, "type": "function", "function": function}],
    });
    assert_eq!((&choice["message"], &choice["finish_reason"]), (&message, &json!("tool_calls")));

    let only_calls = answer(TWO_CALLS, CHAT, offering_weather()).await;
    assert_eq!(only_calls.pointer("/choices/0/message/content"), Some(&Value::Null));
}

#[tokio::test]
async fn a_stream_that_starts_with_reasoning_opens_with_its_role() {
    let deltas = column(&events(BUSY_REPLY, CHAT, offering_weather()).await, "/choices/0/delta");
    assert_eq!(deltas[0]["role"], "assistant");
    assert_eq!([joined(&deltas, "/reasoning_content"), joined(&deltas, "/content")], ["hm", "ok"]);
}

#[tokio::test]
async fn each_streamed_call_has_its_index_and_is_named_once() {
    let chunks = events(TWO_CALLS, CHAT, offering_weather()).await;
    let deltas = column(&chunks, "/choices/0/delta/tool_calls/0");
    let calls: Vec<_> = deltas.chunk_by(|a, b| a["index"] == b["index"]).collect();
    assert_eq!(calls.len(), 2);
    assert_ne!(calls[0][0]["id"], calls[1][0]["id"]);
    for (index, (call, arguments)) in calls.into_iter().zip([r#"{"x":1}"#, "{}"]).enumerate() {
        assert_eq!(call[0]["index"], index);
        assert_eq!(call[0]["id"], joined(call, "/id"));
        let parts = ["/type", "/function/name", "/function/arguments"].map(|it| joined(call, it));
        assert_eq!(parts, ["function", "w", arguments]);
    }
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "tool_calls");
}

#[tokio::test]
async fn a_call_that_the_limit_cuts_finishes_with_length() {
    let request = with(offering_weather(), json!({"max_tokens": 40}));
    assert_eq!(
        joined(&events(TWO_CALLS, CHAT, request).await, "/choices/0/finish_reason"),
        "length"
    );
}

#[tokio::test]
async fn bad_tools_and_template_options_are_named() {
    let call = json!({"function": {"name": "w", "arguments": 5}});
    let cases = [
        (json!({"tools": [{"type": "function"}]}), "tools[0].function"),
        (json!({"tools": [{"function": {}}]}), "tools[0].function.name"),
        (json!({"tools": [weather(), {"type": "namespace"}]}), "tools[1].type"),
        (json!({"tools": [weather(), {"type": "custom"}]}), "tools[1].custom"),
        (json!({"tool_choice": "always"}), "tool_choice"),
        (json!({"tool_choice": {"function": {"name": "other"}}}), "tool_choice"),
        (json!({"tool_choice": {"type": "allowed_tools"}}), "tool_choice.type"),
        (json!({"functions": [{"name": "w"}]}), "functions"),
        (json!({"chat_template_kwargs": "x"}), "chat_template_kwargs"),
        (
            json!({"continue_final_message": true, "add_generation_prompt": true}),
            "continue_final_message",
        ),
        (
            json!({"messages": [{"role": "assistant", "tool_calls": [call]}]}),
            "messages[0].tool_calls[0].function.arguments",
        ),
    ];
    assert_refusals(CHAT, offering_weather(), &cases).await;
}
