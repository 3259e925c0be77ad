//! What the files of a model that embeds or reranks say of its texts and its vectors.

use std::path::Path;

use anyhow::Result;
use slabserve_files::sentence_transformers::{Modules, TextSettings};

use super::config::Configs;
use super::template::ScoreTemplate;
use super::{ChatTemplate, Tokenizer};

pub struct PoolingSettings {
    pub text: TextSettings,
    pub normalizes: bool,
    /// If not set, the tokens of a prompt are left out of the pooling.
    pub includes_prompt: bool,
    /// A reranker without one takes a query and a document as the tokenizer's pair.
    pub score_template: Option<ScoreTemplate>,
}

impl PoolingSettings {
    pub(super) fn load(
        dir: &Path,
        configs: &Configs,
        chat_template: Option<&ChatTemplate>,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let (modules, model) = (Modules::read(dir)?, configs.model());
        let class = model["architectures"][0].as_str().unwrap_or_default();
        let scores = modules.logit_score.is_some() || class.ends_with("ForSequenceClassification");
        let of_family = (model["model_type"] == "qwen3").then_some(ScoreTemplate::QWEN3);
        let sources = chat_template.map(ChatTemplate::source).into_iter().chain(of_family);
        let compile = |source| ScoreTemplate::compile(source, configs.special_tokens(), tokenizer);
        Ok(Self {
            text: TextSettings::read(dir)?,
            normalizes: modules.normalizes,
            includes_prompt: modules.pooling.is_none_or(|pooling| pooling.includes_prompt),
            score_template: sources
                .filter(|_| scores)
                .map(compile)
                .find_map(Result::transpose)
                .transpose()?,
        })
    }
}
