//! Enforces `uniqueItems`, which no grammar can express, by narrowing the grammar's token masks.
//!
//! A token is taken out if it would complete an item for the second time, or if the grammar would
//! then leave no way to write anything else.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use llguidance::Matcher;
use llguidance::toktrie::{SimpleVob, TokEnv, TokTrie};

use super::json_position::{Position, Rules};
use super::schema::UNIQUE;
use crate::request::{Format, TokenId};
use crate::text::ReplyShape;

/// The most masks that one step may compute while it looks ahead, and how many bytes it looks.
const MAX_MASKS: usize = 4096;
const MAX_LOOK_AHEAD: usize = 256;

/// A free string or number can go on with one of these, which is quicker to try than a whole mask.
const LIKELY_BYTES: &[u8] = b"ab01";

#[derive(Clone)]
pub struct UniqueItems {
    rules: Arc<Rules>,
    tokens: TokEnv,
    /// Which tokens have a byte that can start or end an item.
    has_punctuation: Arc<[bool]>,
    text: Vec<u8>,
    position: Position,
}

/// One step's look ahead.
struct Search<'a> {
    rules: &'a Rules,
    trie: &'a TokTrie,
    matcher: &'a mut Matcher,
    text: &'a mut Vec<u8>,
    /// Whether these further bytes leave a way to go on.
    known: HashMap<Vec<u8>, bool>,
}

impl UniqueItems {
    /// Returns `None` if the rewritten format has no such array.
    pub fn new(format: &Format, shape: &ReplyShape, tokens: &TokEnv) -> Option<Self> {
        let Format::JsonSchema(schema) = format else { return None };
        if !schema.to_string().contains(UNIQUE) {
            return None;
        }
        let (rules, trie) = (Rules::new(schema.clone(), shape), tokens.tok_trie());
        let has_punctuation = (0..trie.vocab_size() as TokenId)
            .map(|id| trie.token(id).iter().any(|byte| b"\",]}".contains(byte)));
        Some(Self {
            position: Position::start(&rules),
            rules: rules.into(),
            has_punctuation: has_punctuation.collect(),
            tokens: tokens.clone(),
            text: Vec::new(),
        })
    }

    pub fn advance(&mut self, token: TokenId) -> Result<()> {
        let bytes = self.tokens.tok_trie().token(token);
        let bytes = bytes.strip_prefix(&[TokTrie::SPECIAL_TOKEN_MARKER]).unwrap_or(bytes);
        ensure!(self.position.push(bytes, &mut self.text, &self.rules), "an item is repeated");
        Ok(())
    }

    pub fn narrow(&mut self, allowed: &mut SimpleVob, matcher: &mut Matcher) -> Result<()> {
        if self.position.is_in_reasoning() {
            return Ok(());
        }
        let (trie, repeats) = (self.tokens.tok_trie(), self.position.repeating_bytes(&self.text));
        let (rules, text) = (&*self.rules, &mut self.text);
        let mut search = Search { rules, trie, matcher, text, known: HashMap::new() };
        let may_repeat = |&token: &TokenId| {
            trie.token(token).first().is_some_and(|&byte| repeats[usize::from(byte)])
                || self.has_punctuation.get(token as usize) == Some(&true)
        };
        for token in Vec::from_iter(allowed.iter().filter(may_repeat)) {
            if !search.may_take(&self.position, token, &[])? {
                allowed.disallow_token(token);
            }
        }
        Ok(())
    }
}

impl Search<'_> {
    /// `path` is what the search has written to get from the reply's end to `position`.
    fn may_take(&mut self, position: &Position, token: TokenId, path: &[u8]) -> Result<bool> {
        let Some(next) = self.after(position, token) else { return Ok(false) };
        if !next.is_repeating(self.text) {
            return Ok(true);
        }
        let path = [path, self.trie.token(token)].concat();
        if let Some(&is_open) = self.known.get(&path) {
            return Ok(is_open);
        }
        for likely in LIKELY_BYTES.iter().filter_map(|&byte| self.trie.token_id(&[byte])) {
            if self.departs(&next, likely) && self.matcher.validate_tokens(&[token, likely])? == 2 {
                return Ok(true);
            }
        }
        if path.len() > MAX_LOOK_AHEAD || self.known.len() > MAX_MASKS {
            return Ok(false);
        }
        self.matcher.consume_token(token)?;
        let is_open = self.may_go_on(&next, &path)?;
        self.matcher.rollback(1)?;
        self.known.insert(path, is_open);
        Ok(is_open)
    }

    fn may_go_on(&mut self, position: &Position, path: &[u8]) -> Result<bool> {
        let (allowed, trie) = (self.matcher.compute_mask()?, self.trie);
        let bytes = (0..=u8::MAX).filter(|&byte| !position.skips(byte));
        let tokens = bytes.filter_map(|byte| trie.token_id(&[byte]));
        let tokens = Vec::from_iter(tokens.filter(|&token| allowed.is_allowed(token)));
        if tokens.iter().any(|&token| self.departs(position, token)) {
            return Ok(true);
        }
        for token in tokens {
            if self.may_take(position, token, path)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the token makes each open item differ from all earlier ones.
    fn departs(&mut self, position: &Position, token: TokenId) -> bool {
        self.after(position, token).is_some_and(|next| !next.is_repeating(self.text))
    }

    fn after(&mut self, position: &Position, token: TokenId) -> Option<Position> {
        let mut next = position.clone();
        next.push(self.trie.token(token), self.text, self.rules).then_some(next)
    }
}
