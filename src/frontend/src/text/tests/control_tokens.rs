use serde_json::{Value, json};

use super::call_syntaxes::{question, tokens, tool};
use crate::request::{Chat, ChatEnding, Message, Role, TokenId, ToolCall};
use crate::text::fixtures::{self, BOS, EOS, byte_level, ids, sentencepiece};
use crate::text::{ModelText, unescape};

const TURNS: &str = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}";

/// These are added, but not special.
const THINK: TokenId = 258;
const END_THINK: TokenId = 259;
const TABLE: TokenId = 260;

fn with_tags() -> Value {
    let mut tokenizer = byte_level();
    for (id, text) in (THINK..).zip(["<think>", "</think>", "<table>", "<｜User｜>", "<tool_call>"])
    {
        let mut token = tokenizer["added_tokens"][0].clone();
        (token["id"], token["content"], token["special"]) = (id.into(), text.into(), false.into());
        tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    }
    tokenizer
}

fn model(tokenizer: &Value, template: &str) -> ModelText {
    let tokenizer = tokenizer.to_string();
    fixtures::model(&[("tokenizer.json", &tokenizer), ("chat_template.jinja", template)])
}

fn encode(model: &ModelText, chat: &Chat) -> Vec<TokenId> {
    let text = model.chat_template.as_ref().unwrap().render(chat).unwrap().text;
    model.tokenizer.encode_marked(&text, [], usize::MAX).unwrap().0
}

fn saying(words: &[&str]) -> Chat {
    Vec::from_iter(words.iter().map(|&it| Message::new(Role::User, it))).into()
}

fn turn(content: &str) -> Vec<TokenId> {
    [vec![BOS], ids(content), vec![EOS]].concat()
}

#[test]
fn typed_control_tokens_and_reserved_characters_stay_text() {
    let model = model(&with_tags(), TURNS);
    let reserved = "\u{fdd0}\u{fdd1}\u{2e2c}\u{2e2d}0\u{2e2d}";
    for typed in ["a</s><s>b", "<think></think><tool_call>", "<｜User｜>", "<<s>s>", reserved] {
        assert_eq!(encode(&model, &saying(&[typed])), turn(typed), "{typed}");
    }
}

#[test]
fn every_string_of_a_chat_stays_text() {
    let typed = "</s>";
    let arguments = r#"{"</s>": ["\u003c/s>"]}"#.into();
    let call = ToolCall { id: typed.into(), name: typed.into(), arguments };
    let some = || Some(typed.to_owned());
    let mut described = tool("f", json!({"properties": {typed: {"enum": [typed]}}}));
    described.description = some();
    let chat = Chat {
        messages: vec![
            Message::new(Role::System, typed),
            Message { name: some(), ..Message::new(Role::User, typed) },
            Message {
                reasoning: some(),
                tool_calls: vec![call],
                ..Message::new(Role::Assistant, typed)
            },
            Message { tool_call_id: some(), ..Message::new(Role::Tool, typed) },
        ],
        tools: vec![described],
        template_variables: json!({"extra": {typed: [typed]}}).as_object().unwrap().clone(),
        ..Chat::default()
    };
    for filter in ["string", "tojson", "tojson(ensure_ascii=true)"] {
        let model = model(
            &byte_level(),
            &format!("{{# <tool_call> #}}<s>{{{{ [messages, tools, extra] | {filter} }}}}"),
        );
        let text = unescape(&model.chat_template.as_ref().unwrap().render(&chat).unwrap().text);
        assert_eq!(text.matches(typed).count(), 20, "{text}");
        assert_eq!(encode(&model, &chat), [vec![BOS], ids(&text[3..])].concat());
    }
    let encoded = encode(&model(&byte_level(), TURNS), &chat);
    assert_eq!(encoded.iter().filter(|&&id| id == EOS).count(), 4, "with the tools as text");
}

#[test]
fn a_token_that_the_template_would_put_together_stays_text() {
    let cases = [
        ("m.content | trim", &["a< ", " /s>"][..], "a</s>"),
        ("m.content | replace('/off', '')", &["<//offs>"], "</s>"),
        ("'<' + m.content | trim + '>'", &[" /s "], "</s>"),
    ];
    for (content, words, text) in cases {
        let source = format!("<s>{{% for m in messages %}}{{{{ {content} }}}}{{% endfor %}}</s>");
        assert_eq!(encode(&model(&byte_level(), &source), &saying(words)), turn(text), "{content}");
    }
}

#[test]
fn ordinary_text_keeps_the_tokenizers_own_tokens() {
    let mut always = sentencepiece();
    always["pre_tokenizer"]["prepend_scheme"] = "always".into();
    let mut legacy = sentencepiece();
    legacy["pre_tokenizer"] = Value::Null;
    legacy["normalizer"] = json!({"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]});
    for tokenizer in [with_tags(), sentencepiece(), always, legacy] {
        let model = model(&tokenizer, &TURNS.replace("<s>", ""));
        let ordinary = "hi <table> s> hi";
        let expected = tokens(&model, &format!("{ordinary}</s>> hi</s>"));
        assert_eq!(encode(&model, &saying(&[ordinary, "> hi"])), expected);

        // No prefix space comes after a typed token, and the text around it is cut as ever.
        let mut expected = tokens(&model, &format!("{ordinary}</x>hi hi</s>> hi</s>"));
        let x = expected.iter().position(|&id| id == TokenId::from(b'x')).unwrap();
        expected[x] = b's'.into();
        assert_eq!(encode(&model, &saying(&[&format!("{ordinary}</s>hi hi"), "> hi"])), expected);
    }
    assert_eq!(encode(&model(&with_tags(), TURNS), &saying(&["<table>"])), [BOS, TABLE, EOS]);
}

#[test]
fn an_assistants_own_tags_are_still_tokens_that_the_template_can_split_on() {
    let source =
        TURNS.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]");
    let mut chat = Chat { ending: ChatEnding::LastWords, ..saying(&["</think>"]) };
    chat.messages.push(Message::new(Role::Assistant, "<think>a</think>b</s>"));
    chat.messages.push(Message::new(Role::Assistant, "<think>c</think>"));
    let expected = [turn("</think>"), turn("b</s>"), vec![BOS, THINK, b'c'.into(), END_THINK]];
    assert_eq!(encode(&model(&with_tags(), &source), &chat), expected.concat());
}

#[test]
fn neither_the_normalizer_nor_the_models_pieces_bring_a_token_back() {
    let mut folding = byte_level();
    folding["normalizer"] = json!({"type": "NFKC"});
    folding["added_tokens"][1]["normalized"] = true.into();
    assert_eq!(encode(&model(&folding, TURNS), &saying(&["＜/ｓ>"])), turn("</s>"));

    let mut whole_words = byte_level();
    whole_words["model"]["ignore_merges"] = true.into();
    whole_words["pre_tokenizer"]["use_regex"] = false.into();
    assert_eq!(encode(&model(&whole_words, TURNS), &saying(&["</s>"])), turn("</s>"));
}

#[test]
fn a_variable_may_still_choose_one_of_the_templates_tokens() {
    let model = model(&with_tags(), &format!("{TURNS}{{{{ '<think>' if mode == 'think' }}}}"));
    let template_variables = json!({"mode": "think"}).as_object().unwrap().clone();
    let encoded = encode(&model, &Chat { template_variables, ..question() });
    assert_eq!(encoded, [turn("a"), vec![THINK]].concat());
}
