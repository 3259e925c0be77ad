//! Writes a GGUF file's tokenizer as `tokenizer.json`, which then loads as any other does.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use slabserve_files::gguf::Metadata;

use super::{TokenType, Tokens, pre_tokenizers};
use crate::request::TokenId;
use crate::text::merges::collect_merges;

/// SentencePiece writes a space as this.
const SPACE: &str = "▁";

/// Finding a piece's merges takes time in the square of its length, and no real piece is near this.
const MAX_PIECE_BYTES: usize = 256;

type Ids<'a> = HashMap<&'a str, TokenId>;

/// The stages in which the kinds of tokenizer differ.
struct Stages<'a> {
    normalizers: Vec<Value>,
    pre_tokenizer: Value,
    decoders: Vec<Value>,
    merges: Vec<[&'a str; 2]>,
    ignore_merges: bool,
}

pub fn tokenizer_json(metadata: &Metadata) -> Result<String> {
    let tokens = Tokens::read(metadata)?;
    let used =
        tokens.all().filter(|&(_, piece, kind)| kind != TokenType::Unused && !piece.is_empty());
    let ids = Ids::from_iter(used.map(|(id, piece, _)| (piece, id)));
    let mut stages = match tokens.model.as_str() {
        "gpt2" => byte_level(metadata, listed_merges(metadata, &ids)?)?,
        "gemma4" => sentencepiece(false, listed_merges(metadata, &ids)?),
        "llama" => {
            let pads = tokens.flag("add_space_prefix")?.unwrap_or(true);
            sentencepiece(pads, merges_by_score(&tokens, &ids)?)
        }
        other => bail!("the tokenizer {other:?} is not supported; these are: gpt2, llama, gemma4"),
    };
    if tokens.flag("normalizer.nfc")? == Some(true) {
        stages.normalizers.insert(0, json!({"type": "NFC"}));
    }
    let Stages { normalizers, pre_tokenizer, decoders, merges, ignore_merges } = stages;
    let is_byte_level = tokens.model == "gpt2";
    let unknown = tokens.with_role("unknown")?.filter(|_| !is_byte_level);
    let tokenizer = json!({
        "added_tokens": added_tokens(&tokens)?,
        "normalizer": (!normalizers.is_empty())
            .then(|| json!({"type": "Sequence", "normalizers": normalizers})),
        "pre_tokenizer": pre_tokenizer,
        "post_processor": post_processor(&tokens)?,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": unknown.map(|(_, piece)| piece),
            "byte_fallback": !is_byte_level,
            "ignore_merges": ignore_merges,
            "vocab": ids,
            "merges": merges,
        },
    });
    Ok(tokenizer.to_string())
}

fn byte_level<'a>(metadata: &Metadata, merges: Vec<[&'a str; 2]>) -> Result<Stages<'a>> {
    let named = pre_tokenizers::find(metadata)?;
    if named.names.contains(&"default") {
        tracing::warn!("the GGUF file names no pre-tokenizer, so its tokens may be wrong");
    }
    let bytes = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
    });
    let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let steps = Vec::from_iter(named.patterns.iter().map(split).chain([bytes.clone()]));
    Ok(Stages {
        normalizers: Vec::new(),
        pre_tokenizer: json!({"type": "Sequence", "pretokenizers": steps}),
        decoders: vec![bytes],
        merges,
        ignore_merges: named.ignore_merges,
    })
}

/// `pads` puts a space before the text, and after each added token in it.
fn sentencepiece(pads: bool, merges: Vec<[&str; 2]>) -> Stages<'_> {
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut normalizers = vec![replace(" ", SPACE)];
    let mut decoders =
        vec![replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if pads {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    Stages { normalizers, pre_tokenizer: Value::Null, decoders, merges, ignore_merges: false }
}

/// A merge whose parts or result the vocabulary lacks can never apply, and is left out.
fn listed_merges<'a>(metadata: &'a Metadata, ids: &Ids) -> Result<Vec<[&'a str; 2]>> {
    let listed = metadata.texts("tokenizer.ggml.merges");
    let listed = listed.context("the GGUF file has no tokenizer.ggml.merges")?;
    let pairs = listed.iter().filter_map(|merge| merge.split_once(' ')).map(<[_; 2]>::from);
    let is_known = |piece: &str| ids.contains_key(piece);
    Ok(pairs
        .filter(|pair| pair.iter().all(|it| is_known(it)) && is_known(&pair.concat()))
        .collect())
}

