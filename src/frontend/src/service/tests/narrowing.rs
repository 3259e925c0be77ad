use serde_json::json;

use super::*;
use crate::request::{Chat, Tool, ToolChoice};
use crate::text::SpecialTokens;

const THINKING: &str =
    "{# <think> #}{{ messages[0].content }}{{ '<think>' if messages[0].content == 'open' }}";

/// The reply of a model that wants to say `wish`, and says the only allowed token where it may not.
async fn steered(
    service: &Service,
    engine: &ScriptedEngine,
    prompt: Prompt,
    options: ReplyOptions,
    wish: &str,
) -> String {
    complete(service, prompt, options).await;
    let mut state = engine.latest().await.request.logits_processors.grammar.unwrap().start();
    let tokenizer = &service.text().tokenizer;
    let mut reply = Vec::new();
    for wished in tokenizer.encode(wish, SpecialTokens::AsWritten, usize::MAX).unwrap() {
        loop {
            let mask = state.allowed();
            let has =
                |&id: &u32| mask.get(id as usize / 32).is_some_and(|it| it >> (id % 32) & 1 == 1);
            let token = match Vec::from_iter((0..300).filter(has))[..] {
                _ if has(&wished) => wished,
                [only] => only,
                _ => break,
            };
            if token != EOS {
                state.advance(token).unwrap();
            }
            reply.extend(tokenizer.vocabulary().bytes(token));
            if token == wished {
                break;
            }
        }
    }
    String::from_utf8(reply).unwrap()
}

fn budget(tokens: usize) -> ReplyOptions {
    ReplyOptions { reasoning_budget: Some(tokens), ..ReplyOptions::default() }
}

#[tokio::test]
async fn reasoning_is_closed_when_its_budget_is_spent() {
    let engine = ScriptedEngine::saying("");
    let service = engine.service_with(&[("chat_template.jinja", THINKING)], Settings::default());
    let cases = [
        ("a", 2, "<think>abcd", "<think>ab</think>cd"),
        ("a", 0, "<think>ab", "<think></think>ab"),
        ("open", 2, "abcd", "ab</think>cd"),
        ("open", 2, "a€b", "a€</think>b"),
        ("open", 9, "a</think>long enough", "a</think>long enough"),
        ("a", 1, "no <think>abc", "no <think>abc"),
    ];
    for (words, tokens, wish, reply) in cases {
        assert_eq!(steered(&service, &engine, chat(words), budget(tokens), wish).await, reply);
    }
    let options = ReplyOptions { format: Some(Format::Regex("[0-9]".into())), ..budget(1) };
    assert_eq!(steered(&service, &engine, chat("open"), options, "ab7").await, "a</think>\n\n7");
}

#[tokio::test]
async fn harmony_may_choose_its_next_channel_but_not_reason_on() {
    let mut tokenizer = byte_level();
    for (id, text) in (EOS + 1..).zip(["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]) {
        let mut token = tokenizer["added_tokens"][0].clone();
        (token["id"], token["content"]) = (id.into(), text.into());
        tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    }
    let files = [
        ("tokenizer.json", &*tokenizer.to_string()),
        ("chat_template.jinja", "{# <|channel|><|message|> #}{{ messages[0].content }}"),
    ];
    let engine = ScriptedEngine::saying("");
    let service = engine.service_with(&files, Settings::default());
    let (open, start) = ("<|channel|>analysis<|message|>", "<|start|>assistant");
    let reply =
        steered(&service, &engine, chat("a"), budget(1), &format!("{open}1{start}{open}2")).await;
    assert_eq!(
        reply,
        format!("{open}1<|end|>{start}{open}<|end|>{start}<|channel|>final<|message|>2")
    );
}

#[tokio::test]
async fn a_budget_that_cannot_be_passed_costs_no_mask() {
    let engine = ScriptedEngine::saying("");
    complete(&engine.service(), chat("a"), ReplyOptions { max_tokens: Some(4), ..budget(4) }).await;
    assert!(engine.latest().await.request.logits_processors.grammar.is_none());
}

#[tokio::test]
async fn the_models_suppressed_tokens_and_bad_words_are_never_sampled() {
    let config = json!({"suppress_tokens": [1, 9999], "bad_words_ids": [[2], [EOS], ids("ab")]});
    let engine = ScriptedEngine::saying("");
    let service = engine
        .service_with(&[("generation_config.json", &config.to_string())], Settings::default());
    assert_eq!(
        steered(&service, &engine, text("a"), ReplyOptions::default(), "bcbabc").await,
        "cbac"
    );
    let biases = engine.latest().await.request.logits_processors.biases;
    assert_eq!(*biases, [1, 2].map(|id| (id, f32::NEG_INFINITY)));
}

#[tokio::test]
async fn a_token_that_may_not_begin_a_reply_may_come_later() {
    let config = json!({"begin_suppress_tokens": ids("a")}).to_string();
    let engine = ScriptedEngine::saying("");
    let service = engine.service_with(&[("generation_config.json", &config)], Settings::default());
    assert_eq!(steered(&service, &engine, text("a"), ReplyOptions::default(), "aaba").await, "ba");
}

#[tokio::test]
async fn a_constrained_reply_may_end_in_its_reasoning_only_after_a_valid_call() {
    let template =
        "{# <tool_call> #}{{ tools[0].function.name if tools }}{{ messages[0].content }}<think>";
    let parameters = Some(json!({"properties": {"x": {"type": "integer"}}}));
    let tools = vec![Tool { name: "f".into(), parameters, strict: true, ..Tool::default() }];
    let ways = [
        (ToolChoice::Auto, None),
        (ToolChoice::Required, None),
        (ToolChoice::Auto, Some(Format::JsonObject)),
    ];
    for (tool_choice, format) in ways {
        for (value, is_valid) in [("1", true), ("1.5", false)] {
            let reply =
                format!(r#"Hm<tool_call>{{"name":"f","arguments":{{"x":{value}}}}}</tool_call>"#);
            let engine = ScriptedEngine::saying(&reply);
            let service =
                engine.service_with(&[("chat_template.jinja", template)], Settings::default());
            let messages = vec![Message::new(Role::User, "a")];
            let chat = Chat {
                messages,
                tools: tools.clone(),
                tool_choice: tool_choice.clone(),
                ..Chat::default()
            };
            let options = ReplyOptions { format: format.clone(), ..ReplyOptions::default() };
            let done = complete(&service, Prompt::Chat(chat.clone()), options.clone()).await;
            assert_eq!(done.ending.reason == FinishReason::ToolCalls, is_valid);
            assert_eq!(done.output.calls.len(), usize::from(is_valid));

            let wish = format!("</s>{reply}</s>");
            let written = steered(&service, &engine, Prompt::Chat(chat), options, &wish).await;
            assert_eq!(written, format!("{reply}{}", if is_valid { "</s>" } else { "" }));
        }
    }
}
