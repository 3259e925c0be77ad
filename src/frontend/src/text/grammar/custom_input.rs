//! Holds a custom tool's input to its grammar.
//!
//! That grammar describes the input itself, but the model writes the input in a JSON string, or up
//! to a closing tag that the grammar might swallow. So the reply's grammar has the input between
//! two hidden tokens, and the matcher gets those and the decoded text in place of the model's.

use std::sync::Arc;

use anyhow::{Context, Result};
use llguidance::Matcher;
use llguidance::toktrie::{SimpleVob, TokEnv, TokTrie};

use super::quoting::{Decoded, ESCAPED_BYTES, Quoting, contains};
use super::{SPECIAL, hidden_token};
use crate::request::{TokenId, Tool};
use crate::text::ReplyShape;

/// In every syntax, an input starts after one of these.
const BYTES_BEFORE_INPUT: &[u8] = b"\">\n";

/// Enough to reach from the parameter's name to its value.
const RECENT_BYTES: usize = 32;

#[derive(Clone)]
pub struct CustomInput {
    tables: Arc<Tables>,
    place: Place,
}

/// The matcher's mask is right for all but the tokens that are listed here.
struct Tables {
    quoting: Quoting,
    tokens: TokEnv,
    /// The tokens that may run into an input, and those of them that also name its parameter.
    entering: Vec<TokenId>,
    naming: Vec<TokenId>,
    /// The tokens that may not stand for themselves in an input.
    quoted: Vec<TokenId>,
}

#[derive(Clone)]
enum Place {
    Outside {
        recent: Vec<u8>,
    },
    /// The matcher has not seen `pending`, which starts an escape or may start the closer.
    Inside {
        pending: Vec<u8>,
    },
}

impl CustomInput {
    /// Returns `None` if no tool has a grammar.
    pub fn new(shape: &ReplyShape, tokens: &TokEnv) -> Option<Self> {
        shape.tools.iter().find(|tool| tool.grammar.is_some())?;
        let (quoting, trie) = (Quoting::of(shape), tokens.tok_trie());
        let those = |test: &dyn Fn(&[u8]) -> bool| {
            Vec::from_iter((0..hidden_token(trie)).filter(|&id| test(trie.token(id))))
        };
        let enters =
            |bytes: &[u8]| bytes.iter().rev().skip(1).any(|it| BYTES_BEFORE_INPUT.contains(it));
        let tables = Tables {
            entering: those(&enters),
            naming: those(&|bytes| enters(bytes) && contains(bytes, Tool::INPUT.as_bytes())),
            quoted: those(&|bytes| bytes.iter().any(|&byte| quoting.gives_meaning_to(byte))),
            tokens: tokens.clone(),
            quoting,
        };
        Some(Self { tables: tables.into(), place: Place::Outside { recent: Vec::new() } })
    }

    /// Returns the tokens that the matcher must take for the model's `token`.
    pub fn advance(&mut self, token: TokenId, matcher: &mut Matcher) -> Result<Vec<TokenId>> {
        let (tokens, place) = self.translate(token, matcher)?.context("an escape is not JSON's")?;
        self.place = place;
        Ok(tokens)
    }

    /// Turns the matcher's mask into the model's.
    pub fn adjust(&self, allowed: &mut SimpleVob, matcher: &mut Matcher) -> Result<()> {
        let Tables { quoting, entering, naming, quoted, .. } = &*self.tables;
        let doubtful = match &self.place {
            Place::Outside { recent } => {
                let tokens =
                    if contains(recent, Tool::INPUT.as_bytes()) { entering } else { naming };
                Vec::from_iter(tokens.iter().copied().filter(|&it| !allowed.is_allowed(it)))
            }
            Place::Inside { pending } => {
                let mut tokens = quoted.clone();
                if !pending.is_empty() {
                    self.pass_over(pending, allowed, matcher)?;
                    let continues =
                        |&id: &TokenId| quoting.continues(pending, self.trie().token(id));
                    tokens.extend((0..hidden_token(self.trie())).filter(continues));
                }
                let is_plain = |id| quoting.is_plain(pending, self.trie().token(id));
                tokens.retain(|&id| !(allowed.is_allowed(id) && is_plain(id)));
                tokens
            }
        };
        for token in doubtful {
            allowed.set(token as usize, self.may_take(token, matcher)?);
        }
        Ok(())
    }

