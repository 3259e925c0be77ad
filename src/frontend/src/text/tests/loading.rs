use serde_json::json;

use super::call_syntaxes::offering;
use crate::request::{Message, Role, ToolChoice};
use crate::text::fixtures::{EOS, byte_level, ids, model, try_model};
use crate::text::{EncodeError, ReplyShape, SpecialTokens};

fn rendered(files: &[(&str, &str)]) -> String {
    model(files)
        .chat_template
        .unwrap()
        .render_unchecked(&vec![Message::new(Role::User, "hi")].into())
        .unwrap()
}

#[test]
fn template_files_have_an_order() {
    let named = json!({"chat_template": [
        {"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"},
    ]});
    let files = [
        ("tokenizer_config.json", &*named.to_string()),
        ("chat_template.json", r#"{"chat_template": "json"}"#),
        ("chat_template.jinja", "jinja"),
    ];
    let found = [0, 1, 2, 3].map(|count| rendered(&files[..count]));
    assert_eq!(found, ["<s>[user]hi[assistant]", "named", "json", "jinja"]);
}

#[test]
fn the_template_named_tool_use_renders_the_chats_that_offer_tools() {
    let plain = "{{ messages[0].content }}";
    let tool_use = "[TOOL_CALLS]{{ tools[0].function.name }} {{ messages[0].content }}";
    let list = json!({"chat_template": [
        {"name": "default", "template": plain}, {"name": "tool_use", "template": tool_use},
    ]});
    let map = json!({"chat_template": {"default": plain, "tool_use": tool_use}});
    let (list, map) = (list.to_string(), map.to_string());
    let files =
        [("chat_template.jinja", plain), ("additional_chat_templates/tool_use.jinja", tool_use)];
    for files in [&[("tokenizer_config.json", &*list)][..], &[("chat_template.json", &map)], &files]
    {
        let model = model(files);
        let template = model.chat_template.unwrap();
        let (with, without) = (offering(ToolChoice::Auto), offering(ToolChoice::None));
        assert_eq!(template.render(&with).unwrap().text, "[TOOL_CALLS]weather a");
        assert_eq!(template.render(&without).unwrap().text, "a");
        let shape = ReplyShape::of_chat(&model.tokenizer, &template, &with, "", false);
        assert_eq!(shape.syntax.opener(), Some("[TOOL_CALLS]"));
    }
}

#[test]
fn eos_is_the_union_of_all_files() {
    let model = model(&[
        ("config.json", r#"{"eos_token_id": 2, "text_config": {"eos_token_id": [7]}}"#),
        ("generation_config.json", r#"{"eos_token_id": [2, 40]}"#),
    ]);
    assert_eq!(model.eos_tokens, [2, 7, 40, EOS]);
}

#[test]
fn truncation_and_padding_in_the_file_are_ignored() {
    let mut json = byte_level();
    json["truncation"] = json!({"max_length": 64, "strategy": "LongestFirst", "stride": 0});
    json["padding"] = json!({"strategy": {"Fixed": 300}, "direction": "Right",
                             "pad_id": 0, "pad_type_id": 0, "pad_token": "</s>"});
    let tokenizer = model(&[("tokenizer.json", &json.to_string())]).tokenizer;
    let text = "x".repeat(200);
    assert_eq!(tokenizer.encode(&text, SpecialTokens::AsWritten, 999), Ok(ids(&text)));
}

#[test]
fn byte_order_marks_and_crlf_are_read() {
    let files = [
        ("tokenizer.json", &*format!("\u{feff}{}\r\n", byte_level())),
        ("config.json", "\u{feff}{\r\n}"),
        ("chat_template.jinja", "\u{feff}{% if true %}\r\na\r\nb{% endif %}\r\n"),
    ];
    assert_eq!(rendered(&files), "a\nb");
}

#[test]
fn a_model_with_infinity_in_its_config_loads() {
    for limit in ["Infinity", "-Infinity", "NaN", r#"{"__float__": "Infinity"}"#] {
        let config = format!(r#"{{"time_step_limit": [0.0, {limit}], "eos_token_id": 7}}"#);
        assert_eq!(model(&[("config.json", &config)]).eos_tokens, [7, EOS]);
    }
}

#[test]
fn a_repetition_penalty_in_the_generation_config_is_a_default() {
    let config = r#"{"repetition_penalty": 1.1}"#;
    assert_eq!(model(&[("generation_config.json", config)]).sampling.repetition_penalty, Some(1.1));
}

#[test]
fn a_corrupt_file_is_named() {
    for file in ["tokenizer.json", "tokenizer_config.json", "generation_config.json"] {
        let error = try_model(&[(file, "{")]).err().unwrap();
        assert!(error.to_string().contains(file), "{error}");
    }
}

#[test]
fn a_huge_text_is_refused_from_its_start_and_a_long_one_that_fits_is_exact() {
    let tokenizer = model(&[]).tokenizer;
    let refused = tokenizer.encode(&"語 ".repeat(15_000_000), SpecialTokens::Add, 512);
    assert!(matches!(refused, Err(EncodeError::TooLong { at_least: 513..100_000 })));

    let text = "</s>".repeat(20_000);
    assert_eq!(tokenizer.encode(&text, SpecialTokens::AsWritten, 20_000), Ok(vec![EOS; 20_000]));
}

#[test]
fn integers_in_the_generation_config_may_be_whole_floats() {
    let model = model(&[("generation_config.json", r#"{"top_k": 40.0, "eos_token_id": 7.0}"#)]);
    assert_eq!((model.sampling.top_k, model.eos_tokens), (Some(40), vec![7, EOS]));
    let error = try_model(&[("generation_config.json", r#"{"top_k": 0.5}"#)]).err().unwrap();
    assert_eq!(error.to_string(), "generation_config.json: top_k: must be a whole number, not 0.5");
}

#[test]
fn an_empty_template_is_no_template() {
    let empty = ("chat_template.jinja", "\n");
    assert_eq!(rendered(&[empty]), "<s>[user]hi[assistant]");
    let model = model(&[empty, ("tokenizer_config.json", r#"{"chat_template": ""}"#)]);
    assert_eq!(model.chat_template.err().unwrap(), "this model has no chat template");
}
