//! Reads the files with which sentence-transformers turns a model into one that embeds or reranks.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::read_json;

const MODULES: &str = "modules.json";
const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
const MODEL_CONFIG: &str = "config_sentence_transformers.json";

/// What follows the transformer, as `modules.json` lists it. Empty if there is no such file.
#[derive(Debug, Default)]
pub struct Modules {
    pub pooling: Option<Pooling>,
    pub dense: Vec<Dense>,
    pub normalizes: bool,
    pub logit_score: Option<LogitScore>,
}

#[derive(Clone, Copy, Debug)]
pub struct Pooling {
    pub mode: PoolingMode,
    /// If not set, the tokens of a prompt are left out.
    pub includes_prompt: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolingMode {
    Cls,
    Mean,
    Max,
    LastToken,
}

/// A linear layer after the pooling, whose weights are in a folder of its own.
#[derive(Debug, Deserialize)]
pub struct Dense {
    #[serde(skip)]
    pub dir: PathBuf,
    pub out_features: usize,
    pub bias: Option<bool>,
    /// The name of a class of torch. Without one, it is tanh.
    pub activation_function: Option<String>,
    #[serde(default)]
    use_residual: bool,
}

/// The score is the logit of one token, less that of another.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct LogitScore {
    pub true_token_id: usize,
    pub false_token_id: Option<usize>,
}

/// How texts are prepared.
#[derive(Debug, Default)]
pub struct TextSettings {
    pub max_tokens: Option<usize>,
    pub lowercases: bool,
    /// Instructions to put before a text, by name.
    pub prompts: BTreeMap<String, String>,
    /// One of the names in `prompts`.
    pub default_prompt_name: Option<String>,
    /// Vectors are cut to this size unless a request asks for another.
    pub truncate_dim: Option<NonZeroUsize>,
}

#[derive(Deserialize)]
struct ListedModule {
    r#type: String,
    #[serde(default)]
    path: PathBuf,
}

#[derive(Default, Deserialize)]
struct TransformerConfig {
    max_seq_length: Option<NonZeroUsize>,
    do_lower_case: Option<bool>,
}

#[derive(Default, Deserialize)]
struct ModelConfig {
    prompts: Option<BTreeMap<String, Option<String>>>,
    default_prompt_name: Option<String>,
    truncate_dim: Option<NonZeroUsize>,
}

