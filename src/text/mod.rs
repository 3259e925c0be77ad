//! Text to tokens and back. Knows a model's folder, but nothing of engines or dialects.
//!
//! In: [`ChatTemplate`], then [`Tokenizer`]. Out: [`Detokenizer`], then [`StopMatcher`].

mod config;
mod detokenizer;
#[cfg(test)]
pub(crate) mod fixtures;
mod stop;
mod string_methods;
mod template;
#[cfg(test)]
mod tests;
mod tojson;
mod tokenizer;
mod vocabulary;

use std::path::Path;

use config::Configs;
pub use detokenizer::{Detokenizer, Start};
pub use stop::StopMatcher;
pub use template::{ChatTemplate, RenderedChat};
pub use tokenizer::{EncodeError, SpecialTokens, Tokenizer};
pub use vocabulary::Vocabulary;

use crate::request::{SamplingOptions, TokenId};

/// Everything in a model's folder that is not about tensors.
pub struct ModelText {
    pub tokenizer: Tokenizer,
    /// Or why there is none. Such a model can still complete raw prompts.
    pub chat_template: Result<ChatTemplate, String>,
    pub eos_tokens: Vec<TokenId>,
    /// From `generation_config.json`.
    pub sampling: SamplingOptions,
}

impl ModelText {
    pub fn load(dir: &Path) -> anyhow::Result<Self> {
        let tokenizer = Tokenizer::load(&dir.join("tokenizer.json"))?;
        let configs = Configs::read(dir)?;
        let chat_template = configs
            .chat_template(dir)
            .and_then(|source| ChatTemplate::compile(&source, configs.special_tokens()))
            .map_err(|error| format!("{error:#}"));
        Ok(Self {
            eos_tokens: configs.eos_tokens(&tokenizer),
            sampling: configs.sampling()?,
            chat_template,
            tokenizer,
        })
    }
}
