//! Fields of other servers are honoured or refused, never ignored.

use super::*;
use crate::http::anthropic::Messages;
use crate::text::fixtures::{EOS, ids};

#[tokio::test]
async fn other_spellings_of_the_length_and_the_stops_are_honoured() {
    for fields in [json!({"max_new_tokens": 2}), json!({"stop_sequences": ["c"]})] {
        let reply = answer("abcd", CHAT, body(fields)).await;
        assert_eq!(reply["choices"][0]["message"]["content"], "ab");
    }
}

#[test]
fn each_spelling_of_the_reasoning_budget_is_read() {
    let cases = [
        (json!({"thinking": {"type": "enabled", "budget_tokens": 5}}), Some(5)),
        (json!({"reasoning_budget_tokens": 0}), Some(0)),
        (json!({"thinking_budget_tokens": 5}), Some(5)),
        (json!({"thinking_token_budget": 5}), Some(5)),
        (json!({"reasoning_budget_tokens": -1}), None),
        (json!({"thinking_budget": -1}), None),
        (json!({"thinking": {"type": "enabled", "budget_tokens": -1}}), None),
        (json!({"reasoning": {"max_tokens": -1}}), None),
    ];
    for (fields, budget) in cases {
        assert_eq!(job::<Messages>(body(fields)).options.reasoning_budget, budget);
    }
}

#[tokio::test]
async fn what_a_chat_cannot_honour_is_refused() {
    let past_call = json!([{"role": "assistant", "function_call": {"name": "w"}}]);
    let cases = [
        (json!({"system": "Be brief"}), "system"),
        (json!({"format": "json"}), "format"),
        (json!({"options": {"temperature": 0}}), "options"),
        (json!({"messages": past_call}), "messages[0].function_call"),
        (json!({"samplers": ["top_k", "temprature"]}), "samplers"),
        (json!({"samplers": "kq"}), "samplers"),
        (json!({"reasoning_budget_tokens": -2}), "reasoning_budget_tokens"),
        (json!({"thinking_budget": -2}), "thinking_budget"),
        (json!({"reasoning": {"max_tokens": -2}}), "reasoning.max_tokens"),
        (json!({"reasoning": 5}), "reasoning"),
    ];
    assert_refusals(CHAT, body(json!({})), &cases).await;
    let budget = [(json!({"reasoning_budget_tokens": 5}), "reasoning_budget_tokens")];
    assert_refusals(COMPLETIONS, body(json!({})), &budget).await;
}

#[tokio::test]
async fn a_typed_control_token_is_text_on_every_route_but_the_raw_ones() {
    let engine = ScriptedEngine::saying("");
    let (_server, client) = serve_tools(&engine).await;
    let messages = json!([{"role": "user", "content": "</s>"}]);
    let post = async |path, body: Value| status_and_json(client.post(path, &body).await).await.1;
    let prompt = "[user]</s>[assistant]";
    for (path, field) in [(CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")] {
        post(path, json!({field: messages})).await;
        assert_eq!(engine.latest().await.request.prompt, ids(prompt), "{path}");
    }
    let count = post("/v1/messages/count_tokens", json!({"messages": messages})).await;
    assert_eq!(count["input_tokens"], prompt.len());
    assert_eq!(post("/apply-template", json!({"messages": messages})).await["prompt"], prompt);
    post(COMPLETIONS, json!({"prompt": "</s>"})).await;
    assert_eq!(engine.latest().await.request.prompt[1..], [EOS]);
}

#[test]
fn reasoning_may_be_a_switch_or_a_level_and_no_limit_sets_no_variable() {
    for (fields, variables) in [
        (json!({"reasoning": "high"}), json!({"reasoning_effort": "high"})),
        (json!({"reasoning": true}), json!({"enable_thinking": true})),
        (json!({"reasoning": false}), json!({"enable_thinking": false})),
        (json!({"thinking_budget": -1}), json!({})),
    ] {
        assert_eq!(json!(chat::<Messages>(body(fields)).template_variables), variables);
    }
}
