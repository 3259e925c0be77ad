//! One reply's way through a compiled grammar.

use anyhow::{Result, ensure};
use llguidance::Matcher;

use super::{StopTokens, brief};
use crate::request::{Failure, Format, Grammar, GrammarState, TokenId};

#[derive(Clone)]
pub struct Follower {
    matcher: Matcher,
    /// The matcher's own end-of-text token, which no model draws.
    end: TokenId,
    stop_tokens: StopTokens,
    /// The tokens that may come next.
    mask: Vec<u32>,
}

impl Follower {
    pub fn new(matcher: Matcher, end: TokenId, stop_tokens: StopTokens) -> Result<Self> {
        let mut follower = Self { matcher, end, stop_tokens, mask: Vec::new() };
        follower.look_ahead()?;
        ensure!(follower.mask.iter().any(|&word| word != 0), "no text matches it");
        Ok(follower)
    }

    /// Sets the mask, and says whether the reply can only end.
    fn look_ahead(&mut self) -> Result<bool> {
        let allowed = self.matcher.compute_mask_or_eos()?;
        let may_end = allowed.is_allowed(self.end);
        self.mask = allowed.as_slice().to_vec();
        for &token in self.stop_tokens.hidden.iter().chain([&self.end]) {
            set(&mut self.mask, token, false);
        }
        let must_end = may_end && self.mask.iter().all(|&word| word == 0);
        self.stop_tokens.active.iter().for_each(|&token| set(&mut self.mask, token, may_end));
        Ok(must_end)
    }
}

fn set(mask: &mut Vec<u32>, token: TokenId, is_allowed: bool) {
    let (word, bit) = (token as usize / 32, token % 32);
    mask.resize(mask.len().max(word + 1), 0);
    mask[word] = mask[word] & !(1 << bit) | u32::from(is_allowed) << bit;
}

impl Grammar for Follower {
    fn start(&self) -> Box<dyn GrammarState> {
        Box::new(self.clone())
    }
}

impl GrammarState for Follower {
    fn allowed(&self) -> Vec<u32> {
        self.mask.clone()
    }

    fn advance(&mut self, token: TokenId) -> Result<bool, Failure> {
        (self.matcher.consume_token(token).and_then(|()| self.look_ahead())).map_err(|error| {
            Failure::invalid(Format::FIELD, format!("cannot be followed: {}", brief(&error)))
        })
    }
}
