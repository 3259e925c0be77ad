//! Mistral's `tekken.json`: byte-level BPE that ranks its tokens and lists no merges.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::config::read_text;
use super::merges::collect_merges;
use super::vocabulary::byte_level_byte;

pub const BOS: &str = "<s>";
pub const EOS: &str = "</s>";

/// The special tokens of a file that lists none, as those up to version 7 may.
const EARLY_SPECIAL_TOKENS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] \
    [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] \
    [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";

/// Published files have 1,000 special tokens, and tokens of under 100 bytes.
const MAX_SPECIAL_TOKENS: usize = 1 << 16;
const MAX_TOKEN_BYTES: usize = 1024;

#[derive(Deserialize)]
struct Tekken {
    config: Config,
    vocab: Vec<RankedToken>,
    special_tokens: Option<Vec<SpecialToken>>,
}

#[derive(Deserialize)]
struct Config {
    pattern: String,
    /// It counts the special tokens, and the file may rank more tokens than the model has.
    default_vocab_size: usize,
    default_num_special_tokens: usize,
    version: String,
}

#[derive(Deserialize)]
struct RankedToken {
    rank: usize,
    /// In base64.
    token_bytes: String,
}

#[derive(Deserialize)]
struct SpecialToken {
    rank: usize,
    token_str: String,
}

/// The folder's `tekken.json`, unless it has a `tokenizer.json`, which is used instead.
pub fn find(dir: &Path) -> Option<PathBuf> {
    Some(dir.join("tekken.json")).filter(|it| it.exists() && !dir.join("tokenizer.json").exists())
}

/// Returns the text of a `tokenizer.json` that gives the same ids.
pub fn to_tokenizer_json(tekken: &str) -> Result<String> {
    let Tekken { config, vocab, special_tokens } = serde_json::from_str(tekken)?;
    let special = all_special_tokens(&config, special_tokens)?;
    let tokens = ordinary_tokens(&config, &vocab)?;
    let letters: HashMap<u8, char> =
        ('!'..='\u{143}').filter_map(|it| Some((byte_level_byte(it)?, it))).collect();
    let spell = |bytes: &Vec<u8>| String::from_iter(bytes.iter().map(|byte| letters[byte]));
    let pieces = Vec::from_iter(tokens.iter().map(spell));

    let ids: Map<_, _> =
        special.iter().chain(&pieces).cloned().zip((0..).map(Value::from)).collect();
    ensure!(ids.len() == config.default_vocab_size, "a token is listed twice");
    let bos = ids.get(BOS).with_context(|| format!("special_tokens has no {BOS}"))?;
    let added = special.iter().enumerate().map(|(id, content)| {
        json!({"id": id, "content": content, "special": true, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    });
    let merges = collect_merges(merges(&tokens).map(|pair| pair.map(|rank| &*pieces[rank])))?;
    let split = json!({"type": "Split", "pattern": {"Regex": config.pattern},
                       "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false,
                       "use_regex": false});
    let [first, second] = ["A", "B"].map(|id| json!({"Sequence": {"id": id, "type_id": 0}}));
    let start = json!({"SpecialToken": {"id": BOS, "type_id": 0}});
    let mut tokenizer = json!({
        "added_tokens": Value::from_iter(added),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "decoder": bytes,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, second],
            "special_tokens": {BOS: {"id": BOS, "ids": [bos], "tokens": [BOS]}},
        },
        "model": {"type": "BPE", "ignore_merges": true},
    });
    tokenizer["model"]["merges"] = merges.iter().map(|pair| pair.join(" ")).collect();
    tokenizer["model"]["vocab"] = ids.into();
    Ok(tokenizer.to_string())
}

/// They come first. The ids that the file does not name are reserved.
fn all_special_tokens(config: &Config, listed: Option<Vec<SpecialToken>>) -> Result<Vec<String>> {
    let count = config.default_num_special_tokens;
    ensure!(
        count <= MAX_SPECIAL_TOKENS.min(config.default_vocab_size),
        "default_num_special_tokens is over default_vocab_size or {MAX_SPECIAL_TOKENS}"
    );
    let mut names = Vec::from_iter((0..count).map(|id| format!("<SPECIAL_{id}>")));
    let listed: Vec<_> = match listed {
        Some(listed) => listed.into_iter().map(|it| (it.rank, it.token_str)).collect(),
        None => {
            let version = &config.version;
            ensure!(config.number() <= Some(7), "a file of {version} must have special_tokens");
            EARLY_SPECIAL_TOKENS.split(' ').map(String::from).enumerate().collect()
        }
    };
    for (rank, name) in listed {
        let beyond = || format!("special token {rank} is past default_num_special_tokens");
        *names.get_mut(rank).with_context(beyond)? = name;
    }
    Ok(names)
}

fn ordinary_tokens(config: &Config, vocab: &[RankedToken]) -> Result<Vec<Vec<u8>>> {
    let count = config.default_vocab_size - config.default_num_special_tokens;
    let used = vocab.get(..count).context("vocab is too short for default_vocab_size")?;
    let decode = |(at, RankedToken { rank, token_bytes }): (usize, &RankedToken)| {
        ensure!(*rank == at, "vocab[{at}] has the rank {rank}");
        let bytes = BASE64_STANDARD.decode(token_bytes).ok();
        let bytes = bytes.filter(|it| (1..=MAX_TOKEN_BYTES).contains(&it.len()));
        bytes.with_context(|| format!("vocab[{at}] must be 1 to {MAX_TOKEN_BYTES} bytes in base64"))
    };
    used.iter().enumerate().map(decode).collect()
}

/// Any two tokens that spell a third may merge, and the rank of the third says how soon.
fn merges(tokens: &[Vec<u8>]) -> impl Iterator<Item = [usize; 2]> {
    let ranks: HashMap<&[u8], usize> = tokens.iter().map(Vec::as_slice).zip(0..).collect();
    tokens.iter().flat_map(move |token| {
        let halves = |at: usize| Some([*ranks.get(&token[..at])?, *ranks.get(&token[at..])?]);
        let mut pairs = Vec::from_iter((1..token.len()).filter_map(halves));
        pairs.sort_unstable();
        pairs
    })
}

impl Config {
    fn number(&self) -> Option<u32> {
        self.version.strip_prefix('v')?.parse().ok()
    }
}

/// Mistral ships no template with many of these files, because the version says how a chat is
/// written. `None` if the folder has no such file, or its version is not known.
pub fn chat_template(dir: &Path) -> Result<Option<String>> {
    #[derive(Deserialize)]
    struct Head {
        config: Config,
    }
    let Some(text) = find(dir).map(|path| read_text(&path)).transpose()?.flatten() else {
        return Ok(None);
    };
    // A template's own text shows which syntax its model writes, so each has only its own macros.
    let own = match serde_json::from_str::<Head>(&text)?.config.number() {
        Some(7) => include_str!("v7.jinja"),
        Some(11) => include_str!("v11.jinja"),
        Some(13) => include_str!("v13.jinja"),
        _ => return Ok(None),
    };
    Ok(Some([own, include_str!("turns.jinja")].concat()))
}
