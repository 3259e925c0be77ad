//! Follows a reply through its JSON, and remembers the items of the arrays that must be unique.

use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;

use super::schema::{UNIQUE, are_equal};
use crate::text::ReplyShape;
use crate::text::reply::calls::harmony::MESSAGE;
use crate::text::reply::{CallSyntax, Stage};
use crate::text::schema_types::{listed, parts};

pub struct Rules {
    /// As rewritten.
    schema: Value,
    stage: Stage,
    reasoning_start: &'static str,
    /// What comes last before the JSON, if there is reasoning.
    reasoning_end: String,
}

impl Rules {
    pub fn new(schema: Value, shape: &ReplyShape) -> Self {
        let (stage, reasoning_end) = match (shape.stage, shape.syntax) {
            (Stage::Undecided, CallSyntax::Harmony) => {
                (Stage::Reasoning, format!("final{MESSAGE}"))
            }
            (stage, _) => (stage, shape.thinking_tags.close.into()),
        };
        Self { schema, stage, reasoning_start: shape.thinking_tags.open, reasoning_end }
    }
}

/// A place in a text that its owner keeps, so that it is cheap to copy and to try bytes on. The text
/// has no whitespace outside strings.
#[derive(Clone)]
pub struct Position {
    stage: Stage,
    /// Where the JSON starts in the text, and where the text ends.
    start: usize,
    end: usize,
    containers: Vec<Container>,
    is_in_string: bool,
    is_escaped: bool,
}

#[derive(Clone)]
struct Container {
    /// Where its present item or key starts.
    start: usize,
    place: Place,
    /// Set for an array whose items must be unique.
    earlier: Option<Arc<Vec<Arc<Item>>>>,
}

#[derive(Clone, Copy)]
enum Place {
    Index(usize),
    /// Where the key ends, once it has.
    Key(usize),
}

struct Item {
    text: Range<usize>,
    value: Value,
}

impl Position {
    pub fn start(rules: &Rules) -> Self {
        let (stage, containers) = (rules.stage, Vec::new());
        Self { stage, start: 0, end: 0, containers, is_in_string: false, is_escaped: false }
    }

    pub fn is_in_reasoning(&self) -> bool {
        self.stage == Stage::Reasoning
    }

    pub fn skips(&self, byte: u8) -> bool {
        byte.is_ascii_whitespace() && !self.is_in_string
    }

    /// Fails if the bytes repeat an item. Whatever `text` has past this position is dropped first.
    #[must_use]
    pub fn push(&mut self, bytes: &[u8], text: &mut Vec<u8>, rules: &Rules) -> bool {
        text.truncate(self.end);
        bytes.iter().all(|&byte| self.skips(byte) || self.push_byte(byte, text, rules))
    }

    /// Whether an open item is so far the same as an earlier one.
    pub fn is_repeating(&self, text: &[u8]) -> bool {
        self.rests_of_repeats(text).next().is_some()
    }

    /// The bytes after which it may still be.
    pub fn repeating_bytes(&self, text: &[u8]) -> [bool; 256] {
        let mut bytes = [false; 256];
        for rest in self.rests_of_repeats(text) {
            rest.iter().take(1).chain(b" \n\t").for_each(|&byte| bytes[usize::from(byte)] = true);
        }
        bytes
    }

    fn rests_of_repeats<'t>(&self, text: &'t [u8]) -> impl Iterator<Item = &'t [u8]> {
        self.containers.iter().flat_map(move |container| {
            let (so_far, items) = (&text[container.start..self.end], container.earlier.iter());
            let items = items.flat_map(|items| items.iter());
            items.filter_map(move |item| text[item.text.clone()].strip_prefix(so_far))
        })
    }

    fn push_byte(&mut self, byte: u8, text: &mut Vec<u8>, rules: &Rules) -> bool {
        text.push(byte);
        self.end += 1;
        if self.is_in_reasoning() {
            if text.ends_with(rules.reasoning_end.as_bytes()) {
                (self.stage, self.start) = (Stage::Answering, self.end);
            }
            return true;
        }
        if self.stage == Stage::Undecided && text == rules.reasoning_start.as_bytes() {
            self.stage = Stage::Reasoning;
            self.containers.clear();
            return true;
        }
        match byte {
            // What does not start as an array or an object is a tool call, or has no arrays.
            _ if self.containers.is_empty() && self.end > self.start + 1 => {}
            _ if self.is_escaped => self.is_escaped = false,
            b'"' => {
                self.is_in_string = !self.is_in_string;
                return self.is_in_string || self.end_item(text, self.end, false);
            }
            _ if self.is_in_string => self.is_escaped = byte == b'\\',
            b'[' | b'{' => {
                let earlier =
                    (byte == b'[' && self.is_unique(text, &rules.schema)).then(Arc::default);
                let place = if byte == b'[' { Place::Index(0) } else { Place::Key(self.end) };
                self.containers.push(Container { start: self.end, place, earlier });
            }
            b']' | b'}' => {
                let is_new = self.end_item(text, self.end - 1, false);
                self.containers.pop();
                return is_new && self.end_item(text, self.end, false);
            }
            b',' => return self.end_item(text, self.end - 1, true),
            b':' => {
                if let Some(Container { place: Place::Key(end), .. }) = self.containers.last_mut() {
                    *end = self.end - 1;
                }
            }
            _ => {}
        }
        true
    }

    /// Checks the innermost container's item, which ends at `end`.
    fn end_item(&mut self, text: &[u8], end: usize, starts_next: bool) -> bool {
        let Some(container) = self.containers.last_mut() else { return true };
        if let Some(earlier) = &mut container.earlier
            && let Ok(value) = serde_json::from_slice(&text[container.start..end])
        {
            if earlier.iter().any(|item| are_equal(&item.value, &value)) {
                return false;
            }
            if starts_next {
                Arc::make_mut(earlier).push(Item { text: container.start..end, value }.into());
            }
        }
        if starts_next {
            container.start = self.end;
            container.place = match container.place {
                Place::Index(index) => Place::Index(index + 1),
                Place::Key(_) => Place::Key(self.end),
            };
        }
        true
    }

    /// In a union, it is enough that one branch asks for unique items here.
    fn is_unique(&self, text: &[u8], root: &Value) -> bool {
        let mut schemas = parts(root, vec![root]);
        for Container { start, place, .. } in &self.containers {
            let inner = schemas.iter().flat_map(|schema| match *place {
                Place::Index(index) => {
                    Vec::from_iter(listed(schema, "prefixItems").get(index).or(schema.get("items")))
                }
                Place::Key(end) => {
                    let key: String =
                        serde_json::from_slice(&text[*start..end]).unwrap_or_default();
                    let named =
                        schema["properties"].get(key).or(schema.get("additionalProperties"));
                    let by_pattern = schema["patternProperties"].as_object().into_iter().flatten();
                    by_pattern.map(|(_, it)| it).chain(named).collect()
                }
            });
            schemas = parts(root, inner.collect());
        }
        schemas.iter().any(|schema| schema[UNIQUE] == true)
    }
}
