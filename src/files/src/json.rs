//! Reads JSON as Python writes it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// JSON has no infinity, so a number that no setting reaches stands in for it.
const HUGE: f64 = 1e308;

/// Reads a JSON file as Python may have written it: with a byte-order mark, or with `Infinity`,
/// `-Infinity` or `NaN`, bare or as `{"__float__": "NaN"}`. Those become ±1e308 and `null`.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_str(&replace_bare_floats(text.trim_start_matches('\u{feff}')))
        .and_then(|mut json| {
            replace_tagged_floats(&mut json);
            serde_json::from_value(json)
        })
        .with_context(|| format!("{} is not valid", path.display()))
}

fn replace_bare_floats(text: &str) -> String {
    let huge = format!("{HUGE:e}");
    let (mut in_string, mut escaped) = (false, false);
    let mut strict = String::with_capacity(text.len());
    for piece in text.split_inclusive(['"', '\\']) {
        if in_string {
            strict.push_str(piece);
        } else {
            strict.push_str(&piece.replace("Infinity", &huge).replace("NaN", "null"));
        }
        // A piece's last character is escaped only if it comes straight after the backslash.
        let is_literal = escaped && piece.len() == 1;
        in_string ^= !is_literal && piece.ends_with('"');
        escaped = !is_literal && piece.ends_with('\\');
    }
    strict
}

fn replace_tagged_floats(json: &mut Value) {
    match json.get("__float__").and_then(Value::as_str) {
        Some("Infinity") => *json = HUGE.into(),
        Some("-Infinity") => *json = (-HUGE).into(),
        Some("NaN") => *json = Value::Null,
        _ => match json {
            Value::Array(items) => items.iter_mut().for_each(replace_tagged_floats),
            Value::Object(fields) => fields.values_mut().for_each(replace_tagged_floats),
            _ => {}
        },
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pythons_floats_are_replaced_but_never_inside_strings() {
        let read = |text: &str| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, text).unwrap();
            read_json::<Value>(file.path()).unwrap()
        };
        let finite = json!([1e308, -1e308, null]);
        assert_eq!(read("[Infinity, -Infinity, NaN]"), finite);
        let tagged = ["Infinity", "-Infinity", "NaN"].map(|name| json!({"__float__": name}));
        assert_eq!(read(&json!({"limits": tagged}).to_string())["limits"], finite);

        for text in ["NaN", "é\" Infinity \"", "NaN\\", "\\\"NaN", "NaN\n", ""] {
            let quoted = json!(text);
            assert_eq!(read(&format!("[{quoted}, NaN, {quoted}]")), json!([text, null, text]));
        }
    }
}
