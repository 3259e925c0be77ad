//! A grammar as numbered parts, each of which the lexer matches whole or the parser item by item.

use std::collections::HashMap;
use std::ops::Index;

use anyhow::{Context, Result};

use super::syntax::{Expression, Times};

pub type PartId = usize;

pub struct Parts {
    parts: Vec<Part>,
    pub root: PartId,
}

pub struct Part {
    pub kind: Kind,
    pub items: Vec<PartId>,
    /// The lexer matches it as one regular expression.
    pub is_terminal: bool,
}

pub enum Kind {
    Text(String),
    Class(String),
    Token(String),
    /// All its uses share it. Each of them is a sequence of this one item.
    Rule,
    Repeat(Times),
    Sequence,
    Choice,
}

impl Parts {
    /// Its terminals are as large as they can be.
    pub fn of(rules: &HashMap<&str, Expression>) -> Result<Self> {
        let parts = Self { parts: Vec::new(), root: 0 };
        let mut builder = Builder { rules, known: HashMap::new(), parts };
        builder.parts.root = builder.rule("root")?;
        Ok(builder.parts)
    }

    pub fn count(&self) -> usize {
        self.parts.len()
    }

    /// Hands a terminal's items to the parser. One character stays as it is.
    pub fn split(&mut self, id: PartId) {
        match &self[id].kind {
            Kind::Text(text) if text.chars().nth(1).is_some() => {
                let letters = Vec::from_iter(text.chars().map(|it| Kind::Text(it.into())));
                let items = letters.into_iter().map(|it| self.add(it, Vec::new())).collect();
                self.parts[id] = Part { kind: Kind::Sequence, items, is_terminal: false };
            }
            Kind::Text(_) | Kind::Class(_) | Kind::Token(_) => {}
            _ => self.parts[id].is_terminal = false,
        }
    }

    fn add(&mut self, kind: Kind, items: Vec<PartId>) -> PartId {
        let is_regular = !matches!(kind, Kind::Token(_) | Kind::Rule);
        let is_terminal = is_regular && items.iter().all(|&item| self[item].is_terminal);
        self.parts.push(Part { kind, items, is_terminal });
        self.count() - 1
    }
}

impl Index<PartId> for Parts {
    type Output = Part;

    fn index(&self, id: PartId) -> &Part {
        &self.parts[id]
    }
}

struct Builder<'a> {
    rules: &'a HashMap<&'a str, Expression<'a>>,
    known: HashMap<&'a str, PartId>,
    parts: Parts,
}

impl<'a> Builder<'a> {
    fn rule(&mut self, name: &'a str) -> Result<PartId> {
        if let Some(&id) = self.known.get(name) {
            return Ok(id);
        }
        let body = self.rules.get(name).with_context(|| format!("there is no rule {name}"))?;
        // It is no terminal yet, so anything that meets it inside its own body is none either.
        let id = self.parts.add(Kind::Rule, Vec::new());
        self.known.insert(name, id);
        let body = self.expression(body)?;
        let is_terminal = self.parts[body].is_terminal;
        self.parts.parts[id] = Part { kind: Kind::Rule, items: vec![body], is_terminal };
        Ok(id)
    }

    fn expression(&mut self, expression: &'a Expression) -> Result<PartId> {
        let (kind, items) = match expression {
            Expression::Text(text) => (Kind::Text(text.clone()), Vec::new()),
            Expression::Class(class) => (Kind::Class(class.clone()), Vec::new()),
            Expression::Token(lark) => (Kind::Token(lark.clone()), Vec::new()),
            Expression::Rule(name) => (Kind::Sequence, vec![self.rule(name)?]),
            Expression::Repeat(item, times) => (Kind::Repeat(*times), vec![self.expression(item)?]),
            Expression::Sequence(items) | Expression::Choice(items) if items.len() == 1 => {
                return self.expression(&items[0]);
            }
            Expression::Sequence(items) => (Kind::Sequence, self.each(items)?),
            Expression::Choice(items) => (Kind::Choice, self.each(items)?),
        };
        Ok(self.parts.add(kind, items))
    }

    fn each(&mut self, items: &'a [Expression]) -> Result<Vec<PartId>> {
        items.iter().map(|item| self.expression(item)).collect()
    }
}
