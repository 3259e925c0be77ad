//! A reply as the dialects see it: text, where the engine has only tokens.

use std::time::Duration;

use super::{Failure, FinishReason, TokenId, ToolCall};

/// Any number of `Output`, then exactly one `Finished` or `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// What is new, and the usage so far.
    Output(Output, Usage),
    Finished(Ending),
    Failed(Failure),
}

/// A stretch of a reply, in the order of its fields. Text lags its tokens while a character, a stop
/// string or a marker is incomplete.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output {
    /// Only at the very start.
    pub echo: Option<Box<Echo>>,
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<CallDelta>,
    /// Every token drawn, including those that the text omits, such as the stop token.
    pub token_ids: Vec<TokenId>,
    /// One for each token, if the request asked for them.
    pub logprobs: Vec<TokenLogprobs>,
}

/// More of one tool call. Calls come one after another, never interleaved.
#[derive(Clone, Debug, PartialEq)]
pub struct CallDelta {
    /// Counts the reply's calls from zero.
    pub index: usize,
    /// Its id and name are whole in a call's first delta, and empty in the others.
    pub call: ToolCall,
}

impl Output {
    /// Joins the deltas of each call too.
    pub fn append(&mut self, next: Self) {
        self.echo = self.echo.take().or(next.echo);
        self.reasoning.push_str(&next.reasoning);
        self.text.push_str(&next.text);
        for delta in next.calls {
            match self.calls.last_mut().filter(|last| last.index == delta.index) {
                Some(last) => last.call.arguments.push_str(&delta.call.arguments),
                None => self.calls.push(delta),
            }
        }
        self.token_ids.extend(next.token_ids);
        self.logprobs.extend(next.logprobs);
    }
}

/// The prompt, given back.
#[derive(Clone, Debug, PartialEq)]
pub struct Echo {
    pub text: String,
    pub token_ids: Vec<TokenId>,
    /// Its bytes. Nothing predicts the first token, so it has no logprob.
    pub first_token: Vec<u8>,
    /// One for each of the other tokens, if the request asked for them.
    pub logprobs: Vec<TokenLogprobs>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ending {
    pub reason: FinishReason,
    pub stop_string: Option<String>,
    pub usage: Usage,
    pub timings: Timings,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timings {
    /// From its acceptance until the prompt was computed, the wait in the queue included.
    pub prompt: Duration,
    /// From then until the end.
    pub reply: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub chosen: Candidate,
    /// Likeliest first.
    pub top: Vec<Candidate>,
    /// How many characters of the echo and the reply precede the token.
    pub text_offset: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    pub id: TokenId,
    /// Not always whole characters.
    pub bytes: Vec<u8>,
    /// Always finite, because JSON has no infinity.
    pub logprob: f32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Zero for all but the first choice of a prompt, so that a sum counts each prompt once.
    pub prompt_tokens: usize,
    /// Those of `prompt_tokens` that came from the prefix cache.
    pub cached_tokens: usize,
    pub completion_tokens: usize,
}

impl Usage {
    pub fn total_tokens(self) -> usize {
        self.prompt_tokens + self.completion_tokens
    }
}

impl std::iter::Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(usages: I) -> Self {
        usages.fold(Self::default(), |sum, usage| Self {
            prompt_tokens: sum.prompt_tokens + usage.prompt_tokens,
            cached_tokens: sum.cached_tokens + usage.cached_tokens,
            completion_tokens: sum.completion_tokens + usage.completion_tokens,
        })
    }
}

/// All the events of a reply that finished, joined.
#[derive(Clone, Debug, PartialEq)]
pub struct Completion {
    pub output: Output,
    pub ending: Ending,
}
