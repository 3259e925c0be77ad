//! One model behind every HTTP API.

use serde_json::{Value, json};

use crate::harness::{Daemon, Folder, events};

/// Each route that takes a chat, with where its text is: whole, and in a stream.
const CHAT_ROUTES: [(&str, &str, &str); 3] = [
    ("/v1/chat/completions", "/choices/0/message/content", "/choices/0/delta/content"),
    ("/v1/responses", "/output/0/content/0/text", "/delta"),
    ("/v1/messages", "/content/0/text", "/delta/text"),
];

/// A body that all of [`CHAT_ROUTES`] accept.
fn chat(mut fields: Value) -> Value {
    let messages = json!([{"role": "user", "content": "Hi"}]);
    (fields["input"], fields["messages"]) = (messages.clone(), messages);
    fields
}

async fn streamed(daemon: &Daemon, path: &str, body: &Value, pointer: &str) -> String {
    let mut body = body.clone();
    body["stream"] = true.into();
    let events = events(daemon.post(path, &body).await.error_for_status().unwrap()).await;
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

#[tokio::test]
async fn a_seed_gives_the_same_text_in_every_api_whole_or_streamed() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "").await;
    let mut body = chat(json!({
        "seed": 5, "temperature": 2, "top_k": 50, "dry_multiplier": 0.8, "xtc_probability": 0.5,
        "max_tokens": 40, "ignore_eos": true,
    }));
    let mut texts = Vec::new();
    for (path, whole, piece) in CHAT_ROUTES {
        texts.push(daemon.post_ok(path, &body).await.pointer(whole).unwrap().clone());
        texts.push(streamed(&daemon, path, &body, piece).await.into());
    }

    let prompt = daemon.post_ok("/apply-template", &body).await["prompt"].take();
    body["prompt"] =
        daemon.post_ok("/tokenize", &json!({"content": prompt})).await["tokens"].take();
    texts.push(daemon.post_ok("/v1/completions", &body).await["choices"][0]["text"].take());
    texts.push(daemon.post_ok("/completion", &body).await["content"].take());
    texts.push(streamed(&daemon, "/completion", &body, "/content").await.into());
    assert!(texts[0].as_str().unwrap().len() > 20);
    assert!(texts.iter().all(|text| *text == texts[0]), "{texts:#?}");
}

#[tokio::test]
async fn a_seed_gives_different_choices_and_gives_them_again() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "-n 20 --temp 2").await;
    let body = json!({"prompt": "Hi", "n": 3, "seed": 11, "ignore_eos": true});
    let choices = daemon.post_ok("/v1/completions", &body).await["choices"].take();
    assert_eq!(daemon.post_ok("/v1/completions", &body).await["choices"], choices);
    let [a, b, c] = [0, 1, 2].map(|index| &choices[index]["text"]);
    assert!(a != b && b != c && a != c, "{choices}");
}

/// Evaluation suites call a continuation greedy only if each score is exactly its map's maximum.
#[tokio::test]
async fn an_echo_of_a_greedy_reply_scores_as_greedy_though_it_is_cached() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "--temp 0").await;
    let body =
        json!({"prompt": [5, 9], "n_predict": 40, "ignore_eos": true, "return_tokens": true});
    let reply = daemon.post_ok("/completion", &body).await["tokens"].take();
    let ids = [&[5.into(), 9.into()], &reply.as_array().unwrap()[..]].concat();

    let body = json!({"prompt": [ids], "echo": true, "logprobs": 1, "max_tokens": 1});
    let lists = daemon.post_ok("/v1/completions", &body).await["choices"][0]["logprobs"].take();
    let scores = lists["token_logprobs"].as_array().unwrap();
    assert_eq!((scores.len(), &scores[0]), (ids.len() + 1, &Value::Null));
    for (at, score) in scores.iter().enumerate().skip(2) {
        let top = lists["top_logprobs"][at].as_object().unwrap().values();
        assert_eq!(top.filter_map(Value::as_f64).reduce(f64::max), Some(score.as_f64().unwrap()));
    }
}

#[tokio::test]
async fn random_weights_make_a_required_call_in_every_api() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "--ctx-size 2048 -n 500 --seed 1").await;
    let schema = json!({
        "type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"],
        "additionalProperties": false,
    });
    let function = json!({"type": "function", "name": "w", "parameters": schema});
    let cases = [
        (
            "/v1/chat/completions",
            json!({"tools": [{"function": function}], "tool_choice": {"function": {"name": "w"}}}),
            "/choices/0/delta/tool_calls/0/function/arguments",
        ),
        (
            "/v1/responses",
            json!({"tools": [function], "tool_choice": {"type": "function", "name": "w"}}),
            "/arguments",
        ),
        (
            "/v1/messages",
            json!({"tools": [{"name": "w", "input_schema": schema}],
                   "tool_choice": {"type": "tool", "name": "w"}}),
            "/delta/partial_json",
        ),
    ];
    for (path, fields, pointer) in cases {
        let arguments = streamed(&daemon, path, &chat(fields), pointer).await;
        assert_eq!(arguments.parse().ok(), Some(json!({"city": "Oslo"})), "{path}: {arguments}");
    }
}
