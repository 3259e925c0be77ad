//! Formats on the real engine. `tests/clients` tries them on a real model.

use serde_json::{Value, json};
use slabserve_frontend::grpc::proto::GenerateRequest;
use slabserve_frontend::grpc::proto::generate_request::Format;

use crate::harness::{
    Ask, Daemon, Folder, KERNELS, assert_identical, assert_mentions, greedy, prompt,
};

fn bound(format: Option<Format>, seed: usize) -> GenerateRequest {
    let request = greedy(prompt(9, seed), 60).sampled(json!({"temperature": 1.5, "seed": seed}));
    GenerateRequest { format, ..request }
}

#[tokio::test]
async fn each_row_of_a_batch_keeps_to_its_own_format() {
    let schema =
        json!({"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2});
    let formats = [
        Some(Format::Regex("[0-9]{5}".into())),
        None,
        Some(Format::JsonSchema(schema.to_string())),
        Some(Format::Grammar(r#"root ::= "é" [xy]"#.into())),
    ];
    let requests = Vec::from_iter(formats.into_iter().zip(0..).map(|(it, seed)| bound(it, seed)));
    let model = Folder::tiny("llama");
    for kernels in KERNELS {
        let daemon = Daemon::serve(&model, &format!("--kernels {kernels}")).await;
        let replies = daemon.all_at_once(&requests).await;
        let [digits, free, list, word] = &replies[..] else { unreachable!() };
        assert!(digits.text.len() == 5 && digits.text.parse::<u32>().is_ok(), "{}", digits.text);
        assert_eq!(free.token_ids.len(), 60);
        let list: Vec<Value> = serde_json::from_str(&list.text).unwrap();
        assert!(matches!(list[..], [Value::Bool(_), Value::Bool(_)]));
        assert!(["éx", "éy"].contains(&&*word.text), "{}", word.text);
        if kernels == "tuned" {
            for (alone, together) in daemon.one_by_one(&requests).await.iter().zip(&replies) {
                assert_identical(alone, together, "alone");
            }
        }
    }
}

#[tokio::test]
async fn a_reply_goes_on_to_its_answer_when_the_thinking_budget_is_spent() {
    let template = "{{ messages[0].content }}<think>";
    let model = Folder::tiny("llama").with_text("chat_template.jinja", template);
    let daemon = Daemon::serve(&model, "").await;
    let body = json!({
        "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30, "ignore_eos": true,
        "thinking": {"type": "enabled", "budget_tokens": 3}, "logit_bias": {"a": 100},
    });
    let content = &daemon.post_ok("/v1/messages", &body).await["content"];
    assert_eq!(content[0]["thinking"], "aaa");
    assert!(content[1]["text"].as_str().unwrap().starts_with("aaa"), "{content}");
}

/// Each pair of patterns is checked for overlap, which would take hours.
fn endless_to_compile() -> Value {
    let part =
        |at: u32| json!({"type": "object", "patternProperties": {format!("^p{at}_[a-z]+$"): {}}});
    json!({"allOf": Vec::from_iter((0..3000).map(part))})
}

#[tokio::test]
async fn a_slow_compile_ends_at_its_limit_and_holds_up_neither_formats_nor_a_shutdown() {
    let mut daemon = Daemon::serve(&Folder::tiny("llama"), "").await;
    let slow = [
        Format::JsonSchema(endless_to_compile().to_string()),
        Format::Grammar(format!("start: %json {}", endless_to_compile())),
    ];
    for format in slow.clone() {
        let refusal = daemon.try_generate(&bound(Some(format), 0)).await.unwrap_err();
        assert_mentions(refusal.message(), &["too complex", "2s"]);
    }

    let calls = Vec::from_iter((0..8).map(|_| {
        let (mut grpc, request) = (daemon.grpc(), bound(Some(slow[0].clone()), 0));
        tokio::spawn(async move { grpc.generate(request).await.unwrap_err().code() })
    }));
    daemon.await_metrics(|now| now.waiting() > 4).await;
    let quick = daemon.generate(&bound(Some(Format::Regex("[0-9]{5}".into())), 0)).await;
    assert_eq!(quick.text.len(), 5);
    daemon.process.terminate();
    let codes = futures_util::future::try_join_all(calls).await.unwrap();
    assert!(codes.contains(&tonic::Code::Unavailable), "some were still waiting: {codes:?}");
    assert_eq!(daemon.process.ended().await.code, Some(0));
}
