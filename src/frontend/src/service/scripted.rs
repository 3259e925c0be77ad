//! A test engine that replays a script of tokens.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{BoxFuture, ready};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{ModelLoader, ModelSpec, Service, Settings};
use crate::request::{
    Engine, Failure, FinishReason, Limits, Logprobs, Request, Task, Token, TokenEvent, TokenId,
    TokenStream,
};
use crate::text::fixtures::{self, EOS};

pub const LIMITS: Limits = Limits {
    vocab_size: 300,
    pooled_size: 2,
    max_sequence_tokens: 128,
    tasks: &[Task::Generate],
    max_num_seqs: 4,
    max_queue: 1024,
    queue_timeout: Duration::from_mins(10),
    geometry: None,
};

/// A token id inside the logits but unknown to the tokenizer. It is every position's
/// second-likeliest token.
pub const PADDING: TokenId = 299;

#[derive(Default)]
pub struct ScriptedEngine {
    script: Vec<TokenId>,
    submissions: watch::Sender<Vec<Submission>>,
    pub cached_tokens: Mutex<usize>,
    pub refusal: Mutex<Option<Failure>>,
    /// The most replies that may be open at once.
    pub max_open: Mutex<Option<usize>>,
    /// Replaces the tasks of [`LIMITS`].
    pub tasks: Mutex<Option<&'static [Task]>>,
    pub illness: Mutex<Option<Failure>>,
}

#[derive(Clone)]
pub struct Submission {
    pub request: Request,
    /// Continues the reply by hand, and closes when the reply is dropped.
    pub events: mpsc::UnboundedSender<TokenEvent>,
}

impl ScriptedEngine {
    /// Answers every request with these tokens, up to its limits, and then falls silent.
    pub fn sampling(script: Vec<TokenId>) -> Arc<Self> {
        Arc::new(Self { script, ..Self::default() })
    }

    /// Answers with a token for each byte of `text`, then EOS.
    pub fn saying(text: &str) -> Arc<Self> {
        Self::sampling([fixtures::ids(text), vec![EOS]].concat())
    }

    /// Answers with `text` and leaves the reply open.
    pub fn stalling_after(text: &str) -> Arc<Self> {
        Self::sampling(fixtures::ids(text))
    }

    pub fn service(self: &Arc<Self>) -> Service {
        self.service_with(&[], Settings { model_name: "tiny".into(), ..Settings::default() })
    }

    pub fn service_with(self: &Arc<Self>, files: &[(&str, &str)], settings: Settings) -> Service {
        Service::new(fixtures::model(files), self.clone(), settings).unwrap()
    }

    /// The newest submission. Waits if there has been none.
    pub async fn latest(&self) -> Submission {
        let mut submissions = self.submissions.subscribe();
        submissions.wait_for(|all| !all.is_empty()).await.unwrap().last().unwrap().clone()
    }

    fn start(&self, request: Request) -> TokenStream {
        let (events, receiver) = mpsc::unbounded_channel();
        let cached_tokens = *self.cached_tokens.lock().unwrap();
        let scored = request.prompt[1..].iter().filter(|_| request.prompt_logprobs);
        let prompt_logprobs = scored.filter_map(|&id| logprobs(&request, id)).collect();
        events.send(TokenEvent::Started { cached_tokens, prompt_logprobs }).unwrap();
        self.play(&request).into_iter().for_each(|event| events.send(event).unwrap());
        self.submissions.send_modify(|all| all.push(Submission { request, events }));
        UnboundedReceiverStream::new(receiver).boxed()
    }

    fn play(&self, request: &Request) -> Vec<TokenEvent> {
        let pooled = request.pooling.map(|_| vec![request.prompt.len() as f32, 1.0]);
        let mut events = Vec::from_iter(pooled.map(TokenEvent::Pooled));
        for &id in self.script.iter().take(request.max_tokens) {
            events.push(TokenEvent::Token(Token { id, logprobs: logprobs(request, id) }));
            if request.stop_tokens.contains(&id) {
                events.push(TokenEvent::Finished(FinishReason::Stop));
                return events;
            }
        }
        if events.len() >= request.max_tokens {
            events.push(TokenEvent::Finished(FinishReason::Length));
        }
        events
    }
}

fn logprobs(request: &Request, id: TokenId) -> Option<Logprobs> {
    request.sampling.logprobs.map(|count| Logprobs {
        chosen: -0.1,
        top: [(id, -0.1), (PADDING, f32::NEG_INFINITY)].into_iter().take(count).collect(),
    })
}

impl Engine for ScriptedEngine {
    fn limits(&self) -> Limits {
        Limits { tasks: self.tasks.lock().unwrap().unwrap_or(LIMITS.tasks), ..LIMITS }
    }

    fn submit_all(
        &self,
        requests: Vec<Request>,
    ) -> BoxFuture<'_, Result<Vec<TokenStream>, Failure>> {
        if let Some(refusal) = self.refusal.lock().unwrap().clone() {
            return ready(Err(refusal)).boxed();
        }
        let open = self.submissions.borrow().iter().filter(|it| !it.events.is_closed()).count();
        if let Some(limit) = self.max_open.lock().unwrap().filter(|&it| open + requests.len() > it)
        {
            return ready(Err(Failure::QueueFull { limit })).boxed();
        }
        ready(Ok(requests.into_iter().map(|it| self.start(it)).collect())).boxed()
    }

    fn health(&self) -> Result<(), Failure> {
        self.illness.lock().unwrap().clone().map_or(Ok(()), Err)
    }
}

impl Service {
    /// Describes this service as a model that loads at once and takes no memory.
    pub fn spec(&self) -> ModelSpec {
        ModelSpec {
            name: self.model_name().into(),
            aliases: Vec::new(),
            adapters: self.adapter_names().into(),
            answers_to_any_name: false,
            limits: self.limits(),
            idle_timeout: None,
            version: String::new(),
            memory: Default::default(),
            loader: Arc::new(self.clone()),
        }
    }
}

impl ModelLoader for Service {
    fn load(&self) -> BoxFuture<'_, anyhow::Result<Service>> {
        ready(Ok(self.clone())).boxed()
    }

    fn health(&self) -> Result<(), Failure> {
        self.engine.health()
    }
}
