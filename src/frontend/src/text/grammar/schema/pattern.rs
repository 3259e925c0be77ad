//! Translates a schema's `pattern`, which is JavaScript's, to the regexes that llguidance takes.

use anyhow::{Context, Result, anyhow, bail, ensure};
use llguidance::derivre::{Regex, RegexAst, RegexBuilder};
use llguidance::regex_to_lark;

use super::complement::complement;
use super::steps::Steps;

/// JavaScript's `.`.
pub const ANY_LETTER: &str = r"[^\n\r\x{2028}\x{2029}]";

const MAX_PATTERN_BYTES: usize = 16 << 10;

/// The limit that llguidance sets on proving that a regex can match.
const REGEX_FUEL: u64 = 10_000;

/// The steps that compiling a regex counts as. The time can grow with the square of its length.
pub fn cost(pattern: &str) -> usize {
    200 + pattern.len().min(MAX_PATTERN_BYTES).pow(2) / 128
}

/// A string must match all of the regexes. Each look-ahead at the start becomes one of them.
pub fn translate(pattern: &str, steps: &Steps) -> Result<Vec<String>> {
    let bytes = pattern.len();
    ensure!(bytes <= MAX_PATTERN_BYTES, "{bytes} bytes, but the limit is {MAX_PATTERN_BYTES}");
    let pieces = Reader { rest: pattern }.pieces()?;
    let (mut rest, mut regexes) = (&pieces[..], Vec::new());
    if let [first, after @ ..] = rest
        && first == "^"
        && position_outside_groups(after, "|").is_none()
    {
        rest = after;
        while let [open, after @ ..] = rest
            && ["(?=", "(?!"].contains(&open.as_str())
        {
            let end = position_outside_groups(after, ")").context("a group is not closed")?;
            steps.spend(cost(""))?;
            let ahead = plain(&format!("^(?:{})", after[..end].concat()))?;
            regexes.push(if open == "(?=" { ahead } else { complement(&ahead, steps)? });
            rest = &after[end + 1..];
        }
    }
    let anchor = if rest.len() < pieces.len() { "^" } else { "" };
    regexes.push(plain(&format!("{anchor}{}", rest.concat()))?);
    Ok(regexes)
}

/// Matches the strings in which all of the regexes are found.
pub fn compile(regexes: &[String]) -> Result<Regex> {
    let searches = regexes.iter().map(|it| RegexAst::SearchRegex(regex_to_lark(it, "dw")));
    let mut builder = RegexBuilder::new();
    let all = builder.mk(&RegexAst::And(searches.collect()))?;
    builder.into_regex_limited(all, REGEX_FUEL)
}

pub fn escape(text: &str) -> String {
    text.chars().map(literal).collect()
}

pub fn literal(letter: char) -> String {
    match letter.is_ascii_alphanumeric() {
        true => letter.into(),
        false => format!(r"\x{{{:x}}}", u32::from(letter)),
    }
}

fn plain(regex: &str) -> Result<String> {
    let parsed = RegexBuilder::new().mk_regex_for_serach(&regex_to_lark(regex, "dw"));
    // The error quotes the translation, which the user did not write.
    let reason = |error: anyhow::Error| {
        let message = error.to_string();
        anyhow!("{}", message.lines().last().unwrap_or("").trim_start_matches("error: "))
    };
    parsed.map(|_| regex.to_owned()).map_err(reason)
}

fn position_outside_groups(pieces: &[String], wanted: &str) -> Option<usize> {
    let mut depth = 0;
    pieces.iter().position(|piece| {
        let is_found = depth == 0 && piece == wanted;
        depth += i32::from(piece.starts_with('(')) - i32::from(piece == ")");
        is_found
    })
}

struct Reader<'a> {
    rest: &'a str,
}

enum Item {
    Letter(u32),
    /// Such as `\d`.
    Other(String),
}

