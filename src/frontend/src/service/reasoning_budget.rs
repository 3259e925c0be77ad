//! Closes a reply's reasoning once it has spent its budget, by forcing the closing tokens.

use std::sync::Arc;

use super::narrowing::{Mask, Rule};
use super::reply_reader::ReplyReader;
use crate::request::{Failure, TokenId};
use crate::text::{ModelText, ReplyShape, SpecialTokens};

/// Enough to finish any character.
const MAX_EXTRA_TOKENS: usize = 3;

pub struct ReasoningBudget {
    reader: ReplyReader,
    budget: usize,
    /// As in [`ReplyShape::reasoning_ends`].
    ends: [Vec<TokenId>; 2],
    spent: usize,
    /// How many times the reasoning has been closed by force.
    closed: usize,
    /// How many tokens of the present end have been written.
    written: usize,
}

impl ReasoningBudget {
    /// `None` if the reply cannot reason.
    pub fn new(
        model: &Arc<ModelText>,
        shape: &Arc<ReplyShape>,
        budget: usize,
    ) -> Result<Option<Self>, Failure> {
        let Some(ends) = shape.reasoning_ends() else { return Ok(None) };
        let [first, later] = ends.map(|end| {
            let ids = model.tokenizer.encode(&end, SpecialTokens::AsWritten, usize::MAX);
            ids.map_err(|error| Failure::Internal(format!("{end} {error}")))
        });
        let reader = ReplyReader::new(model.clone(), shape.clone(), None);
        Ok(Some(Self::at_start(reader, budget, [first?, later?])))
    }

    fn at_start(reader: ReplyReader, budget: usize, ends: [Vec<TokenId>; 2]) -> Self {
        Self { reader, budget, ends, spent: 0, closed: 0, written: 0 }
    }

    fn end(&self) -> &[TokenId] {
        &self.ends[self.closed.min(1)]
    }

    fn forced(&self) -> Option<TokenId> {
        let extra = if self.reader.detokenizer.is_mid_character() { MAX_EXTRA_TOKENS } else { 0 };
        let is_spent = self.reader.parser.is_reasoning() && self.spent >= self.budget + extra;
        self.end().get(self.written).copied().filter(|_| is_spent || self.written > 0)
    }
}

impl Rule for ReasoningBudget {
    fn start(&self) -> Self {
        Self::at_start(self.reader.restart(), self.budget, self.ends.clone())
    }

    fn narrow(&self, mask: &mut Mask) {
        if let Some(token) = self.forced() {
            mask.force(token);
        }
    }

    fn advance(&mut self, token: TokenId) {
        self.written = if self.forced() == Some(token) { self.written + 1 } else { 0 };
        if self.written == self.end().len() {
            (self.closed, self.written) = (self.closed + 1, 0);
        }
        self.spent += usize::from(self.reader.parser.is_reasoning());
        self.reader.push(token);
    }
}
