use super::*;
use crate::request::{Failure, TokenEvent};
use crate::server::harness::{frames, serve, status_and_json};
use crate::service::scripted::ScriptedEngine;

async fn whole(reply: &str, path: &str, fields: Value) -> Value {
    answer(reply, path, body(fields)).await
}

/// The chunks before `[DONE]`.
async fn streamed(reply: &str, path: &str, fields: Value) -> Vec<Value> {
    let mut chunks = events(reply, path, body(fields)).await;
    assert_eq!(chunks.pop().unwrap(), "[DONE]");
    chunks
}

#[tokio::test]
async fn a_whole_chat_reply_has_openais_shape() {
    let reply = whole("hi", CHAT, json!({"model": "anything"})).await;
    assert_eq!((&reply["object"], &reply["model"]), (&json!("chat.completion"), &json!("tiny")));
    let message = json!({"role": "assistant", "content": "hi"});
    let choice = json!({"index": 0, "message": message, "logprobs": null, "finish_reason": "stop"});
    assert_eq!(reply["choices"], json!([choice]));
    let usage = json!({"prompt_tokens": 18, "completion_tokens": 3, "total_tokens": 21,
                       "prompt_tokens_details": {"cached_tokens": 0}});
    assert_eq!(reply["usage"], usage);
}

#[tokio::test]
async fn cached_tokens_add_up_over_prompts_whole_or_streamed() {
    const CACHED: &str = "/usage/prompt_tokens_details/cached_tokens";
    let engine = ScriptedEngine::saying("hi");
    *engine.cached_tokens.lock().unwrap() = 2;
    let (_server, client) = serve(&engine).await;
    for max_tokens in [0, 9] {
        let mut fields = json!({"prompt": ["abc", "abd"], "max_tokens": max_tokens});
        let (_, reply) = status_and_json(client.post(COMPLETIONS, &fields).await).await;
        assert_eq!(column(&[reply], CACHED), [4]);

        fields["stream"] = true.into();
        fields["stream_options"] = json!({"include_usage": true});
        assert_eq!(column(&frames(client.post(COMPLETIONS, &fields).await).await, CACHED), [4]);
    }
}

#[tokio::test]
async fn deltas_add_up_to_the_whole_text() {
    for (path, pointer) in [(CHAT, "/choices/0/delta/content"), (COMPLETIONS, "/choices/0/text")] {
        let chunks = streamed("🦊\n\n語", path, json!({"max_tokens": 8})).await;
        let deltas = column(&chunks, pointer);
        let text: String = deltas.iter().map(|delta| delta.as_str().unwrap()).collect();
        assert_eq!(text, "🦊\n\n\u{fffd}");
    }
}

#[tokio::test]
async fn usage_comes_last_and_only_when_asked_for() {
    let plain = streamed("a", COMPLETIONS, json!({})).await;
    assert!(column(&plain, "/usage").is_empty());
    assert_eq!(column(&plain, "/choices/0").len(), plain.len());

    let asked =
        streamed("a", COMPLETIONS, json!({"stream_options": {"include_usage": true}})).await;
    let totals = json!({"prompt_tokens": 2, "completion_tokens": 2, "total_tokens": 4,
                       "prompt_tokens_details": {"cached_tokens": 0}});
    assert_eq!(json!(column(&asked, "/usage")), json!([null, null, null, totals]));
    assert_eq!(asked.last().unwrap()["choices"], json!([]));

    let options = json!({"include_usage": true, "continuous_usage_stats": true});
    let running = streamed("a", COMPLETIONS, json!({"stream_options": options})).await;
    assert_eq!(column(&running, "/usage/completion_tokens"), [1, 2, 2, 2]);
}

#[tokio::test]
async fn only_the_last_chunk_has_a_finish_reason() {
    let cases = [(json!({"stop": "b"}), "stop"), (json!({"max_tokens": 2}), "length")];
    for (fields, reason) in cases {
        let chunks = streamed("abc", CHAT, fields).await;
        let reasons = column(&chunks, "/choices/0/finish_reason");
        assert_eq!(json!(reasons), json!([null, null, null, reason]));
        assert_eq!(chunks.last().unwrap()["choices"][0]["delta"], json!({}));
    }
}

#[tokio::test]
async fn even_an_empty_reply_opens_with_its_role_once() {
    for max_tokens in [0, 9] {
        let chunks = streamed("ab", CHAT, json!({"max_tokens": max_tokens})).await;
        assert_eq!(chunks[0]["choices"][0]["delta"]["role"], "assistant");
        assert_eq!(column(&chunks, "/choices/0/delta/role").len(), 1);
        for chunk in &chunks {
            assert_eq!(chunk["object"], "chat.completion.chunk");
            assert_eq!(
                (&chunk["id"], &chunk["created"]),
                (&chunks[0]["id"], &chunks[0]["created"])
            );
        }
    }
}

