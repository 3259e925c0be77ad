//! Keeps a reply from completing the model's `bad_words_ids`. Those of one token are plain biases.
//! It also keeps a reply from starting with one of its `begin_suppress_tokens`.

use std::sync::Arc;

use super::narrowing::{Mask, Rule};
use crate::request::TokenId;
use crate::text::ModelText;

#[derive(Clone)]
pub struct BadWords {
    model: Arc<ModelText>,
    /// The end of the prompt, then the reply.
    history: Vec<TokenId>,
    has_begun: bool,
}

impl BadWords {
    /// `None` if no word has several tokens, and any token may come first.
    pub fn new(model: &Arc<ModelText>, prompt: &[TokenId]) -> Option<Self> {
        let longest = model.bad_words.iter().map(Vec::len).max().unwrap_or(0);
        let history = prompt[prompt.len().saturating_sub(longest)..].to_vec();
        let is_needed = longest > 1 || !model.bad_first_tokens.is_empty();
        is_needed.then(|| Self { model: model.clone(), history, has_begun: false })
    }
}

impl Rule for BadWords {
    fn start(&self) -> Self {
        self.clone()
    }

    fn narrow(&self, mask: &mut Mask) {
        if !self.has_begun {
            self.model.bad_first_tokens.iter().for_each(|&token| mask.ban(token));
        }
        let words = self.model.bad_words.iter().filter_map(|word| word.split_last());
        for (&last, _) in words.filter(|(_, start)| self.history.ends_with(start)) {
            mask.ban(last);
        }
    }

    fn advance(&mut self, token: TokenId) {
        self.history.push(token);
        self.has_begun = true;
    }
}