impl Reader<'_> {
    /// Each operator, class and letter in Rust's syntax.
    fn pieces(mut self) -> Result<Vec<String>> {
        let mut pieces = Vec::new();
        while let Some(letter) = self.next() {
            pieces.push(match letter {
                '\\' if self.eat("A") => "^".into(),
                '\\' if self.eat("z") || self.eat("Z") => "$".into(),
                '\\' => self.escaped()?.written(),
                '.' => ANY_LETTER.into(),
                '[' => self.class()?,
                '(' if self.eat("?=") => "(?=".into(),
                '(' if self.eat("?!") => "(?!".into(),
                '(' if self.eat("?<=") || self.eat("?<!") => bail!("look-behind is not supported"),
                '(' if self.eat("?<") || self.eat("?P<") => {
                    self.through('>')?;
                    "(".into()
                }
                '(' if self.eat("?:") => "(?:".into(),
                '{' => self.repetition().unwrap_or_else(|| literal('{')),
                '}' | ']' => literal(letter),
                _ => letter.into(),
            });
        }
        Ok(pieces)
    }

    fn repetition(&mut self) -> Option<String> {
        let rest = self.rest.trim_start_matches(|it: char| it.is_ascii_digit() || it == ',');
        let counts = &self.rest[..self.rest.len() - rest.len()];
        self.rest = rest.strip_prefix('}').filter(|_| !counts.is_empty())?;
        Some(format!("{{{counts}}}"))
    }

    fn class(&mut self) -> Result<String> {
        let (is_negated, mut items) = (self.eat("^"), String::new());
        while !self.eat("]") {
            let first = self.class_item()?;
            if self.rest.starts_with("-]") || !self.eat("-") {
                items += &first.written();
                continue;
            }
            items += &match (first, self.class_item()?) {
                // No string holds half of a surrogate pair.
                (Item::Letter(low), Item::Letter(high)) => {
                    let low = if is_surrogate(low) { 0xe000 } else { low };
                    let high = if is_surrogate(high) { 0xd7ff } else { high };
                    let [from, to] = [low, high].map(|it| Item::Letter(it).written());
                    if low <= high { format!("{from}-{to}") } else { String::new() }
                }
                (first, last) => format!(r"{}\-{}", first.written(), last.written()),
            };
        }
        // JavaScript's `[]` matches nothing, and its `[^]` anything.
        let (is_negated, items) =
            if items.is_empty() { (!is_negated, r"\s\S") } else { (is_negated, &*items) };
        Ok(format!("[{}{items}]", if is_negated { "^" } else { "" }))
    }

    fn class_item(&mut self) -> Result<Item> {
        match self.next().context("a character class is not closed")? {
            '\\' if self.eat("b") => Ok(Item::Letter(8)),
            '\\' => self.escaped(),
            // JavaScript reads it as a list of letters, which is never what its author meant.
            '[' if self.is_at_posix_name() => bail!("POSIX classes are not supported"),
            letter => Ok(Item::Letter(letter.into())),
        }
    }

    /// Whether the rest of a class such as `[:digit:]` follows.
    fn is_at_posix_name(&self) -> bool {
        self.rest.strip_prefix(':').is_some_and(|rest| {
            let name = rest.strip_prefix('^').unwrap_or(rest);
            let after = name.trim_start_matches(|it: char| it.is_ascii_alphabetic());
            after.len() < name.len() && after.starts_with(":]")
        })
    }

    fn escaped(&mut self) -> Result<Item> {
        let letter = self.next().context("it ends with a backslash")?;
        Ok(Item::Letter(match letter {
            'd' | 'D' | 'w' | 'W' | 's' | 'S' => return Ok(Item::Other(format!(r"\{letter}"))),
            'p' | 'P' if self.eat("{") => {
                return Ok(Item::Other(format!(r"\{letter}{{{}}}", self.through('}')?)));
            }
            'b' | 'B' => bail!(r"\{letter} is not supported"),
            '1'..='9' | 'k' => bail!("back-references are not supported"),
            '0' => 0,
            't' => 9,
            'n' => 10,
            'v' => 11,
            'f' => 12,
            'r' => 13,
            'c' => self.next().map_or(0, |it| u32::from(it) % 32),
            'u' | 'x' if self.eat("{") => u32::from_str_radix(self.through('}')?, 16)?,
            'x' => self.hex(2)?,
            'u' => match self.hex(4)? {
                high @ 0xd800..0xdc00 if self.eat(r"\u") => {
                    0x10000 + ((high - 0xd800) << 10) + (self.hex(4)? & 0x3ff)
                }
                code => code,
            },
            _ if letter.is_ascii_alphabetic() => bail!(r"\{letter} is not a known escape"),
            _ => letter.into(),
        }))
    }

    fn hex(&mut self, count: usize) -> Result<u32> {
        let (digits, rest) = self.rest.split_at_checked(count).context("an escape is cut short")?;
        self.rest = rest;
        Ok(u32::from_str_radix(digits, 16)?)
    }

    fn through(&mut self, end: char) -> Result<&str> {
        let (text, rest) = self.rest.split_once(end).with_context(|| format!("expected {end}"))?;
        self.rest = rest;
        Ok(text)
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn next(&mut self) -> Option<char> {
        let letter = self.rest.chars().next()?;
        self.rest = &self.rest[letter.len_utf8()..];
        Some(letter)
    }
}

impl Item {
    fn written(self) -> String {
        match self {
            Self::Letter(code) => char::from_u32(code).map_or(r"[^\s\S]".into(), literal),
            Self::Other(text) => text,
        }
    }
}

fn is_surrogate(code: u32) -> bool {
    (0xd800..0xe000).contains(&code)
}
