//! Tracks one reply's position in a compiled grammar, and computes its token masks.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use llguidance::Matcher;
use llguidance::toktrie::TokTrie;

use super::{CustomInput, StopTokens, UniqueItems, brief, hidden_token};
use crate::request::{Failure, Format, Grammar, GrammarState, TokenId};

/// Every other reply waits while a mask is computed. Real grammars take a few milliseconds at most.
const TIME_A_TOKEN: Duration = Duration::from_millis(20);
const MOST_SAVED_TIME: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct GrammarMatcher {
    matcher: Matcher,
    /// The matcher's hidden token and its own end-of-text token, which no model samples.
    hidden: TokenId,
    end: TokenId,
    stop_tokens: StopTokens,
    /// The tokens that may come next.
    mask: Vec<u32>,
    time_left: Duration,
    unique_items: Option<UniqueItems>,
    custom_input: Option<CustomInput>,
}

impl GrammarMatcher {
    pub fn new(
        matcher: Matcher,
        trie: &TokTrie,
        stop_tokens: StopTokens,
        unique_items: Option<UniqueItems>,
        custom_input: Option<CustomInput>,
    ) -> Result<Self> {
        let mut grammar_matcher = Self {
            matcher,
            hidden: hidden_token(trie),
            end: trie.eos_token(),
            stop_tokens,
            mask: Vec::new(),
            time_left: MOST_SAVED_TIME,
            unique_items,
            custom_input,
        };
        grammar_matcher.look_ahead()?;
        Ok(grammar_matcher)
    }

    /// Sets the mask, and returns whether the reply can only end.
    fn look_ahead(&mut self) -> Result<bool> {
        let mut allowed = self.matcher.compute_mask_or_eos()?;
        if let Some(unique_items) = &mut self.unique_items {
            unique_items.narrow(&mut allowed, &mut self.matcher)?;
        }
        if let Some(custom_input) = &self.custom_input {
            custom_input.adjust(&mut allowed, &mut self.matcher)?;
        }
        let may_end = allowed.is_allowed(self.end);
        self.mask = allowed.as_slice().to_vec();
        for &token in self.stop_tokens.hidden.iter().chain([&self.hidden, &self.end]) {
            set(&mut self.mask, token, false);
        }
        let must_end = self.mask.iter().all(|&word| word == 0);
        ensure!(may_end || !must_end, "it leaves no token but those that end a reply");
        self.stop_tokens.active.iter().for_each(|&token| set(&mut self.mask, token, may_end));
        Ok(must_end)
    }

    fn take(&mut self, token: TokenId) -> Result<bool> {
        let began = Instant::now();
        let tokens = match &mut self.custom_input {
            Some(custom_input) => custom_input.advance(token, &mut self.matcher)?,
            None => vec![token],
        };
        self.matcher.consume_tokens(&tokens)?;
        self.unique_items.as_mut().map_or(Ok(()), |it| it.advance(token))?;
        let must_end = self.look_ahead()?;
        let left = self.time_left.checked_sub(began.elapsed());
        let left = left.with_context(|| format!("it takes over {TIME_A_TOKEN:?} a token"))?;
        self.time_left = MOST_SAVED_TIME.min(left + TIME_A_TOKEN);
        Ok(must_end)
    }
}

fn set(mask: &mut Vec<u32>, token: TokenId, is_allowed: bool) {
    let (word, bit) = (token as usize / 32, token % 32);
    mask.resize(mask.len().max(word + 1), 0);
    mask[word] = mask[word] & !(1 << bit) | u32::from(is_allowed) << bit;
}

impl Grammar for GrammarMatcher {
    fn start(&self) -> Box<dyn GrammarState> {
        Box::new(self.clone())
    }
}

impl GrammarState for GrammarMatcher {
    fn allowed(&self) -> Vec<u32> {
        self.mask.clone()
    }

    fn advance(&mut self, token: TokenId) -> Result<bool, Failure> {
        self.take(token).map_err(|error| {
            Failure::invalid(Format::FIELD, format!("cannot be followed: {}", brief(&error)))
        })
    }
}
