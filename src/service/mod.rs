//! The one way in to the engine, for every dialect and for the command line.
//!
//! Checks a prompt and its options, submits them, and turns the tokens that come back into text
//! events. Knows nothing of wire formats.

mod activity;
mod admission;
mod cache_scope;
mod gate;
mod lifecycle;
mod offload;
mod prepare;
mod prompt;
mod readers;
mod reply;
#[cfg(test)]
pub(crate) mod scripted;
mod spelling;
mod steering;
mod tenants;
#[cfg(test)]
mod tests;
mod tools;
mod transcriber;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;

pub use activity::Activity;
use activity::Board;
use admission::submit_together;
pub use gate::Gate;
use lifecycle::Lifecycle;
pub use offload::offload;
use prepare::prepare;
use prompt::PromptEncoder;
use reply::Accepted;
pub use reply::Reply;
use tenants::Tenant;
pub use tenants::{Caller, TenantOptions, Tenants};

use crate::media::Vision;
use crate::request::{
    AdapterId, Chat, Engine, Failure, Format, Limits, Prompt, ReplyOptions, Sampling,
    SamplingOptions, TokenId,
};
use crate::telemetry::RequestMeter;
use crate::text::ModelText;

pub struct Service {
    text: Arc<ModelText>,
    engine: Arc<dyn Engine>,
    vision: Option<Arc<Vision>>,
    settings: Settings,
    lifecycle: Lifecycle,
    board: Board,
    /// How long a reply may go unread.
    reader_patience: Option<Duration>,
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The name that replies and `/v1/models` report.
    pub model_name: String,
    /// The names of the engine's adapters, in the order of their ids.
    pub adapters: Vec<String>,
    /// For a request that names neither an adapter nor the model.
    pub default_adapter: Option<AdapterId>,
    /// Defaults for requests. They outrank the model's own.
    pub sampling: SamplingOptions,
    /// No reply is longer, whatever its request asks.
    pub max_tokens: Option<usize>,
    /// For a request that has none.
    pub stop: Vec<String>,
    /// For every request.
    pub ignore_eos: bool,
    /// For a request that has none.
    pub format: Option<Format>,
    /// A chat's own variables outrank these, name by name.
    pub template_variables: serde_json::Map<String, serde_json::Value>,
}

impl Service {
    pub fn new(
        text: ModelText,
        engine: Arc<dyn Engine>,
        mut settings: Settings,
    ) -> anyhow::Result<Self> {
        let text = Arc::new(text);
        let encoder = PromptEncoder { text: text.clone(), limits: engine.limits(), vision: None };
        let check = |options: &_| steering::steering(&encoder, &Sampling::resolve(options)?);
        check(&settings.sampling).context("bad sampling flag")?;
        settings.sampling = settings.sampling.or(text.sampling.clone());
        check(&settings.sampling).context("bad value in generation_config.json")?;
        let options = ReplyOptions {
            stop: settings.stop.clone(),
            format: settings.format.clone(),
            ..ReplyOptions::default()
        };
        prepare(&encoder, &Tenant::default(), vec![Prompt::Tokens(vec![0])], None, &options)
            .context("bad reply flag")?;
        if let Err(reason) = &text.chat_template {
            tracing::warn!("only raw prompts will work: {reason}");
        }
        let (lifecycle, board) = Default::default();
        Ok(Self { text, engine, vision: None, settings, lifecycle, board, reader_patience: None })
    }

    /// For an engine that has a [`Limits::geometry`].
    pub fn with_vision(self, vision: Option<Vision>) -> Self {
        Self { vision: vision.map(Arc::new), ..self }
    }

    pub fn watching_readers(self, patience: Duration) -> Self {
        Self { reader_patience: Some(patience), ..self }
    }

    /// For a dialect that has room for one reply: more choices are refused, and `--n` is not applied.
    pub async fn generate(
        &self,
        caller: &Caller,
        prompt: Prompt,
        options: &ReplyOptions,
    ) -> Result<Reply, Failure> {
        let mut options = options.clone();
        if options.sampling.n.replace(1).is_some_and(|choices| choices != 1) {
            return Err(Failure::invalid("n", "must be 1 here"));
        }
        Ok(self.generate_all(caller, vec![prompt], &options).await?.remove(0))
    }

