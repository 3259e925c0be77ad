//! Every way to ask for structured output.

use super::*;
use crate::http::anthropic::Messages;
use crate::http::openai::{ChatCompletion, Choices, Responses};
use crate::request::Format;

#[test]
fn every_spelling_of_a_format_arrives() {
    let schema = json!({"type": "integer"});
    let by_schema = [
        json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
        json!({"response_format": {"type": "json_object", "schema": schema}}),
        json!({"response_format": {"type": "json_object"}, "json_schema": schema, "grammar": ""}),
        json!({"guided_json": schema.to_string()}),
        json!({"structured_outputs": {"json": schema, "regex": null}}),
    ];
    let others = [
        (json!({"response_format": {"type": "json_object"}}), Format::JsonObject),
        (json!({"structured_outputs": {"json_object": true}}), Format::JsonObject),
        (json!({"guided_regex": "a"}), Format::Regex("a".into())),
        (json!({"structured_outputs": {"regex": "a"}}), Format::Regex("a".into())),
        (json!({"guided_choice": ["a"]}), Format::Choice(vec!["a".into()])),
        (json!({"structured_outputs": {"choice": ["a"]}}), Format::Choice(vec!["a".into()])),
        (json!({"grammar": "g", "guided_grammar": "g"}), Format::Grammar("g".into())),
        (json!({"structured_outputs": {"grammar": "g"}}), Format::Grammar("g".into())),
    ];
    let expected = Format::JsonSchema(schema.clone());
    for (fields, format) in by_schema.map(|it| (it, expected.clone())).into_iter().chain(others) {
        assert_eq!(job::<Choices<ChatCompletion>>(body(fields)).options.format, Some(format));
    }

    let flat = json!({"type": "json_schema", "name": "n", "schema": schema});
    for job in [
        job::<Responses>(json!({"input": "a", "text": {"format": flat}})),
        job::<Messages>(body(json!({"output_config": {"format": flat}}))),
        job::<Messages>(body(json!({"output_format": flat}))),
    ] {
        assert_eq!(job.options.format.as_ref(), Some(&expected));
    }
}

#[tokio::test]
async fn a_refused_format_is_named_as_the_client_sent_it() {
    let bad = json!({"type": "json_schema", "schema": {"type": "nonsense"}});
    let cases = [
        (json!({"response_format": bad}), "response_format"),
        (json!({"response_format": {"type": "xml"}}), "response_format.type"),
        (
            json!({"response_format": {"type": "json_schema", "json_schema": {"name": "n"}}}),
            "response_format.json_schema.schema",
        ),
        (json!({"grammar": "root ::= ("}), "grammar"),
        (json!({"guided_json": "{"}), "guided_json"),
        (json!({"structured_outputs": {"regex": "("}}), "structured_outputs.regex"),
        (json!({"json_schema": {}, "guided_regex": "a"}), "guided_regex"),
        (
            json!({"structured_outputs": {"json": {}, "whitespace_pattern": " "}}),
            "structured_outputs.whitespace_pattern",
        ),
    ];
    assert_refusals(CHAT, body(json!({})), &cases).await;
    let cases = [(json!({"text": {"format": bad}}), "text.format")];
    assert_refusals(RESPONSES, json!({"input": "a"}), &cases).await;
    let cases = [(json!({"output_config": {"format": bad}}), "output_config.format")];
    assert_refusals(MESSAGES, body(json!({})), &cases).await;
}
