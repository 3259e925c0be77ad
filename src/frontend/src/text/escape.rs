//! How a rendered chat tells the caller's text from the template's control tokens.
//!
//! A [`BREAK`] inside a token's spelling keeps the tokenizer from finding that token. It is taken
//! out before the text is split into words, so it changes nothing else.

use tokenizers::NormalizedString;
use tokenizers::normalizer::Range;

use crate::request::MediaKind;

/// Both are printable and have no case, so a template's filters pass them on unchanged.
pub const BREAK: char = '\u{2e2c}';
/// With a digit after it, it stands for one of [`RESERVED`] that the caller typed.
const ESCAPE: char = '\u{2e2d}';

const RESERVED: [char; 4] = [BREAK, ESCAPE, MediaKind::Image.mark(), MediaKind::Video.mark()];

pub fn is_escape(letter: char) -> bool {
    letter == BREAK || letter == ESCAPE
}

pub fn push_escaped(text: &mut String, letter: char) {
    match RESERVED.iter().position(|&reserved| reserved == letter) {
        Some(index) => text.extend([ESCAPE, char::from(b'0' + index as u8)]),
        None => text.push(letter),
    }
}

/// The text as the caller wrote it.
pub fn unescape(text: &str) -> String {
    letters(text).map(|(letter, _)| letter).collect()
}

/// Keeps each character's offset in the escaped text.
pub fn unescape_normalized(text: &mut NormalizedString) {
    let leading = text.get().chars().take_while(|&letter| letter == BREAK).count();
    let changes = Vec::from_iter(letters(text.get()));
    text.transform_range(Range::Normalized(..), changes, leading);
}

/// Each character that remains, and minus the number of those dropped after it.
fn letters(text: &str) -> impl Iterator<Item = (char, isize)> {
    let mut rest = text.trim_start_matches(BREAK).chars().peekable();
    std::iter::from_fn(move || {
        let (mut letter, mut change) = (rest.next()?, 0);
        if letter == ESCAPE
            && let Some(&typed) = rest.peek().and_then(|it| RESERVED.get(it.to_digit(10)? as usize))
        {
            rest.next();
            (letter, change) = (typed, -1);
        }
        while rest.next_if_eq(&BREAK).is_some() {
            change -= 1;
        }
        Some((letter, change))
    })
}
