//! Converts text to tokens and back. This module knows a model's folder or GGUF file, but
//! nothing of engines or APIs.
//!
//! In: [`ChatTemplate`], then [`Tokenizer`]. Out: [`Detokenizer`], [`ReplyParser`], then
//! [`StopMatcher`]. In between, [`grammar`] says which tokens may be drawn.

mod config;
mod control_tokens;
mod detokenizer;
mod escape;
#[cfg(test)]
pub(crate) mod fixtures;
mod gguf;
pub mod grammar;
mod merges;
mod pooling;
mod reply;
mod schema_types;
mod stop;
mod tekken;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod vocabulary;

use std::path::Path;

use config::Configs;
pub use detokenizer::{Detokenizer, Start};
pub use escape::unescape;
pub use pooling::PoolingSettings;
pub use reply::calls::is_name_letter;
pub use reply::{CallCheck, ReplyParser, ReplyShape};
pub use stop::StopMatcher;
pub use template::{ChatTemplate, RenderedChat, ScoreTemplate};
pub use tokenizer::{EncodeError, JoinedSegments, SpecialTokens, Tokenizer};
pub use vocabulary::Vocabulary;

use crate::request::{SamplingOptions, TokenId};

/// Everything in a model's folder that is not about tensors.
pub struct ModelText {
    pub tokenizer: Tokenizer,
    /// The chat template, or why there is none. A model without one can still complete raw prompts.
    pub chat_template: Result<ChatTemplate, String>,
    pub eos_tokens: Vec<TokenId>,
    /// How the tokenizer's configuration spells its `bos_token`.
    pub bos_text: Option<String>,
    /// How the configuration spells its `eos_token`, which is one of `eos_tokens`.
    pub eos_text: Option<String>,
    /// Sampling defaults from `generation_config.json`.
    pub sampling: SamplingOptions,
    /// Token sequences that a reply may not complete, from the same file.
    pub bad_words: Vec<Vec<TokenId>>,
    /// Tokens that a reply may not start with.
    pub bad_first_tokens: Vec<TokenId>,
    pub pooling: PoolingSettings,
    grammars: grammar::Compiler,
}

impl ModelText {
    pub fn load(dir: &Path) -> anyhow::Result<Self> {
        Self::load_with_template(dir, None)
    }

    /// `template` is Jinja source that replaces the model's own. Unlike the model's own, it must
    /// compile.
    pub fn load_with_template(dir: &Path, template: Option<&str>) -> anyhow::Result<Self> {
        let tokenizer = Tokenizer::load(dir)?;
        let configs = Configs::read(dir)?;
        let special_tokens = configs.special_tokens();
        let compile =
            |source: &str| ChatTemplate::compile(source, special_tokens.clone(), &tokenizer);
        let chat_template = match template {
            Some(source) => Ok(compile(source)?),
            None => configs.chat_templates(dir).and_then(|(default, tool_use)| {
                let mut template = compile(&default)?;
                let tool_use = tool_use.map(|source| {
                    ChatTemplate::compile_as(&source, true, special_tokens.clone(), &tokenizer)
                });
                template.tool_use = tool_use.transpose()?.map(Box::new);
                Ok(template)
            }),
        };
        let eos_tokens = configs.eos_tokens(&tokenizer);
        Ok(Self {
            bad_words: configs.bad_words(&eos_tokens)?,
            bad_first_tokens: configs.bad_first_tokens()?,
            eos_tokens,
            pooling: PoolingSettings::load(dir, &configs, chat_template.as_ref().ok(), &tokenizer)?,
            sampling: configs.sampling()?,
            bos_text: special_tokens.get("bos_token").cloned(),
            eos_text: special_tokens.get("eos_token").cloned(),
            chat_template: chat_template.map_err(|error| format!("{error:#}")),
            tokenizer,
            grammars: grammar::Compiler::default(),
        })
    }
}
