//! `POST /completion`.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::prompts::{RawPrompt, spell_out};
use super::settings::GenerationSettings;
use crate::http::body::JsonBody;
use crate::http::dialect::Dialect;
use crate::http::error::ErrorBody;
use crate::http::fields::required;
use crate::http::fields::unsupported::{self, refuse};
use crate::http::job::Job;
use crate::http::logprobs::{Position, positions};
use crate::http::openapi::{Describe, describe};
use crate::http::sse::{self, Frame};
use crate::http::timings::WireTimings;
use crate::request::{
    Completion, Ending, Failure, FinishReason, Output, Prompt, TokenId, Usage, optional_whole,
};
use crate::service::{Reply, Service};

pub struct RawCompletion {
    model: String,
    prompts: Vec<String>,
    settings: GenerationSettings,
    returns_tokens: bool,
    /// The replies that have streamed a line break.
    with_new_line: BTreeSet<usize>,
}

#[derive(Deserialize, JsonSchema)]
struct RawCompletionFields {
    /// A list that holds a token id is one prompt. Any other list is a list of prompts
    #[schemars(required)]
    prompt: Option<RawPrompt>,
    /// Fill `tokens` in a whole reply too
    return_tokens: Option<bool>,
    /// Another name for `n_probs`
    #[serde(default, deserialize_with = "optional_whole")]
    logprobs: Option<usize>,
}

impl Dialect for RawCompletion {
    const FIELDS: &[Describe] = &[describe::<RawCompletionFields>];
    const HAS_CHOICES: bool = true;

    type Whole = RawResults;
    type Chunk = RawResult;
    type Error = ErrorBody;

    fn read(body: &JsonBody, service: &Service) -> Result<(Job, Self), Failure> {
        refuse(body, unsupported::IN_RAW_PROMPTS)?;
        refuse(body, &[(&["echo"], &["false"]), (&["image_data"], &["[]"])])?;
        let RawCompletionFields { prompt, return_tokens, logprobs } = body.parse()?;
        let prompts = required("prompt", prompt)?.into_prompts()?;
        let vocabulary = service.text().tokenizer.vocabulary();
        let spelt = prompts.iter().map(|prompt| spell_out(prompt, vocabulary)).collect();

        let mut job = Job::read(body, prompts.into_iter().map(Prompt::Mixed).collect())?;
        job.options.sampling.penalties_count_prompt = true;
        if let Some(alternatives) = logprobs.filter(|&count| count > 0) {
            job.report_logprobs("logprobs", alternatives)?;
        }
        let settings = GenerationSettings::of(job.options.clone(), service);
        let completion = Self {
            model: service.name_for(&job.options).to_owned(),
            prompts: spelt,
            settings: settings.map_err(|failure| job.names.translate(failure))?,
            returns_tokens: return_tokens == Some(true),
            with_new_line: BTreeSet::new(),
        };
        Ok((job, completion))
    }

    async fn whole(self, replies: Vec<Reply>) -> Result<RawResults, Failure> {
        let replies = Reply::complete_all(replies).await?;
        let result = |(index, Completion { mut output, ending }): (usize, Completion)| {
            if !self.returns_tokens {
                output.token_ids.clear();
            }
            let summary = self.summary(index, &ending, output.text.contains('\n'));
            RawResult::new(index, output, ending.usage, Some(summary))
        };
        let mut results: Vec<_> = replies.into_iter().enumerate().map(result).collect();
        Ok(match results.len() {
            1 => RawResults::One(results.remove(0).into()),
            _ => RawResults::Several(results),
        })
    }

    fn output(&mut self, index: usize, output: Output, usage: Usage) -> Vec<Frame> {
        if output.text.contains('\n') {
            self.with_new_line.insert(index);
        }
        vec![sse::data(&RawResult::new(index, output, usage, None))]
    }

    fn finished(&mut self, index: usize, ending: Ending) -> Vec<Frame> {
        let summary = self.summary(index, &ending, self.with_new_line.contains(&index));
        vec![sse::data(&RawResult::new(index, Output::default(), ending.usage, Some(summary)))]
    }
}

impl RawCompletion {
    fn summary(&self, index: usize, ending: &Ending, has_new_line: bool) -> Summary {
        let is_cut = ending.reason == FinishReason::Length;
        let is_at_own_limit = ending.usage.completion_tokens as i64 == self.settings.n_predict;
        Summary {
            model: self.model.clone(),
            prompt: self.prompts[index / self.settings.n_cmpl].clone(),
            generation_settings: self.settings.clone(),
            has_new_line,
            truncated: is_cut && !is_at_own_limit,
            stop_type: match ending.stop_string {
                _ if is_cut => "limit",
                Some(_) => "word",
                None => "eos",
            },
            stopping_word: ending.stop_string.clone().unwrap_or_default(),
            tokens_cached: ending.usage.cached_tokens,
            timings: WireTimings::of([ending]),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum RawResults {
    One(Box<RawResult>),
    Several(Vec<RawResult>),
}

#[derive(Serialize, JsonSchema)]
pub struct RawResult {
    index: usize,
    content: String,
    tokens: Vec<TokenId>,
    /// Always -1: a reply is tied to no slot
    id_slot: i32,
    stop: bool,
    tokens_predicted: usize,
    tokens_evaluated: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_probabilities: Option<Vec<Position>>,
    #[serde(flatten)]
    summary: Option<Summary>,
}

// The fields that only a finished reply has.
#[derive(Serialize, JsonSchema)]
struct Summary {
    model: String,
    prompt: String,
    generation_settings: GenerationSettings,
    has_new_line: bool,
    /// The reply ran out of context
    truncated: bool,
    /// eos, limit or word
    stop_type: &'static str,
    stopping_word: String,
    tokens_cached: usize,
    timings: WireTimings,
}

impl RawResult {
    fn new(index: usize, output: Output, usage: Usage, summary: Option<Summary>) -> Self {
        Self {
            index,
            content: output.text,
            tokens: output.token_ids,
            id_slot: -1,
            stop: summary.is_some(),
            tokens_predicted: usage.completion_tokens,
            tokens_evaluated: usage.prompt_tokens,
            completion_probabilities: positions(output.logprobs),
            summary,
        }
    }
}
