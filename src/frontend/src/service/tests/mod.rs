mod branch_points;
mod breakdown;
mod narrowing;
mod options;
mod special_stops;

use futures_util::StreamExt;

use super::scripted::ScriptedEngine;
use super::*;
use crate::request::{
    Completion, Event, FinishReason, Format, Message, Request, Role, SamplingOptions, TokenEvent,
};
use crate::telemetry::tests::Scraper;
use crate::text::fixtures::{BOS, EOS, byte_level, ids, model, sentencepiece};

fn text(prompt: &str) -> Prompt {
    Prompt::Text(prompt.into())
}

fn chat(content: &str) -> Prompt {
    Prompt::Chat(vec![Message::new(Role::User, content)].into())
}

fn stopping_at(stop: &str) -> ReplyOptions {
    ReplyOptions { stop: vec![stop.into()], ..ReplyOptions::default() }
}

async fn complete(service: &Service, prompt: Prompt, options: ReplyOptions) -> Completion {
    service.generate(&Caller::default(), prompt, &options).await.unwrap().complete().await.unwrap()
}

async fn start(service: &Service) -> Reply {
    service.generate(&Caller::default(), text("a"), &ReplyOptions::default()).await.unwrap()
}

async fn refusal(service: &Service, prompt: Prompt) -> String {
    service
        .generate(&Caller::default(), prompt, &ReplyOptions::default())
        .await
        .err()
        .unwrap()
        .to_string()
}

#[tokio::test]
async fn chats_and_raw_prompts_get_one_bos_and_id_prompts_none() {
    let engine = ScriptedEngine::saying("");
    let cases = [
        (chat("a"), [vec![BOS], ids("[user]a[assistant]")].concat()),
        (text("a"), vec![BOS, 97]),
        (Prompt::Tokens(vec![97]), vec![97]),
    ];
    for (prompt, expected) in cases {
        complete(&engine.service(), prompt, ReplyOptions::default()).await;
        assert_eq!(engine.latest().await.request.prompt, expected);
    }
}

