//! The added tokens that give a chat its structure, which only its template may write.

use std::collections::BTreeSet;
use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};
use tokenizers::{AddedToken, NormalizedString, Normalizer, NormalizerWrapper};

use super::Tokenizer;

/// Normalising takes many times a text's size in memory.
const WINDOW_BYTES: usize = 64 << 10;

pub struct ControlTokens {
    /// Every added token, and whether it is a control token. Some are ordinary text, such as runs
    /// of spaces or Gemma's HTML tags.
    added: Vec<(AddedToken, bool)>,
    matcher: AhoCorasick,
    /// The punctuation that control tokens start with.
    openers: BTreeSet<char>,
    /// Set if the tokenizer looks for any control token after it has normalised the text.
    normalizer: Option<NormalizerWrapper>,
}

impl ControlTokens {
    /// Checkpoints do not mark them all as special, so `is_markup` says which others are in use.
    pub fn new(tokenizer: &Tokenizer, is_markup: impl Fn(&str) -> bool) -> anyhow::Result<Self> {
        let is_control = |token: &AddedToken| {
            let text = token.content.as_str();
            let is_tag = text.starts_with(is_punctuation) && text.contains(char::is_alphanumeric);
            token.special || is_tag && (text.contains(['|', '｜']) || is_markup(text))
        };
        let added = Vec::from_iter(tokenizer.added_tokens().map(|it| (it.clone(), is_control(it))));
        let matcher = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(added.iter().map(|(token, _)| &token.content))?;
        let controls = || added.iter().filter(|(_, is_control)| *is_control).map(|(it, _)| it);
        let starts = controls().filter_map(|token| token.content.chars().next());
        let openers = starts.filter(|&letter| is_punctuation(letter)).collect();
        let normalizer = tokenizer.normalizer().filter(|_| controls().any(|it| it.normalized));
        Ok(Self { matcher, openers, normalizer: normalizer.cloned(), added })
    }

    /// The control tokens that the tokenizer may find in `text`.
    pub fn spelt_in(&self, text: &str) -> Vec<&str> {
        let normalized = self.normalizer.as_ref().map(|it| normalize(it, text)).unwrap_or_default();
        let found = self.matcher.find_iter(text).chain(self.matcher.find_iter(&normalized));
        let tokens = found.map(|found| &self.added[found.pattern()]);
        tokens.filter(|(_, is_control)| *is_control).map(|(it, _)| it.content.as_str()).collect()
    }

    /// Where each added token is in `text`, and whether it is a control token.
    pub fn added_in(&self, text: &str) -> impl Iterator<Item = (Range<usize>, bool)> {
        self.matcher.find_iter(text).map(|found| (found.range(), self.added[found.pattern()].1))
    }

    pub fn may_start_with(&self, letter: char) -> bool {
        // NFKC turns these small and full-width forms into ASCII.
        let may_fold = self.normalizer.is_some() && ('\u{fe30}'..='\u{ff5e}').contains(&letter);
        may_fold || self.openers.contains(&letter)
    }
}

fn is_punctuation(letter: char) -> bool {
    !letter.is_alphanumeric() && !letter.is_whitespace()
}

fn normalize(normalizer: &NormalizerWrapper, mut text: &str) -> String {
    let mut whole = String::new();
    while !text.is_empty() {
        let (window, rest) = text.split_at(text.floor_char_boundary(WINDOW_BYTES));
        let mut window = NormalizedString::from(window);
        // The tokenizer too goes on with a text that it cannot normalise.
        normalizer.normalize(&mut window).ok();
        whole += window.get();
        text = rest;
    }
    whole
}
