use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::call_syntaxes::*;
use crate::request::{Chat, Output, ToolChoice};

fn read(fixture: &SyntaxFixture, chat: &Chat, reply: &str) -> Output {
    let model = fixture.model();
    parse(&model, &shape(&model, chat, false), &tokens(&model, reply), || true)
}

#[test]
fn every_syntax_gives_the_same_call() {
    for fixture in &ALL {
        let output = read(fixture, &offering(ToolChoice::Auto), fixture.call);
        assert_eq!(
            calls(&output),
            [("weather", json!({"city": "Oslo", "days": 2}))],
            "{}",
            fixture.name
        );
        assert_eq!(output.text, "", "{}", fixture.name);
    }
}

#[test]
fn parallel_calls_have_their_own_index_and_id() {
    let reply =
        format!("Looking.\n{}\n<tool_call>{{\"name\": \"now\"}}</tool_call>\n", HERMES.call);
    let output = read(&HERMES, &offering(ToolChoice::Auto), &reply);
    assert_eq!(output.text, "Looking.");
    assert_eq!(calls(&output)[1], ("now", json!({})));
    assert_eq!([output.calls[0].index, output.calls[1].index], [0, 1]);
    assert_ne!(output.calls[0].call.id, output.calls[1].call.id);
}

#[test]
fn what_is_no_call_stays_text() {
    let unknown = HERMES.call.replace("weather", "launch");
    for reply in [&*unknown, "use <tool_call> for that", "a <tool_ca", "<tool_call>{\"x\": 1}"] {
        let output = read(&HERMES, &offering(ToolChoice::Auto), reply);
        assert_eq!((&*output.text, output.calls.len()), (reply, 0));
    }
    for chat in [question(), offering(ToolChoice::None)] {
        assert_eq!(read(&HERMES, &chat, HERMES.call).text, HERMES.call);
    }
}

#[test]
fn a_string_may_quote_a_marker() {
    let output =
        read(&HERMES, &offering(ToolChoice::Auto), &HERMES.call.replace("Oslo", "</tool_call>}"));
    assert_eq!(calls(&output)[0].1["city"], "</tool_call>}");
}

#[test]
fn the_schema_decides_whether_unquoted_text_is_a_string() {
    let reply = QWEN_XML.call.replace("Oslo", "7\n\"x\"");
    let output = read(&QWEN_XML, &offering(ToolChoice::Auto), &reply);
    assert_eq!(calls(&output)[0].1, json!({"city": "7\n\"x\"", "days": 2}));
}

#[test]
fn python_literals_become_json() {
    let reply = LFM2.call.replace(r#""Oslo""#, r#"['it\'s "x"', (True, None), {'a': -1.5,},]"#);
    let output = read(&LFM2, &offering(ToolChoice::Auto), &reply);
    assert_eq!(calls(&output)[0].1["city"], json!(["it's \"x\"", [true, null], {"a": -1.5}]));
}

#[test]
fn the_prompt_decides_whether_a_reply_starts_as_reasoning() {
    let cases = [
        ("<think>\n", "hm</think>Yes", "hm", "Yes"),
        ("<think>\n", "hm, <think> and", "hm, <think> and", ""),
        ("", "\n<think>\nhm\n</think>\n\nYes", "hm", "Yes"),
        ("", "Write <think>hm</think>", "", "Write <think>hm</think>"),
        ("<think>\n\n</think>\n\n", "<think>", "", "<think>"),
    ];
    for (opening, reply, reasoning, text) in cases {
        let mut chat = question();
        chat.template_variables.insert("opening".into(), opening.into());
        let output = read(&HERMES, &chat, reply);
        assert_eq!((&*output.reasoning, &*output.text), (reasoning, text), "{reply}");
    }
}

#[test]
fn harmony_has_a_channel_for_reasoning() {
    let reply =
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes";
    let output = read(&HARMONY, &question(), reply);
    assert_eq!((&*output.reasoning, &*output.text), ("hm", "Yes"));
}

#[test]
fn how_a_reply_is_split_changes_nothing() {
    let mut rng = StdRng::seed_from_u64(1);
    let scraps =
        ["<think>", "</think>", "\n", " ", "é🦊", "{", "}", "\"", "\\", "<", "[", ")", "ok"];
    for fixture in &ALL {
        let model = fixture.model();
        let shape = shape(&model, &offering(ToolChoice::Auto), false);
        let call = tokens(&model, fixture.call);
        let mut called = 0;
        for _ in 0..100 {
            let mut reply = Vec::new();
            for _ in 0..rng.random_range(1..6) {
                match rng.random_range(0..4) {
                    0 => reply.extend(&call),
                    1 => reply.extend(&call[..rng.random_range(0..call.len())]),
                    2 => reply.extend(&call[rng.random_range(0..call.len())..]),
                    _ => reply.extend(tokens(&model, scraps.choose(&mut rng).unwrap())),
                }
            }
            let [whole, some, all] = [0.0, 0.2, 1.0].map(|odds| {
                let mut output = parse(&model, &shape, &reply, || rng.random_bool(odds));
                output.calls.iter_mut().for_each(|it| it.call.id.clear());
                output
            });
            assert_eq!([&some, &all], [&whole; 2], "{}", fixture.name);
            called += whole.calls.len();
        }
        assert!(called > 20, "{}: {called}", fixture.name);
    }
}

#[test]
fn slips_in_arguments_that_have_one_meaning_are_repaired() {
    for fixture in ALL.iter().filter(|fixture| fixture.call.contains(r#"{"city""#)) {
        let reply =
            fixture.call.replace(r#""Oslo""#, "'a \"}\nb'").replace(": 2}", ": [True, None,], }");
        let output = read(fixture, &offering(ToolChoice::Auto), &reply);
        let expected = json!({"city": "a \"}\nb", "days": [true, null]});
        assert_eq!(calls(&output), [("weather", expected)], "{}", fixture.name);
    }
}

#[test]
fn valid_arguments_keep_their_spelling() {
    let arguments = "{ \"a\" :[1E5 ,\n -2.0e-1, true],\"b\": \"'\\u00e9\\/\\\\\" }";
    let reply = format!(r#"<tool_call>{{"name": "now", "arguments": {arguments}}}</tool_call>"#);
    assert_eq!(
        read(&HERMES, &offering(ToolChoice::Auto), &reply).calls[0].call.arguments,
        arguments
    );
}
