use std::sync::Arc;

use serde_json::json;

use super::*;
use crate::request::EmbeddingInput;
use crate::service::Settings;
use crate::service::scripted::{LIMITS, ScriptedEngine};
use crate::text::fixtures::{self, EOS};

fn serving(task: &'static [Task], files: &[(&str, &str)]) -> (Arc<ScriptedEngine>, Service) {
    let engine = ScriptedEngine::saying("");
    *engine.tasks.lock().unwrap() = Some(task);
    let service = engine.service_with(files, Settings::default());
    (engine, service)
}

fn texts(texts: impl IntoIterator<Item = String>) -> EmbedRequest {
    EmbedRequest {
        inputs: texts.into_iter().map(EmbeddingInput::Text).collect(),
        ..Default::default()
    }
}

#[tokio::test]
async fn a_call_with_more_texts_than_the_queue_holds_gets_every_vector_in_order() {
    let (engine, service) = serving(&[Task::Embed], &[]);
    *engine.max_open.lock().unwrap() = Some(LIMITS.max_num_seqs);
    let request = texts((0..30).map(|length| "a".repeat(length)));
    let Pooled { items, usage } = service.embed(&Caller::default(), request).await.unwrap();
    assert!(items.iter().map(|vector| vector[0] as usize).eq(1..=30));
    assert_eq!(usage.prompt_tokens, (1..=30).sum::<usize>());
}

#[tokio::test(start_paused = true)]
async fn only_a_background_call_waits_for_room_past_the_queues_timeout() {
    for class in [ServiceClass::Foreground, ServiceClass::Background] {
        let (engine, service) = serving(&[Task::Embed], &[]);
        let full_for_long = async {
            *engine.refusal.lock().unwrap() = Some(Failure::QueueFull { limit: 0 });
            sleep(LIMITS.queue_timeout * 2).await;
            *engine.refusal.lock().unwrap() = None;
        };
        let submit = service.submit_when_there_is_room(class, Vec::new);
        let ((), submitted) = tokio::join!(biased; full_for_long, submit);
        assert_eq!(submitted.is_ok(), class == ServiceClass::Background);
    }
}

#[tokio::test]
async fn a_call_that_finds_the_queue_full_is_refused_at_once() {
    let (engine, service) = serving(&[Task::Embed], &[]);
    *engine.max_open.lock().unwrap() = Some(0);
    let refusal = service.embed(&Caller::default(), texts(["a".into()])).await.unwrap_err();
    assert_eq!(refusal, Failure::QueueFull { limit: 0 });
}

#[tokio::test]
async fn a_huge_text_is_refused_or_cut_to_the_tokens_that_it_starts_with() {
    let (engine, service) = serving(&[Task::Embed], &[]);
    let mut request = texts(["a".into(), "é語".repeat(1 << 20)]);
    let refusal = service.embed(&Caller::default(), request.clone()).await.unwrap_err();
    assert!(
        refusal.to_string().starts_with("input[1]: is longer than the limit of 128"),
        "{refusal}"
    );
    request.options.truncate_to = Some(usize::MAX);
    service.embed(&Caller::default(), request).await.unwrap();
    assert_eq!(engine.latest().await.request.prompt[1..], fixtures::ids(&"é語".repeat(30))[..127]);
}

#[tokio::test]
async fn a_document_cannot_write_control_tokens_and_a_cut_keeps_the_templates_ending() {
    let config = json!({"architectures": ["XForSequenceClassification"]}).to_string();
    let template =
        "{% set query, document = messages %}{{ query.content }}:{{ document.content }}</s>?";
    let files = [("config.json", &*config), ("chat_template.jinja", template)];
    let (engine, service) = serving(&[Task::Score], &files);
    for (truncate_to, kept) in [(None, "q:a</s>b"), (Some(6), "q:a<")] {
        let request = RerankRequest {
            query: "q".into(),
            documents: vec!["a</s>b".into()],
            options: PoolingOptions { truncate_to, ..Default::default() },
            ..Default::default()
        };
        service.rerank(&Caller::default(), request).await.unwrap();
        let expected = kept.bytes().map(u32::from).chain([EOS, b'?'.into()]);
        assert_eq!(engine.latest().await.request.prompt, Vec::from_iter(expected));
    }

    let request = RerankRequest {
        query: "query".into(),
        documents: vec!["a".into()],
        options: PoolingOptions { truncate_to: Some(8), ..Default::default() },
        ..Default::default()
    };
    let refusal = service.rerank(&Caller::default(), request).await.err().unwrap();
    assert!(refusal.to_string().starts_with("query: leaves a document no room"), "{refusal}");
}
