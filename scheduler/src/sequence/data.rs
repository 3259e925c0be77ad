//! A sequence's tokens, and how far the plans have got through them.

use std::ops::Range;

use crate::TokenId;

#[derive(Debug)]
pub struct SequenceData {
    /// The prompt, then the committed part of the reply.
    pub(super) tokens: Vec<TokenId>,
    pub(super) prompt_len: usize,
    /// The length at which the sequence ends.
    pub(super) final_len: usize,
    /// No plan goes past this: the final length, or the first that is too long for its variant.
    pub(super) max_len: usize,
    /// Tokens that uncommitted plans are sampling. They follow `tokens`, with values yet unknown.
    pub(super) in_flight_tokens: usize,
    /// The number of positions that are computed once every plan so far has run.
    pub(super) planned: usize,
    /// The length at the latest admission.
    pub(super) admitted_len: usize,
    /// Below this length no row is planned while a token is in flight, because the sequence was
    /// lately paused and such a row might have to be discarded.
    pub(super) no_overlap_until: usize,
}

impl SequenceData {
    pub(super) fn new(
        prompt: Vec<TokenId>,
        final_len: usize,
        first_long_len: Option<usize>,
    ) -> Self {
        Self {
            prompt_len: prompt.len(),
            tokens: prompt,
            final_len,
            max_len: final_len.min(first_long_len.unwrap_or(final_len)),
            in_flight_tokens: 0,
            planned: 0,
            admitted_len: 0,
            no_overlap_until: 0,
        }
    }

    pub fn prompt(&self) -> &[TokenId] {
        &self.tokens[..self.prompt_len]
    }

    /// The length once every plan so far is committed, if none of them stops the sequence.
    pub fn len(&self) -> usize {
        self.tokens.len() + self.in_flight_tokens
    }

    fn is_sampling_last_token(&self) -> bool {
        self.in_flight_tokens > 0 && self.len() == self.max_len
    }

    /// The positions that are yet to be planned. The last token of a reply is never fed back.
    pub fn ahead(&self) -> Range<usize> {
        self.planned..self.len() - usize::from(self.is_sampling_last_token())
    }

    /// Whether all that can be planned before the next commit has been.
    pub(super) fn is_planned(&self) -> bool {
        let awaits_token = self.in_flight_tokens > 0 && self.len() < self.no_overlap_until;
        awaits_token || self.is_sampling_last_token() || self.planned == self.len()
    }

    pub(super) fn is_decoding(&self) -> bool {
        self.planned >= self.prompt_len && self.planned + 1 == self.len()
    }

    /// Whether the sequence has just outgrown the short context and has more to generate.
    pub fn is_too_long_for_variant(&self) -> bool {
        self.tokens.len() == self.max_len && self.max_len < self.final_len
    }

    /// Zero for a sequence that is not running.
    pub fn sampled_since_admission(&self) -> usize {
        if self.planned == 0 { 0 } else { self.len().saturating_sub(self.admitted_len) }
    }

    /// Whether even the newest committed token has been through the model.
    pub fn has_computed_all(&self) -> bool {
        self.planned >= self.tokens.len()
    }

    /// The most tokens that may yet be sampled.
    pub fn tokens_left(&self) -> usize {
        self.max_len - self.len()
    }
}
