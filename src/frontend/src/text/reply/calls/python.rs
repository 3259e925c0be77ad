//! Converts a Python literal to JSON, a character at a time. JSON itself passes through.

use super::json::escaped;

#[derive(Default)]
pub struct Literal {
    depth: usize,
    /// The quote that opened the current string.
    quote: Option<char>,
    is_escaped: bool,
    /// An unfinished name, which may be one of Python's constants.
    word: String,
    /// A comma and the whitespace after it are held back, because JSON has no trailing commas.
    comma: String,
    keeps_whitespace: bool,
}

impl Literal {
    pub fn keeping_whitespace() -> Self {
        Self { keeps_whitespace: true, ..Self::default() }
    }

    pub fn convert(python: &str) -> String {
        let mut literal = Self::default();
        python.chars().map(|letter| literal.push(letter)).collect::<String>() + &literal.finish()
    }

    pub fn in_string(&self) -> bool {
        self.quote.is_some()
    }

    pub fn depth(&self) -> usize {
        self.depth
    }

    /// Whether a comma or a bracket here would be outside the literal.
    pub fn may_end(&self) -> bool {
        self.depth == 0 && !self.in_string()
    }

    pub fn push(&mut self, letter: char) -> String {
        if self.in_string() {
            return self.push_quoted(letter);
        }
        if letter.is_alphanumeric() || "+-._".contains(letter) {
            if self.word.is_empty() && !letter.is_uppercase() {
                return self.comma().chain([letter]).collect();
            }
            self.word.push(letter);
            return String::new();
        }
        let mut json = self.finish();
        match letter {
            _ if letter.is_whitespace() && !self.keeps_whitespace => {}
            _ if letter.is_whitespace() && !self.comma.is_empty() => self.comma.push(letter),
            ',' => json.push_str(&std::mem::replace(&mut self.comma, letter.into())),
            ')' | ']' | '}' => {
                self.depth = self.depth.saturating_sub(1);
                self.comma.clear();
                json.push(if letter == ')' { ']' } else { letter });
            }
            '(' | '[' | '{' => {
                self.depth += 1;
                json.extend(self.comma().chain([if letter == '(' { '[' } else { letter }]));
            }
            '"' | '\'' => {
                self.quote = Some(letter);
                json.extend(self.comma().chain(['"']));
            }
            _ => json.extend(self.comma().chain([letter])),
        }
        json
    }

    /// Ends the current word.
    pub fn finish(&mut self) -> String {
        let word = std::mem::take(&mut self.word);
        let json = match &*word {
            "" => return word,
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        self.comma().chain(json.chars()).collect()
    }

    fn comma(&mut self) -> impl Iterator<Item = char> + use<> {
        Vec::from_iter(self.comma.drain(..)).into_iter()
    }

    fn push_quoted(&mut self, letter: char) -> String {
        if std::mem::take(&mut self.is_escaped) {
            return match letter {
                '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u' => format!("\\{letter}"),
                '\'' => "'".into(),
                'x' => "\\u00".into(),
                _ => escaped(['\\', letter]),
            };
        }
        if letter == '\\' {
            self.is_escaped = true;
            String::new()
        } else if self.quote.take_if(|quote| *quote == letter).is_some() {
            "\"".into()
        } else {
            escaped([letter])
        }
    }
}
