//! Requests to embed or rerank, whichever API they came in.

use super::{ServiceClass, TokenId};

#[derive(Clone, Debug, Default)]
pub struct EmbedRequest {
    pub inputs: Vec<EmbeddingInput>,
    /// Keeps only this many of each vector's first values.
    pub dimensions: Option<usize>,
    /// Picks one of the model's prompts to put before each text, in place of its default one.
    pub prompt_name: Option<String>,
    pub options: PoolingOptions,
}

#[derive(Clone, Debug)]
pub enum EmbeddingInput {
    /// Gets the prompt, and the tokenizer's special tokens.
    Text(String),
    /// Used exactly as given.
    Tokens(Vec<TokenId>),
}

#[derive(Clone, Debug, Default)]
pub struct RerankRequest {
    pub query: String,
    pub documents: Vec<String>,
    /// Keeps only this many of the best results.
    pub top_n: Option<usize>,
    /// Replaces the model's default prompt.
    pub instruction: Option<String>,
    pub options: PoolingOptions,
}

#[derive(Clone, Debug, Default)]
pub struct PoolingOptions {
    /// If set, a text is cut to this many tokens, or to the model's limit if that is less.
    pub truncate_to: Option<usize>,
    /// These are as in [`ReplyOptions`](super::ReplyOptions).
    pub cache_salt: Option<String>,
    pub priority: i32,
    pub class: ServiceClass,
}

/// A call's vectors or ranks.
#[derive(Debug)]
pub struct Pooled<Item> {
    pub items: Vec<Item>,
    pub usage: super::Usage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ranked {
    /// The document's place in the request.
    pub index: usize,
    /// From 0 to 1.
    pub score: f32,
}
