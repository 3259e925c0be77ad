//! Each field of a request arrives, and each part of a reply comes back.

use serde_json::json;

use super::*;
use crate::grpc::proto::generate_request::Format;
use crate::grpc::replies::chunk;
use crate::grpc::requests::prompt_and_options;
use crate::request::{self as ours, SamplingOptions};

fn sampled(sampling: Sampling) -> GenerateRequest {
    GenerateRequest { sampling: Some(sampling), ..prompt("xy") }
}

#[tokio::test]
async fn choices_are_numbered_and_count_the_prompt_once() {
    let (_server, client) = serve(&ScriptedEngine::saying("ab")).await;
    let request = sampled(Sampling { n: Some(3), ..Sampling::default() });
    let whole = client.inference().generate(request.clone()).await.unwrap().into_inner();
    let choices: Vec<_> = whole.choices.iter().map(|it| (it.index, &*it.text)).collect();
    assert_eq!((&*whole.text, choices), ("ab", vec![(0, "ab"), (1, "ab"), (2, "ab")]));
    let usage = whole.usage.unwrap();
    assert_eq!((usage.prompt_tokens, usage.completion_tokens), (3, 9));

    let chunks = client.inference().generate_stream(request).await.unwrap().into_inner();
    let chunks: Vec<_> = chunks.try_collect().await.unwrap();
    for index in 0..3 {
        let own = chunks.iter().filter(|it| it.index == index);
        let said: String = own.flat_map(|it| [&*it.text, &it.finish_reason]).collect();
        assert_eq!(said, "abstop");
    }
}

#[tokio::test]
async fn an_echo_scores_all_of_the_prompt_but_its_first_token() {
    let (_server, client) = serve(&ScriptedEngine::saying("ab")).await;
    let request = sampled(Sampling { n_probs: Some(1), ..Sampling::default() });
    let request = GenerateRequest { echo: true, max_tokens: Some(0), ..request };
    let reply = client.inference().generate(request).await.unwrap().into_inner();
    let echo = reply.echo.unwrap();
    assert_eq!((&*reply.text, echo.token_ids), ("", [vec![BOS], ids("xy")].concat()));
    let scored: Vec<_> = echo.logprobs.into_iter().map(|it| it.chosen.unwrap().token_id).collect();
    assert_eq!(scored, ids("xy"));
}

#[tokio::test]
async fn an_ending_has_its_stop_string_and_timings() {
    let (_server, client) = serve(&ScriptedEngine::saying("abc")).await;
    let by_string = GenerateRequest { stop: vec!["c".into()], ..prompt("a") };
    let by_id = GenerateRequest { stop_token_ids: ids("b"), ..prompt("a") };
    for (request, text, stop) in [(by_string, "ab", Some("c")), (by_id, "a", None)] {
        let reply = client.inference().generate(request).await.unwrap().into_inner();
        assert_eq!((&*reply.text, reply.stop_string.as_deref()), (text, stop));
        assert!(reply.timings.is_some());
    }
}

#[tokio::test]
async fn a_template_is_applied_as_for_a_reply() {
    let engine = ScriptedEngine::saying("");
    let (_server, client) = serve(&engine).await;
    let mut inference = client.inference();
    let text = inference.apply_template(chat("user")).await.unwrap().into_inner().prompt;
    let tokens =
        inference.tokenize(TokenizeRequest { text, add_special_tokens: false, model: None }).await;
    inference.generate(chat("user")).await.unwrap();
    assert_eq!(tokens.unwrap().into_inner().token_ids, engine.latest().await.request.prompt);
    let raw = inference.apply_template(prompt("a")).await;
    assert_eq!(raw.unwrap_err().code(), Code::InvalidArgument);
}

#[test]
fn lists_of_tokens_mean_the_same_as_on_http() {
    let [id, text] = [piece::Kind::TokenId(5), piece::Kind::Text("a".into())]
        .map(|kind| Piece { kind: Some(kind) });
    let sampling = Sampling {
        logit_bias: vec![LogitBias { token: Some(id.clone()), bias: f32::NEG_INFINITY }],
        dry_sequence_breakers: Some(Pieces { values: vec![text, id] }),
        ..Sampling::default()
    };
    let json = json!({"logit_bias": [[5, false]], "dry_sequence_breakers": ["a", 5]});
    assert_eq!(SamplingOptions::try_from(sampling), Ok(serde_json::from_value(json).unwrap()));
    assert_eq!(Sampling::default().try_into(), Ok(SamplingOptions::default()));
}

#[test]
fn a_chat_keeps_its_tools_calls_and_variables() {
    let call = ToolCall { id: "1".into(), name: "f".into(), arguments: "{}".into(), index: 0 };
    let mut request = GenerateRequest {
        tools: vec![Tool { parameters: Some(r#"{"z":1,"a":2}"#.into()), ..Tool::default() }],
        tool_name: Some("f".into()),
        parallel_tool_calls: Some(false),
        chat_template_kwargs: Some(r#"{"enable_thinking": false}"#.into()),
        chat_ending: ChatEnding::LastWords.into(),
        ..chat("assistant")
    };
    request.messages[0].tool_calls.push(call.clone());
    let Ok((ours::Prompt::Chat(mut chat), _)) = prompt_and_options(request) else { panic!() };
    assert_eq!(chat.tools[0].parameters.as_ref().unwrap().to_string(), r#"{"z":1,"a":2}"#);
    assert_eq!((chat.tool_choice, chat.single_call), (ours::ToolChoice::Named("f".into()), true));
    assert_eq!(chat.template_variables["enable_thinking"], false);
    assert_eq!(chat.ending, ours::ChatEnding::LastWords);

    let calls = vec![ours::CallDelta { index: 0, call: chat.messages[0].tool_calls.remove(0) }];
    let output = ours::Output { calls, reasoning: "hm".into(), ..ours::Output::default() };
    let sent = chunk(0, ours::Event::Output(output, ours::Usage::default())).unwrap();
    assert_eq!((sent.tool_calls, &*sent.reasoning), (vec![call], "hm"));
}

#[tokio::test]
async fn a_refusal_names_the_field_that_was_sent() {
    let (_server, client) = serve(&ScriptedEngine::saying("")).await;
    let format = |format| GenerateRequest { format: Some(format), ..prompt("a") };
    let variables =
        |json: &str| GenerateRequest { chat_template_kwargs: Some(json.into()), ..chat("user") };
    let cases = [
        (format(Format::JsonSchema("{".into())), "json_schema: is not JSON"),
        (format(Format::JsonSchema(" ".repeat(5 << 19))), "json_schema: the limit"),
        (format(Format::Regex("(".into())), "regex: "),
        (variables("[]"), "chat_template_kwargs: must be an object"),
        (GenerateRequest { chat_ending: 9, ..chat("user") }, "chat_ending: has no value 9"),
        (GenerateRequest { tools: vec![Tool::default()], ..prompt("a") }, "tools: needs messages"),
        (
            sampled(Sampling { logit_bias: vec![LogitBias::default()], ..Sampling::default() }),
            "logit_bias: ",
        ),
    ];
    for (request, start) in cases {
        let status = client.inference().generate(request).await.unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument);
        assert!(status.message().starts_with(start), "{status}");
    }
}
