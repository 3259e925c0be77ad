use reqwest::Method;

use super::*;
use crate::request::SamplingOptions;
use crate::server::harness::{listen, options, serve, status_and_json};
use crate::service::Settings;
use crate::service::scripted::ScriptedEngine;

/// The prompt that reaches the engine, without its special tokens.
async fn rendered(template: &str, messages: Value) -> String {
    let engine = ScriptedEngine::saying("");
    let (server, client) = listen(&options()).await;
    server.open(engine.service_with(&[("chat_template.jinja", template)], Settings::default()));
    assert_eq!(client.post(CHAT, &json!({"messages": messages})).await.status(), 200);
    let prompt = engine.latest().await.request.prompt;
    String::from_utf8(prompt.into_iter().filter_map(|id| id.try_into().ok()).collect()).unwrap()
}

#[tokio::test]
async fn every_text_part_reaches_the_prompt() {
    let parts = ["a", "b", "c"].map(|text| json!({"type": "text", "text": text}));
    let messages = ["system", "tool"].map(|role| json!({"role": role, "content": parts}));
    assert_eq!(
        rendered(TOOL_TEMPLATE, json!(messages)).await,
        "[system]a\nb\nc[tool]a\nb\nc[assistant]"
    );
}

#[tokio::test]
async fn an_assistants_null_or_absent_content_is_empty() {
    let calls = json!([{"function": {"name": "f", "arguments": r#"{"z":1,"a":2}"#}}]);
    let messages = json!([
        {"role": "assistant", "content": null, "refusal": null, "tool_calls": calls},
        {"role": "assistant", "tool_calls": null},
    ]);
    let template = "{% for m in messages %}<{{ m.content }}>\
        {% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}\
        {% endfor %}";
    assert_eq!(rendered(template, messages).await, r#"<>{"z": 1, "a": 2}<>"#);
}

#[tokio::test]
async fn every_spelling_of_the_length_limit() {
    let engine = ScriptedEngine::saying("");
    let (_server, client) = serve(&engine).await;
    let cases = [
        (json!({"max_completion_tokens": 7, "max_tokens": 9}), 7),
        (json!({"max_completion_tokens": null, "max_tokens": 9}), 9),
        (json!({"max_output_tokens": 8}), 8),
        (json!({"n_predict": 0}), 0),
        (json!({"n_predict": -1}), 126),
    ];
    for (fields, expected) in cases {
        assert_eq!(client.post(COMPLETIONS, &body(fields)).await.status(), 200);
        assert_eq!(engine.latest().await.request.max_tokens, expected);
    }
}

#[tokio::test]
async fn every_form_of_stop() {
    let (_server, client) = serve(&ScriptedEngine::saying("a###b")).await;
    let stopping = [json!("###"), json!(["", "###"])].map(|stop| (stop, "a"));
    let inert = [Value::Null, json!([]), json!("")].map(|stop| (stop, "a###b"));
    for (stop, text) in stopping.into_iter().chain(inert) {
        let response = client.post(COMPLETIONS, &body(json!({"stop": stop}))).await;
        assert_eq!(status_and_json(response).await.1["choices"][0]["text"], text);
    }
}

#[tokio::test]
async fn a_bad_or_unsupported_field_is_named() {
    let (_server, client) = serve(&ScriptedEngine::saying("")).await;
    let audio = json!([{"type": "input_audio", "input_audio": {"data": ""}}]);
    let huge_call =
        json!({"function": {"name": "f", "arguments": format!("[{}1]", "1,".repeat(1 << 20))}});
    let cases = [
        (CHAT, json!({"temperature": "hot"}), "temperature"),
        (CHAT, json!({"stop": ["a", 5]}), "stop[1]"),
        (CHAT, json!({"messages": [{"role": "assistant", "tool_calls": [huge_call]}]}), "messages"),
        (CHAT, json!({"top_p": 2}), "top_p"),
        (CHAT, json!({"max_tokens": -2}), "max_tokens"),
        (CHAT, json!({"stop": 5}), "stop"),
        (CHAT, json!({"top_logprobs": 21}), "top_logprobs"),
        (CHAT, json!({"stream_options": {"include_usage": 1}}), "stream_options.include_usage"),
        (CHAT, json!({"messages": null}), "messages"),
        (CHAT, json!({"messages": [{"role": "robot"}]}), "messages[0].role"),
        (
            CHAT,
            json!({"messages": [{"role": "user", "content": audio}]}),
            "messages[0].content[0].type",
        ),
        (CHAT, json!({"messages": [{"role": "user"}]}), "messages[0].content"),
        (CHAT, json!({"messages": [{"role": "tool", "content": null}]}), "messages[0].content"),
        (CHAT, json!({"messages": [{"role": "user", "images": ["AA"]}]}), "messages[0].images"),
        (
            CHAT,
            json!({"messages": [{"role": "user", "content": [{"type": "video", "fps": 8}]}]}),
            "messages[0].content[0].fps",
        ),
        (
            CHAT,
            json!({"messages": [{"role": "user", "content": [
                {"type": "image_url", "image_url": {"url": "AA", "max_pixels": 9}}]}]}),
            "messages[0].content[0].max_pixels",
        ),
        (CHAT, json!({"image_data": [{"data": "AA"}]}), "image_data"),
        (CHAT, json!({"mm_processor_kwargs": {"max_pixels": 9}}), "mm_processor_kwargs"),
        (COMPLETIONS, json!({"regex": "a+"}), "regex"),
        (CHAT, json!({"n": 0}), "n"),
        (CHAT, json!({"n_cmpl": 129}), "n_cmpl"),
        (CHAT, json!({"echo": true}), "echo"),
        (CHAT, json!({"sse_ping_interval": -2}), "sse_ping_interval"),
        (COMPLETIONS, json!({"tools": [weather()]}), "tools"),
        (CHAT, json!({"dynatemp_range": 0.5}), "dynatemp_range"),
        (COMPLETIONS, json!({"best_of": 2}), "best_of"),
        (COMPLETIONS, json!({"logprobs": 21}), "logprobs"),
        (COMPLETIONS, json!({"prompt": []}), "prompt"),
        (COMPLETIONS, json!({"prompt": [-1]}), "prompt"),
        (COMPLETIONS, json!({"prompt": [[1], [300]]}), "prompt"),
        (COMPLETIONS, json!({"prompt": vec!["a"; 257]}), "prompt"),
    ];
    for (path, fields, field) in cases {
        let (status, json) = status_and_json(client.post(path, &body(fields)).await).await;
        assert_eq!((status, &json["error"]["param"]), (400, &json!(field)), "{json}");
        assert!(json["error"]["message"].as_str().unwrap().starts_with(field));
    }
}

#[tokio::test]
async fn neutral_null_and_unknown_fields_are_accepted() {
    let (_server, client) = serve(&ScriptedEngine::saying("")).await;
    let fields = json!({
        "n": 1, "frequency_penalty": 0.0, "repeat_penalty": 1.0, "logit_bias": {}, "tools": null,
        "response_format": {"type": "text"}, "echo": false, "dry_base": 1.75, "n_probs": 0,
        "temperature": null, "stream": null, "logprobs": null, "model": null, "novel": {"a": [1]},
    });
    for path in [CHAT, COMPLETIONS] {
        let (status, json) = status_and_json(client.post(path, &body(fields.clone())).await).await;
        assert_eq!((status, &json["choices"][0]["logprobs"]), (200, &Value::Null), "{json}");
    }
}

#[tokio::test]
async fn bodies_need_no_content_type_but_must_be_one_json_object() {
    let (_server, client) = serve(&ScriptedEngine::saying("")).await;
    let send = async |text: &str| {
        let request = client.request(Method::POST, COMPLETIONS).body(text.to_owned());
        status_and_json(request.send().await.unwrap()).await
    };
    assert_eq!(send("\u{feff}{\"prompt\": \"a\"}\r\n").await.0, 200);

    let too_many_values = format!(r#"{{"prompt": [{}1]}}"#, "1,".repeat(1 << 20));
    for text in ["", "nope", "[]", r#"{"prompt": "a"#, r#"{"prompt": "a"} x"#, &too_many_values] {
        let (status, json) = send(text).await;
        assert_eq!((status, &json["error"]["param"]), (400, &json!("body")), "{json}");
    }
}

#[tokio::test]
async fn a_syntax_error_at_any_depth_blames_the_body() {
    let (_server, client) = serve(&ScriptedEngine::saying("")).await;
    for text in [r#"{"prompt":"a",}"#, r#"{"prompt":["a",]}"#, r#"{"prompt":'a'}"#, "{prompt:1}"] {
        let response = client.request(Method::POST, COMPLETIONS).body(text).send().await.unwrap();
        let error = &status_and_json(response).await.1["error"];
        assert_eq!(error["param"], "body");
        assert!(
            error["message"].as_str().unwrap().starts_with("body: not valid JSON: "),
            "{error}"
        );
    }
}

#[tokio::test]
async fn nesting_is_bounded() {
    let (_server, client) = serve(&ScriptedEngine::saying("")).await;
    for (depth, status) in [(100, 200), (100_000, 400)] {
        let nested = "[".repeat(depth) + &"]".repeat(depth);
        let messages = r#""messages": [{"role": "user", "content": "a"}]"#;
        let text = format!(r#"{{{messages}, "chat_template_kwargs": {{"x": {nested}}}}}"#);
        let response = client.request(Method::POST, CHAT).body(text).send().await.unwrap();
        assert_eq!(response.status(), status);
    }
}

#[tokio::test]
async fn integers_may_be_whole_floats() {
    let engine = ScriptedEngine::saying("");
    let (_server, client) = serve(&engine).await;
    let fields =
        json!({"prompt": [5.0, 9], "top_k": 40.0, "max_tokens": 2.0, "seed": 7.0, "logprobs": 1.0});
    assert_eq!(client.post(COMPLETIONS, &fields).await.status(), 200);
    let request = engine.latest().await.request;
    assert_eq!((request.prompt, request.max_tokens), (vec![5, 9], 2));
    let sampling = request.sampling;
    assert_eq!((sampling.filters.top_k, sampling.seed, sampling.logprobs), (Some(40), 7, Some(1)));

    let fields = json!({"max_completion_tokens": 1.0, "n_predict": -1.0,
                        "top_logprobs": 1.0, "n_probs": 1.0});
    assert_eq!(client.post(CHAT, &body(fields)).await.status(), 200);
}

#[tokio::test]
async fn a_wrong_type_is_described_in_plain_words() {
    let (_server, client) = serve(&ScriptedEngine::saying("")).await;
    let cases = [
        (json!({"max_tokens": 2.5}), "max_tokens: must be a whole number, not 2.5"),
        (json!({"top_logprobs": -1}), "top_logprobs: must be 0 or more"),
        (json!({"seed": 1e30}), "seed: is out of range"),
        (json!({"top_p": "high"}), r#"top_p: must be a number, not "high""#),
        (json!({"stream": 1}), "stream: must be true or false, not 1"),
        (json!({"stream_options": []}), "stream_options: must be an object, not a list"),
        (json!({"messages": {}}), "messages: must be a list, not an object"),
        (json!({"messages": [{"role": 5}]}), "messages[0].role: must be a string, not 5"),
        (
            json!({"messages": [{"role": "user", "content": [true]}]}),
            "messages[0].content[0]: must be an object, not true",
        ),
    ];
    for (fields, message) in cases {
        let (_, json) = status_and_json(client.post(CHAT, &body(fields)).await).await;
        assert_eq!(json["error"]["message"], message);
    }
}

#[tokio::test]
async fn an_assistants_thinking_reaches_the_template() {
    let messages = json!([{"role": "assistant", "content": "a", "thinking": "hmm"}]);
    assert_eq!(
        rendered("{{ messages[0].thinking }} {{ messages[0].content }}", messages).await,
        "hmm a"
    );
}

#[tokio::test]
async fn a_request_outranks_the_flag_for_logprobs() {
    let engine = ScriptedEngine::saying("");
    let (server, client) = listen(&options()).await;
    let sampling = SamplingOptions { n_probs: Some(2), ..SamplingOptions::default() };
    server.open(engine.service_with(&[], Settings { sampling, ..Settings::default() }));
    let cases = [
        (CHAT, json!({}), Some(2)),
        (CHAT, json!({"logprobs": false}), None),
        (CHAT, json!({"top_logprobs": 0}), None),
        (CHAT, json!({"logprobs": true, "n_probs": 0}), Some(0)),
        (CHAT, json!({"logprobs": false, "n_probs": 1}), Some(1)),
        (COMPLETIONS, json!({"n_probs": 0}), None),
        (COMPLETIONS, json!({"logprobs": 0}), Some(0)),
    ];
    for (path, fields, expected) in cases {
        assert_eq!(client.post(path, &body(fields.clone())).await.status(), 200);
        assert_eq!(engine.latest().await.request.sampling.logprobs, expected, "{fields}");
    }
}