/// SentencePiece joins any two pieces that make a third, and the one with the best score first.
fn merges_by_score<'a>(tokens: &Tokens<'a>, ids: &Ids) -> Result<Vec<[&'a str; 2]>> {
    let scores = tokens.metadata.numbers("tokenizer.ggml.scores").unwrap_or_default();
    let score = |id: TokenId| scores.get(id as usize).copied().unwrap_or(0.0);
    let usable = tokens
        .all()
        .filter(|&(_, piece, kind)| kind == TokenType::Normal && piece.len() <= MAX_PIECE_BYTES);
    let mut pieces = Vec::from_iter(usable.map(|(id, piece, _)| (score(id), piece)));
    // A file that was made from `tokenizer.json` has one score for all, and its ids give the order.
    if pieces.iter().any(|(score, _)| *score != pieces[0].0) {
        // Runs of spaces tie. SentencePiece then joins the leftmost pair, which grows the longest.
        pieces.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.len().cmp(&a.1.len())));
    }
    let pairs = pieces.into_iter().flat_map(|(_, piece)| {
        piece.char_indices().rev().map(|(at, _)| <[_; 2]>::from(piece.split_at(at)))
    });
    collect_merges(pairs.filter(|pair| pair.iter().all(|part| ids.contains_key(part))))
}

fn added_tokens(tokens: &Tokens) -> Result<Vec<Value>> {
    // The file cannot say that Phi-3's turn markers swallow the white space after them.
    let architecture = tokens.metadata.get::<String>("general.architecture")?;
    let is_phi3 = architecture.as_deref() == Some("phi3") && tokens.model == "llama";
    // Early converters did not mark the tokens that have roles.
    let roles = ["bos", "eos", "eot", "eom"].map(|role| tokens.with_role(role));
    let roles = roles.into_iter().collect::<Result<Vec<_>>>()?;
    let describe = |(id, piece, kind): (TokenId, &str, TokenType)| {
        let is_special = matches!(kind, TokenType::Control | TokenType::Unknown)
            || roles.contains(&Some((id, piece)));
        (!piece.is_empty() && (is_special || kind == TokenType::UserDefined)).then(|| {
            json!({
                "id": id,
                "content": piece,
                "special": is_special,
                "rstrip": is_phi3 && !matches!(piece, "<unk>" | "<s>" | "<|endoftext|>"),
                "lstrip": false,
                "single_word": false,
                "normalized": false,
            })
        })
    };
    Ok(tokens.all().filter(|&(.., kind)| kind != TokenType::Unused).filter_map(describe).collect())
}

fn post_processor(tokens: &Tokens) -> Result<Value> {
    let eos =
        tokens.with_role("eos")?.filter(|_| matches!(tokens.flag("add_eos_token"), Ok(Some(true))));
    let (bos, mut special_tokens) = (tokens.added_bos()?, json!({}));
    let [bos, eos] = [bos, eos].map(|token| {
        let (id, piece) = token?;
        special_tokens[piece] = json!({"id": piece, "ids": [id], "tokens": [piece]});
        Some(json!({"SpecialToken": {"id": piece, "type_id": 0}}))
    });
    let wrapped =
        |id| [bos.clone(), Some(json!({"Sequence": {"id": id, "type_id": 0}})), eos.clone()];
    Ok(json!({
        "type": "TemplateProcessing",
        "single": Vec::from_iter(wrapped("A").into_iter().flatten()),
        "pair": Vec::from_iter(["A", "B"].into_iter().flat_map(wrapped).flatten()),
        "special_tokens": special_tokens,
    }))
}
