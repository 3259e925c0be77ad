//! llama.cpp's grammars, rewritten as Lark.
//!
//! GBNF has only characters, but llguidance is fast only where it can use a regular expression. So
//! whatever reaches no recursion and no token becomes a terminal.

mod syntax;

use std::collections::HashMap;

use anyhow::{Context, Result};
use syntax::{Expression, Reader};

use crate::request::TokenId;

pub fn is_gbnf(source: &str) -> bool {
    Reader::new(source, &|_| None).is_at_rule()
}

/// `token_id` finds a token by its spelling.
pub fn to_lark(source: &str, token_id: &dyn Fn(&str) -> Option<TokenId>) -> Result<String> {
    let rules = Reader::new(source, token_id).rules()?;
    let write = |splits_blanks| -> Result<_> {
        let (written, lines) = Default::default();
        let mut writer = Writer { rules: &rules, splits_blanks, written, lines };
        let root = writer.rule("root")?;
        Ok((format!("start: {}\n{}", root.text, writer.lines.join("\n")), root.is_regular))
    };
    match write(false)? {
        (one_terminal, true) => Ok(one_terminal),
        _ => write(true).map(|(lark, _)| lark),
    }
}

struct Writer<'a> {
    rules: &'a HashMap<&'a str, Expression<'a>>,
    /// Terminals are greedy, so a run of whitespace would swallow a line break that has to follow.
    splits_blanks: bool,
    written: HashMap<&'a str, Written>,
    lines: Vec<String>,
}

/// A name or a leaf, so that nothing nests.
#[derive(Clone)]
struct Written {
    text: String,
    is_regular: bool,
}

impl<'a> Writer<'a> {
    fn rule(&mut self, name: &'a str) -> Result<Written> {
        if let Some(written) = self.written.get(name) {
            return Ok(written.clone());
        }
        let body = self.rules.get(name).with_context(|| format!("there is no rule {name}"))?;
        // Anything that meets this entry while the body is being written is recursive.
        let rule = Written { text: format!("rule_{}", self.written.len()), is_regular: false };
        self.written.insert(name, rule.clone());
        let body = self.expression(body)?;
        if body.is_regular {
            self.written.insert(name, body.clone());
            return Ok(body);
        }
        self.lines.push(format!("{}: {}", rule.text, body.text));
        Ok(rule)
    }

    fn expression(&mut self, expression: &'a Expression) -> Result<Written> {
        Ok(match expression {
            Expression::Text { lark, .. } => Written { text: lark.clone(), is_regular: true },
            Expression::Token(lark) => Written { text: lark.clone(), is_regular: false },
            Expression::Rule(name) => self.rule(name)?,
            Expression::Repeat(item, times) => {
                let is_split = self.splits_blanks && item.is_blank();
                let Written { text, is_regular } = self.expression(item)?;
                self.define(&format!("{text}{times}"), is_regular && !is_split)
            }
            Expression::Sequence(items) => self.join(items, " ")?,
            Expression::Choice(items) => self.join(items, " | ")?,
        })
    }

    fn join(&mut self, items: &'a [Expression], separator: &str) -> Result<Written> {
        if let [only] = items {
            return self.expression(only);
        }
        let items = items.iter().map(|item| self.expression(item)).collect::<Result<Vec<_>>>()?;
        let texts = Vec::from_iter(items.iter().map(|item| item.text.as_str()));
        Ok(self.define(&texts.join(separator), items.iter().all(|item| item.is_regular)))
    }

    /// In Lark, capitals make a terminal.
    fn define(&mut self, body: &str, is_regular: bool) -> Written {
        let text = format!("{}_{}", if is_regular { "PART" } else { "part" }, self.lines.len());
        self.lines.push(format!("{text}: {body}"));
        Written { text, is_regular }
    }
}