impl Modules {
    pub fn read(dir: &Path) -> Result<Self> {
        let mut modules = Self::default();
        for listed in read_if_present::<Vec<ListedModule>>(dir, MODULES)? {
            modules.add(dir, &listed).with_context(|| format!("{MODULES}: {:?}", listed.r#type))?;
        }
        Ok(modules)
    }

    fn add(&mut self, dir: &Path, ListedModule { r#type, path }: &ListedModule) -> Result<()> {
        let is_inside = path.components().all(|it| matches!(it, Component::Normal(_)));
        ensure!(is_inside, "its path {path:?} is outside the model's folder");
        let config = dir.join(path).join("config.json");
        let is_open = self.pooling.is_some() && !self.normalizes;
        match r#type.rsplit('.').next().unwrap_or_default() {
            "Transformer" if path.as_os_str().is_empty() => {}
            "Pooling" if self.pooling.is_none() => {
                self.pooling = Some(Pooling::of(&read_json(&config)?)?);
            }
            "Dense" if is_open => {
                let dense = Dense { dir: dir.join(path), ..read_json(&config)? };
                ensure!(!dense.use_residual, "use_residual is not supported");
                self.dense.push(dense);
            }
            "Normalize" if is_open => self.normalizes = true,
            "LogitScore" => self.logit_score = Some(read_json(&config)?),
            _ => bail!(
                "this module is not supported here. The Transformer must be in the model's own \
                 folder, and be followed by LogitScore, or by Pooling, any Dense and Normalize"
            ),
        }
        Ok(())
    }
}

impl Pooling {
    /// Version 6 of the library writes one name or a list, and earlier ones a flag for each mode.
    fn of(config: &Value) -> Result<Self> {
        let flags = config.as_object().into_iter().flatten().filter(|(_, is_on)| **is_on == true);
        let names: Vec<_> = match &config["pooling_mode"] {
            Value::Null => flags.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")).collect(),
            Value::Array(names) => names.iter().map(|name| name.as_str().unwrap_or("?")).collect(),
            name => vec![name.as_str().unwrap_or("?")],
        };
        let mode = match names.join(" and ").to_ascii_lowercase().as_str() {
            "cls" | "cls_token" => PoolingMode::Cls,
            "" | "mean" | "mean_tokens" => PoolingMode::Mean,
            "max" | "max_tokens" => PoolingMode::Max,
            "lasttoken" => PoolingMode::LastToken,
            other => bail!("the pooling mode {other:?} is not one of cls, mean, max and lasttoken"),
        };
        Ok(Self { mode, includes_prompt: config["include_prompt"] != false })
    }
}

impl TextSettings {
    pub fn read(dir: &Path) -> Result<Self> {
        let transformer: TransformerConfig = read_if_present(dir, TRANSFORMER_CONFIG)?;
        let ModelConfig { prompts, default_prompt_name, truncate_dim } =
            read_if_present(dir, MODEL_CONFIG)?;
        let prompts = prompts.into_iter().flatten();
        let prompts = BTreeMap::from_iter(prompts.map(|(name, it)| (name, it.unwrap_or_default())));
        if let Some(name) = default_prompt_name.as_ref().filter(|it| !prompts.contains_key(*it)) {
            bail!("{MODEL_CONFIG}: default_prompt_name is {name:?}, which is not in prompts");
        }
        // A tokenizer without a limit has 1e30 here.
        let tokenizer: Value = read_if_present(dir, "tokenizer_config.json")?;
        let of_tokenizer = tokenizer["model_max_length"].as_f64().filter(|&tokens| tokens >= 1.0);
        let max_tokens = transformer.max_seq_length.map(NonZeroUsize::get);
        Ok(Self {
            max_tokens: max_tokens.or(of_tokenizer.map(|tokens| tokens as usize)),
            lowercases: transformer.do_lower_case == Some(true),
            prompts,
            default_prompt_name,
            truncate_dim,
        })
    }
}

/// Whether a repository's file is one of the library's own. A module's folder is named `1_Pooling`
/// or the like.
pub fn is_own_file(name: &str) -> bool {
    let Some((folder, file)) = name.split_once('/') else {
        return [MODULES, TRANSFORMER_CONFIG, MODEL_CONFIG].contains(&name);
    };
    let is_module = folder.split_once('_').is_some_and(|(number, _)| number.parse::<u8>().is_ok());
    is_module && (file == "config.json" || folder.ends_with("Dense") && file == "model.safetensors")
}

fn read_if_present<T: Default + DeserializeOwned>(dir: &Path, name: &str) -> Result<T> {
    let path = dir.join(name);
    if path.exists() { read_json(&path) } else { Ok(T::default()) }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};
    use serde_json::json;

    use super::*;

    #[test]
    fn every_spelling_of_a_pooling_mode_is_read_and_other_modes_are_named() {
        let mode = |config| Pooling::of(&config).map(|it| it.mode).map_err(|it| it.to_string());
        for config in [
            json!({"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}),
            json!({"pooling_mode": "CLS", "include_prompt": true}),
            json!({"pooling_mode": ["cls"], "pooling_mode_max_tokens": true}),
        ] {
            assert_eq!(mode(config), Ok(PoolingMode::Cls));
        }
        assert_eq!(mode(json!({})), Ok(PoolingMode::Mean));
        assert!(mode(json!({"pooling_mode": ["cls", "max"]})).unwrap_err().contains("cls and max"));
        let weighted = mode(json!({"pooling_mode_weightedmean_tokens": true}));
        assert!(weighted.unwrap_err().contains("weightedmean"));
    }

    #[test]
    fn a_list_of_modules_is_read_only_if_they_come_in_an_order_that_is_served() {
        let (dir, mut rng) = (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(0));
        std::fs::write(dir.path().join("config.json"), "\u{feff}{\"out_features\": 4}").unwrap();
        for _ in 0..300 {
            let names = ["Pooling", "Dense", "Normalize", "Router"];
            let count = rng.random_range(0..4);
            let picked = Vec::from_iter((0..count).map(|_| *names.choose(&mut rng).unwrap()));
            let listed = picked.iter().map(|name| json!({"type": format!("models.{name}")}));
            std::fs::write(dir.path().join(MODULES), Value::from_iter(listed).to_string()).unwrap();
            let dense = picked.iter().filter(|&&name| name == "Dense").count();
            let served = [vec!["Pooling"], vec!["Dense"; dense], vec!["Normalize"]].concat();
            let read = Modules::read(dir.path()).ok().map(|it| (it.dense.len(), it.normalizes));
            assert_eq!(read, served.starts_with(&picked).then_some((dense, served == picked)));
        }
    }

    #[test]
    fn a_module_may_not_lie_outside_the_folder() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(MODULES), r#"[{"type": "Pooling", "path": ".."}]"#).unwrap();
        assert!(format!("{:#}", Modules::read(dir.path()).unwrap_err()).contains("outside"));
    }
}
