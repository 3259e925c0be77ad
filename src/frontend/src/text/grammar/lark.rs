//! Writes a grammar in llguidance's dialect of Lark.

use std::collections::HashMap;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::Value;

use crate::request::TokenId;
use crate::text::reply::Marker;
use crate::text::reply::calls::xml::DSML_TOKEN;

pub const ANY_TEXT: &str = "/(?s:.*)/";

/// A grammar builder. Each method returns an expression, and records the rules that it needs.
pub struct Lark<'a> {
    markers: &'a [Marker],
    hidden: TokenId,
    rules: Vec<String>,
    nested: Vec<GrammarWithLexer>,
    rules_of_tools: HashMap<String, String>,
}

impl<'a> Lark<'a> {
    pub fn new(markers: &'a [Marker], hidden: TokenId) -> Self {
        Self {
            markers,
            hidden,
            rules: Vec::new(),
            nested: Vec::new(),
            rules_of_tools: HashMap::new(),
        }
    }

    /// Names `expression`, so that it can be used twice.
    pub fn rule(&mut self, expression: &str) -> String {
        self.rule_with("", expression)
    }

    pub fn nest(&mut self, grammar: GrammarWithLexer) -> String {
        let name = format!("nested_{}", self.nested.len());
        let reference = format!("@{name}");
        self.nested.push(GrammarWithLexer { name: Some(name), ..grammar });
        reference
    }

    /// Nests a tool's grammar, unless that has been done.
    pub fn nest_once(&mut self, tool: &str, grammar: impl FnOnce() -> GrammarWithLexer) -> String {
        if !self.rules_of_tools.contains_key(tool) {
            let nested = self.nest(grammar());
            let rule = self.rule(&nested);
            self.rules_of_tools.insert(tool.into(), rule);
        }
        self.rules_of_tools[tool].clone()
    }

    /// See [`hidden_token`](super::hidden_token).
    pub fn hidden(&self) -> String {
        format!("<[{}]>", self.hidden)
    }

    pub fn marker(&self, text: &str) -> String {
        match self.around_token(text) {
            Some((before, token, after)) => {
                format!("({} {token} {})", literal(before), literal(after))
            }
            None => self.token_of(text).unwrap_or_else(|| literal(text)),
        }
    }

    /// Matches any text, up to and including the first such marker.
    pub fn text_through(&mut self, marker: &str) -> String {
        self.text_through_both(marker, "")
    }

    /// Matches any text, up to and including the first such marker that `suffix` follows.
    pub fn text_through_both(&mut self, marker: &str, suffix: &str) -> String {
        if let Some((before, token, after)) = self.around_token(marker) {
            let (before, after) =
                (before.replace('/', r"\/"), literal(&format!("{after}{suffix}")));
            return format!("/(?s:.*){before}/ {token} {after}");
        }
        match self.token_of(marker) {
            Some(token) => format!("{ANY_TEXT} {token} {}", literal(suffix)),
            None => {
                let end = literal(&format!("{marker}{suffix}"));
                self.rule_with("[lazy]", &format!("{ANY_TEXT} {end}"))
            }
        }
    }

    /// Starts a free text that may hold these markers. A regular expression matches only those that
    /// are not special tokens.
    pub fn text_with(&self, markers: &[&str]) -> String {
        let tokens = Vec::from_iter(markers.iter().filter_map(|marker| self.token_of(marker)));
        if tokens.is_empty() { String::new() } else { format!("({ANY_TEXT} {})*", one_of(tokens)) }
    }

    pub fn finish(self, start: &str) -> TopLevelGrammar {
        let source = format!("start: {start}\n{}", self.rules.join("\n"));
        let grammars = [GrammarWithLexer::from_lark(source)].into_iter().chain(self.nested);
        TopLevelGrammar { grammars: grammars.collect(), max_tokens: None }
    }

    fn rule_with(&mut self, options: &str, expression: &str) -> String {
        let name = format!("rule_{}", self.rules.len());
        self.rules.push(format!("{name}{options}: {expression}"));
        name
    }

    /// Splits a marker that has a special token in its middle.
    fn around_token<'t>(&self, text: &'t str) -> Option<(&'t str, String, &'t str)> {
        let (before, after) = text.split_once(DSML_TOKEN)?;
        Some((before, self.token_of(DSML_TOKEN)?, after))
    }

    fn token_of(&self, text: &str) -> Option<String> {
        let marker = self.markers.iter().find(|marker| marker.text == text)?;
        marker.token.map(|id| format!("<[{id}]>"))
    }
}

/// Lark's strings are JSON's, except that DEL must be escaped too.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

pub fn one_of(expressions: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(expressions).join(" | "))
}
