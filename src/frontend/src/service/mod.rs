//! The one way in to the engine, for every API and for the command line.
//!
//! Checks a prompt and its options, submits them, and turns the tokens that come back into text
//! events. Knows nothing of wire formats. Start with `generation.rs`.

mod activity;
mod admission;
mod bad_words;
mod cache_scope;
mod generation;
mod lifecycle;
mod logits_processors;
mod narrowing;
mod offload;
mod output_processor;
mod pooling;
mod prepare;
mod prompt;
mod readers;
mod reasoning_budget;
mod registry;
mod reply;
mod reply_reader;
#[cfg(test)]
pub(crate) mod scripted;
mod settings;
mod spelling;
mod tenants;
#[cfg(test)]
mod tests;
mod tools;
mod unclosed_reasoning;
mod usage;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;

use activity::ActiveRequests;
pub use activity::Activity;
pub use admission::Arrival;
pub use cache_scope::KeyScope;
use lifecycle::{Lifecycle, RequestGuard};
use offload::WorkKind;
use prepare::prepare;
use prompt::Preprocessor;
use registry::InUse;
pub use registry::{ModelLoader, ModelRegistry, ModelSpec};
pub use reply::Reply;
pub use settings::Settings;
pub use tenants::{Allowance, Caller, TenantOptions, Tenants, near_miss};
pub use usage::{UsageCounts, UsageKey, UsageLog};

use crate::media::Vision;
use crate::request::{
    Chat, Engine, Failure, Limits, Prompt, ReplyOptions, Sampling, Task, TokenId,
};
use crate::telemetry::RequestMeter;
use crate::text::ModelText;
use crate::text::grammar::CompileBudget;

/// One loaded model. The registry gives each call a clone.
#[derive(Clone)]
pub struct Service {
    preprocessor: Preprocessor,
    engine: Arc<dyn Engine>,
    settings: Arc<Settings>,
    /// Replaced by the registry's lifecycle when the model is registered.
    lifecycle: Lifecycle,
    active_requests: Arc<ActiveRequests>,
    /// How long a reply may go unread.
    reader_timeout: Option<Duration>,
    /// Tells the registry that the model has a call. It must be dropped after `engine`.
    in_use: Option<Arc<InUse>>,
}

impl Service {
    pub fn new(
        text: ModelText,
        engine: Arc<dyn Engine>,
        mut settings: Settings,
    ) -> anyhow::Result<Self> {
        let preprocessor =
            Preprocessor { text: Arc::new(text), limits: engine.limits(), vision: None };
        if engine.limits().tasks.contains(&Task::Generate) {
            resolve_reply_defaults(&preprocessor, &mut settings)?;
        }
        let (lifecycle, active_requests) = Default::default();
        Ok(Self {
            preprocessor,
            engine,
            settings: settings.into(),
            lifecycle,
            active_requests,
            reader_timeout: None,
            in_use: None,
        })
    }

    /// Adds image and video support, for an engine that has a [`Limits::geometry`].
    pub fn with_vision(mut self, vision: Option<Vision>) -> Self {
        self.preprocessor.vision = vision.map(Arc::new);
        self
    }

    pub fn watching_readers(self, timeout: Duration) -> Self {
        Self { reader_timeout: Some(timeout), ..self }
    }

    /// Adds the server's and the model's defaults, and the server's cap on length.
    pub fn with_defaults(&self, options: ReplyOptions) -> ReplyOptions {
        self.settings.apply_to(options)
    }

    /// Adds the server's template variables to a chat, puts its results in order, and fetches the
    /// files that its URLs name.
    async fn prepare_chat(&self, caller: &Caller, chat: &mut Chat) -> Result<(), Failure> {
        self.settings.add_template_variables(chat);
        chat.pair_results();
        match self.preprocessor.vision_for(chat)? {
            Some(vision) => vision.fetch(chat, &|bytes| caller.admission.grow(bytes)).await,
            None => Ok(()),
        }
    }

    /// Renders a chat to its prompt text.
    pub async fn render(&self, caller: &Caller, mut chat: Chat) -> Result<String, Failure> {
        self.settings.add_template_variables(&mut chat);
        chat.pair_results();
        let preprocessor = self.preprocessor.clone();
        caller.offload(move || preprocessor.render_with_placeholders(&chat)).await
    }

