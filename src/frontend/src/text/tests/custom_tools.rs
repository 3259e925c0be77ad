//! A custom tool's input follows its grammar, however the syntax quotes it.

use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::{Value, json};

use super::call_syntaxes::*;
use super::grammars::{Bound, bind, bind_to};
use crate::request::{Chat, Tool, ToolChoice};

/// Its lines may hold quotes and backslashes, and a line break ends each.
const PATCH: &str = "start: \"begin\\n\" line+ \"end\"\nline: \"+\" /.+/ \"\\n\"";

fn offering_grammar(grammar: &str, tool_choice: ToolChoice) -> Chat {
    let schema = json!({"properties": {"input": {"type": "string"}}, "required": ["input"]});
    let custom = Tool { strict: true, grammar: Some(grammar.into()), ..tool("weather", schema) };
    Chat { tools: vec![custom], tool_choice, ..question() }
}

/// The fixture's call, with `input` as its one argument.
fn call_with(fixture: &SyntaxFixture, input: &str) -> String {
    let second = [
        r#", "days": 2"#,
        ", days=2",
        ",days:2",
        "<parameter=days>\n2\n</parameter>\n",
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n",
        "<arg_key>days</arg_key><arg_value>2</arg_value>",
        "<｜DSML｜parameter name=\"days\" string=\"false\">2</｜DSML｜parameter>\n",
    ];
    let call =
        second.iter().fold(fixture.call.replace("city", "input"), |call, it| call.replace(it, ""));
    match call.contains(r#""Oslo""#) {
        true => call.replace(r#""Oslo""#, &Value::from(input).to_string()),
        false => call.replace("Oslo", input),
    }
}

#[track_caller]
fn check_inputs(bound: &Bound, fixture: &SyntaxFixture, good: &[&str], bad: &[&str]) {
    for input in good {
        let output = bound.read(&call_with(fixture, input));
        assert_eq!(calls(&output), [("weather", json!({"input": input}))], "{}", fixture.name);
    }
    for input in bad {
        assert!(!bound.accepts(&call_with(fixture, input)), "{}: {input}", fixture.name);
    }
}

#[test]
fn an_input_follows_its_grammar_in_every_syntax() {
    for fixture in &ALL {
        let bound = bind(fixture, &offering_grammar(PATCH, ToolChoice::Required), None).unwrap();
        let good = ["begin\n+a\nend", "begin\n+\"é\"\\n\t\n+</b> <|\nend"];
        check_inputs(&bound, fixture, &good, &["", "begin\nend", "begin\n+a\nend\n", "begin\n+a"]);
    }
}

#[test]
fn an_input_that_may_be_any_text_still_ends() {
    for fixture in &ALL {
        let chat = offering_grammar(r"start: /[\s\S]+/", ToolChoice::Auto);
        check_inputs(&bind(fixture, &chat, None).unwrap(), fixture, &["a", "\"}\n</\n"], &[""]);
    }
}

#[test]
fn whatever_the_grammar_allows_is_read_as_a_valid_input() {
    let chat =
        offering_grammar(r#"start: /["\\\n<]{1,3}/ "é"?"#, ToolChoice::Named("weather".into()));
    let mut rng = StdRng::seed_from_u64(3);
    for fixture in &ALL {
        let bound = bind(fixture, &chat, None).unwrap();
        for _ in 0..8 {
            let output = bound.babble(&mut rng);
            let [(_, arguments)] = &calls(&output)[..] else { panic!("{output:?}") };
            let input = arguments["input"].as_str().unwrap();
            let marks = input.strip_suffix('é').unwrap_or(input);
            let is_valid =
                (1..=3).contains(&marks.len()) && marks.chars().all(|it| "\"\\\n<".contains(it));
            assert!(is_valid, "{}: {input:?}", fixture.name);
        }
    }
}

#[test]
fn one_token_may_cross_either_end_of_an_input() {
    let words = [r#" "begin\n+"#, r#"end"}}"#, r#"{"input": "begin\n+\u00e9\nend"}"#, r#" "end"#];
    let model = model_with_words(&[], &words, &HERMES.template());
    let bound = bind_to(model, &offering_grammar(PATCH, ToolChoice::Required), None).unwrap();
    check_inputs(&bound, &HERMES, &["begin\n+a\nend"], &["end", "begin\n+end"]);
    let whole = format!(
        "<tool_call>\n{{\"name\": \"weather\", \"arguments\": {}}}\n</tool_call>",
        words[2]
    );
    assert_eq!(calls(&bound.read(&whole))[0].1["input"], "begin\n+é\nend");

    let words = [">\nbegin\n+", "end\n</", "\n</parameter>\n"];
    let model = model_with_words(&[], &words, &QWEN_XML.template());
    let bound = bind_to(model, &offering_grammar(PATCH, ToolChoice::Required), None).unwrap();
    check_inputs(&bound, &QWEN_XML, &["begin\n+a\nend"], &["begin\n+end", "begin\n+a"]);
}

#[test]
fn a_recovered_input_follows_its_grammar_too() {
    let bound = bind(&HERMES, &offering_grammar(PATCH, ToolChoice::Auto), None).unwrap();
    for (input, count) in [("begin\n+a\nend", 1), ("begin\nend", 0)] {
        let unopened = call_with(&HERMES, input).replace("<tool_call>", "");
        assert_eq!(bound.read(&unopened).calls.len(), count);
    }
}

#[test]
fn a_grammar_that_does_not_compile_is_refused_with_its_tool() {
    let chat = offering_grammar("start: missing", ToolChoice::Auto);
    let refusal = bind(&HERMES, &chat, None).err().unwrap().to_string();
    assert!(
        refusal.starts_with("tools: weather: format: ") && refusal.contains("missing"),
        "{refusal}"
    );
}
