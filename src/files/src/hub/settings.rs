//! The flags and the `HF_*` environment, read once.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::listing::stays_inside;
use super::{Check, HubOptions};

/// These settings are not `Debug`, because they hold the token.
pub struct HubSettings {
    pub cache_dir: PathBuf,
    pub revision: String,
    pub offline: bool,
    pub config_only: bool,
    /// The name of a quantisation or a file, which picks among GGUF files.
    pub tag: Option<String>,
    pub check: Option<Check>,
    /// The hub's URL, with no trailing slash.
    pub endpoint: String,
    pub token: Option<String>,
    /// A connection that is silent for this long counts as dropped.
    pub read_timeout: Duration,
    /// How long a cached model with no saved listing waits for one.
    pub listing_timeout: Duration,
    /// The pause before the first retry. Each further one doubles it.
    pub retry_delay: Duration,
    /// The longest that one request waits for the hub's rate limit, in all.
    pub max_rate_limit_wait: Duration,
}

impl HubSettings {
    pub fn new(options: &HubOptions, environment: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let text = |name: &str| environment(name).filter(|value| !value.is_empty());
        let path = |name: &str| text(name).map(expand_tilde);
        let is_on = |name: &str| {
            text(name).is_some_and(|v| matches!(&*v.to_lowercase(), "1" | "true" | "yes" | "on"))
        };

        let hf_home = path("HF_HOME").or_else(|| {
            let caches = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
            Some(caches?.join("huggingface"))
        });
        let cache_dir = (options.models_dir.clone())
            .or_else(|| path("HF_HUB_CACHE"))
            .or_else(|| Some(hf_home.as_ref()?.join("hub")))
            .context("there is no home folder to keep models in: pass --models-dir")?;

        let saved_token = || {
            let file = path("HF_TOKEN_PATH").or_else(|| Some(hf_home.as_ref()?.join("token")))?;
            std::fs::read_to_string(file).ok()
        };
        let token = (text("HF_TOKEN").or_else(saved_token))
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"));

        let revision = options.revision.as_deref().unwrap_or("main");
        ensure!(stays_inside(revision), "--revision `{revision}` is not a branch, tag or commit");

        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let silence_seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Ok(30), |value| {
            value.parse().context("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds")
        })?;

        Ok(Self {
            cache_dir,
            revision: revision.to_owned(),
            config_only: options.config_only,
            tag: options.hf_file.clone(),
            check: None,
            offline: options.offline || is_on("HF_HUB_OFFLINE"),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token,
            read_timeout: Duration::from_secs(silence_seconds),
            listing_timeout: Duration::from_secs(2),
            retry_delay: Duration::from_millis(500),
            // The hub counts requests in windows of five minutes.
            max_rate_limit_wait: Duration::from_secs(600),
        })
    }
}

/// No shell expands a `~` that was set in a unit file or a container's environment.
fn expand_tilde(path: String) -> PathBuf {
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}
