//! Lets a constrained reply end in its reasoning, once that holds valid calls. The grammar cannot
//! say this, because a draft of a call must stay free.

use std::sync::Arc;

use super::narrowing::{Mask, Rule};
use super::reply_reader::ReplyReader;
use crate::request::TokenId;
use crate::text::{CallCheck, ModelText, ReplyShape};

pub struct UnclosedReasoning {
    reader: ReplyReader,
    stop_tokens: Vec<TokenId>,
}

impl UnclosedReasoning {
    /// `None` if the reply cannot reason or cannot call.
    pub fn new(
        model: &Arc<ModelText>,
        shape: &Arc<ReplyShape>,
        check: &CallCheck,
        stop_tokens: &[TokenId],
    ) -> Option<Self> {
        let reader = ReplyReader::new(model.clone(), shape.clone(), Some(check.clone()));
        let is_needed = !shape.tools.is_empty() && !reader.parser.is_past_reasoning();
        is_needed.then(|| Self { reader, stop_tokens: stop_tokens.to_vec() })
    }
}

impl Rule for UnclosedReasoning {
    fn start(&self) -> Self {
        Self { reader: self.reader.restart(), stop_tokens: self.stop_tokens.clone() }
    }

    fn narrow(&self, mask: &mut Mask) {
        if self.reader.parser.has_calls_in_reasoning() {
            self.stop_tokens.iter().for_each(|&token| mask.allow(token));
        }
    }

    fn advance(&mut self, token: TokenId) {
        if !self.reader.parser.is_past_reasoning() {
            self.reader.push(token);
        }
    }
}
