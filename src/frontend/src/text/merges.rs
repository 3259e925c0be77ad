//! Bounds the merges that are derived from a vocabulary, whose text can far outgrow its file.

use anyhow::{Result, ensure};

/// Published vocabularies make under a million merges, of about 10 bytes each.
const MAX_MERGES: usize = 1 << 22;
const MAX_MERGE_BYTES: usize = 64 << 20;

pub fn collect_merges<'a>(pairs: impl Iterator<Item = [&'a str; 2]>) -> Result<Vec<[&'a str; 2]>> {
    let (mut merges, mut bytes) = (Vec::new(), 0);
    for pair @ [left, right] in pairs {
        bytes += left.len() + right.len();
        ensure!(
            merges.len() < MAX_MERGES && bytes <= MAX_MERGE_BYTES,
            "the vocabulary makes more than {MAX_MERGES} merges, or {MAX_MERGE_BYTES} bytes of them"
        );
        merges.push(pair);
    }
    Ok(merges)
}

#[cfg(test)]
mod tests {
    use std::iter::{repeat, repeat_n};

    use super::*;

    #[test]
    fn endless_merges_are_refused_by_their_number_or_their_size() {
        assert_eq!(collect_merges(repeat_n(["a", "b"], 2)).unwrap(), [["a", "b"]; 2]);
        for piece in ["a", &"a".repeat(500)] {
            assert!(collect_merges(repeat([piece; 2])).is_err());
        }
    }
}