    /// Sets `allowed` to what may follow if `pending` turns out to be plain text.
    fn pass_over(
        &self,
        pending: &[u8],
        allowed: &mut SimpleVob,
        matcher: &mut Matcher,
    ) -> Result<()> {
        let tokens = self.trie().greedy_tokenize(pending);
        if self.tables.quoting != Quoting::Json && is_valid(matcher, &tokens)? {
            matcher.consume_tokens(&tokens)?;
            *allowed = matcher.compute_mask()?;
            matcher.rollback(tokens.len())
        } else {
            allowed.set_all(false);
            Ok(())
        }
    }

    fn may_take(&self, token: TokenId, matcher: &mut Matcher) -> Result<bool> {
        // This byte alone would pass for the start of a special token.
        if self.trie().token(token) == [SPECIAL] {
            return Ok(false);
        }
        let Some((tokens, place)) = self.translate(token, matcher)? else { return Ok(false) };
        let spell = |bytes: &[u8]| self.trie().greedy_tokenize(bytes);
        let sequels: Vec<_> = match (&place, &self.tables.quoting) {
            (Place::Inside { pending }, Quoting::Json) if !pending.is_empty() => {
                ESCAPED_BYTES.chunks(1).map(spell).collect()
            }
            (Place::Inside { pending }, _) if !pending.is_empty() => {
                vec![vec![hidden_token(self.trie())], spell(pending)]
            }
            _ => vec![Vec::new()],
        };
        for sequel in sequels {
            if is_valid(matcher, &[&tokens[..], &sequel].concat())? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The matcher's tokens for the model's, and the place after it. `None` for a bad escape.
    fn translate(
        &self,
        token: TokenId,
        matcher: &mut Matcher,
    ) -> Result<Option<(Vec<TokenId>, Place)>> {
        let (trie, hidden) = (self.trie(), hidden_token(self.trie()));
        let (mut tokens, mut place, mut rest) =
            (Vec::new(), self.place.clone(), trie.token(token).to_vec());
        loop {
            match place {
                Place::Outside { mut recent } => {
                    let Some(end) = self.start_of_input(&tokens, &rest, matcher)? else {
                        tokens.extend(trie.greedy_tokenize(&rest));
                        recent.extend(rest);
                        recent.drain(..recent.len().saturating_sub(RECENT_BYTES));
                        return Ok(Some((tokens, Place::Outside { recent })));
                    };
                    tokens.extend(trie.greedy_tokenize(&rest[..end]).into_iter().chain([hidden]));
                    (place, rest) = (Place::Inside { pending: Vec::new() }, rest.split_off(end));
                }
                Place::Inside { pending } => {
                    let decoded = self.tables.quoting.decode(&[pending, rest].concat());
                    let Some(Decoded { text, is_closed, after }) = decoded else { return Ok(None) };
                    tokens.extend(trie.greedy_tokenize(&text));
                    if !is_closed {
                        return Ok(Some((tokens, Place::Inside { pending: after })));
                    }
                    tokens.push(hidden);
                    (place, rest) = (Place::Outside { recent: Vec::new() }, after);
                }
            }
        }
    }

    /// Where in `bytes`, which follow `tokens`, the grammar expects the hidden token.
    fn start_of_input(
        &self,
        tokens: &[TokenId],
        bytes: &[u8],
        matcher: &mut Matcher,
    ) -> Result<Option<usize>> {
        for end in (1..=bytes.len()).filter(|end| BYTES_BEFORE_INPUT.contains(&bytes[end - 1])) {
            let opening = self.trie().greedy_tokenize(&bytes[..end]);
            if is_valid(matcher, &[tokens, &opening, &[hidden_token(self.trie())]].concat())? {
                return Ok(Some(end));
            }
        }
        Ok(None)
    }

    fn trie(&self) -> &TokTrie {
        self.tables.tokens.tok_trie()
    }
}

fn is_valid(matcher: &mut Matcher, tokens: &[TokenId]) -> Result<bool> {
    Ok(matcher.validate_tokens(tokens)? == tokens.len())
}
