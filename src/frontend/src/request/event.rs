//! A reply as the APIs see it: text, where the engine has only tokens.

use std::time::Duration;

use super::{Failure, FinishReason, TokenId, ToolCall};

/// Any number of `Output`, then exactly one `Finished` or `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The new output, and the usage so far.
    Output(Output, Usage),
    Finished(Ending),
    Failed(Failure),
}

/// A chunk of a reply, in the order of its fields. Text lags its tokens while a character, a stop
/// string or a marker is incomplete.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output {
    /// Set only in a reply's first output.
    pub echo: Option<Box<Echo>>,
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<CallDelta>,
    /// Every generated token, including those that the text omits, such as the stop token.
    pub token_ids: Vec<TokenId>,
    /// One for each token, if the request asked for logprobs.
    pub logprobs: Vec<TokenLogprobs>,
}

/// The next part of one tool call. Calls come one after another, never interleaved.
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

/// The echoed prompt.
#[derive(Clone, Debug, PartialEq)]
pub struct Echo {
    pub text: String,
    pub token_ids: Vec<TokenId>,
    /// The first token's bytes. Nothing predicts that token, so it has no logprob.
    pub first_token: Vec<u8>,
    /// One for each of the other tokens, if the request asked for logprobs.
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
    /// Time from the request's acceptance until the prompt was computed, the wait in the queue
    /// included.
    pub prompt: Duration,
    /// Time from the end of prefill to the end of the reply.
    pub reply: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub chosen: Candidate,
    /// The top alternatives, likeliest first.
    pub top: Vec<Candidate>,
    /// How many characters of the echo and the reply precede the token.
    pub text_offset: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    pub id: TokenId,
    /// The token's bytes, which are not always whole characters.
    pub bytes: Vec<u8>,
    /// The logprob is always finite, because JSON has no infinity.
    pub logprob: f32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Zero for all but the first choice of a prompt, so that a sum counts each prompt once.
    pub prompt_tokens: usize,
    /// How many of `prompt_tokens` came from the prefix cache.
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// How many of `completion_tokens` were reasoning, with the tokens that open and close it.
    pub reasoning_tokens: usize,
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
            reasoning_tokens: sum.reasoning_tokens + usage.reasoning_tokens,
        })
    }
}

/// All the events of a reply that finished, joined.
#[derive(Clone, Debug, PartialEq)]
pub struct Completion {
    pub output: Output,
    pub ending: Ending,
}
