//! Finds each setting among the files where checkpoints may keep it.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde_json::{Value, json};
use slabserve_files::gguf::{Gguf, is_gguf};
use slabserve_files::read_json;
use tokenizers::AddedToken;

use super::{Tokenizer, gguf, tekken};
use crate::request::{SamplingOptions, TokenId, Whole, in_plain_words};

const TOOL_USE_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

/// A file that is absent is `null` here, and so is every key looked up in it.
pub struct Configs {
    model: Value,
    generation: Value,
    tokenizer: Value,
    special_tokens_map: Value,
}

impl Configs {
    pub fn read(dir: &Path) -> Result<Self> {
        if is_gguf(dir) {
            let Gguf { metadata, .. } = &Gguf::open(dir)?;
            return Ok(Self {
                model: Value::Null,
                generation: gguf::generation_config(metadata)?,
                tokenizer: gguf::tokenizer_config(metadata)?,
                special_tokens_map: Value::Null,
            });
        }
        let mut special_tokens_map = read_optional_json(&dir.join("special_tokens_map.json"))?;
        if special_tokens_map.is_null() && tekken::find(dir).is_some() {
            special_tokens_map = json!({"bos_token": tekken::BOS, "eos_token": tekken::EOS});
        }
        Ok(Self {
            model: read_optional_json(&dir.join("config.json"))?,
            generation: read_optional_json(&dir.join("generation_config.json"))?,
            tokenizer: read_optional_json(&dir.join("tokenizer_config.json"))?,
            special_tokens_map,
        })
    }

    /// The contents of `config.json`.
    pub fn model(&self) -> &Value {
        &self.model
    }

