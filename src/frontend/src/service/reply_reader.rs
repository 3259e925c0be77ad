//! Reads a reply on the engine's thread as its output processor will, so that both agree on what is
//! reasoning.

use std::sync::Arc;

use crate::request::TokenId;
use crate::text::{CallCheck, Detokenizer, ModelText, ReplyParser, ReplyShape};

pub struct ReplyReader {
    model: Arc<ModelText>,
    shape: Arc<ReplyShape>,
    check: Option<CallCheck>,
    pub detokenizer: Detokenizer,
    pub parser: ReplyParser,
}

impl ReplyReader {
    pub fn new(model: Arc<ModelText>, shape: Arc<ReplyShape>, check: Option<CallCheck>) -> Self {
        let detokenizer = Detokenizer::new(model.tokenizer.vocabulary(), shape.start);
        let parser = ReplyParser::new(shape.clone(), check.clone());
        Self { model, shape, check, detokenizer, parser }
    }

    /// A reader for another reply to the same prompt.
    pub fn restart(&self) -> Self {
        Self::new(self.model.clone(), self.shape.clone(), self.check.clone())
    }

    pub fn push(&mut self, token: TokenId) {
        let vocabulary = self.model.tokenizer.vocabulary();
        if let Some(marker) = self.parser.marker(token) {
            self.parser.push(&self.detokenizer.finish());
            self.parser.push_marker(marker);
        } else if !vocabulary.is_special(token) {
            self.parser.push(&self.detokenizer.push(vocabulary.bytes(token)));
        }
        self.parser.take();
    }
}
