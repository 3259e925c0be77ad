//! How each byte-level tokenizer cuts a text into words. A GGUF file has only the name.

use anyhow::{Context, Result};
use slabserve_files::gguf::Metadata;

pub struct PreTokenizer {
    pub names: &'static [&'static str],
    /// Each of these cuts the pieces that the one before it left.
    pub patterns: &'static [&'static str],
    /// A word that is in the vocabulary is one token, whatever the merges would make of it.
    pub ignore_merges: bool,
    /// This applies if the file does not say.
    pub adds_bos: bool,
}

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

/// GPT-4's pattern, with the given class of letters and run of digits.
macro_rules! gpt4 {
    ($letters:literal, $digits:literal) => {
        concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[",
            $letters,
            "]+|",
            $digits,
            r"| ?[^\s\p{N}",
            $letters,
            r"]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        )
    };
}

/// GPT-4o's pattern, which also cuts where the case changes.
macro_rules! gpt4o {
    ($contraction:literal, $digits:literal) => {
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            $contraction,
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
            $contraction,
            "|",
            $digits,
            r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        )
    };
}

const LLAMA3: &str = gpt4!(r"\p{L}", r"\p{N}{1,3}");

const DEEPSEEK_V3: &str = concat!(
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// Its words are of the letters that have a case, less a few ranges.
const DEEPSEEK_LLM: &[&str] = &[
    r"[\r\n]",
    concat!(
        r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}",
        r"\x{2d00}-\x{2d2d}\x{a790}-\x{ab68}\x{10570}-\x{105bc}\x{16e40}-\x{1dfff}]]+",
    ),
    r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
    r"\s+$",
    DEEPSEEK_SCRIPTS,
    r"\p{N}+",
];

const DEEPSEEK_SCRIPTS: &str = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+";

const fn plain(names: &'static [&str], patterns: &'static [&str]) -> PreTokenizer {
    PreTokenizer { names, patterns, ignore_merges: false, adds_bos: false }
}

const fn like_llama3(names: &'static [&str], patterns: &'static [&str]) -> PreTokenizer {
    PreTokenizer { names, patterns, ignore_merges: true, adds_bos: true }
}

const PRE_TOKENIZERS: &[PreTokenizer] = &[
    plain(&["gpt-2", "granite-docling", "mpt", "olmo"], &[GPT2]),
    plain(&["command-r", "refact", "smollm", "starcoder"], &[r"\p{N}", GPT2]),
    like_llama3(&["falcon3", "lfm2", "llama-bpe", "llama-v3", "llama3"], &[LLAMA3]),
    plain(&["chatglm-bpe", "dbrx", "smaug-bpe"], &[LLAMA3]),
    PreTokenizer { ignore_merges: true, ..plain(&["glm4"], &[LLAMA3]) },
    plain(&["deepseek-r1-qwen", "qwen2"], &[gpt4!(r"\p{L}", r"\p{N}")]),
    plain(&["qwen35"], &[gpt4!(r"\p{L}\p{M}", r"\p{N}")]),
    plain(&["gpt-4o"], &[gpt4o!("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}")]),
    like_llama3(&["pixtral", "tekken"], &[gpt4o!("", r"\p{N}")]),
    plain(
        &["deepseek-v3"],
        &[r"\p{N}{1,3}", r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+", DEEPSEEK_V3],
    ),
    plain(
        &["deepseek-coder"],
        &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_SCRIPTS, r"\p{N}"],
    ),
    plain(&["deepseek-llm"], DEEPSEEK_LLM),
    plain(&["default"], &[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"]),
];

/// An unknown name is refused, because a guess would give other tokens than the model learnt.
pub fn find(metadata: &Metadata) -> Result<&'static PreTokenizer> {
    let name = metadata.get::<String>("tokenizer.ggml.pre")?.filter(|name| !name.is_empty());
    let name = name.as_deref().unwrap_or("default");
    PRE_TOKENIZERS.iter().find(|it| it.names.contains(&name)).with_context(|| {
        let known = Vec::from_iter(PRE_TOKENIZERS.iter().flat_map(|it| it.names).copied());
        format!(
            "the pre-tokenizer {name:?} is not supported, though the model's safetensors may be; \
             these are: {}",
            known.join(", ")
        )
    })
}

#[cfg(test)]
mod tests {
    use tokenizers::SplitDelimiterBehavior::Isolated;
    use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
    use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer as _};

    use super::*;

    #[test]
    fn each_pattern_cuts_numbers_cases_and_marks_in_its_own_way() {
        for (name, words) in [
            ("gpt-2", "iPhone|'|S| 12345|e|\u{301}!|\n|中文"),
            ("smollm", "iPhone|'|S| |1|2|3|4|5|e|\u{301}!|\n|中文"),
            ("llama-bpe", "iPhone|'S| |123|45|e|\u{301}!\n|中文"),
            ("qwen2", "iPhone|'S| |1|2|3|4|5|e|\u{301}!\n|中文"),
            ("qwen35", "iPhone|'S| |1|2|3|4|5|e\u{301}|!\n|中文"),
            ("gpt-4o", "i|Phone'S| |123|45|e\u{301}|!\n|中文"),
            ("tekken", "i|Phone|'S| |1|2|3|4|5|e\u{301}|!\n|中文"),
            ("deepseek-v3", "iPhone|'S| |123|45|e\u{301}|!\n|中文"),
            ("deepseek-coder", "iPhone|'|S| |1|2|3|4|5|e|\u{301}|!|\n|中文"),
            ("deepseek-llm", "iPhone|'|S| |12345|e|\u{301}|!|\n|中文"),
            ("default", "iPhone|'|S| |123|45|e|\u{301}|!|\n|中文"),
        ] {
            let mut text = PreTokenizedString::from(words.replace('|', ""));
            for &pattern in
                PRE_TOKENIZERS.iter().find(|it| it.names.contains(&name)).unwrap().patterns
            {
                let split = Split::new(SplitPattern::Regex(pattern.into()), Isolated, false);
                split.unwrap().pre_tokenize(&mut text).unwrap();
            }
            let found = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
            assert_eq!(Vec::from_iter(found.iter().map(|it| it.0)).join("|"), words, "{name}");
        }
    }
}
