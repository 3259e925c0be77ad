//! Writes a grammar in llguidance's dialect of Lark.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::Value;

use crate::text::reply::Marker;
use crate::text::reply::calls::xml::DSML_TOKEN;

pub const ANY_TEXT: &str = "/(?s:.*)/";

/// A grammar builder. Each method returns an expression, and records the rules that it needs.
pub struct Lark<'a> {
    markers: &'a [Marker],
    rules: Vec<String>,
    nested: Vec<GrammarWithLexer>,
}

impl<'a> Lark<'a> {
    pub fn new(markers: &'a [Marker]) -> Self {
        Self { markers, rules: Vec::new(), nested: Vec::new() }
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
