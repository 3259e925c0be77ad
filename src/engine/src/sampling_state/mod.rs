//! The host side of sampling: builds a sequence's next `SamplingInput` from its options and
//! history.
//!
//! It sees each token once, regardless of caching and preemption, and nothing of other sequences.

mod dry;
mod penalties;
mod random;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use dry::DryState;
use penalties::PenaltyState;
use random::{Purpose, Random};
use slabserve_core::{LogitAdjustment, SampledToken, SamplerParams, SamplingInput};

use crate::request::{Failure, GrammarState, LogitsProcessors, Request, Sampling, TokenId};

pub struct SamplingState {
    sampling: Sampling,
    logits_processors: LogitsProcessors,
    stop_tokens: BTreeSet<TokenId>,
    /// The prompt's tokens, followed by the reply's.
    history: Vec<TokenId>,
    prompt_len: usize,
    counts: PenaltyState,
    repeats: DryState,
    grammar: Option<Box<dyn GrammarState>>,
    /// Mirostat's running bound on surprise.
    mu: f32,
    random: Random,
}

/// Logit adjustments sorted by token id, at most one per token.
struct Adjustments(Vec<LogitAdjustment>);

impl SamplingState {
    pub fn new(request: Request) -> Self {
        let Request { prompt, sampling, logits_processors, stop_tokens, choice, .. } = request;
        Self {
            counts: PenaltyState::new(sampling.penalties, &prompt),
            repeats: DryState::new(&sampling.dry, logits_processors.breakers.clone(), &prompt),
            grammar: logits_processors.grammar.as_ref().map(|grammar| grammar.start()),
            mu: 2.0 * sampling.mirostat.tau,
            random: Random::new(sampling.seed, choice),
            prompt_len: prompt.len(),
            history: prompt,
            sampling,
            logits_processors,
            stop_tokens: stop_tokens.into_iter().collect(),
        }
    }

    pub fn next_input(&self) -> SamplingInput {
        let allowed = self.grammar.as_ref().map(|grammar| grammar.allowed());
        SamplingInput { adjustments: self.adjustments(), allowed, params: self.params() }
    }

    /// The sampling input that would follow if `draft` were accepted. Unless
    /// [`Self::can_look_ahead`] holds, it is approximate: it has no grammar mask, and uses
    /// mirostat's current bound.
    pub fn input_after(&mut self, draft: &[TokenId]) -> SamplingInput {
        if draft.is_empty() {
            return self.next_input();
        }
        let before = (self.history.len(), self.counts.clone(), self.repeats.clone());
        draft.iter().for_each(|&draft_token| self.push(draft_token));
        let input =
            SamplingInput { adjustments: self.adjustments(), allowed: None, params: self.params() };
        self.history.truncate(before.0);
        (_, self.counts, self.repeats) = before;
        input
    }

    /// Whether each sampling input depends only on the tokens before it.
    pub fn can_look_ahead(&self) -> bool {
        self.grammar.is_none() && self.sampling.mirostat.version as u32 == 0
    }

    /// Records the sampled token, and returns whether it ends the reply.
    pub fn accept(&mut self, sampled: &SampledToken) -> Result<bool, Failure> {
        let surprise = sampled.surprise.ok_or_else(|| {
            Failure::invalid("logit_bias", "with min_tokens and the format, it leaves no token")
        })?;
        let mirostat = self.sampling.mirostat;
        self.mu -= mirostat.eta * (surprise - mirostat.tau);
        self.push(sampled.token);
        if self.stop_tokens.contains(&sampled.token) {
            return Ok(true);
        }
        self.grammar.as_mut().map_or(Ok(false), |grammar| grammar.advance(sampled.token))
    }

    pub fn prompt(&self) -> &[TokenId] {
        &self.history[..self.prompt_len]
    }

    pub fn history(&self) -> &[TokenId] {
        &self.history
    }

    /// How many alternatives to report, if logprobs are wanted.
    pub fn top_logprobs(&self) -> Option<u32> {
        self.sampling.logprobs.map(|count| count as u32)
    }

    fn push(&mut self, token: TokenId) {
        self.history.push(token);
        self.counts.push(&self.history);
        self.repeats.push(&self.history);
    }

    fn adjustments(&self) -> Vec<LogitAdjustment> {
        let mut adjustments = Adjustments(self.counts.adjustments().collect());
        adjustments.merge(self.logits_processors.biases.iter().copied(), |adjustment, bias| {
            adjustment.bias = bias
        });
        adjustments.merge(self.repeats.penalties(&self.history), |adjustment, more| {
            adjustment.penalty += more
        });
        if self.history.len() - self.prompt_len < self.sampling.min_tokens {
            let bans = self.stop_tokens.iter().map(|&token| (token, f32::NEG_INFINITY));
            adjustments.merge(bans, |adjustment, bias| adjustment.bias = bias);
        }
        adjustments.0
    }

    fn params(&self) -> SamplerParams {
        let Sampling { filters, temperature, mirostat, .. } = self.sampling;
        let (off, position) = (SamplerParams::default(), self.history.len());
        let uses_xtc = self.random.uniform(Purpose::Xtc, position) < filters.xtc_probability;
        SamplerParams {
            top_n_sigma: filters.top_n_sigma.unwrap_or(off.top_n_sigma),
            top_k: filters.top_k.and_then(|k| k.try_into().ok()).unwrap_or(off.top_k),
            typical_p: filters.typical_p,
            top_p: filters.top_p,
            min_p: filters.min_p,
            xtc_threshold: if uses_xtc { filters.xtc_threshold } else { off.xtc_threshold },
            temperature,
            mirostat: mirostat.version as u32,
            mirostat_mu: self.mu,
            uniform: self.random.uniform(Purpose::Token, position),
            top_logprobs: self.top_logprobs().unwrap_or(0),
            forced_token: off.forced_token,
        }
    }
}

impl Adjustments {
    /// `amounts` are sorted by token id, so one pass merges them.
    fn merge(
        &mut self,
        amounts: impl Iterator<Item = (TokenId, f32)>,
        change: impl Fn(&mut LogitAdjustment, f32),
    ) {
        let mut amounts = amounts.peekable();
        if amounts.peek().is_none() {
            return;
        }
        let mut earlier = std::mem::take(&mut self.0).into_iter().peekable();
        for (token, amount) in amounts {
            self.0.extend(std::iter::from_fn(|| {
                earlier.next_if(|adjustment| adjustment.token < token)
            }));
            let untouched = LogitAdjustment { token, bias: 0.0, repeat: 1.0, penalty: 0.0 };
            let mut adjustment =
                earlier.next_if(|adjustment| adjustment.token == token).unwrap_or(untouched);
            change(&mut adjustment, amount);
            self.0.push(adjustment);
        }
        self.0.extend(earlier);
    }
}
