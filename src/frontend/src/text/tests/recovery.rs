//! Calls as models really write them.

use serde_json::{Value, json};

use super::call_syntaxes::*;
use super::grammars::{Bound, bind};
use crate::request::{Chat, Output, ToolChoice};
use crate::text::fixtures::EOS;

/// Also checks that the reply reads the same whole and streamed.
#[track_caller]
fn read_in(fixture: &SyntaxFixture, chat: &Chat, reply: &str, is_cut: bool) -> Output {
    let model = fixture.model();
    let (shape, ids) = (shape(&model, chat, false), tokens(&model, reply));
    let [whole, streamed] = [false, true].map(|cuts| {
        let mut output = parse_ending(&model, &shape, None, &ids, || cuts, is_cut);
        output.calls.iter_mut().for_each(|it| it.call.id.clear());
        output
    });
    assert_eq!(whole, streamed, "{reply}");
    whole
}

#[track_caller]
fn check(fixture: &SyntaxFixture, reply: &str, text: &str, arguments: &[Value]) {
    let output = read_in(fixture, &offering(ToolChoice::Auto), reply, false);
    let expected = Vec::from_iter(arguments.iter().map(|it| ("weather", it.clone())));
    assert_eq!((&*output.text, calls(&output)), (text, expected), "{}: {reply}", fixture.name);
}

fn oslo() -> Value {
    json!({"city": "Oslo", "days": 2})
}

fn syntaxes_with_openers() -> impl Iterator<Item = (&'static SyntaxFixture, Vec<&'static str>)> {
    ALL.iter().filter_map(|fixture| {
        let syntax = shape(&fixture.model(), &question(), false).syntax;
        syntax.opener().map(|_| (fixture, syntax.markers()))
    })
}

#[test]
fn a_call_in_reasoning_counts_only_if_the_model_ends_its_turn_there() {
    for (fixture, _) in syntaxes_with_openers() {
        let tags = shape(&fixture.model(), &question(), false).thinking_tags;
        let chat = offering(ToolChoice::Auto);
        let thought = format!("{}I need it.\n{}", tags.open, fixture.call);

        let meant = read_in(fixture, &chat, &thought, false);
        assert_eq!(calls(&meant), [("weather", oslo())], "{}", fixture.name);
        assert_eq!((&*meant.reasoning, &*meant.text), ("I need it.", ""));

        let drafted = read_in(fixture, &chat, &format!("{thought} or not{}No.", tags.close), false);
        assert_eq!((&*drafted.text, drafted.calls.len()), ("No.", 0), "{}", fixture.name);
        assert!(drafted.reasoning.contains("Oslo") && drafted.reasoning.ends_with("or not"));

        let cut = read_in(fixture, &chat, &thought, true);
        assert!(cut.calls.is_empty() && cut.reasoning.contains("Oslo"), "{}", fixture.name);
    }
}

#[test]
fn reasoning_that_only_mentions_the_opener_is_kept_whole() {
    let reply = format!("<think>Use <tool_call> so: <tool_call>{}", HERMES.call);
    let output = read_in(&HERMES, &offering(ToolChoice::Auto), &reply, false);
    assert_eq!((&*output.reasoning, output.calls.len()), ("Use <tool_call> so: <tool_call>", 1));
}

#[test]
fn a_call_may_lack_its_opener_or_its_closer() {
    for (fixture, markers) in syntaxes_with_openers() {
        let call = fixture.call;
        if let Some(rest) = call.strip_prefix(markers[0]).filter(|_| markers[0] != "Action:") {
            let bracket = if markers[0].ends_with('[') { "[" } else { "" };
            check(fixture, &format!("{bracket}{}", rest.trim_start()), "", &[oslo()]);
        }
        if let Some(rest) = markers.iter().find_map(|marker| call.strip_suffix(marker)) {
            check(fixture, rest, "", &[oslo()]);
        }
    }
    for fixture in [&HERMES, &QWEN_XML, &GLM] {
        let unopened = fixture.call.replace("<tool_call>", "");
        check(fixture, &format!("I will look.\n{unopened}"), "I will look.", &[oslo()]);
        let unclosed = fixture.call.replace("</tool_call>", "").replace("</function>", "");
        check(fixture, &format!("{unclosed}{}", fixture.call), "", &[oslo(), oslo()]);
    }
}

