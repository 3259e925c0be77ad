//! Several choices, echoes, timings and pings.

use std::time::Duration;

use super::*;
use crate::http::job::Delivery;
use crate::http::openai::{Choices, TextCompletion};
use crate::server::harness::serve;

#[tokio::test]
async fn choices_are_indexed_by_prompt_and_count_each_prompt_once() {
    for spelling in ["n", "n_cmpl"] {
        let request = json!({"prompt": ["a", "b"], spelling: 2, "echo": true});
        let reply = answer("!", COMPLETIONS, request).await;
        let choices = reply["choices"].as_array().unwrap();
        assert_eq!(column(choices, "/index"), [0, 1, 2, 3]);
        assert_eq!(column(choices, "/text"), ["a!", "a!", "b!", "b!"]);
        assert_eq!(reply["usage"]["prompt_tokens"], 4);
        assert_eq!(reply["usage"]["completion_tokens"], 8);
    }
}

#[tokio::test]
async fn each_streamed_choice_opens_and_finishes_once() {
    let chunks = events("hi", CHAT, body(json!({"n": 3}))).await;
    for index in 0..3 {
        let mut own = column(&chunks, "/choices/0");
        own.retain(|choice| choice["index"] == index);
        let said = ["/delta/role", "/delta/content", "/finish_reason"].map(|it| joined(&own, it));
        assert_eq!(said, ["assistant", "hi", "stop"]);
    }
}

#[tokio::test]
async fn an_echo_scores_every_token_but_the_first() {
    let cases = [("xy", 1, "xy!"), ("xy", 0, "xy"), ("x", 1, "x!"), ("x", 0, "x")];
    for (prompt, max_tokens, text) in cases {
        let ids = [prompt.as_bytes()];
        let request = json!({"prompt": ids, "echo": true, "logprobs": 1, "max_tokens": max_tokens});
        let choice = answer("!", COMPLETIONS, request.clone()).await["choices"][0].take();
        assert_eq!(choice["text"], text);
        let lists = &choice["logprobs"];
        assert_eq!(lists["tokens"], json!(Vec::from_iter(text.chars())));
        assert_eq!(lists["text_offset"], json!(Vec::from_iter(0..text.len())));
        assert!(lists["token_logprobs"][0].is_null() && lists["top_logprobs"][0].is_null());
        for at in 1..text.len() {
            let logprob = lists["token_logprobs"][at].as_f64().unwrap();
            assert_eq!(lists["top_logprobs"][at], json!({&text[at..=at]: logprob}));
        }

        let chunks = events("!", COMPLETIONS, request).await;
        assert_eq!(joined(&chunks, "/choices/0/text"), text);
        assert_eq!(chunks[0]["choices"][0]["logprobs"]["tokens"][0], "x");
    }
}

#[tokio::test]
async fn an_echo_has_no_logprobs_unless_they_are_asked_for() {
    let reply = answer("!", COMPLETIONS, json!({"prompt": [5], "echo": true})).await;
    assert_eq!(reply["choices"][0]["logprobs"], Value::Null);
}

#[tokio::test]
async fn timings_split_the_prompt_by_the_cache_and_are_always_numbers() {
    let engine = ScriptedEngine::saying("hi");
    *engine.cached_tokens.lock().unwrap() = 1;
    let (_server, client) = serve(&engine).await;
    for (max_tokens, predicted) in [(0, 0), (9, 3)] {
        let request = json!({"prompt": "abc", "max_tokens": max_tokens});
        let (_, whole) = status_and_json(client.post(COMPLETIONS, &request).await).await;
        let streamed = with(request, json!({"stream": true}));
        let mut timings =
            column(&frames(client.post(COMPLETIONS, &streamed).await).await, "/timings");
        timings.push(whole["timings"].clone());
        for (count, expected) in [("/cache_n", 1), ("/prompt_n", 3), ("/predicted_n", predicted)] {
            assert_eq!(column(&timings, count), [expected; 2]);
        }
        assert!(whole["timings"].as_object().unwrap().values().all(Value::is_number));
    }
}

#[tokio::test]
async fn a_silent_stream_gets_comments() {
    let (_server, client) = serve(&ScriptedEngine::stalling_after("")).await;
    let request = body(json!({"stream": true, "sse_ping_interval": 1}));
    assert_eq!(client.post(CHAT, &request).await.chunk().await.unwrap().unwrap(), ":\n\n");
}

#[test]
fn comments_can_be_turned_off() {
    for (interval, seconds) in [(json!(null), Some(30)), (json!(-1), None)] {
        let request = body(json!({"stream": true, "sse_ping_interval": interval}));
        let ping = seconds.map(Duration::from_secs);
        assert_eq!(job::<Choices<TextCompletion>>(request).delivery, Delivery::Streamed { ping });
    }
}

#[tokio::test]
async fn stop_token_ids_end_the_reply_and_min_tokens_outlasts_a_stop_string() {
    let cases =
        [(json!({"stop_token_ids": [b'c']}), "ab"), (json!({"stop": "a", "min_tokens": 1}), "abc")];
    for (fields, text) in cases {
        assert_eq!(answer("abca", COMPLETIONS, body(fields)).await["choices"][0]["text"], text);
    }
}
