//! `POST /v1/completions`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::choices::{CompletionKind, StreamFields};
use crate::http::body::JsonBody;
use crate::http::fields::unsupported::{self, refuse};
use crate::http::fields::{PromptList, TextOrList, required};
use crate::http::job::Job;
use crate::http::openapi::{Describe, describe};
use crate::request::{Failure, Output, Prompt, TokenLogprobs, optional_whole};
use crate::service::Service;

pub struct TextCompletion {
    /// Whether logprobs were requested. An echo alone cannot tell: a one-token prompt has none
    /// either way.
    has_logprobs: bool,
}

impl CompletionKind for TextCompletion {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    const FIELDS: &[Describe] = &[describe::<CompletionFields>, describe::<StreamFields>];

    type Whole = Continuation;
    type Delta = Continuation;

    fn read(body: &JsonBody, service: &Service) -> Result<(Job, Self), Failure> {
        refuse(body, unsupported::IN_RAW_PROMPTS)?;
        let CompletionFields { prompt, logprobs, echo } = body.parse()?;
        let prompts = required("prompt", prompt)?.into_prompts(Prompt::Text, Prompt::Tokens);
        let mut job = Job::read(body, prompts)?;
        job.options.echo = echo == Some(true);
        if let Some(alternatives) = logprobs {
            job.report_logprobs("logprobs", alternatives)?;
        }
        let has_logprobs = service.with_defaults(job.options.clone()).sampling.n_probs.is_some();
        Ok((job, Self { has_logprobs }))
    }

    fn whole(&self, output: Output) -> Continuation {
        let (mut text, mut logprobs) = (String::new(), LogprobLists::default());
        if let Some(echo) = output.echo {
            text = echo.text;
            logprobs.push_unpredicted(&echo.first_token);
            echo.logprobs.iter().for_each(|token| logprobs.push(token));
        }
        output.logprobs.iter().for_each(|token| logprobs.push(token));
        let logprobs = (self.has_logprobs && !logprobs.tokens.is_empty()).then_some(logprobs);
        Continuation { text: text + &output.text, logprobs }
    }

    fn opening() -> Option<Continuation> {
        None
    }

    fn delta(&mut self, _: usize, output: Output) -> Continuation {
        self.whole(output)
    }
}

#[derive(Deserialize, JsonSchema)]
struct CompletionFields {
    #[schemars(required)]
    prompt: Option<TextOrList<PromptList>>,
    /// Report the logprob of each token, and of this many of the likeliest at its position
    #[serde(default, deserialize_with = "optional_whole")]
    logprobs: Option<usize>,
    /// Start the text, and any logprobs, with the prompt
    echo: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct Continuation {
    text: String,
    logprobs: Option<LogprobLists>,
}

/// OpenAI's older shape: parallel lists, with an entry for each token
#[derive(Default, Serialize, JsonSchema)]
struct LogprobLists {
    tokens: Vec<String>,
    // These are f64 like the numbers in the maps, because evaluation suites compare the two
    // exactly.
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
}

impl LogprobLists {
    fn push(&mut self, token: &TokenLogprobs) {
        self.tokens.push(spelling(&token.chosen.bytes));
        self.token_logprobs.push(Some(token.chosen.logprob.into()));
        self.top_logprobs.push(Some(top_by_spelling(token)));
        self.text_offset.push(token.text_offset);
    }

    fn push_unpredicted(&mut self, first_token: &[u8]) {
        self.tokens.push(spelling(first_token));
        self.token_logprobs.push(None);
        self.top_logprobs.push(None);
        self.text_offset.push(0);
    }
}

/// Includes the chosen token, as OpenAI does. If two tokens have the same text, the likelier one is
/// kept.
fn top_by_spelling(token: &TokenLogprobs) -> Map<String, Value> {
    let mut map = Map::new();
    for candidate in token.top.iter().chain([&token.chosen]) {
        map.entry(spelling(&candidate.bytes)).or_insert(f64::from(candidate.logprob).into());
    }
    map
}

/// Parts of characters are escaped, or they would all collide as U+FFFD.
fn spelling(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), str::to_owned)
}