#[test]
fn what_only_resembles_a_call_stays_text() {
    let object = r#"{"name": "weather", "arguments": {"city": "Oslo"}}"#;
    let replies = [
        &format!("Write {object}"),
        &format!("{object} is how."),
        r#"{"name": "Ada", "age": 3}"#,
        "weather is fine\nnow [1] {x} <function=weather> is a tag",
        "import functools\nnow",
    ];
    for fixture in ALL.iter().filter(|it| !["harmony", "Llama 3"].contains(&it.name)) {
        replies.iter().for_each(|reply| check(fixture, reply, reply, &[]));
    }
}

#[test]
fn an_example_before_the_real_call_stays_text() {
    for arguments in [r#"{"city": "Rome"}"#, "{...}"] {
        let object = format!(r#"{{"name": "weather", "arguments": {arguments}}}"#);
        for example in [format!("Like so:\n```json\n{object}\n```"), object] {
            for fixture in [&HERMES, &QWEN_XML, &GLM] {
                check(fixture, &format!("{example}\n{}", fixture.call), &example, &[oslo()]);
            }
        }
    }
    let quoting = r#"{"name": "weather", "arguments": {"city": "<tool_call>"}}"#;
    check(&HERMES, quoting, "", &[json!({"city": "<tool_call>"})]);
}

fn strictly(fixture: &SyntaxFixture) -> Bound {
    let mut chat = offering(ToolChoice::Auto);
    chat.tools[0].strict = true;
    bind(fixture, &chat, None).unwrap()
}

#[test]
fn a_strict_tools_call_in_unclosed_reasoning_counts_only_if_it_is_valid() {
    for (fixture, _) in syntaxes_with_openers() {
        let (bound, model) = (strictly(fixture), fixture.model());
        let open = shape(&model, &question(), false).thinking_tags.open;
        let read = |call: &str| bound.parse(&tokens(&model, &format!("{open}Hm\n{call}")));
        let close = shape(&model, &question(), false).thinking_tags.close;
        let draft = format!("{open}{}{close}No.", fixture.call.replace('2', "12"));
        if model.tokenizer.special_id_of(open).is_some() {
            assert_eq!(bound.read(&draft).text, "No.");
        }
        assert_eq!(calls(&read(fixture.call)), [("weather", oslo())], "{}", fixture.name);
        let invalid = read(&fixture.call.replace('2', "12"));
        assert!(invalid.calls.is_empty() && invalid.reasoning.contains("12"), "{}", fixture.name);
    }
}

#[test]
fn a_strict_tools_call_with_no_opener_counts_only_if_it_is_valid() {
    for fixture in [&HERMES, &GLM, &LFM2, &OLMO, &GEMMA] {
        let bound = strictly(fixture);
        let (_, unopened) = fixture.call.split_once('>').unwrap();
        for (before, after) in [("", ""), ("I will look.\n", ""), ("", "Done."), ("", fixture.call)]
        {
            let valid = bound.read(&format!("{before}{unopened}{after}"));
            let count = 1 + usize::from(after == fixture.call);
            assert_eq!(
                calls(&valid),
                vec![("weather", oslo()); count],
                "{}: {after}",
                fixture.name
            );
            let invalid = bound.read(&format!("{before}{}{after}", unopened.replace('2', "12")));
            assert!(invalid.calls.len() == count - 1 && invalid.text.contains("12"), "{invalid:?}");
        }
    }
    let object =
        |days| format!(r#"{{"name":"weather","arguments":{{"days":{days},"city":"Oslo"}}}}"#);
    let bound = strictly(&HERMES);
    assert_eq!(calls(&bound.read(&object(2))), [("weather", oslo())]);
    for invalid in [object(0), format!("{}{}</tool_call>", object(2), object(0))] {
        assert_eq!(bound.read(&invalid).calls, []);
    }
}

#[test]
fn gemma_may_write_its_arguments_loosely() {
    for arguments in
        [r#"{ city : <|"|>Oslo<|"|>, days: 2, }"#, r#"{<|"|>city<|"|>:'Oslo',"days":2}"#]
    {
        check(&GEMMA, &format!("<|tool_call>call:weather{arguments}"), "", &[oslo()]);
    }
}

#[test]
fn gemma_may_leave_a_string_or_a_bracket_open() {
    for arguments in [
        r#"{days:2,city:<|"|>Oslo}"#,
        r#"{city:<|"|>Oslo<|"|>,days:2"#,
        "{city:Oslo,days:2}",
        "{days:2,city:Oslo",
    ] {
        check(&GEMMA, &format!("<|tool_call>call:weather{arguments}<tool_call|>"), "", &[oslo()]);
    }
    let kept = json!({"city": "a}]", "days": 1e1, "warm": true});
    check(
        &GEMMA,
        r#"<|tool_call>call:weather{city:<|"|>a}]<|"|>,days:1e1,warm:true}"#,
        "",
        &[kept],
    );
}

#[test]
fn a_draft_in_unclosed_reasoning_gives_way_to_the_call_after_it() {
    let thought = |draft: &str| format!("<think>Try {draft} No.\n{}", HERMES.call);
    for draft in [HERMES.call.replace("Oslo", "Rome"), HERMES.call.replace('2', "...")] {
        let output = read_in(&HERMES, &offering(ToolChoice::Auto), &thought(&draft), false);
        assert_eq!(calls(&output), [("weather", oslo())]);
        assert_eq!((output.reasoning, &*output.text), (format!("Try {draft} No."), ""));
    }
    let invalid = tokens(&HERMES.model(), &thought(&HERMES.call.replace('2', "12")));
    assert_eq!(calls(&strictly(&HERMES).parse(&invalid)), [("weather", oslo())]);
}

#[test]
fn each_family_keeps_its_labels_out_of_the_reasoning_and_the_answer() {
    let granite = "<think></think> <response></response>";
    let older = "Here is my thought process: Here is my response:";
    for (signs, opening, reply) in [
        ("<|channel>", "", "<|channel>thought\nthen\n<channel|>Yes"),
        ("<|channel>", "<|channel>thought\n", "then<channel|>Yes"),
        (granite, "", "<think>then</think><response>Yes</response>"),
        (older, "", "Here is my thought process:\nthen\n\nHere is my response:\nYes"),
    ] {
        let model = model_with(&[], &format!("{{# {signs} #}}{{{{ messages }}}}{{{{ opening }}}}"));
        let mut chat = question();
        chat.template_variables.insert("opening".into(), opening.into());
        let output = parse(&model, &shape(&model, &chat, false), &tokens(&model, reply), || true);
        assert_eq!((&*output.reasoning, &*output.text), ("then", "Yes"));
    }
}

#[test]
fn json_calls_come_in_many_wrappings() {
    let (arguments, close) = (oslo(), "\n</tool_call>");
    let object = format!(r#"{{"name": "weather", "arguments": {arguments}}}"#);
    let once = [
        format!("\n```json\n{object}\n```"),
        format!("{object}}}"),
        object.replace('"', "'"),
        object[..object.len() - 1].to_owned(),
        format!(r#"{{"type": "function", "function": {object}}}"#),
        json!({"name": "weather", "arguments": arguments.to_string()}).to_string(),
    ];
    once.iter().for_each(|it| check(&HERMES, &format!("<tool_call>{it}{close}"), "", &[oslo()]));
    for twice in [format!("[{object}, {object}]"), format!("{object}\n{object}")] {
        check(&HERMES, &format!("<tool_call>{twice}{close}"), "", &[oslo(), oslo()]);
    }
    check(&HERMES, &format!("weather\n{arguments}"), "", &[oslo()]);
    let name_last = "<tool_call>{\"arguments\": {\"city\": \"a\nb\"}, \"name\": \"weather\"}";
    check(&HERMES, name_last, "", &[json!({"city": "a\nb"})]);
}

#[test]
fn a_value_may_quote_any_marker() {
    for (fixture, markers) in syntaxes_with_openers() {
        for marker in markers.iter().filter(|marker| !marker.contains('"')) {
            for city in [format!("end with {marker} here"), format!("a {marker}")] {
                let expected = json!({"city": city, "days": 2});
                check(fixture, &fixture.call.replace("Oslo", &city), "", &[expected]);
            }
        }
    }
    for fixture in [&QWEN_XML, &GLM] {
        let city = format!("Like so:\n{}\nThat is all.", fixture.call.replace("days", "other"));
        let expected = json!({"city": city, "days": 2});
        check(fixture, &fixture.call.replace("Oslo", &city), "", &[expected]);
    }
}

#[test]
fn an_unclosed_value_ends_at_the_next_parameter_or_with_its_call() {
    for (fixture, closer) in [(&QWEN_XML, "\n</parameter>"), (&GLM, "</arg_value>")] {
        let reply = fixture.call.replace(closer, "");
        check(fixture, &reply, "", &[oslo()]);
        check(fixture, &format!("{reply}\n{reply}"), "", &[oslo(), oslo()]);
        check(fixture, &format!("{reply}\nDone."), "\nDone.", &[oslo()]);
    }
    check(&QWEN_XML, &QWEN_XML.call.replace('\n', ""), "", &[oslo()]);
    check(&QWEN_XML, &QWEN_XML.call.replace("\n</parameter>", "</parameter>"), "", &[oslo()]);
    check(&QWEN_XML, HERMES.call, "", &[oslo()]);
}

#[test]
fn a_value_that_the_limit_cuts_is_left_unfinished() {
    let (reply, _) = QWEN_XML.call.split_once("lo\n").unwrap();
    let output = read_in(&QWEN_XML, &offering(ToolChoice::Auto), reply, true);
    assert_eq!(output.calls[0].call.arguments, r#"{"city":"Os"#);
}

#[test]
fn a_values_type_is_found_wherever_the_schema_has_it() {
    let branch = json!({"properties": {"city": {"type": "string"}}});
    let schemas = [
        json!({"oneOf": [{"properties": {"days": {"type": "integer"}}}, branch]}),
        json!({"$ref": "#/$defs/a", "$defs": {"a": {"allOf": [branch]}}}),
        json!({"properties": {"days": {}}, "additionalProperties": {"type": "string"}}),
    ];
    for schema in schemas {
        let chat = Chat { tools: vec![tool("weather", schema)], ..question() };
        let output = read_in(&QWEN_XML, &chat, &QWEN_XML.call.replace("Oslo", "90210"), false);
        assert_eq!(calls(&output)[0].1, json!({"city": "90210", "days": 2}));
    }
}

#[test]
fn command_r_keeps_its_markers_out_of_the_answer() {
    let reply = "<|START_THINKING|>Hm<|END_THINKING|><|START_RESPONSE|>Yes<|END_RESPONSE|>";
    let output = read_in(&COMMAND_R, &question(), reply, false);
    assert_eq!((&*output.reasoning, &*output.text), ("Hm", "Yes"));
}

#[test]
fn a_turn_ends_at_the_token_that_the_template_writes_after_it() {
    let ends = |special: &'static [&'static str], source: &str| {
        let model = model_with(special, source);
        Vec::from_iter(shape(&model, &question(), false).turn_ends.iter().map(|id| id - EOS - 1))
    };
    let turns = |body: &str| format!("{{% for m in messages %}}{body}{{% endfor %}}");
    assert_eq!(ends(&["<go>", "<end>"], &turns("<go>{{ m.content }} <end>\n")), [1]);
    let by_role = turns("<|{{ m.role }}|>\n{{ m.content }}");
    assert_eq!(ends(&["<|assistant|>", "<|user|>"], &by_role), [1]);
    assert!(ends(&["<end>"], &turns("[{{ m.role }}]{{ m.content }}")).is_empty());
    let harmony = turns("<|channel|><|message|>{{ m.content }}<|end|>");
    assert_eq!(ends(&["<|end|>", "<|call|>", "<|return|>"], &harmony), [1, 2]);
}
