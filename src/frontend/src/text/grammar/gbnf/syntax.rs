//! Reads GBNF.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use crate::request::TokenId;

/// The deepest allowed nesting of groups and repetitions.
const MAX_DEPTH: usize = 24;

pub enum Expression<'a> {
    Text(String),
    /// A regular expression for one character.
    Class(String),
    /// As Lark spells it.
    Token(String),
    Rule(&'a str),
    Repeat(Box<Self>, Times),
    Sequence(Vec<Self>),
    Choice(Vec<Self>),
}

#[derive(Clone, Copy)]
pub struct Times {
    pub least: u32,
    pub most: Option<u32>,
}

#[derive(Clone)]
pub struct Reader<'a> {
    source: &'a str,
    rest: &'a str,
    token_id: &'a dyn Fn(&str) -> Option<TokenId>,
}

impl<'a> Reader<'a> {
    pub fn new(source: &'a str, token_id: &'a dyn Fn(&str) -> Option<TokenId>) -> Self {
        Self { source, rest: source.trim_start_matches('\u{feff}'), token_id }
    }

    pub fn is_at_rule(&self) -> bool {
        let mut ahead = self.clone();
        !ahead.name().is_empty() && ahead.take("::=")
    }

    pub fn rules(mut self) -> Result<HashMap<&'a str, Expression<'a>>> {
        let mut rules = HashMap::new();
        while self.peek().is_some() {
            let (name, body) = self.rule().with_context(|| format!("line {}", self.line()))?;
            rules.insert(name, body);
        }
        Ok(rules)
    }

    fn rule(&mut self) -> Result<(&'a str, Expression<'a>)> {
        let name = self.name();
        ensure!(!name.is_empty() && self.take("::="), "expected a rule, such as root ::= ...");
        Ok((name, self.choice(0)?))
    }

    fn choice(&mut self, depth: usize) -> Result<Expression<'a>> {
        let mut options = vec![self.sequence(depth)?];
        while self.take("|") {
            options.push(self.sequence(depth)?);
        }
        Ok(Expression::Choice(options))
    }

    fn sequence(&mut self, depth: usize) -> Result<Expression<'a>> {
        let mut items = Vec::new();
        while !matches!(self.peek(), None | Some('|' | ')')) && !self.is_at_rule() {
            items.push(self.repeated(depth)?);
        }
        Ok(if items.is_empty() {
            Expression::Text(String::new())
        } else {
            Expression::Sequence(items)
        })
    }

    fn repeated(&mut self, mut depth: usize) -> Result<Expression<'a>> {
        ensure!(depth <= MAX_DEPTH, "nested more than {MAX_DEPTH} deep");
        let mut item = self.atom(depth)?;
        while let Some(times) = self.times()? {
            depth += 1;
            ensure!(depth <= MAX_DEPTH, "nested more than {MAX_DEPTH} deep");
            item = if times.most == Some(0) {
                Expression::Text(String::new())
            } else {
                Expression::Repeat(item.into(), times)
            };
        }
        Ok(item)
    }

    fn atom(&mut self, depth: usize) -> Result<Expression<'a>> {
        if self.take("(") {
            let group = self.choice(depth + 1)?;
            ensure!(self.take(")"), "expected )");
            Ok(group)
        } else if self.take("\"") {
            let mut text = String::new();
            while !self.take_here("\"") {
                text.push(self.letter()?);
            }
            Ok(Expression::Text(text))
        } else if self.take("[") {
            self.class()
        } else if self.take(".") {
            Ok(Expression::Class("(?s:.)".into()))
        } else if self.take("<") {
            self.token("")
        } else if self.take("!<") {
            self.token("^")
        } else {
            let name = self.name();
            ensure!(!name.is_empty(), "unexpected {:?}", self.letter()?);
            Ok(Expression::Rule(name))
        }
    }

    fn times(&mut self) -> Result<Option<Times>> {
        let signs = [("*", 0, None), ("+", 1, None), ("?", 0, Some(1))];
        if let Some((_, least, most)) = signs.into_iter().find(|(sign, ..)| self.take(sign)) {
            return Ok(Some(Times { least, most }));
        }
        if !self.take("{") {
            return Ok(None);
        }
        let bounds: String = self.through('}')?.split_whitespace().collect();
        let (least, most) = bounds.split_once(',').unwrap_or((&bounds, &bounds));
        let count = |digits: &str| (!digits.is_empty()).then(|| digits.parse()).transpose();
        let (Ok(least), Ok(most), false) = (count(least), count(most), bounds.is_empty()) else {
            bail!("expected counts between the braces");
        };
        let least = least.unwrap_or(0);
        ensure!(most.is_none_or(|most| least <= most), "the counts {{{bounds}}} are out of order");
        Ok(Some(Times { least, most }))
    }

    fn class(&mut self) -> Result<Expression<'a>> {
        let mut class = String::from(if self.take_here("^") { "[^" } else { "[" });
        while !self.take_here("]") {
            let first = self.letter()?;
            let is_range = !self.rest.starts_with("-]") && self.take_here("-");
            let last = if is_range { self.letter()? } else { first };
            class += &format!("\\x{{{:x}}}-\\x{{{:x}}}", u32::from(first), u32::from(last));
        }
        Ok(Expression::Class(class + "]"))
    }

    fn token(&mut self, negation: &str) -> Result<Expression<'a>> {
        let inner = self.through('>')?;
        let number = inner.strip_prefix('[').and_then(|it| it.strip_suffix(']')?.parse().ok());
        let id = number.or_else(|| (self.token_id)(&format!("<{inner}>")));
        let id = id.with_context(|| format!("<{inner}> is not one token"))?;
        Ok(Expression::Token(format!("<[{negation}{id}]>")))
    }

    fn letter(&mut self) -> Result<char> {
        if !self.take_here("\\") {
            return self.next();
        }
        let digits = match self.next()? {
            'x' => 2,
            'u' => 4,
            'U' => 8,
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            sign if sign.is_ascii_punctuation() => return Ok(sign),
            other => bail!("unknown escape \\{other}"),
        };
        let code = (0..digits).map(|_| self.next()).collect::<Result<String>>()?;
        let letter = u32::from_str_radix(&code, 16).ok().and_then(char::from_u32);
        letter.with_context(|| format!("{code} is not the code of a character"))
    }

    fn name(&mut self) -> &'a str {
        self.peek();
        let is_other = |letter: char| !letter.is_ascii_alphanumeric() && !"-_".contains(letter);
        let (name, rest) = self.rest.split_at(self.rest.find(is_other).unwrap_or(self.rest.len()));
        self.rest = rest;
        name
    }

    fn through(&mut self, end: char) -> Result<&'a str> {
        let (inner, rest) = self.rest.split_once(end).with_context(|| format!("expected {end}"))?;
        self.rest = rest;
        Ok(inner)
    }

    fn next(&mut self) -> Result<char> {
        let letter = self.rest.chars().next().context("it ends too soon")?;
        self.rest = &self.rest[letter.len_utf8()..];
        Ok(letter)
    }

    /// Skips whitespace and comments first.
    fn peek(&mut self) -> Option<char> {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
        self.rest.chars().next()
    }

    fn take(&mut self, text: &str) -> bool {
        self.peek().is_some() && self.take_here(text)
    }

    fn take_here(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn line(&self) -> usize {
        self.source[..self.source.len() - self.rest.len()].matches('\n').count() + 1
    }
}
