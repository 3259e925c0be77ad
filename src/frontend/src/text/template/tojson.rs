//! The `tojson` filter, as Python's `json.dumps`, whose output the models were trained on.
//! Jinja's own filter escapes HTML.

use minijinja::value::{Kwargs, Serde};
use minijinja::{Error, ErrorKind};
use serde_json::Value;

use crate::text::escape::is_escape;

/// The positional arguments are in the order of transformers' filter.
pub fn tojson(
    value: &minijinja::Value,
    ensure_ascii: Option<minijinja::Value>,
    indent: Option<usize>,
    options: Kwargs,
) -> Result<String, Error> {
    let indent = indent.or(options.get("indent")?);
    let (comma, colon) = match options.get::<Option<Serde<(String, String)>>>("separators")? {
        Some(Serde(separators)) => separators,
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    let ensure_ascii = ensure_ascii.or(options.get("ensure_ascii")?).is_some_and(|it| it.is_true());
    options.assert_all_used()?;

    let mut value = serde_json::to_value(value)
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    if sort_keys {
        value.sort_all_objects();
    }
    let json = Layout { indent, comma, colon }.write(&value, 0);
    Ok(if ensure_ascii { escape_non_ascii(&json) } else { json })
}

struct Layout {
    indent: Option<usize>,
    comma: String,
    colon: String,
}

impl Layout {
    fn write(&self, value: &Value, depth: usize) -> String {
        match value {
            Value::Array(items) if !items.is_empty() => {
                let items = items.iter().map(|item| self.write(item, depth + 1));
                format!("[{}]", self.join(items, depth))
            }
            Value::Object(entries) if !entries.is_empty() => {
                let entries = entries.iter().map(|(key, item)| {
                    let key = Value::from(key.as_str());
                    format!("{key}{}{}", self.colon, self.write(item, depth + 1))
                });
                format!("{{{}}}", self.join(entries, depth))
            }
            Value::Number(number) if number.is_f64() => {
                python_float(number.as_f64().expect("it is a float"))
            }
            flat => flat.to_string(),
        }
    }

    fn join(&self, items: impl Iterator<Item = String>, depth: usize) -> String {
        let lines: Vec<String> = items.map(|item| self.new_line(depth + 1) + &item).collect();
        lines.join(&self.comma) + &self.new_line(depth)
    }

    fn new_line(&self, depth: usize) -> String {
        self.indent.map_or_else(String::new, |width| format!("\n{}", " ".repeat(width * depth)))
    }
}

/// Rust's `Debug` switches to exponents where Python does, but neither signs nor pads them.
fn python_float(number: f64) -> String {
    let spelt = format!("{number:?}");
    let Some((digits, exponent)) = spelt.split_once('e') else { return spelt };
    let (sign, size) = exponent.strip_prefix('-').map_or(('+', exponent), |size| ('-', size));
    format!("{digits}e{sign}{size:0>2}")
}

fn escape_non_ascii(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for unit in json.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() => escaped.push(byte.into()),
            _ => match char::from_u32(unit.into()).filter(|&letter| is_escape(letter)) {
                Some(letter) => escaped.push(letter),
                None => escaped.push_str(&format!("\\u{unit:04x}")),
            },
        }
    }
    escaped
}
