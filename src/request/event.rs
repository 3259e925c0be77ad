//! A reply as the dialects see it: text, where the engine has only tokens.

use super::{Failure, FinishReason, TokenId};

/// Any number of `Output`, then exactly one `Finished` or `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// What is new, and the usage so far.
    Output(Output, Usage),
    Finished(FinishReason, Usage),
    Failed(Failure),
}

/// A stretch of a reply. Text lags its tokens while a character or a stop string is incomplete.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output {
    pub text: String,
    /// Every token drawn, including those that the text omits, such as the stop token.
    pub token_ids: Vec<TokenId>,
    /// One for each token, if the request asked for them.
    pub logprobs: Vec<TokenLogprobs>,
}

impl Output {
    pub fn append(&mut self, next: Self) {
        self.text.push_str(&next.text);
        self.token_ids.extend(next.token_ids);
        self.logprobs.extend(next.logprobs);
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub chosen: Candidate,
    /// Likeliest first.
    pub top: Vec<Candidate>,
    /// How many characters of the reply precede the token.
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
    pub reason: FinishReason,
    pub usage: Usage,
}
