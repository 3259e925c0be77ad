//! Python's methods for templates: minijinja-contrib's, and the string methods that it lacks.

use minijinja::value::{Kwargs, Tuple, from_args};
use minijinja::{Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

pub fn call_python_method(
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let only_argument = || from_args::<(&str,)>(args).map(|(argument,)| argument);
    match (value.as_str(), method) {
        (Some(text), "removeprefix") => {
            Ok(text.strip_prefix(only_argument()?).unwrap_or(text).into())
        }
        (Some(text), "removesuffix") => {
            Ok(text.strip_suffix(only_argument()?).unwrap_or(text).into())
        }
        (Some(text), "partition") => {
            let separator = non_empty(only_argument()?)?;
            Ok(tuple(text.split_once(separator).map_or([text, "", ""], |(a, b)| [a, separator, b])))
        }
        (Some(text), "rpartition") => {
            let separator = non_empty(only_argument()?)?;
            Ok(tuple(
                text.rsplit_once(separator).map_or(["", "", text], |(a, b)| [a, separator, b]),
            ))
        }
        (Some(text), "index") => match text.find(only_argument()?) {
            Some(at) => Ok(text[..at].chars().count().into()),
            None => Err(Error::new(ErrorKind::InvalidOperation, "substring not found")),
        },
        (Some(text), "rsplit") => rsplit(text, args),
        _ => pycompat::unknown_method_callback(state, value, method, args),
    }
}

fn rsplit(text: &str, args: &[Value]) -> Result<Value, Error> {
    let (separator, splits, named): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
    let (separator, splits) = (separator.or(named.get("sep")?), splits.or(named.get("maxsplit")?));
    named.assert_all_used()?;
    let splits = splits.and_then(|count| usize::try_from(count).ok()).unwrap_or(usize::MAX);
    let last_first: Vec<&str> = match separator {
        Some(separator) => text.rsplitn(splits.saturating_add(1), non_empty(separator)?).collect(),
        None => words_from_the_end(text, splits),
    };
    Ok(last_first.into_iter().rev().map(Value::from).collect())
}

/// What is left after `splits` words stays in one piece, with its leading whitespace.
fn words_from_the_end(text: &str, splits: usize) -> Vec<&str> {
    let (mut words, mut rest) = (Vec::new(), text.trim_end());
    while words.len() < splits
        && let Some((before, word)) = rest.rsplit_once(char::is_whitespace)
    {
        words.push(word);
        rest = before.trim_end();
    }
    words.extend((!rest.is_empty()).then_some(rest));
    words
}

fn non_empty(separator: &str) -> Result<&str, Error> {
    if separator.is_empty() {
        return Err(Error::new(ErrorKind::InvalidOperation, "empty separator"));
    }
    Ok(separator)
}

fn tuple(parts: [&str; 3]) -> Value {
    Tuple::from(parts.map(Value::from)).into()
}
