//! The one way in to the engine, for every dialect and for the command line.
//!
//! Checks a prompt and its options, submits them, and turns the tokens that come back into text
//! events. Knows nothing of wire formats.

mod admission;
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
use futures_util::future::try_join_all;

use admission::submit_together;
use cache_scope::cache_scope;
pub use gate::Gate;
use lifecycle::Lifecycle;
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
        Ok(self.generate_all(vec![prompt], options).await?.remove(0))
    }

    /// A reply for each prompt, or one refusal for them all. The replies must be read concurrently,
    /// because a prompt that found the queue full joins it only while its reply is being read.
    pub async fn generate_all(
        &self,
        prompts: Vec<Prompt>,
        options: &ReplyOptions,
    ) -> Result<Vec<Reply>, Failure> {
        let meters: Vec<_> = prompts.iter().map(|_| RequestMeter::start(DEFAULT_TENANT)).collect();
        let admit = || self.lifecycle.admit(self.engine.clone());
        // Held until every reply has its own, so that a drain never sees a gap.
        let mut pass = admit();
        match pass.guard(self.submit(prompts, options)).await.flatten() {
            Ok(accepted) => {
                let replies =
                    accepted.into_iter().zip(meters).map(|((tokens, transcriber), mut meter)| {
                        meter.accepted(transcriber.usage().prompt_tokens);
                        Reply::new(tokens, transcriber, admit(), meter)
                    });
                Ok(replies.collect())
            }
            Err(failure) => {
                meters.into_iter().for_each(|meter| meter.failed(&failure));
                Err(failure)
            }
        }
    }

    /// Checks every prompt before the engine sees any.
    async fn submit(
        &self,
        prompts: Vec<Prompt>,
        options: &ReplyOptions,
    ) -> Result<Vec<(TokenStream, Transcriber)>, Failure> {
        self.health()?;
        let prepared =
            try_join_all(prompts.into_iter().map(|prompt| self.prepare(prompt, options)));
        let (requests, transcribers): (_, Vec<_>) = prepared.await?.into_iter().unzip();
        let streams = submit_together(&self.engine, requests).await?;
        Ok(streams.into_iter().zip(transcribers).collect())
    }

    async fn prepare(
        &self,
        prompt: Prompt,
        options: &ReplyOptions,
    ) -> Result<(Request, Transcriber), Failure> {
        let mut sampling = options.sampling.or(self.settings.sampling);
        if options.without_logprobs {
            sampling.n_probs = None;
        }
        let sampling = Sampling::resolve(sampling)?;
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
        Ok((request, transcriber))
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

    /// Why chats are refused, if they are.
    pub fn chat_problem(&self) -> Option<&str> {
        self.text.chat_template.as_ref().err().map(String::as_str)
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