    /// Counts the tokens of a chat's prompt, images included. The prompt need not fit the context.
    pub async fn count_tokens(&self, caller: &Caller, mut chat: Chat) -> Result<usize, Failure> {
        self.prepare_chat(caller, &mut chat).await?;
        let (preprocessor, work_kind) = (self.preprocessor.clone(), WorkKind::slowest_in(&chat));
        caller.offload_as(work_kind, move |_| preprocessor.count_tokens(&chat)).await
    }

    pub async fn tokenize(
        &self,
        caller: &Caller,
        text: String,
        add_special: bool,
    ) -> Result<Vec<TokenId>, Failure> {
        let preprocessor = self.preprocessor.clone();
        caller.offload(move || preprocessor.tokenize(&text, add_special)).await
    }

    /// Spells out special tokens too, so that it undoes [`tokenize`](Self::tokenize).
    pub async fn detokenize(&self, caller: &Caller, ids: Vec<TokenId>) -> Result<String, Failure> {
        let preprocessor = self.preprocessor.clone();
        caller.offload(move || preprocessor.detokenize(&ids)).await
    }

    /// The caller's own replies that are running or waiting, oldest first.
    pub fn activity(&self, caller: &Caller) -> Vec<Activity> {
        self.active_requests.oldest_first(caller.key_scope())
    }

    pub fn text(&self) -> &ModelText {
        &self.preprocessor.text
    }

    pub fn model_name(&self) -> &str {
        &self.settings.model_name
    }

    pub fn adapter_names(&self) -> &[String] {
        &self.settings.adapters
    }

    /// The name of what will answer a request: an adapter, or the model itself.
    pub fn name_for(&self, options: &ReplyOptions) -> &str {
        let adapter = self.settings.adapter_for(options);
        adapter.map_or(self.model_name(), |id| &self.settings.adapters[id.0])
    }

    /// Why chats are refused, if they are.
    pub fn chat_problem(&self) -> Option<&str> {
        self.text().chat_template.as_ref().err().map(String::as_str)
    }

    pub fn vision(&self) -> Option<&Vision> {
        self.preprocessor.vision.as_deref()
    }

    pub fn limits(&self) -> Limits {
        self.engine.limits()
    }

    /// Whether new requests are accepted. A full queue is still healthy.
    pub fn health(&self) -> Result<(), Failure> {
        self.lifecycle.check_welcoming()?;
        self.engine.health()
    }

    /// Fails unless a new call for `task` can be served now.
    fn check_ready_for(&self, task: Task) -> Result<(), Failure> {
        self.lifecycle.check_accepting()?;
        self.engine.health()?;
        check_task(self.limits(), task)
    }

    fn start_meter(&self, caller: &Caller, arrived: Instant) -> RequestMeter {
        let (tenant, model) = (caller.tenant.name.clone(), self.settings.label());
        RequestMeter::start(tenant, Some(model), caller.origin.clone(), arrived)
    }

    fn request_guard(&self) -> RequestGuard {
        self.lifecycle.admit(self.engine.clone(), self.in_use.clone())
    }
}

fn check_task(limits: Limits, task: Task) -> Result<(), Failure> {
    if limits.tasks.contains(&task) {
        return Ok(());
    }
    let deed = match task {
        Task::Generate => "generate text",
        Task::Embed => "make embeddings",
        Task::Score => "rerank",
    };
    Err(Failure::invalid("model", format!("this model does not {deed}")))
}

/// Adds the model's own sampling defaults to the server's, and checks them all once at start.
fn resolve_reply_defaults(
    preprocessor: &Preprocessor,
    settings: &mut Settings,
) -> anyhow::Result<()> {
    let check = |options: &_| {
        logits_processors::logits_processors(preprocessor, &Sampling::resolve(options)?)
    };
    check(&settings.sampling).context("bad sampling flag")?;
    settings.sampling = settings.sampling.clone().or(preprocessor.text.sampling.clone());
    check(&settings.sampling).context("bad value in generation_config.json")?;
    let options = ReplyOptions {
        stop: settings.stop.clone(),
        format: settings.format.clone(),
        ..ReplyOptions::default()
    };
    let (prompts, budget) = (vec![Prompt::Tokens(vec![0])], CompileBudget::default());
    prepare(preprocessor, &Caller::default(), prompts, None, &options, &budget)
        .context("bad reply flag")?;
    if let Err(reason) = &preprocessor.text.chat_template {
        tracing::warn!("only raw prompts will work: {reason}");
    }
    Ok(())
}