#[tokio::test]
async fn without_a_usable_template_only_chat_is_refused() {
    let missing = (("tokenizer_config.json", r#"{"eos_token": "</s>"}"#), "no chat template");
    let broken = (("chat_template.jinja", "{% if %}"), "does not compile");
    for (file, reason) in [missing, broken] {
        let service = ScriptedEngine::saying("ok").service_with(&[file], Settings::default());
        assert!(refusal(&service, chat("a")).await.contains(reason));
        assert_eq!(complete(&service, text("a"), ReplyOptions::default()).await.output.text, "ok");
    }
}

#[tokio::test]
async fn a_stop_token_is_counted_but_never_shown() {
    let files = [("generation_config.json", r#"{"eos_token_id": [40]}"#)];
    let service = ScriptedEngine::saying("a(b").service_with(&files, Settings::default());
    let stopped = complete(&service, text("a"), ReplyOptions::default()).await;
    assert_eq!((&*stopped.output.text, stopped.ending.usage.completion_tokens), ("a", 2));

    let options = ReplyOptions { ignore_eos: true, max_tokens: Some(4), ..ReplyOptions::default() };
    let ignored = complete(&service, text("a"), options).await;
    assert_eq!((&*ignored.output.text, ignored.ending.reason), ("ab", FinishReason::Length));
    assert_eq!(ignored.output.token_ids, [97, 40, 98, EOS]);
}

#[tokio::test]
async fn a_stop_string_ends_the_reply_and_frees_the_engine() {
    let engine = ScriptedEngine::stalling_after("ok END! more");
    let done = complete(&engine.service(), text("a"), stopping_at("END!")).await;
    assert_eq!((&*done.output.text, done.ending.reason), ("ok ", FinishReason::Stop));
    assert_eq!(done.ending.usage.completion_tokens, 7);
    assert!(engine.latest().await.events.is_closed());
}

#[tokio::test]
async fn held_text_is_flushed_at_eos_and_at_the_limit() {
    let service = ScriptedEngine::saying("ok EN語").service();
    for (max_tokens, expected) in [(5, "ok EN"), (6, "ok EN\u{fffd}"), (99, "ok EN語")] {
        let options = ReplyOptions { max_tokens: Some(max_tokens), ..stopping_at("EN語!") };
        assert_eq!(complete(&service, text("a"), options).await.output.text, expected);
    }
}

#[tokio::test]
async fn a_leading_space_continues_a_raw_prompt_but_not_a_chat() {
    let files = [("tokenizer.json", &*sentencepiece().to_string())];
    let hi = model(&files).tokenizer.id_of("▁hi").unwrap();
    let service = ScriptedEngine::sampling(vec![hi, EOS]).service_with(&files, Settings::default());
    for (prompt, expected) in [(text("a"), " hi"), (text(""), "hi"), (chat("a"), "hi")] {
        assert_eq!(complete(&service, prompt, ReplyOptions::default()).await.output.text, expected);
    }
}

#[tokio::test]
async fn the_context_and_the_servers_cap_always_hold() {
    let engine = ScriptedEngine::saying(&"x".repeat(200));
    let service = engine.service_with(&[], Settings { max_tokens: Some(9), ..Settings::default() });
    for (prompt_tokens, max_tokens, expected) in
        [(1, None, 9), (1, Some(50), 9), (1, Some(0), 0), (127, Some(usize::MAX), 1)]
    {
        let options = ReplyOptions { max_tokens, ..ReplyOptions::default() };
        let done = complete(&service, Prompt::Tokens(vec![1; prompt_tokens]), options).await;
        assert_eq!(
            (done.ending.usage.completion_tokens, done.ending.reason),
            (expected, FinishReason::Length)
        );
    }
}

#[tokio::test]
async fn a_value_comes_from_the_request_the_flag_then_the_model() {
    let engine = ScriptedEngine::saying("");
    let config =
        r#"{"do_sample": false, "temperature": 0.6, "top_k": -1, "top_p": 0.3, "min_p": 0.3}"#;
    let sampling = SamplingOptions { top_p: Some(0.2), min_p: Some(0.2), ..Default::default() };
    let settings = Settings { sampling, ..Settings::default() };
    let service = engine.service_with(&[("generation_config.json", config)], settings);

    let sampling = SamplingOptions { min_p: Some(0.1), ..Default::default() };
    complete(&service, text("a"), ReplyOptions { sampling, ..ReplyOptions::default() }).await;
    let settled = engine.latest().await.request.sampling;
    assert_eq!((settled.filters.min_p, settled.filters.top_p), (0.1, 0.2));
    assert_eq!((settled.temperature, settled.filters.top_k), (0.0, None));
}

#[tokio::test]
async fn bad_prompts_name_the_field_the_size_and_the_limit() {
    let service = ScriptedEngine::saying("").service();
    let cases = [
        (Prompt::Tokens(vec![]), "prompt: must not be empty"),
        (Prompt::Chat(Chat::default()), "messages: must not be empty"),
        (Prompt::Tokens(vec![300]), "prompt: token id 300 is outside the vocabulary of 300"),
        (
            Prompt::Tokens(vec![1; 128]),
            "too long: 128 tokens, but prompt and reply must fit in 128",
        ),
        (chat(&"x".repeat(200)), "messages: prompt is too long: 218 tokens"),
        (chat(&"x".repeat(2_000_000)), "messages: prompt is too long: 2000000 bytes"),
        (text(&"x ".repeat(1_000_000)), "prompt: prompt is too long: at least "),
    ];
    for (prompt, expected) in cases {
        let message = refusal(&service, prompt).await;
        assert!(message.contains(expected), "{message}");
    }
}

#[tokio::test]
async fn a_stuck_engine_fails_open_replies_and_refuses_new_ones() {
    let engine = ScriptedEngine::stalling_after("a");
    let service = engine.service();
    let open = start(&service).await;
    let stuck = Failure::Unavailable("stuck".into());
    *engine.illness.lock().unwrap() = Some(stuck.clone());
    assert_eq!(open.complete().await, Err(stuck));
    assert_eq!(refusal(&service, text("a")).await, "stuck");
}

#[tokio::test]
async fn every_ending_is_counted_exactly_once() {
    let scraper = Scraper::new();
    let _attached = scraper.attach();
    let engine = ScriptedEngine::stalling_after("ab");
    let service = engine.service();

    complete(&service, text("a"), stopping_at("b")).await;

    let mut abandoned = start(&service).await;
    assert!(matches!(abandoned.next().await, Some(Event::Output(..))));
    drop(abandoned);
    assert!(engine.latest().await.events.is_closed());

    let broken = start(&service).await;
    engine.latest().await.events.send(TokenEvent::Failed(Failure::Internal("NaN".into()))).unwrap();
    assert!(broken.complete().await.is_err());

    refusal(&service, Prompt::Tokens(vec![])).await;
    *engine.refusal.lock().unwrap() = Some(Failure::QueueFull { limit: 1 });
    refusal(&service, text("a")).await;

    for outcome in ["completed", "cancelled", "failed", "invalid", "rejected"] {
        assert_eq!(scraper.sum(&format!(r#"outcome="{outcome}""#)), 1.0, "{outcome}");
    }
    assert_eq!(scraper.sum("slabserve_prompt_tokens_total"), 6.0);
    // The token that the abandoned reply left unread counts too.
    assert_eq!(scraper.sum("slabserve_generated_tokens_total"), 6.0);
    assert_eq!(scraper.sum("slabserve_time_to_first_token_seconds_count"), 3.0);
    assert_eq!(scraper.sum("slabserve_inter_token_seconds_count"), 2.0);
    assert_eq!(scraper.sum("slabserve_request_duration_seconds_count"), 3.0);
}

#[tokio::test]
async fn the_cache_scope_is_the_hash_of_the_salt_or_zeros() {
    let engine = ScriptedEngine::saying("");
    let scope = async |salt: Option<&str>| {
        let options = ReplyOptions { cache_salt: salt.map(Into::into), ..ReplyOptions::default() };
        engine.service().generate(&Caller::default(), text("a"), &options).await?;
        Ok::<_, Failure>(engine.latest().await.request.cache_scope)
    };
    assert_eq!(scope(None).await, Ok([0; 32]));
    assert_eq!(scope(Some("abc")).await.unwrap()[..4], [0xba, 0x78, 0x16, 0xbf]);
    assert_ne!(scope(Some("")).await.unwrap(), [0; 32]);
    assert!(scope(Some(&"x".repeat(1024))).await.is_ok());
    let refused = scope(Some(&"x".repeat(1025))).await.unwrap_err();
    assert_eq!(refused.to_string(), "cache_salt: 1025 bytes, but the limit is 1024");
}

#[tokio::test]
async fn every_prompt_of_a_refused_list_is_counted_as_refused() {
    let scraper = Scraper::new();
    let _attached = scraper.attach();
    let engine = ScriptedEngine::saying("");
    let (service, options) = (engine.service(), ReplyOptions::default());
    let one_bad = vec![text("a"), Prompt::Tokens(vec![]), text("b")];
    assert!(service.generate_all(&Caller::default(), one_bad, &options).await.is_err());

    *engine.max_open.lock().unwrap() = Some(0);
    let refused = service.generate_all(&Caller::default(), vec![text("a"); 2], &options).await;
    assert_eq!(refused.err(), Some(Failure::QueueFull { limit: 0 }));

    for (outcome, count) in [("invalid", 3.0), ("rejected", 2.0), ("cancelled", 0.0)] {
        assert_eq!(scraper.sum(&format!(r#"outcome="{outcome}""#)), count, "{outcome}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_stops_while_no_token_is_ready_is_ended_and_charged_for_later_ones() {
    let scraper = Scraper::new();
    let _attached = scraper.attach();
    let engine = ScriptedEngine::stalling_after("");
    let service = engine.service().watching_readers(Duration::from_secs(5));
    let mut reply = start(&service).await;
    assert!(futures_util::poll!(reply.next()).is_pending());
    let events = engine.latest().await.events;
    let token = crate::request::Token { id: 97, logprobs: None };
    (0..300).for_each(|_| events.send(TokenEvent::Token(token.clone())).unwrap());
    events.closed().await;
    assert_eq!(scraper.sum("slabserve_generated_tokens_total"), 300.0);
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_goes_unread_is_ended_but_one_that_is_awaited_is_not() {
    let engine = ScriptedEngine::stalling_after("a");
    let service = engine.service().watching_readers(Duration::from_secs(5));
    let mut reply = start(&service).await;
    assert!(matches!(reply.next().await, Some(Event::Output(..))));
    assert!(tokio::time::timeout(Duration::from_secs(60), reply.next()).await.is_err());
    drop(reply);
    assert!(engine.latest().await.events.is_closed());

    let mut reply = start(&service).await;
    reply.next().await;
    engine.latest().await.events.closed().await;
    let failure = reply.complete().await.unwrap_err();
    assert!(failure.to_string().contains("--client-seconds"));
}

#[tokio::test]
async fn a_model_that_does_not_generate_refuses_prompts_and_serves_the_rest() {
    let engine = ScriptedEngine::saying("a");
    *engine.tasks.lock().unwrap() = Some(&[]);
    let files = [("generation_config.json", r#"{"do_sample": true, "top_p": 7}"#)];
    let service = engine.service_with(&files, Settings::default());
    assert_eq!(refusal(&service, text("a")).await, "model: this model does not generate text");
    assert_eq!(service.tokenize(&Caller::default(), "ab".into(), false).await.unwrap(), ids("ab"));
    service.health().unwrap();
}
