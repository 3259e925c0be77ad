//! The environment variables that give other servers an API key. Setting one must never leave
//! slabserve silently unauthenticated.

use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::{Result, ensure};

use super::{Translation, with_value};

const VLLM_KEY: &str = "VLLM_API_KEY";
const KEY_VARIABLES: [&str; 3] = ["LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE", VLLM_KEY];

impl Translation {
    /// Runs after llama-server's variables have been read.
    pub(super) fn read_key_variables(
        &mut self,
        variables: &BTreeMap<String, OsString>,
    ) -> Result<()> {
        if self.is_given("--api-key") || variables.contains_key("SLABSERVE_API_KEY") {
            return Ok(());
        }
        if let Some(key) = variables.get(VLLM_KEY).filter(|key| !key.is_empty()) {
            // vLLM reads the value as one key, so no part of it may become a key here.
            let has_comma = key.as_encoded_bytes().contains(&b',');
            ensure!(!has_comma, "{VLLM_KEY} has a comma: put that key in --api-key-file instead");
            self.words.insert(0, with_value("--api-key", Some(key)));
        } else if !["--api-key-file", "--tenants", "--no-auth"].iter().any(|it| self.is_given(it)) {
            for name in KEY_VARIABLES {
                let is_empty = variables.get(name).is_some_and(|value| value.is_empty());
                ensure!(!is_empty, "{name} is empty: set it, unset it, or pass --no-auth");
            }
        }
        Ok(())
    }
}
