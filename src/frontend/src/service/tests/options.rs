use serde_json::{Value, json};

use super::*;
use crate::request::{ChatEnding, Piece, Tool, ToolChoice};

const CALL: &str = r#"<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>"#;

fn sampling(fields: Value) -> ReplyOptions {
    ReplyOptions { sampling: serde_json::from_value(fields).unwrap(), ..ReplyOptions::default() }
}

fn offering(names: &[&str]) -> Chat {
    let tool = |&name: &&str| Tool {
        name: name.into(),
        description: None,
        parameters: None,
        strict: false,
        grammar: None,
    };
    Chat { tools: names.iter().map(tool).collect(), ..vec![Message::new(Role::User, "a")].into() }
}

/// A service whose template shows the tools briefly, to fit the scripted engine's context.
fn calling(reply: &str) -> Service {
    let template = (
        "chat_template.jinja",
        "{# <tool_call> #}{{ tools[0].function.name if tools }}{{ messages[0].content }}>",
    );
    ScriptedEngine::saying(reply).service_with(&[template], Settings::default())
}

#[tokio::test]
async fn a_finished_call_is_the_reason_unless_the_limit_cuts_the_reply() {
    let cases = [
        (None, FinishReason::ToolCalls, r#"{"x": 1}"#),
        (Some(42), FinishReason::Length, r#"{"x""#),
    ];
    for (max_tokens, reason, arguments) in cases {
        let options = ReplyOptions { max_tokens, ..ReplyOptions::default() };
        let done = complete(&calling(CALL), Prompt::Chat(offering(&["f"])), options).await;
        assert_eq!(
            (done.ending.reason, &*done.output.calls[0].call.arguments),
            (reason, arguments)
        );
    }
}

#[tokio::test]
async fn a_single_call_ends_the_reply() {
    let chat = Prompt::Chat(Chat { single_call: true, ..offering(&["f"]) });
    let done = complete(&calling(&CALL.repeat(2)), chat, ReplyOptions::default()).await;
    assert_eq!((done.output.calls.len(), done.ending.reason), (1, FinishReason::ToolCalls));
    assert!(done.ending.usage.completion_tokens < CALL.len());
}

#[tokio::test]
async fn text_held_for_a_stop_string_still_passes_through_the_parsers() {
    let done = complete(&calling("<think>ok EN"), chat("a"), stopping_at("END!")).await;
    assert_eq!((&*done.output.reasoning, &*done.output.text), ("ok EN", ""));
}

#[tokio::test]
async fn bad_tools_are_refused_by_name() {
    let mut of_a_list = offering(&["f"]);
    of_a_list.tools[0].parameters = Some(json!({"type": "array"}));
    let cases = [
        (offering(&["f", "f"]), "tools[1]: another tool is named f"),
        (offering(&["f\"x"]), "tools[0]: its name must be"),
        (offering(&["f"; 1025]), "tools: 1025 tools, but the limit is 1024"),
        (of_a_list, "tools[0]: its parameters must be"),
        (Chat { tool_choice: ToolChoice::Required, ..offering(&[]) }, "tool_choice: a call is"),
        (
            Chat { tool_choice: ToolChoice::Named("g".into()), ..offering(&["f"]) },
            "tool_choice: names",
        ),
    ];
    for (chat, start) in cases {
        let refusal = refusal(&calling(""), Prompt::Chat(chat)).await;
        assert!(refusal.starts_with(start), "{refusal}");
    }
}

#[tokio::test]
async fn a_format_cannot_bind_a_message_that_has_begun() {
    let chat = Prompt::Chat(Chat { ending: ChatEnding::LastWords, ..offering(&[]) });
    let options = ReplyOptions { format: Some(Format::JsonObject), ..ReplyOptions::default() };
    let refusal = ScriptedEngine::saying("")
        .service()
        .generate(&Caller::default(), chat, &options)
        .await
        .err()
        .unwrap();
    assert!(refusal.to_string().starts_with("format: cannot be combined"));
}

#[test]
fn a_bad_format_flag_stops_the_start() {
    let settings = Settings { format: Some(Format::Regex("(".into())), ..Settings::default() };
    let error = Service::new(model(&[]), ScriptedEngine::saying(""), settings).err().unwrap();
    assert!(format!("{error:#}").contains("unclosed group"));
}

#[tokio::test]
async fn no_stop_string_ends_a_reply_before_min_tokens() {
    let options = ReplyOptions { stop: vec![",".into()], ..sampling(json!({"min_tokens": 3})) };
    let done = complete(&ScriptedEngine::saying("a,b,c").service(), text("a"), options).await;
    assert_eq!(done.output.text, "a,b");
}

#[tokio::test]
async fn a_mixed_prompt_gets_bos_only_if_it_starts_with_text() {
    let (engine, a, five) = (ScriptedEngine::saying(""), Piece::Text("a".into()), Piece::Token(5));
    for (pieces, expected) in [([&a, &five], vec![BOS, 97, 5]), ([&five, &a], vec![5, 97])] {
        complete(
            &engine.service(),
            Prompt::Mixed(pieces.map(Piece::clone).into()),
            sampling(json!({})),
        )
        .await;
        assert_eq!(engine.latest().await.request.prompt, expected);
    }
}

#[tokio::test]
async fn biases_and_breakers_may_be_strings_or_ids() {
    let engine = ScriptedEngine::saying("");
    let fields = json!({"logit_bias": [["ab", 1], [98, 2]], "dry_multiplier": 1, "dry_sequence_breakers": ["ab", 7]});
    complete(&engine.service(), text("a"), sampling(fields)).await;
    let logits_processors = engine.latest().await.request.logits_processors;
    assert_eq!(*logits_processors.biases, [(97, 1.0), (98, 3.0)]);
    let breakers = logits_processors.breakers.unwrap();
    assert_eq!(
        [ids("cab"), vec![7], ids("cb"), ids("abc")].map(|it| breakers.end(&it)),
        [true, true, false, false]
    );
}
