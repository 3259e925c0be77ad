use serde_json::{Value, json};

use crate::text::SpecialTokens;
use crate::text::fixtures::{EOS, model};

fn encode(config: Value, text: &str) -> Vec<u32> {
    let model = model(&[("tokenizer_config.json", &config.to_string())]);
    model.tokenizer.encode(text, SpecialTokens::AsWritten, 100).unwrap()
}

#[test]
fn tokens_that_only_the_config_numbers_are_added_in_order_with_their_flags() {
    let config = json!({"added_tokens_decoder": {
        "1000": {"content": "<b>", "lstrip": true},
        "258": {"content": "<a>", "special": true},
        "257": {"content": "</s>", "special": true},
    }});
    assert_eq!(encode(config.clone(), "x<a> <b></s>"), [120, 258, 259, EOS]);
    let model = model(&[("tokenizer_config.json", &config.to_string())]);
    let vocabulary = model.tokenizer.vocabulary();
    assert!(vocabulary.is_special(258) && !vocabulary.is_special(259));
    assert_eq!(vocabulary.bytes(259), b"<b>");
}

#[test]
fn special_tokens_that_only_the_config_names_are_added() {
    let config = json!({
        "extra_special_tokens": {"image_token": "<c>"},
        "additional_special_tokens": ["<b>", "<a>"],
        "pad_token": {"content": "<a>"},
        "unk_token": null,
    });
    assert_eq!(encode(config, "<a><b><c>"), [258, 259, 260]);
}
