//! Ends a stream of text at a stop string.

use std::ops::RangeInclusive;

use crate::request::Failure;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
/// Unicode's last plane for private use.
const STAND_INS: RangeInclusive<char> = '\u{100000}'..='\u{10fffd}';

/// The match that ends first wins, and the longest of those, so that the result does not depend on
/// how the text is split.
pub struct StopMatcher {
    stops: Vec<String>,
    /// Each stop string, with a stand-in for each of `special_tokens`.
    with_stand_ins: Vec<String>,
    /// The special tokens so far that a stop string spells, and the character that stands for each.
    special_tokens: Vec<(String, char)>,
    /// The end of the text so far, for as long as it may be the start of a stop string.
    held: String,
    /// The index in `stops` of the string that matched.
    matched: Option<usize>,
}

impl StopMatcher {
    /// Empty strings are ignored.
    pub fn new(stops: &[String]) -> Result<Self, Failure> {
        if stops.len() > MAX_STOPS {
            let problem = format!("{} strings, but the limit is {MAX_STOPS}", stops.len());
            return Err(Failure::invalid("stop", problem));
        }
        if let Some(bytes) = stops.iter().map(String::len).find(|&bytes| bytes > MAX_STOP_BYTES) {
            let problem = format!("a string of {bytes} bytes, but the limit is {MAX_STOP_BYTES}");
            return Err(Failure::invalid("stop", problem));
        }
        let stops: Vec<_> = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        Ok(Self {
            with_stand_ins: stops.clone(),
            special_tokens: Vec::new(),
            stops,
            held: String::new(),
            matched: None,
        })
    }

    /// Returns the text that is now certain to precede any stop string.
    pub fn push(&mut self, text: &str) -> String {
        if self.matched.is_some() {
            return String::new();
        }
        self.held.push_str(text);
        if let Some((_, start, index)) = self.first_match() {
            self.matched = Some(index);
            self.held.truncate(start);
            return self.finish();
        }
        let undecided = self.held.split_off(self.first_partial_match());
        let decided = self.finish();
        self.held = undecided;
        decided
    }

    /// The character to push for a special token, if a stop string spells all of it. It matches only
    /// there, and is never returned.
    pub fn stand_in(&mut self, token: &str) -> Option<char> {
        if let Some(&(_, known)) = self.special_tokens.iter().find(|(known, _)| known == token) {
            return Some(known);
        }
        self.stops.iter().find(|stop| stop.contains(token))?;
        let mut stand_ins = STAND_INS;
        let stand_in = stand_ins.nth(self.special_tokens.len())?;
        for stop in &mut self.with_stand_ins {
            *stop = stop.replace(token, &stand_in.to_string());
        }
        self.special_tokens.push((token.into(), stand_in));
        Some(stand_in)
    }

    /// Releases the text that was held back for a match that never came.
    pub fn finish(&mut self) -> String {
        let mut text = std::mem::take(&mut self.held);
        text.retain(|letter| self.special_tokens.iter().all(|&(_, stand_in)| letter != stand_in));
        text
    }

    pub fn matched(&self) -> Option<&str> {
        self.matched.map(|index| &*self.stops[index])
    }

    /// Returns the first match's end, start and index in `stops`.
    fn first_match(&self) -> Option<(usize, usize, usize)> {
        let find = |(index, stop): (usize, &String)| {
            self.held.find(stop).map(|start| (start + stop.len(), start, index))
        };
        self.spellings().filter_map(find).min()
    }

    /// A model may write a special token's text with ordinary tokens too.
    fn spellings(&self) -> impl Iterator<Item = (usize, &String)> {
        let others = if self.special_tokens.is_empty() { &[] } else { &self.with_stand_ins[..] };
        self.stops.iter().enumerate().chain(others.iter().enumerate())
    }

    fn first_partial_match(&self) -> usize {
        let mut starts = self.held.char_indices().map(|(at, _)| at);
        starts
            .find(|&at| self.spellings().any(|(_, stop)| stop.starts_with(&self.held[at..])))
            .unwrap_or(self.held.len())
    }
}