    /// `bos_token`, `eos_token` and the like, each written as a string or as `{"content": ...}`.
    pub fn special_tokens(&self) -> BTreeMap<String, String> {
        [&self.special_tokens_map, &self.tokenizer]
            .into_iter()
            .filter_map(Value::as_object)
            .flatten()
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| {
                let text = token.as_str().or(token["content"].as_str())?;
                Some((name.clone(), text.to_owned()))
            })
            .collect()
    }

    /// The tokens that the files name, in the order in which transformers adds them.
    pub fn added_tokens(&self) -> Vec<AddedToken> {
        let numbered = self.tokenizer["added_tokens_decoder"].as_object().into_iter().flatten();
        let numbered: BTreeMap<TokenId, AddedToken> = numbered
            .filter_map(|(id, token)| {
                Some((id.parse().ok()?, added_token(token, token["special"] == true)?))
            })
            .collect();
        let roles =
            ["bos", "eos", "unk", "sep", "pad", "cls", "mask"].map(|it| format!("{it}_token"));
        let lists = ["additional_special_tokens", "extra_special_tokens"].map(String::from);
        let named = roles.iter().chain(&lists).flat_map(|name| {
            match self.tokenizer.get(name).unwrap_or(&self.special_tokens_map[name]) {
                Value::Array(list) => list.iter().collect(),
                Value::Object(map) if lists.contains(name) => map.values().collect(),
                token => vec![token],
            }
        });
        numbered.into_values().chain(named.filter_map(|token| added_token(token, true))).collect()
    }

    /// The files often disagree, and a model may end its turn with any token that they name.
    pub fn eos_tokens(&self, tokenizer: &Tokenizer) -> Vec<TokenId> {
        let mut ids: Vec<TokenId> = [&self.model, &self.generation]
            .into_iter()
            .flat_map(|config| [&config["eos_token_id"], &config["text_config"]["eos_token_id"]])
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice))
            .filter_map(|id| Whole::deserialize(id).ok().map(|Whole(id)| id))
            .chain(self.special_tokens().get("eos_token").and_then(|eos| tokenizer.id_of(eos)))
            .collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    pub fn sampling(&self) -> Result<SamplingOptions> {
        let options: Option<SamplingOptions> = serde_path_to_error::deserialize(&self.generation)
            .map_err(|error| {
            anyhow!("generation_config.json: {}: {}", error.path(), in_plain_words(error.inner()))
        })?;
        let mut options = options.unwrap_or_default();
        if self.generation["do_sample"] == false {
            options.temperature = Some(0.0);
        }
        Ok(options)
    }

    /// `bad_words_ids` and `suppress_tokens`. As in transformers, only the second can ban an EOS.
    pub fn bad_words(&self, eos_tokens: &[TokenId]) -> Result<Vec<Vec<TokenId>>> {
        let ids = |word: Vec<Whole<TokenId>>| Vec::from_iter(word.into_iter().map(|Whole(id)| id));
        let is_eos = |word: &[TokenId]| matches!(word, [id] if eos_tokens.contains(id));
        let words = self.generation_list("bad_words_ids")?.into_iter().map(ids);
        let suppressed = ids(self.generation_list("suppress_tokens")?).into_iter();
        let words = words.filter(|word| !word.is_empty() && !is_eos(word));
        Ok(words.chain(suppressed.map(|id| vec![id])).collect())
    }

    pub fn bad_first_tokens(&self) -> Result<Vec<TokenId>> {
        let ids = self.generation_list::<Whole<TokenId>>("begin_suppress_tokens")?;
        Ok(ids.into_iter().map(|Whole(id)| id).collect())
    }

    fn generation_list<'a, T: Deserialize<'a>>(&'a self, field: &str) -> Result<Vec<T>> {
        Option::deserialize(&self.generation[field])
            .map(Option::unwrap_or_default)
            .map_err(|error| anyhow!("generation_config.json: {field}: {}", in_plain_words(&error)))
    }

    /// The template named `default`, and the one named `tool_use` if there are both.
    pub fn chat_templates(&self, dir: &Path) -> Result<(String, Option<String>)> {
        let default = self.chat_template(dir, "default", "chat_template.jinja")?;
        let tool_use = self.chat_template(dir, "tool_use", TOOL_USE_TEMPLATE)?;
        match default {
            Some(default) => Ok((default, tool_use)),
            None => {
                let only =
                    tool_use.map_or_else(|| tekken::chat_template(dir), |it| Ok(Some(it)))?;
                Ok((only.context("this model has no chat template")?, None))
            }
        }
    }

    fn chat_template(&self, dir: &Path, name: &str, file: &str) -> Result<Option<String>> {
        let is_written = |source: &str| !source.trim().is_empty();
        if let Some(source) = read_text(&dir.join(file))?.filter(|it| is_written(it)) {
            return Ok(Some(source));
        }
        // As in transformers, template files replace all of the templates in the configuration.
        if read_text(&dir.join("chat_template.jinja"))?.is_some_and(|it| is_written(&it)) {
            return Ok(None);
        }
        let configs = [&read_optional_json(&dir.join("chat_template.json"))?, &self.tokenizer];
        let mut named = configs.into_iter().filter_map(|it| named(&it["chat_template"], name));
        Ok(named.find(|it| is_written(it)).map(str::to_owned))
    }
}

/// The entry is the default template, or a list or a map of named ones.
fn named<'a>(entry: &'a Value, name: &str) -> Option<&'a str> {
    match entry {
        Value::Array(list) => list.iter().find(|each| each["name"] == name)?["template"].as_str(),
        Value::Object(map) => map.get(name)?.as_str(),
        _ => entry.as_str().filter(|_| name == "default"),
    }
}

/// The token is written as a string, or as an object with its content and flags.
fn added_token(token: &Value, is_special: bool) -> Option<AddedToken> {
    let content = token.as_str().or(token["content"].as_str())?;
    let added = AddedToken::from(content, is_special)
        .lstrip(token["lstrip"] == true)
        .rstrip(token["rstrip"] == true)
        .single_word(token["single_word"] == true);
    Some(added.normalized(token["normalized"].as_bool().unwrap_or(!is_special)))
}

fn read_optional_json(path: &Path) -> Result<Value> {
    if path.metadata().is_err_and(|it| is_absence(&it)) { Ok(Value::Null) } else { read_json(path) }
}

/// A model that is a GGUF file has none of a folder's files.
fn is_absence(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// The file without its byte-order mark, or `None` if it does not exist.
pub fn read_text(path: &Path) -> Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))),
        Err(error) if is_absence(&error) => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}
