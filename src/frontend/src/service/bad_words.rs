//! Keeps a reply from completing the model's `bad_words_ids`. Those of one token are plain biases.

use std::sync::Arc;

use super::narrowing::{Mask, Rule};
use crate::request::TokenId;
use crate::text::ModelText;

#[derive(Clone)]
pub struct BadWords {
    model: Arc<ModelText>,
    /// The end of the prompt, then the reply.
    history: Vec<TokenId>,
}

impl BadWords {
    /// `None` if no word has several tokens.
    pub fn new(model: &Arc<ModelText>, prompt: &[TokenId]) -> Option<Self> {
        let longest = model.bad_words.iter().map(Vec::len).max().filter(|&tokens| tokens > 1)?;
        let history = prompt[prompt.len().saturating_sub(longest)..].to_vec();
        Some(Self { model: model.clone(), history })
    }
}

impl Rule for BadWords {
    fn start(&self) -> Self {
        self.clone()
    }

    fn narrow(&self, mask: &mut Mask) {
        let words = self.model.bad_words.iter().filter_map(|word| word.split_last());
        for (&last, _) in words.filter(|(_, start)| self.history.ends_with(start)) {
            mask.ban(last);
        }
    }

    fn advance(&mut self, token: TokenId) {
        self.history.push(token);
    }
}
