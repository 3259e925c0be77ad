use rand::prelude::*;
use serde_json::{Value, json};

use crate::request::TokenId;
use crate::text::fixtures::{byte_level, ids, model, sentencepiece};
use crate::text::{Detokenizer, SpecialTokens, Start, Tokenizer};

fn load(json: &Value) -> Tokenizer {
    model(&[("tokenizer.json", &json.to_string())]).tokenizer
}

/// The text of each token, then what was left over.
fn pieces(tokenizer: &Tokenizer, start: Start, ids: &[TokenId]) -> Vec<String> {
    let vocabulary = tokenizer.vocabulary();
    let mut detokenizer = Detokenizer::new(vocabulary, start);
    let mut pieces: Vec<_> = ids.iter().map(|&id| detokenizer.push(vocabulary.bytes(id))).collect();
    pieces.push(detokenizer.finish());
    pieces
}

#[test]
fn split_characters_come_out_whole() {
    for tokenizer in [load(&byte_level()), load(&sentencepiece())] {
        let ids = ids("🦊語");
        assert_eq!(pieces(&tokenizer, Start::MidText, &ids), ["", "", "", "🦊", "", "", "語", ""]);
        assert_eq!(pieces(&tokenizer, Start::MidText, &ids[..6]).concat(), "🦊\u{fffd}");
    }
}

#[test]
fn any_bytes_decode_as_they_would_at_once() {
    let tokenizer = load(&byte_level());
    for seed in 0..500 {
        let mut rng = StdRng::seed_from_u64(seed);
        let bytes: Vec<u8> = (0..24).map(|_| rng.random()).collect();
        let ids: Vec<TokenId> = bytes.iter().map(|&byte| byte.into()).collect();
        let text = pieces(&tokenizer, Start::NewText, &ids).concat();
        assert_eq!(text, String::from_utf8_lossy(&bytes), "seed {seed}");
    }
}

#[test]
fn sentencepiece_drops_only_the_space_that_it_added() {
    let mut metaspace = sentencepiece();
    metaspace["decoder"] = json!({"type": "Metaspace", "replacement": "▁"});
    for tokenizer in [load(&sentencepiece()), load(&metaspace)] {
        let ids = tokenizer.encode("hi  hi", SpecialTokens::AsWritten, 99).unwrap();
        assert_eq!(pieces(&tokenizer, Start::NewText, &ids), ["hi", " ", " hi", ""]);
        assert_eq!(pieces(&tokenizer, Start::MidText, &ids).concat(), " hi  hi");
    }
    assert_eq!(pieces(&load(&byte_level()), Start::NewText, &ids(" hi")).concat(), " hi");
}

#[test]
fn ids_beyond_the_tokenizer_are_empty() {
    assert_eq!(pieces(&load(&byte_level()), Start::NewText, &[97, 1010, 98]), ["a", "", "b", ""]);
}
