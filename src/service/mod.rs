//! The one way in to the engine, for every dialect and for the command line.
//!
//! Checks a prompt and its options, submits them, and turns the tokens that come back into text
//! events. Knows nothing of wire formats.

mod cache_scope;
mod gate;
mod lifecycle;
mod offload;
mod prompt;
mod reply;
#[cfg(test)]
pub(crate) mod scripted;
#[cfg(test)]
mod tests;
mod transcriber;

use std::sync::Arc;

use anyhow::Context;

use cache_scope::cache_scope;
pub use gate::Gate;
use lifecycle::{Lifecycle, Pass};
pub use offload::offload;
use prompt::{EncodedPrompt, PromptEncoder};
pub use reply::Reply;
use transcriber::Transcriber;

use crate::request::{
    Engine, Failure, Limits, Prompt, ReplyOptions, Request, Sampling, SamplingOptions, TenantId,
    TokenId, TokenStream,
};
use crate::telemetry::{DEFAULT_TENANT, RequestMeter};
use crate::text::{Detokenizer, ModelText, Start, StopMatcher};

pub struct Service {
    text: Arc<ModelText>,
    engine: Arc<dyn Engine>,
    settings: Settings,
    lifecycle: Lifecycle,
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The name that replies and `/v1/models` report.
    pub model_name: String,
    /// Defaults for requests. They outrank the model's own.
    pub sampling: SamplingOptions,
    /// No reply is longer, whatever its request asks.
    pub max_tokens: Option<usize>,
}

impl Service {
    pub fn new(
        text: ModelText,
        engine: Arc<dyn Engine>,
        mut settings: Settings,
    ) -> anyhow::Result<Self> {
        Sampling::resolve(settings.sampling).context("bad sampling flag")?;
        settings.sampling = settings.sampling.or(text.sampling);
        Sampling::resolve(settings.sampling).context("bad value in generation_config.json")?;
        if let Err(reason) = &text.chat_template {
            tracing::warn!("only raw prompts will work: {reason}");
        }
        Ok(Self { text: Arc::new(text), engine, settings, lifecycle: Lifecycle::default() })
    }

    /// Resolves once the request is queued or refused. Dropping the future or the reply cancels it.
    pub async fn generate(&self, prompt: Prompt, options: &ReplyOptions) -> Result<Reply, Failure> {
        let mut meter = RequestMeter::start(DEFAULT_TENANT);
        let mut pass = self.lifecycle.admit(self.engine.clone());
        match self.submit(prompt, options, &mut pass).await {
            Ok((tokens, transcriber)) => {
                meter.accepted(transcriber.usage().prompt_tokens);
                Ok(Reply::new(tokens, transcriber, pass, meter))
            }
            Err(failure) => {
                meter.failed(&failure);
                Err(failure)
            }
        }
    }

    async fn submit(
        &self,
        prompt: Prompt,
        options: &ReplyOptions,
        pass: &mut Pass,
    ) -> Result<(TokenStream, Transcriber), Failure> {
        self.health()?;
        let sampling = Sampling::resolve(options.sampling.or(self.settings.sampling))?;
        let stops = StopMatcher::new(&options.stop)?;
        let cache_scope = cache_scope(options.cache_salt.as_deref())?;
        let is_chat = matches!(prompt, Prompt::Chat(_));
        let encoder = self.encoder();
        let EncodedPrompt { ids: prompt, branch_points } =
            offload(move || encoder.encode(prompt)).await?;

        let detokenizer = self.detokenizer_after(if is_chat { &[] } else { &prompt });
        let transcriber = Transcriber::new(self.text.clone(), detokenizer, stops, prompt.len());
        let room = self.limits().max_sequence_tokens - prompt.len();
        let caps = [options.max_tokens, self.settings.max_tokens];
        let request = Request {
            tenant: TenantId::default(),
            cache_scope,
            prompt,
            branch_points,
            max_tokens: caps.into_iter().flatten().fold(room, usize::min),
            stop_tokens: if options.ignore_eos { Vec::new() } else { self.text.eos_tokens.clone() },
            sampling,
        };
        Ok((pass.guard(self.engine.submit(request)).await??, transcriber))
    }

    pub async fn tokenize(&self, text: String, add_special: bool) -> Result<Vec<TokenId>, Failure> {
        let encoder = self.encoder();
        offload(move || encoder.tokenize(&text, add_special)).await
    }

    /// Spells out special tokens too, so that it undoes [`tokenize`](Self::tokenize).
    pub async fn detokenize(&self, ids: Vec<TokenId>) -> Result<String, Failure> {
        let (encoder, detokenizer) = (self.encoder(), self.detokenizer_after(&[]));
        offload(move || encoder.detokenize(&ids, detokenizer)).await
    }

    pub fn model_name(&self) -> &str {
        &self.settings.model_name
    }

    pub fn limits(&self) -> Limits {
        self.engine.limits()
    }

    /// Whether new requests are welcome. A full queue is still healthy.
    pub fn health(&self) -> Result<(), Failure> {
        self.lifecycle.check_serving()?;
        self.engine.health()
    }

    /// Refuses new requests and waits for the open ones. At `deadline`, fails those that remain.
    pub async fn drain(&self, deadline: impl Future<Output = ()>) {
        self.lifecycle.drain(deadline).await;
    }

    fn encoder(&self) -> PromptEncoder {
        PromptEncoder { text: self.text.clone(), limits: self.limits() }
    }

    fn detokenizer_after(&self, earlier: &[TokenId]) -> Detokenizer {
        let vocabulary = self.text.tokenizer.vocabulary();
        let has_text = earlier.iter().any(|&id| !vocabulary.is_special(id));
        Detokenizer::new(vocabulary, if has_text { Start::MidText } else { Start::NewText })
    }
}
