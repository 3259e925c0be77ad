//! Further rules for the next token, laid over a reply's grammar if it has one.

use std::sync::Arc;

use crate::request::{Failure, Grammar, GrammarState, TokenId};

pub trait Rule: Send + Sync + 'static {
    /// A copy for one reply to follow. It is asked only of a rule that has seen no token.
    fn start(&self) -> Self;

    fn narrow(&self, mask: &mut Mask);

    fn advance(&mut self, token: TokenId);
}

/// As in [`GrammarState::allowed`].
pub struct Mask(Vec<u32>);

impl Mask {
    fn of_all(tokens: usize) -> Self {
        let mut words = vec![u32::MAX; tokens / 32];
        words.extend((!tokens.is_multiple_of(32)).then(|| (1 << (tokens % 32)) - 1));
        Self(words)
    }

    pub fn allow(&mut self, token: TokenId) {
        if let Some(word) = self.0.get_mut(token as usize / 32) {
            *word |= 1 << (token % 32);
        }
    }

    pub fn ban(&mut self, token: TokenId) {
        if let Some(word) = self.0.get_mut(token as usize / 32) {
            *word &= !(1 << (token % 32));
        }
    }

    /// Leaves only `token`, unless the grammar cannot take it yet.
    pub fn force(&mut self, token: TokenId) {
        let (word, bit) = (token as usize / 32, 1 << (token % 32));
        if self.0.get(word).is_some_and(|word| word & bit != 0) {
            self.0.fill(0);
            self.0[word] = bit;
        }
    }
}

pub fn narrowed(
    grammar: Option<Arc<dyn Grammar>>,
    rule: Option<impl Rule>,
    vocab_size: usize,
) -> Option<Arc<dyn Grammar>> {
    match rule {
        Some(rule) => Some(Arc::new(Narrowed { grammar, rule, vocab_size })),
        None => grammar,
    }
}

struct Narrowed<G, R> {
    grammar: Option<G>,
    rule: R,
    vocab_size: usize,
}

impl<R: Rule> Grammar for Narrowed<Arc<dyn Grammar>, R> {
    fn start(&self) -> Box<dyn GrammarState> {
        let grammar = self.grammar.as_ref().map(|grammar| grammar.start());
        Box::new(Narrowed { grammar, rule: self.rule.start(), vocab_size: self.vocab_size })
    }
}

impl<R: Rule> GrammarState for Narrowed<Box<dyn GrammarState>, R> {
    fn allowed(&self) -> Vec<u32> {
        let mut mask = match &self.grammar {
            Some(grammar) => Mask(grammar.allowed()),
            None => Mask::of_all(self.vocab_size),
        };
        self.rule.narrow(&mut mask);
        mask.0
    }

    fn advance(&mut self, token: TokenId) -> Result<bool, Failure> {
        self.rule.advance(token);
        self.grammar.as_mut().map_or(Ok(false), |grammar| grammar.advance(token))
    }
}