    /// A reply for each choice of the first prompt, then of the next; or one refusal for them all.
    /// Resolves once they are queued. Dropping the future or a reply cancels it.
    ///
    /// The replies must be read concurrently, because one that found the queue full joins it only
    /// while it is being read.
    pub async fn generate_all(
        &self,
        caller: &Caller,
        prompts: Vec<Prompt>,
        options: &ReplyOptions,
    ) -> Result<Vec<Reply>, Failure> {
        let (Caller { tenant, origin }, arrived) = (caller, Instant::now());
        let start_meter = || RequestMeter::start(tenant.name.clone(), origin.clone(), arrived);
        let mut meters: Vec<_> = prompts.iter().map(|_| start_meter()).collect();
        let admit = || self.lifecycle.admit(self.engine.clone());
        // Held until every reply has its own, so that a drain never sees a gap.
        let mut pass = admit();
        match pass.guard(self.submit(tenant, prompts, options)).await.flatten() {
            Ok(accepted) => {
                meters.resize_with(accepted.len(), start_meter);
                let replies = accepted.into_iter().zip(meters);
                let mut replies =
                    replies.map(|(it, meter)| it.into_events(admit(), meter)).collect();
                if let Some(patience) = self.reader_patience {
                    replies = readers::watch_reader(replies, patience);
                }
                Ok(replies.into_iter().map(Reply).collect())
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
        tenant: &Arc<Tenant>,
        mut prompts: Vec<Prompt>,
        options: &ReplyOptions,
    ) -> Result<Vec<Accepted>, Failure> {
        self.lifecycle.check_accepting()?;
        self.engine.health()?;
        tenant.rates.admit()?;
        for prompt in &mut prompts {
            if let Prompt::Chat(chat) = prompt {
                self.complete(chat).await?;
            }
        }
        let (encoder, options) = (self.encoder(), self.with_defaults(options.clone()));
        let is_slow = |prompt: &Prompt| matches!(prompt, Prompt::Chat(chat) if chat.binds_calls() || chat.has_media());
        let is_slow = options.format.is_some() || prompts.iter().any(is_slow);
        let (owner, adapter) = (tenant.clone(), self.adapter_for(&options));
        let job = move || prepare(&encoder, &owner, prompts, adapter, &options);
        let prepared =
            if is_slow { tenant.slow_lane.run(job).await? } else { offload(job).await? };
        let (requests, transcribers): (Vec<_>, Vec<_>) = prepared.into_iter().unzip();
        let listings: Vec<_> = requests.iter().map(|it| self.board.list(it)).collect();
        let streams = submit_together(&self.engine, requests).await?;
        let parts = streams.into_iter().zip(transcribers).zip(listings);
        Ok(parts
            .map(|((tokens, transcriber), listing)| Accepted {
                tokens,
                transcriber,
                listing,
                tenant: tenant.clone(),
            })
            .collect())
    }

    /// Adds the server's and the model's defaults, and the server's cap on length.
    pub fn with_defaults(&self, mut options: ReplyOptions) -> ReplyOptions {
        options.sampling = options.sampling.or(self.settings.sampling.clone());
        if options.without_logprobs {
            options.sampling.n_probs = None;
        }
        options.max_tokens = options.max_tokens.into_iter().chain(self.settings.max_tokens).min();
        if options.stop.is_empty() {
            options.stop.clone_from(&self.settings.stop);
        }
        options.ignore_eos |= self.settings.ignore_eos;
        options.format = options.format.or_else(|| self.settings.format.clone());
        options
    }

    /// Gives a chat the server's template variables, and the files that its URLs name.
    async fn complete(&self, chat: &mut Chat) -> Result<(), Failure> {
        self.add_template_variables(chat);
        match self.encoder().vision_for(chat)? {
            Some(vision) => vision.fetch(chat).await,
            None => Ok(()),
        }
    }

    fn add_template_variables(&self, chat: &mut Chat) {
        for (name, value) in &self.settings.template_variables {
            chat.template_variables.entry(name).or_insert_with(|| value.clone());
        }
    }

    /// The text that a chat becomes.
    pub async fn render(&self, mut chat: Chat) -> Result<String, Failure> {
        self.add_template_variables(&mut chat);
        let encoder = self.encoder();
        offload(move || encoder.render_with_placeholders(&chat)).await
    }

    /// How long a chat's prompt is, with its pictures. It need not fit the context.
    pub async fn count_tokens(&self, caller: &Caller, mut chat: Chat) -> Result<usize, Failure> {
        self.complete(&mut chat).await?;
        let (encoder, is_slow) = (self.encoder(), chat.has_media());
        let job = move || encoder.count_tokens(&chat);
        if is_slow { caller.tenant.slow_lane.run(job).await } else { offload(job).await }
    }

    pub async fn tokenize(&self, text: String, add_special: bool) -> Result<Vec<TokenId>, Failure> {
        let encoder = self.encoder();
        offload(move || encoder.tokenize(&text, add_special)).await
    }

    /// Spells out special tokens too, so that it undoes [`tokenize`](Self::tokenize).
    pub async fn detokenize(&self, ids: Vec<TokenId>) -> Result<String, Failure> {
        let encoder = self.encoder();
        offload(move || encoder.detokenize(&ids)).await
    }

    /// The caller's own replies that are running or waiting, oldest first.
    pub fn activity(&self, caller: &Caller) -> Vec<Activity> {
        self.board.oldest_first(caller.tenant.id)
    }

    pub fn text(&self) -> &ModelText {
        &self.text
    }

    pub fn model_name(&self) -> &str {
        &self.settings.model_name
    }

    pub fn adapter_names(&self) -> &[String] {
        &self.settings.adapters
    }

    /// What will answer a request: an adapter, or the model itself.
    pub fn name_for(&self, options: &ReplyOptions) -> &str {
        self.adapter_for(options).map_or(self.model_name(), |id| &self.settings.adapters[id.0])
    }

    fn adapter_for(&self, options: &ReplyOptions) -> Option<AdapterId> {
        let Settings { model_name, adapters, default_adapter, .. } = &self.settings;
        let is_asked_for = |name: &String| options.model.as_ref() == Some(name);
        let named = adapters.iter().position(is_asked_for).map(AdapterId);
        named.or(default_adapter.filter(|_| !is_asked_for(model_name)))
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
        self.lifecycle.check_welcoming()?;
        self.engine.health()
    }

    /// Fails health checks, after `notice` refuses new requests too, and waits for the open ones.
    /// At `deadline`, fails those that remain.
    pub async fn drain(&self, notice: Duration, deadline: impl Future<Output = ()>) {
        self.lifecycle.drain(notice, deadline).await;
    }

    fn encoder(&self) -> PromptEncoder {
        PromptEncoder {
            text: self.text.clone(),
            limits: self.limits(),
            vision: self.vision.clone(),
        }
    }
}
