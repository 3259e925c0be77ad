//! Tiny model folders for tests. In both tokenizers, ids below 256 are the bytes themselves.

use serde_json::{Map, Value, json};

use super::ModelText;
use crate::request::TokenId;

pub const BOS: TokenId = 256;
pub const EOS: TokenId = 257;

pub const TEMPLATE: &str =
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]";

pub fn ids(text: &str) -> Vec<TokenId> {
    text.bytes().map(TokenId::from).collect()
}

/// A byte-level model with [`TEMPLATE`], and these files added or replaced.
pub fn model(files: &[(&str, &str)]) -> ModelText {
    try_model(files).unwrap()
}

pub fn try_model(files: &[(&str, &str)]) -> anyhow::Result<ModelText> {
    let dir = tempfile::tempdir()?;
    let config =
        json!({"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE});
    std::fs::write(dir.path().join("tokenizer.json"), byte_level().to_string())?;
    std::fs::write(dir.path().join("tokenizer_config.json"), config.to_string())?;
    for (name, contents) in files {
        let path = dir.path().join(name);
        std::fs::create_dir_all(path.parent().expect("it is in the folder"))?;
        std::fs::write(path, contents)?;
    }
    ModelText::load(dir.path())
}

/// A tokenizer like GPT-2's, but without merges, and adding BOS.
pub fn byte_level() -> Value {
    let mut stand_ins = '\u{100}'..;
    let letters = (0..=u8::MAX).map(|byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte).to_string(),
        _ => stand_ins.next().unwrap().to_string(),
    });
    let stage = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let mut tokenizer = bpe(letters, &[], &[]);
    tokenizer["pre_tokenizer"] = stage.clone();
    tokenizer["decoder"] = stage;
    tokenizer
}

/// A tokenizer like Llama 2's, with the one word "hi".
pub fn sentencepiece() -> Value {
    let bytes = (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>"));
    let mut tokenizer = bpe(bytes, &["▁", "h", "i", "▁h", "▁hi"], &["▁ h", "▁h i"]);
    tokenizer["model"]["byte_fallback"] = true.into();
    tokenizer["pre_tokenizer"] =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    tokenizer["decoder"] = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    tokenizer
}

fn bpe(bytes: impl Iterator<Item = String>, words: &[&str], merges: &[&str]) -> Value {
    let pieces = bytes.chain(["<s>", "</s>"].iter().chain(words).map(|&piece| piece.to_owned()));
    let vocab: Map<String, Value> = pieces.zip((0..).map(Value::from)).collect();
    let special = |id: TokenId, content: &str| {
        json!({"id": id, "content": content, "special": true, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    };
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        "added_tokens": [special(BOS, "<s>"), special(EOS, "</s>")],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
    })
}
