//! How a syntax of calls writes a string, and where the string ends.

use super::SPECIAL;
use crate::text::ReplyShape;
use crate::text::reply::CallSyntax;
use crate::text::reply::calls::gemma;
use crate::text::reply::calls::xml::{DSML_TOKEN, Form};

/// What JSON's escapes of one letter stand for.
pub const ESCAPED_BYTES: &[u8] = b"\n\"\\/\t\r\x08\x0c";

#[derive(PartialEq, Eq)]
pub enum Quoting {
    Json,
    /// Nothing is escaped, and the first of these ends it. They are in the matcher's spelling.
    UpTo(Vec<Vec<u8>>),
}

pub struct Decoded {
    pub text: Vec<u8>,
    pub is_closed: bool,
    /// What follows the closer, or else the bytes whose meaning depends on later ones.
    pub after: Vec<u8>,
}

impl Quoting {
    pub fn of(shape: &ReplyShape) -> Self {
        let spell = |closer: &str| {
            let special = shape.markers.iter().filter(|marker| marker.token.is_some());
            let mut parts = special.filter(|it| it.text == closer || it.text == DSML_TOKEN);
            let mut bytes = closer.as_bytes().to_vec();
            if let Some(at) = parts.find_map(|part| closer.find(part.text)) {
                bytes.insert(at, SPECIAL);
            }
            bytes
        };
        match shape.syntax {
            CallSyntax::Gemma => Self::UpTo(vec![spell(gemma::QUOTE)]),
            CallSyntax::Xml(form) => {
                let closer = spell(form.tags().end_parameter);
                let on_own_line = (form == Form::Qwen).then(|| [&b"\n"[..], &closer].concat());
                Self::UpTo(on_own_line.into_iter().chain([closer]).collect())
            }
            _ => Self::Json,
        }
    }

    pub fn gives_meaning_to(&self, byte: u8) -> bool {
        match self {
            Self::Json => b"\"\\".contains(&byte),
            Self::UpTo(closers) => closers.iter().any(|closer| closer[0] == byte),
        }
    }

    /// Whether `bytes` go on with the escape or the closer that `pending` starts. Only one letter
    /// does so for an escape, because trying every word that starts with one would be slow.
    pub fn continues(&self, pending: &[u8], bytes: &[u8]) -> bool {
        let Self::UpTo(closers) = self else { return bytes.len() == 1 };
        let mut rests = closers.iter().filter_map(|closer| closer.strip_prefix(pending));
        !bytes.is_empty() && rests.any(|rest| rest.starts_with(bytes) || bytes.starts_with(rest))
    }

    /// Whether all of these bytes may be the string's own.
    pub fn is_plain(&self, pending: &[u8], bytes: &[u8]) -> bool {
        let Self::UpTo(closers) = self else { return false };
        let all = [pending, bytes].concat();
        !closers.iter().any(|closer| contains(&all, closer))
    }

    /// Returns `None` if no call can go on like this.
    pub fn decode(&self, bytes: &[u8]) -> Option<Decoded> {
        let Self::UpTo(closers) = self else { return decode_json(bytes) };
        let closer_at = |at: usize| {
            let rest = &bytes[at..];
            let after = closers.iter().find_map(|closer| rest.strip_prefix(&closer[..]));
            (after.is_some() || closers.iter().any(|it| it.starts_with(rest))).then(|| Decoded {
                text: bytes[..at].to_vec(),
                is_closed: after.is_some(),
                after: after.unwrap_or(rest).to_vec(),
            })
        };
        (0..=bytes.len()).find_map(closer_at)
    }
}

fn decode_json(mut bytes: &[u8]) -> Option<Decoded> {
    let mut text = Vec::new();
    loop {
        bytes = match bytes {
            [] | [b'\\'] => return Some(Decoded { text, is_closed: false, after: bytes.to_vec() }),
            // The input is the only argument, so a bracket follows it.
            [b'"', after @ ..] => {
                let may_follow = after.first().is_none_or(|byte| b"})".contains(byte));
                return may_follow.then(|| Decoded {
                    text,
                    is_closed: true,
                    after: after.to_vec(),
                });
            }
            [b'\\', ..] => {
                // The lengths of `\n`, of `\u00e9` and of a surrogate pair.
                let (letter, after) = [2, 6, 12].into_iter().find_map(|length| {
                    let (escape, after) = bytes.split_at_checked(length)?;
                    let quoted = [&b"\""[..], escape, b"\""].concat();
                    Some((serde_json::from_slice::<char>(&quoted).ok()?, after))
                })?;
                text.extend(letter.to_string().bytes());
                after
            }
            [byte, after @ ..] => {
                text.push(*byte);
                after
            }
        };
    }
}

pub fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}
