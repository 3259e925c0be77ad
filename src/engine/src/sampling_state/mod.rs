//! The host's half of the sampler: turns one sequence's options and history into its next draw.
//!
//! It sees each token once, whatever the cache and preemption do, and nothing of other sequences.

mod dry;
mod penalties;
mod random;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use dry::Repeats;
use penalties::Counts;
use random::{Purpose, Random};
use slabserve_kernels::{Draw, Drawn, Edit, Rules};

use crate::request::{Failure, GrammarState, Request, Sampling, Steering, TokenId};

pub struct Chooser {
    sampling: Sampling,
    steering: Steering,
    stop_tokens: BTreeSet<TokenId>,
    /// The prompt, then the reply.
    history: Vec<TokenId>,
    prompt_len: usize,
    counts: Counts,
    repeats: Repeats,
    grammar: Option<Box<dyn GrammarState>>,
    /// Mirostat's running bound on surprise.
    mu: f32,
    random: Random,
}

/// In the order of their tokens, each of which has at most one.
struct Edits(Vec<Edit>);

impl Chooser {
    pub fn new(request: Request) -> Self {
        let Request { prompt, sampling, steering, stop_tokens, choice, .. } = request;
        Self {
            counts: Counts::new(sampling.penalties, &prompt),
            repeats: Repeats::new(&sampling.dry, steering.breakers.clone(), &prompt),
            grammar: steering.grammar.as_ref().map(|grammar| grammar.start()),
            mu: 2.0 * sampling.mirostat.tau,
            random: Random::new(sampling.seed, choice),
            prompt_len: prompt.len(),
            history: prompt,
            sampling,
            steering,
            stop_tokens: stop_tokens.into_iter().collect(),
        }
    }

    pub fn draw(&self) -> Draw {
        let allowed = self.grammar.as_ref().map(|grammar| grammar.allowed());
        Draw { edits: self.edits(), allowed, rules: self.rules() }
    }

    /// The draw that would follow if `guesses` were drawn first. Unless it [`Self::foresees`], this
    /// is only near: it has no grammar, and mirostat's present bound.
    pub fn draw_after(&mut self, guesses: &[TokenId]) -> Draw {
        if guesses.is_empty() {
            return self.draw();
        }
        let before = (self.history.len(), self.counts.clone(), self.repeats.clone());
        guesses.iter().for_each(|&guess| self.push(guess));
        let draw = Draw { edits: self.edits(), allowed: None, rules: self.rules() };
        self.history.truncate(before.0);
        (_, self.counts, self.repeats) = before;
        draw
    }

    /// Whether its draws depend on nothing but the tokens before them.
    pub fn foresees(&self) -> bool {
        self.grammar.is_none() && self.sampling.mirostat.version as u32 == 0
    }

    /// Takes in the result of the last draw, and says whether it ends the reply.
    pub fn accept(&mut self, drawn: &Drawn) -> Result<bool, Failure> {
        let surprise = drawn.surprise.ok_or_else(|| {
            Failure::invalid("logit_bias", "with min_tokens and the format, it leaves no token")
        })?;
        let mirostat = self.sampling.mirostat;
        self.mu -= mirostat.eta * (surprise - mirostat.tau);
        self.push(drawn.token);
        if self.stop_tokens.contains(&drawn.token) {
            return Ok(true);
        }
        self.grammar.as_mut().map_or(Ok(false), |grammar| grammar.advance(drawn.token))
    }

    pub fn prompt(&self) -> &[TokenId] {
        &self.history[..self.prompt_len]
    }

    pub fn history(&self) -> &[TokenId] {
        &self.history
    }

    /// How many alternatives to report, if logprobs are wanted.
    pub fn logprobs(&self) -> Option<u32> {
        self.sampling.logprobs.map(|count| count as u32)
    }

    fn push(&mut self, token: TokenId) {
        self.history.push(token);
        self.counts.push(&self.history);
        self.repeats.push(&self.history);
    }

    fn edits(&self) -> Vec<Edit> {
        let mut edits = Edits(self.counts.edits().collect());
        edits.merge(self.steering.biases.iter().copied(), |edit, bias| edit.bias = bias);
        edits.merge(self.repeats.penalties(&self.history), |edit, more| edit.penalty += more);
        if self.history.len() - self.prompt_len < self.sampling.min_tokens {
            let bans = self.stop_tokens.iter().map(|&token| (token, f32::NEG_INFINITY));
            edits.merge(bans, |edit, bias| edit.bias = bias);
        }
        edits.0
    }

    fn rules(&self) -> Rules {
        let Sampling { filters, temperature, mirostat, .. } = self.sampling;
        let (off, position) = (Rules::default(), self.history.len());
        let uses_xtc = self.random.uniform(Purpose::Xtc, position) < filters.xtc_probability;
        Rules {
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
            alternatives: self.logprobs().unwrap_or(0),
            given: off.given,
        }
    }
}

impl Edits {
    /// `amounts` come in the order of their tokens, so one pass merges them.
    fn merge(
        &mut self,
        amounts: impl Iterator<Item = (TokenId, f32)>,
        change: impl Fn(&mut Edit, f32),
    ) {
        let mut amounts = amounts.peekable();
        if amounts.peek().is_none() {
            return;
        }
        let mut earlier = std::mem::take(&mut self.0).into_iter().peekable();
        for (token, amount) in amounts {
            self.0.extend(std::iter::from_fn(|| earlier.next_if(|edit| edit.token < token)));
            let untouched = Edit { token, bias: 0.0, repeat: 1.0, penalty: 0.0 };
            let mut edit = earlier.next_if(|edit| edit.token == token).unwrap_or(untouched);
            change(&mut edit, amount);
            self.0.push(edit);
        }
        self.0.extend(earlier);
    }
}
