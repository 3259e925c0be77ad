//! Mends the half of a surrogate pair that JavaScript leaves when it cuts a string.

use std::ops::RangeInclusive;

const LEADING: RangeInclusive<u16> = 0xd800..=0xdbff;
const TRAILING: RangeInclusive<u16> = 0xdc00..=0xdfff;
const REPLACEMENT: &[u8] = br"\ufffd";

/// Replaces the escape of each lone surrogate with that of U+FFFD, which is just as long.
pub fn replace_lone_surrogates(mut json: &mut [u8]) {
    let width = REPLACEMENT.len();
    while let Some(at) = json.iter().position(|&byte| byte == b'\\') {
        let escape = &mut json[at..];
        let is_trailing = |next| code_unit(next).is_some_and(|unit| TRAILING.contains(&unit));
        let length = match code_unit(escape) {
            Some(unit) if LEADING.contains(&unit) && is_trailing(&escape[width..]) => 2 * width,
            Some(unit) if LEADING.contains(&unit) || TRAILING.contains(&unit) => {
                escape[..width].copy_from_slice(REPLACEMENT);
                width
            }
            _ => escape.len().min(2),
        };
        json = &mut escape[length..];
    }
}

fn code_unit(escape: &[u8]) -> Option<u16> {
    let digits = escape.strip_prefix(br"\u")?.get(..4)?;
    const_hex::decode_to_array(digits).ok().map(u16::from_be_bytes)
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn any_code_units_read_as_their_lossy_decoding() {
        let mut rng = StdRng::seed_from_u64(0);
        let escaped =
            [0xd83d, 0xdbff, 0xde00, 0xdc00, 0xe9].map(|it| (format!(r"\u{it:04X}"), vec![it]));
        let plain = [(r"\\", r"\"), ("ud83d", "ud83d"), (r"\n", "\n"), ("é", "é")]
            .map(|(written, meant)| (written.to_owned(), meant.encode_utf16().collect()));
        let pieces = [&escaped[..], &plain[..]].concat();
        for _ in 0..2000 {
            let (written, units): (String, Vec<Vec<u16>>) = (0..rng.random_range(0..8))
                .map(|_| pieces.choose(&mut rng).unwrap().clone())
                .unzip();
            let mut json = format!("\"{written}\"").into_bytes();
            // A body may end anywhere.
            replace_lone_surrogates(&mut json[..rng.random_range(0..json.len())].to_vec());
            replace_lone_surrogates(&mut json);
            let read: String = serde_json::from_slice(&json).unwrap();
            assert_eq!(read, String::from_utf16_lossy(&units.concat()), "{written}");
        }
    }
}
