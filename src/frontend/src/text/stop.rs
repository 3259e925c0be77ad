//! Ends a stream of text at a stop string.

use crate::request::Failure;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// The match that ends first wins, and the longest of those, so that the result does not depend on
/// how the text is split.
pub struct StopMatcher {
    stops: Vec<String>,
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
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        Ok(Self { stops, held: String::new(), matched: None })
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
        std::mem::replace(&mut self.held, undecided)
    }

    /// Releases the text that was held back for a match that never came.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }

    pub fn matched(&self) -> Option<&str> {
        self.matched.map(|index| &*self.stops[index])
    }

    /// Returns the first match's end, start and index in `stops`.
    fn first_match(&self) -> Option<(usize, usize, usize)> {
        let find = |(index, stop): (usize, &String)| {
            self.held.find(stop).map(|start| (start + stop.len(), start, index))
        };
        self.stops.iter().enumerate().filter_map(find).min()
    }

    fn first_partial_match(&self) -> usize {
        let mut starts = self.held.char_indices().map(|(at, _)| at);
        starts
            .find(|&at| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..])))
            .unwrap_or(self.held.len())
    }
}
