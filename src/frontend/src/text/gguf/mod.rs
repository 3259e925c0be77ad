//! Turns a GGUF file's metadata into the files that a model's folder would have.

mod pre_tokenizers;
mod tokenizer;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use slabserve_files::gguf::Metadata;
pub use tokenizer::tokenizer_json;

use crate::request::TokenId;

/// A file has room for three end tokens, and often names only one. So, as in llama.cpp, each of
/// these also ends a reply if it is a control token.
const END_TOKENS: [&str; 13] = [
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|call|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|return|>",
    "<｜end▁of▁sentence｜>",
];

#[derive(Clone, Copy, PartialEq)]
enum TokenType {
    Normal,
    Unknown,
    Control,
    UserDefined,
    /// This pads the vocabulary to the size of the embedding.
    Unused,
    Byte,
}

struct Tokens<'a> {
    metadata: &'a Metadata,
    /// The kind of tokenizer.
    model: String,
    pieces: &'a [String],
    types: &'a [f64],
}

impl<'a> Tokens<'a> {
    fn read(metadata: &'a Metadata) -> Result<Self> {
        let pieces = metadata.texts("tokenizer.ggml.tokens");
        Ok(Self {
            metadata,
            model: metadata.require("tokenizer.ggml.model")?,
            pieces: pieces.context("the GGUF file has no tokenizer.ggml.tokens")?,
            types: metadata.numbers("tokenizer.ggml.token_type").unwrap_or_default(),
        })
    }

    fn all(&self) -> impl Iterator<Item = (TokenId, &'a str, TokenType)> + use<'a> {
        let types = self.types;
        (0..).zip(self.pieces).map(move |(id, piece)| {
            let kind = match types.get(id as usize).map(|&kind| kind as u8) {
                Some(2) => TokenType::Unknown,
                Some(3) => TokenType::Control,
                Some(4) => TokenType::UserDefined,
                Some(5) => TokenType::Unused,
                Some(6) => TokenType::Byte,
                _ => TokenType::Normal,
            };
            (id, piece.as_str(), kind)
        })
    }

    /// Returns the token that has a role, such as `bos`.
    fn with_role(&self, role: &str) -> Result<Option<(TokenId, &'a str)>> {
        let sentencepiece = ["unknown", "bos", "eos"].iter().position(|it| *it == role);
        let default = sentencepiece.filter(|_| self.model == "llama").map(|id| id as i64);
        let id = self.metadata.get(&format!("tokenizer.ggml.{role}_token_id"))?.or(default);
        let id = id.and_then(|id| TokenId::try_from(id).ok());
        Ok(id.and_then(|id| Some((id, self.pieces.get(id as usize)?.as_str()))))
    }

    fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.metadata.get(&format!("tokenizer.ggml.{name}"))
    }

    /// Returns the token that goes before every text, if one does.
    fn added_bos(&self) -> Result<Option<(TokenId, &'a str)>> {
        let is_added = match (self.model.as_str(), self.flag("add_bos_token")?) {
            // The first Gemma 4 files wrongly say no.
            ("gemma4", _) => true,
            (_, Some(is_added)) => is_added,
            ("gpt2", None) => pre_tokenizers::find(self.metadata)?.adds_bos,
            (_, None) => true,
        };
        Ok(self.with_role("bos")?.filter(|_| is_added))
    }

    fn end_tokens(&self) -> Result<Vec<TokenId>> {
        let controls = self.all().filter(|&(.., kind)| kind == TokenType::Control);
        let mut ends = Vec::from_iter(controls.filter(|(_, piece, _)| END_TOKENS.contains(piece)));
        // In Harmony, this one ends only a message within the reply.
        if ends.iter().any(|&(_, piece, _)| piece == "<|return|>") {
            ends.retain(|&(_, piece, _)| piece != "<|end|>");
        }
        let mut ids = Vec::from_iter(ends.into_iter().map(|(id, ..)| id));
        for role in ["eos", "eot", "eom"] {
            ids.extend(self.with_role(role)?.map(|(id, _)| id));
        }
        Ok(ids)
    }
}

/// Returns what `tokenizer_config.json` would hold.
pub fn tokenizer_config(metadata: &Metadata) -> Result<Value> {
    let (tokens, mut config) = (Tokens::read(metadata)?, json!({}));
    for (name, role) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        config[format!("{name}_token")] = tokens.with_role(role)?.map(|(_, piece)| piece).into();
    }
    for (name, suffix) in [("default", ""), ("tool_use", ".tool_use")] {
        let template = metadata.get::<String>(&format!("tokenizer.chat_template{suffix}"))?;
        let Some(mut template) = template.filter(|it| !it.trim().is_empty()) else { continue };
        // llama.cpp adds BOS to a chat too, so some publishers take it out of the template.
        if let Some((_, bos)) = tokens.added_bos()?
            && !(template.contains("bos_token") || template.contains(bos))
        {
            template.insert_str(0, "{{ bos_token }}");
        }
        config["chat_template"][name] = template.into();
    }
    Ok(config)
}

/// Returns what `generation_config.json` would hold.
pub fn generation_config(metadata: &Metadata) -> Result<Value> {
    let suppressed = metadata.numbers("tokenizer.ggml.suppress_tokens").unwrap_or_default();
    let mut config = json!({
        "eos_token_id": Tokens::read(metadata)?.end_tokens()?,
        "suppress_tokens": Vec::from_iter(suppressed.iter().map(|&id| id as TokenId)),
    });
    for (field, key) in [
        ("temperature", "temp"),
        ("top_k", "top_k"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("repetition_penalty", "penalty_repeat"),
    ] {
        if let Some(value) = metadata.get(&format!("general.sampling.{key}"))? {
            config[field] = value;
        }
    }
    Ok(config)
}
