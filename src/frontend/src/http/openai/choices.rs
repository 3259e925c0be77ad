//! What chat and text completions share: an envelope of choices, sent whole or in chunks.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::http::body::JsonBody;
use crate::http::dialect::Dialect;
use crate::http::error::ErrorBody;
use crate::http::job::{Delivery, Job};
use crate::http::openapi::Describe;
use crate::http::sse::{self, Frame};
use crate::http::timings::WireTimings;
use crate::http::{new_id, unix_time};
use crate::request::{Completion, Ending, Failure, FinishReason, Output, Usage};
use crate::service::{Reply, Service};

/// What differs between chat completions and text completions.
pub trait CompletionKind: Sized + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    const FIELDS: &[Describe];

    /// A choice, apart from its index and finish reason.
    type Whole: Serialize + JsonSchema;
    type Delta: Serialize + JsonSchema;

    fn read(body: &JsonBody, service: &Service) -> Result<(Job, Self), Failure>;

    fn whole(&self, output: Output) -> Self::Whole;

    /// The first delta of a streamed choice, if the route has one.
    fn opening() -> Option<Self::Delta>;

    fn delta(&mut self, choice: usize, output: Output) -> Self::Delta;

    fn last_delta(&mut self, choice: usize) -> Self::Delta {
        self.delta(choice, Output::default())
    }
}

pub struct Choices<K> {
    header: Header,
    usage_at_end: bool,
    usage_on_every_chunk: bool,
    /// The usage of each choice that has started.
    usages: BTreeMap<usize, Usage>,
    endings: Vec<Ending>,
    kind: K,
}

#[derive(Deserialize, JsonSchema)]
pub struct StreamFields {
    stream_options: Option<StreamOptions>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct StreamOptions {
    /// End with a chunk that has no choices, but the totals
    include_usage: Option<bool>,
    /// Put running totals on every chunk
    continuous_usage_stats: Option<bool>,
}

impl<K: CompletionKind> Dialect for Choices<K> {
    const FIELDS: &[Describe] = K::FIELDS;
    const HAS_CHOICES: bool = true;

    type Whole = Envelope<K::Whole>;
    type Chunk = Envelope<K::Delta>;
    type Error = ErrorBody;

    fn read(body: &JsonBody, service: &Service) -> Result<(Job, Self), Failure> {
        let (job, kind) = K::read(body, service)?;
        let options = body.parse::<StreamFields>()?.stream_options.unwrap_or_default();
        let is_whole = matches!(job.delivery, Delivery::Whole);
        let choices = Self {
            header: Header {
                id: new_id(K::ID_PREFIX),
                object: if is_whole { K::OBJECT } else { K::CHUNK_OBJECT },
                created: unix_time(),
                model: service.name_for(&job.options).to_owned(),
            },
            usage_at_end: options.include_usage == Some(true),
            usage_on_every_chunk: options.continuous_usage_stats == Some(true),
            usages: BTreeMap::new(),
            endings: Vec::new(),
            kind,
        };
        Ok((job, choices))
    }

    async fn whole(self, replies: Vec<Reply>) -> Result<Self::Whole, Failure> {
        let replies = Reply::complete_all(replies).await?;
        let usage: Usage = replies.iter().map(|reply| reply.ending.usage).sum();
        let timings = Some(WireTimings::of(replies.iter().map(|reply| &reply.ending)));
        let choice = |(index, Completion { output, ending })| {
            Choice::new(index, self.kind.whole(output), Some(ending.reason))
        };
        let choices = replies.into_iter().enumerate().map(choice).collect();
        Ok(Envelope { header: self.header, choices, usage: Some(Some(usage.into())), timings })
    }

    fn output(&mut self, index: usize, output: Output, usage: Usage) -> Vec<Frame> {
        let choice = Choice::new(index, self.kind.delta(index, output), None);
        self.advance(choice, usage, None)
    }

    fn finished(&mut self, index: usize, ending: Ending) -> Vec<Frame> {
        let choice = Choice::new(index, self.kind.last_delta(index), Some(ending.reason));
        let frames = self.advance(choice, ending.usage, Some(WireTimings::of([&ending])));
        self.endings.push(ending);
        frames
    }

    fn closing(self) -> Vec<Frame> {
        let timings = Some(WireTimings::of(&self.endings));
        let totals = self.usage_at_end.then(|| self.chunk(None, timings));
        totals.into_iter().chain([Frame::default().data("[DONE]")]).collect()
    }
}

impl<K: CompletionKind> Choices<K> {
    fn advance(
        &mut self,
        choice: Choice<K::Delta>,
        usage: Usage,
        timings: Option<WireTimings>,
    ) -> Vec<Frame> {
        // The opening waits for the first token, because load tools time the first chunk.
        let is_first = self.usages.insert(choice.index, usage).is_none();
        let opening = if is_first { K::opening() } else { None };
        let opening = opening.map(|it| self.chunk(Some(Choice::new(choice.index, it, None)), None));
        opening.into_iter().chain([self.chunk(Some(choice), timings)]).collect()
    }

    fn chunk(&self, choice: Option<Choice<K::Delta>>, timings: Option<WireTimings>) -> Frame {
        let with_usage = self.usage_on_every_chunk || choice.is_none();
        let usage = with_usage.then(|| self.usages.values().copied().sum::<Usage>().into());
        let usage = (with_usage || self.usage_at_end).then_some(usage);
        let choices = Vec::from_iter(choice);
        sse::data(&Envelope { header: self.header.clone(), choices, usage, timings })
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{C}Envelope")]
pub struct Envelope<C> {
    #[serde(flatten)]
    header: Header,
    choices: Vec<Choice<C>>,
    /// Absent, `null` while the totals are still to come, or the totals
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Option<CompletionUsage>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<WireTimings>,
}

// The fields that are the same on every chunk of a stream.
#[derive(Clone, Serialize, JsonSchema)]
struct Header {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct Choice<C> {
    /// Counts the choices of the first prompt, then those of the next
    index: usize,
    #[serde(flatten)]
    content: C,
    finish_reason: Option<&'static str>,
}

impl<C> Choice<C> {
    fn new(index: usize, content: C, reason: Option<FinishReason>) -> Self {
        Self { index, content, finish_reason: reason.map(FinishReason::as_str) }
    }
}

#[derive(Serialize, JsonSchema)]
struct CompletionUsage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct PromptDetails {
    pub cached_tokens: usize,
}

impl From<Usage> for CompletionUsage {
    fn from(usage: Usage) -> Self {
        let Usage { prompt_tokens, cached_tokens, completion_tokens, .. } = usage;
        Self {
            prompt_tokens,
            completion_tokens,
            total_tokens: usage.total_tokens(),
            prompt_tokens_details: PromptDetails { cached_tokens },
        }
    }
}
