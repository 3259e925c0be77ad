//! Translates llama.cpp's GBNF grammars to Lark.
//!
//! GBNF has only characters, but llguidance is fast only where it can use a regular expression. So
//! whatever reaches no recursion and no token becomes a terminal. Terminals are matched greedily,
//! so [`conflicts`] finds those that would change the grammar's meaning, and they are split.

mod automaton;
mod conflicts;
mod parts;
mod syntax;

use std::collections::HashSet;

use anyhow::Result;
use parts::{Kind, PartId, Parts};
use syntax::{Reader, Times};

use super::lark::literal;
use crate::request::TokenId;

pub fn is_gbnf(source: &str) -> bool {
    Reader::new(source, &|_| None).is_at_rule()
}

/// Translates GBNF to Lark. `token_id` looks a token up by its text.
pub fn to_lark(source: &str, token_id: &dyn Fn(&str) -> Option<TokenId>) -> Result<String> {
    let mut parts = Parts::of(&Reader::new(source, token_id).rules()?)?;
    conflicts::split_greedy_terminals(&mut parts)?;
    let mut writer = Writer { parts: &parts, defined: HashSet::new(), lines: Vec::new() };
    let root = writer.write(parts.root, false);
    Ok(format!("start: {root}\n{}", writer.lines.join("\n")))
}

struct Writer<'a> {
    parts: &'a Parts,
    defined: HashSet<String>,
    lines: Vec<String>,
}

impl Writer<'_> {
    /// Gives a name or a leaf, so that nothing nests.
    fn write(&mut self, id: PartId, in_terminal: bool) -> String {
        let part = &self.parts[id];
        let is_terminal = in_terminal || part.is_terminal;
        let (separator, suffix) = match &part.kind {
            Kind::Text(text) => return literal(text),
            Kind::Class(class) => return format!("/{class}/"),
            Kind::Token(lark) => return lark.clone(),
            Kind::Sequence if part.items.len() == 1 => {
                return self.write(part.items[0], is_terminal);
            }
            Kind::Sequence | Kind::Rule => (" ", String::new()),
            Kind::Choice => (" | ", String::new()),
            Kind::Repeat(times) => ("", suffix(*times)),
        };
        // In Lark, capitals make a terminal.
        let name = format!("{}_{id}", if is_terminal { "PART" } else { "part" });
        if self.defined.insert(name.clone()) {
            let items = Vec::from_iter(part.items.iter().map(|&it| self.write(it, is_terminal)));
            self.lines.push(format!("{name}: {}{suffix}", items.join(separator)));
        }
        name
    }
}

fn suffix(Times { least, most }: Times) -> String {
    match (least, most) {
        (0, None) => "*".into(),
        (1, None) => "+".into(),
        (0, Some(1)) => "?".into(),
        (_, None) => format!("{{{least},}}"),
        (_, Some(most)) => format!("{{{least},{most}}}"),
    }
}

#[cfg(test)]
mod tests {
    use super::to_lark;

    #[test]
    fn strings_and_numbers_in_a_recursive_grammar_stay_terminals() {
        let source = r#"root ::= text | number | "[" gap (root ("," gap root)*)? "]" gap
            text ::= "'" ([^'\\] | "\\" .)* "'" gap
            number ::= [0-9]+ ("." [0-9]+)? gap
            gap ::= [ \n]*"#;
        let lark = to_lark(source, &|_| None).unwrap();
        let mut rules = lark.lines().filter(|line| line.starts_with("part_"));
        assert!(rules.all(|rule| !rule.contains('/')), "{lark}");
    }
}
