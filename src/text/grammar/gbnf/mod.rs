//! llama.cpp's grammars, rewritten as Lark.
//!
//! GBNF has only characters, but llguidance is fast only where it can use a regular expression. So
//! whatever reaches no recursion and no token becomes a terminal.

mod syntax;

use std::collections::HashMap;

use anyhow::{Context, Result};
use syntax::{Expression, Reader};

use super::lark::one_of;
use crate::request::TokenId;

pub fn is_gbnf(source: &str) -> bool {
    Reader::new(source, &|_| None).is_at_rule()
}

/// `token_id` finds a token by its spelling.
pub fn to_lark(source: &str, token_id: &dyn Fn(&str) -> Option<TokenId>) -> Result<String> {
    let rules = Reader::new(source, token_id).rules()?;
    let mut writer = Writer { rules: &rules, written: HashMap::new(), lines: Vec::new() };
    let start = writer.rule("root")?.text;
    Ok(format!("start: {start}\n{}", writer.lines.join("\n")))
}

struct Writer<'a> {
    rules: &'a HashMap<&'a str, Expression<'a>>,
    written: HashMap<&'a str, Written>,
    lines: Vec<String>,
}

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
        let mut rule = Written { text: format!("rule_{}", self.written.len()), is_regular: false };
        self.written.insert(name, rule.clone());
        let body = self.expression(body)?;
        if body.is_regular {
            rule = Written { text: rule.text.to_uppercase(), is_regular: true };
            self.written.insert(name, rule.clone());
        }
        self.lines.push(format!("{}: {}", rule.text, body.text));
        Ok(rule)
    }

    fn expression(&mut self, expression: &'a Expression) -> Result<Written> {
        Ok(match expression {
            Expression::Text(text) => Written { text: text.clone(), is_regular: true },
            Expression::Token(text) => Written { text: text.clone(), is_regular: false },
            Expression::Rule(name) => self.rule(name)?,
            Expression::Repeat(item, times) => {
                let item = self.expression(item)?;
                Written { text: format!("({}){times}", item.text), ..item }
            }
            Expression::Sequence(items) => self.join(items, |texts| texts.join(" "))?,
            Expression::Choice(items) => self.join(items, one_of)?,
        })
    }

    fn join(
        &mut self,
        items: &'a [Expression],
        join: fn(Vec<String>) -> String,
    ) -> Result<Written> {
        let items = items.iter().map(|item| self.expression(item)).collect::<Result<Vec<_>>>()?;
        let is_regular = items.iter().all(|item| item.is_regular);
        let texts = items.into_iter().map(|item| match item.is_regular && !is_regular {
            true => self.terminal(&item.text),
            false => item.text,
        });
        Ok(Written { text: join(texts.collect()), is_regular })
    }

    fn terminal(&mut self, text: &str) -> String {
        let name = format!("PART_{}", self.lines.len());
        self.lines.push(format!("{name}: {text}"));
        name
    }
}
