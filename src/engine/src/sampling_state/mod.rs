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

use crate::request::{
    Failure, GrammarState, LogitsProcessors, Penalties, Request, Sampling, TokenId,
};

/// A sampling input with more adjustments than this is prepared on a worker thread. So is DRY with
/// a longer window or more sequence breakers.
const MAX_INLINE_ADJUSTMENTS: usize = 1024;
const MAX_INLINE_DRY_WINDOW: usize = 64;
const MAX_INLINE_DRY_BREAKERS: usize = 8;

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
    /// The next input, if a worker has prepared it.
    prepared: Option<SamplingInput>,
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
            prepared: None,
            prompt_len: prompt.len(),
            history: prompt,
            sampling,
            logits_processors,
            stop_tokens: stop_tokens.into_iter().collect(),
        }
    }

    /// Whether making the state and its first input would hold up a step.
    pub fn is_expensive_to_start(request: &Request) -> bool {
        let Penalties { repeat, frequency, presence, .. } = request.sampling.penalties;
        let has_penalties = repeat != 1.0 || frequency != 0.0 || presence != 0.0;
        let counted = if has_penalties { request.prompt.len() } else { 0 };
        let adjustments = counted + request.stop_tokens.len();
        is_expensive(&request.sampling, &request.logits_processors, adjustments)
    }

    /// Whether accepting this token and making the next input would hold up a step.
    pub fn is_expensive_to_accept(&self, sampled: &SampledToken) -> bool {
        let goes_on = sampled.surprise.is_some() && !self.stop_tokens.contains(&sampled.token);
        goes_on && self.is_expensive()
    }

    fn is_expensive(&self) -> bool {
        let adjustments = self.counts.len() + self.stop_tokens.len();
        is_expensive(&self.sampling, &self.logits_processors, adjustments)
    }

    /// Makes the next input now, so that [`Self::next_input`] only has to copy it.
    pub fn prepare(mut self) -> Self {
        self.prepared = Some(self.next_input());
        self
    }

    pub fn next_input(&self) -> SamplingInput {
        if let Some(prepared) = &self.prepared {
            return prepared.clone();
        }
        let allowed = self.grammar.as_ref().map(|grammar| grammar.allowed());
        SamplingInput {
            adjustments: self.adjustments(),
            allowed,
            params: self.params_at(self.history.len()),
        }
    }

    /// The sampling input that would follow if `draft` were accepted. Unless
    /// [`Self::can_look_ahead`] holds, it is approximate: it leaves out whatever is expensive, and
    /// uses mirostat's current bound.
    pub fn input_after(&mut self, draft: &[TokenId]) -> SamplingInput {
        if draft.is_empty() {
            return self.next_input();
        }
        if self.is_expensive() {
            return SamplingInput {
                params: self.params_at(self.history.len() + draft.len()),
                ..Default::default()
            };
        }
        let before = (self.history.len(), self.counts.clone(), self.repeats.clone());
        draft.iter().for_each(|&draft_token| self.push(draft_token));
        let input = SamplingInput {
            adjustments: self.adjustments(),
            allowed: None,
            params: self.params_at(self.history.len()),
        };
        self.history.truncate(before.0);
        (_, self.counts, self.repeats) = before;
        input
    }

    /// Whether each sampling input is cheap, and depends only on the tokens before it.
    pub fn can_look_ahead(&self) -> bool {
        !self.is_expensive() && self.sampling.mirostat.version == 0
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
    fn top_logprobs(&self) -> Option<u32> {
        self.sampling.logprobs.map(|count| count as u32)
    }

    fn push(&mut self, token: TokenId) {
        self.prepared = None;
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

    fn params_at(&self, position: usize) -> SamplerParams {
        let Sampling { filters, temperature, mirostat, .. } = self.sampling;
        let off = SamplerParams::default();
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

fn is_expensive(sampling: &Sampling, processors: &LogitsProcessors, adjustments: usize) -> bool {
    let dry = &sampling.dry;
    let is_large_dry =
        dry.window > MAX_INLINE_DRY_WINDOW || dry.breakers.len() > MAX_INLINE_DRY_BREAKERS;
    processors.grammar.is_some()
        || dry.multiplier != 0.0 && is_large_dry
        || adjustments + processors.biases.len() > MAX_INLINE_ADJUSTMENTS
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
