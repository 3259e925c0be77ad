use base64::prelude::{BASE64_STANDARD, Engine};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::call_syntaxes::{offering, tokens};
use crate::request::{Message, Role, TokenId, ToolCall, ToolChoice};
use crate::text::{ModelText, SpecialTokens};

const SPECIAL: usize = 30;
/// In the order of their ranks, after the bytes. The model has all but the last.
const WORDS: [&str; 8] = ["bc", "ab", "aa", "abc", " a", "cab", "aaaa", "cc"];

fn tekken(version: &str) -> Value {
    let tokens = (0..=u8::MAX).map(|byte| vec![byte]).chain(WORDS.map(Vec::from)).enumerate();
    let vocab =
        tokens.map(|(rank, it)| json!({"rank": rank, "token_bytes": BASE64_STANDARD.encode(it)}));
    let config = json!({
        "pattern": r" ?\p{L}+|[^\p{L}]", "version": version,
        "default_num_special_tokens": SPECIAL, "default_vocab_size": SPECIAL + 255 + WORDS.len(),
    });
    let mut tekken = json!({"config": config, "vocab": Value::from_iter(vocab)});
    if version != "v7" {
        let names = ["<unk>", "<s>", "</s>", "[TOOL_CALLS]", "[ARGS]"].into_iter().enumerate();
        tekken["special_tokens"] =
            names.map(|(rank, it)| json!({"rank": rank, "token_str": it})).collect();
    }
    tekken
}

fn load(tekken: &Value) -> anyhow::Result<ModelText> {
    let dir = tempfile::tempdir()?;
    std::fs::write(dir.path().join("tekken.json"), format!("\u{feff}{tekken}"))?;
    ModelText::load(dir.path())
}

/// Joins the neighbours that spell the token of the lowest rank, for as long as any do.
fn by_rank(word: &str) -> Vec<TokenId> {
    let rank = |text: &str| WORDS[..WORDS.len() - 1].iter().position(|it| *it == text);
    let mut parts = match rank(word) {
        Some(_) => vec![word.to_owned()],
        None => word.chars().map(String::from).collect(),
    };
    while let Some((_, at)) =
        parts.windows(2).enumerate().filter_map(|(at, it)| Some((rank(&it.concat())?, at))).min()
    {
        let right = parts.remove(at + 1);
        parts[at] += &right;
    }
    let id = |it: &String| SPECIAL + rank(it).map_or(it.as_bytes()[0].into(), |rank| 256 + rank);
    parts.iter().map(|part| id(part) as TokenId).collect()
}

#[test]
fn words_merge_by_rank_and_their_ids_follow_the_special_tokens() {
    let (model, mut random) = (load(&tekken("v7")).unwrap(), StdRng::seed_from_u64(1));
    for _ in 0..300 {
        let letters = (0..random.random_range(1..9)).map(|_| random.random_range('a'..='c'));
        let word = String::from_iter(letters);
        let expected = [by_rank(&word), by_rank(&format!(" {word}"))].concat();
        assert_eq!(tokens(&model, &format!("{word} {word}")), expected, "{word}");
    }
    let text = "[INST]é<SPECIAL_29>";
    let ids = model.tokenizer.encode(text, SpecialTokens::Add, 99).unwrap();
    assert_eq!(ids, [1, 3, 30 + 0xc3, 30 + 0xa9, 29]);
    let vocabulary = model.tokenizer.vocabulary();
    assert_eq!((vocabulary.bytes(30 + 0xc3), vocabulary.size()), (&[0xc3][..], 293));
    assert!(vocabulary.is_special(29) && model.eos_tokens == [2]);
}

#[test]
fn the_version_says_how_a_chat_is_written() {
    let (id, arguments) = ("a1b2c3d4e".to_owned(), r#"{"x":1}"#.into());
    let tool_calls = vec![ToolCall { id: id.clone(), name: "now".into(), arguments }];
    let mut chat = offering(ToolChoice::Auto);
    chat.tools.remove(0);
    chat.messages.extend([
        Message { tool_calls, reasoning: Some("b".into()), ..Message::new(Role::Assistant, "") },
        Message { tool_call_id: Some(id), ..Message::new(Role::Tool, "c") },
    ]);
    let with_id = "</s>[TOOL_RESULTS]a1b2c3d4e[TOOL_CONTENT]c";
    for (version, call, result) in [
        (
            "v7",
            r#"[TOOL_CALLS][{"name": "now", "arguments": {"x": 1}, "id": "a1b2c3d4e"}]"#,
            with_id,
        ),
        ("v11", r#"[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{"x": 1}"#, with_id),
        ("v13", r#"[THINK]b[/THINK][TOOL_CALLS]now[ARGS]{"x": 1}"#, "</s>[TOOL_RESULTS]c"),
    ] {
        let text =
            load(&tekken(version)).unwrap().chat_template.unwrap().render(&chat).unwrap().text;
        let (tools, turns) = text.split_once("[/AVAILABLE_TOOLS]").unwrap();
        assert!(tools.starts_with(r#"<s>[AVAILABLE_TOOLS][{"type": "function""#), "{tools}");
        assert_eq!(turns, format!("[INST]a[/INST]{call}{result}[/TOOL_RESULTS]"));
    }
    assert!(load(&tekken("v99")).unwrap().chat_template.is_err());
}

#[test]
fn a_file_that_contradicts_itself_is_refused_by_name() {
    for (pointer, value, reason) in [
        ("/config/default_vocab_size", json!(u32::MAX), "vocab is too short"),
        (
            "/config/default_num_special_tokens",
            json!(u32::MAX),
            "default_num_special_tokens is over",
        ),
        ("/config/default_num_special_tokens", json!(2), "special token 2 is past"),
        ("/special_tokens", Value::Null, "must have special_tokens"),
        ("/special_tokens/1/token_str", json!("<b>"), "has no <s>"),
        ("/vocab/7/rank", json!(8), "vocab[7] has the rank 8"),
        ("/vocab/7/token_bytes", json!("!"), "vocab[7] must be"),
        ("/vocab/7/token_bytes", json!("AA=="), "listed twice"),
    ] {
        let mut tekken = tekken("v13");
        *tekken.pointer_mut(pointer).unwrap() = value;
        let error = format!("{:#}", load(&tekken).err().unwrap());
        assert!(error.contains("tekken.json") && error.contains(reason), "{error}");
    }
}