#[tokio::test]
async fn errors_precede_the_stream_or_end_it_visibly() {
    let engine = ScriptedEngine::stalling_after("a");
    let (_server, client) = serve(&engine).await;
    let too_long = json!({"prompt": vec![1; 600], "stream": true});
    let (status, json) = status_and_json(client.post(COMPLETIONS, &too_long).await).await;
    assert_eq!(status, 400);
    assert!(json["error"]["message"].as_str().unwrap().contains("prompt is too long"));

    let response = client.post(COMPLETIONS, &body(json!({"stream": true}))).await;
    engine.latest().await.events.send(TokenEvent::Failed(Failure::Internal("NaN".into()))).unwrap();
    let error = json!({"error": {"code": 500, "message": "NaN", "type": "server_error"}});
    assert_eq!(frames(response).await[1..], [error]);
}

#[tokio::test]
async fn each_prompt_of_a_list_is_a_choice() {
    let forms = [
        (json!("a"), 1, 2),
        (json!(["a", "b"]), 2, 4),
        (json!([5, 9]), 1, 2),
        (json!([[5], [9]]), 2, 2),
    ];
    for (prompt, count, prompt_tokens) in forms {
        let indexes = Vec::from_iter(0..count);
        let reply = whole("hi", COMPLETIONS, json!({"prompt": prompt})).await;
        let choices = reply["choices"].as_array().unwrap();
        assert_eq!(column(choices, "/index"), indexes);
        assert_eq!(column(choices, "/text"), vec!["hi"; count]);
        assert_eq!(reply["usage"]["prompt_tokens"], prompt_tokens);

        let mut chunks = streamed("hi", COMPLETIONS, json!({"prompt": prompt})).await;
        chunks.retain(|chunk| chunk["choices"][0]["finish_reason"] == "stop");
        chunks.sort_by_key(|chunk| chunk["choices"][0]["index"].as_u64());
        assert_eq!(column(&chunks, "/choices/0/index"), indexes);
    }
}

#[tokio::test]
async fn chat_logprobs_are_finite_and_carry_raw_bytes() {
    let reply =
        whole("é", CHAT, json!({"logprobs": true, "top_logprobs": 2, "max_tokens": 1})).await;
    let mut expected = json!({"id": 0xc3, "token": "\u{fffd}", "logprob": -0.1, "bytes": [0xc3]});
    let padding = json!({"id": 299, "token": "", "logprob": -9999.0, "bytes": []});
    expected["top_logprobs"] = json!([expected, padding]);
    assert_eq!(reply["choices"][0]["logprobs"], json!({"content": [expected]}));
}

#[tokio::test]
async fn completions_report_logprobs_in_the_older_shape() {
    let reply = whole("éa", COMPLETIONS, json!({"logprobs": 2})).await;
    let logprobs = &reply["choices"][0]["logprobs"];
    assert_eq!(logprobs["tokens"], json!(["bytes:\\xc3", "bytes:\\xa9", "a", "</s>"]));
    assert_eq!(logprobs["text_offset"], json!([0, 0, 1, 2]));
    assert_eq!(
        logprobs["top_logprobs"][2],
        json!({"a": logprobs["token_logprobs"][2], "": -9999.0})
    );
}

#[tokio::test]
async fn the_longest_list_is_served_whole_or_streamed() {
    let engine = ScriptedEngine::saying("hi");
    let (_server, client) = serve(&engine).await;
    let mut fields = json!({"prompt": vec!["a"; 256]});
    let (_, reply) = status_and_json(client.post(COMPLETIONS, &fields).await).await;
    assert_eq!(column(reply["choices"].as_array().unwrap(), "/text"), vec!["hi"; 256]);

    fields["stream"] = true.into();
    let chunks = frames(client.post(COMPLETIONS, &fields).await).await;
    let reasons = column(&chunks, "/choices/0/finish_reason");
    assert_eq!(reasons.iter().filter(|&reason| reason == "stop").count(), 256);
}

#[tokio::test]
async fn the_older_shape_lists_the_chosen_token_even_outside_the_top() {
    let reply = whole("a", COMPLETIONS, json!({"logprobs": 0})).await;
    let logprobs = &reply["choices"][0]["logprobs"];
    assert_eq!(logprobs["top_logprobs"][0], json!({"a": logprobs["token_logprobs"][0]}));
}
