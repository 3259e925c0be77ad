//! Finds the draft model, and makes sure that its ids mean what the model's do.

use std::path::Path;

use anyhow::{Context, Result, bail};

use crate::startup::{self, EngineArgs};
use slabserve_files::hub::{self, HubOptions};
use slabserve_frontend::request::TokenId;
use slabserve_frontend::text::{Tokenizer, Vocabulary};

/// Locates the draft model, and replaces its name in `options` with its folder.
pub async fn locate(options: &mut EngineArgs, hub: &HubOptions) -> Result<()> {
    if let Some(model) = &mut options.drafts.draft_model {
        // `--revision` and `--hf-file` apply to the target model only.
        let hub = HubOptions { revision: None, hf_file: None, ..hub.clone() };
        let found = hub::locate(&model.to_string_lossy(), &hub, startup::check).await;
        *model = found.context("cannot use the draft model")?;
    }
    Ok(())
}

/// One tokenizer may have more tokens at the end, as a chat model may have over its base model.
pub fn check_tokenizer(dir: &Path, wanted: &Vocabulary) -> Result<()> {
    let tokenizer = Tokenizer::load(dir).context("cannot use the draft model")?;
    let own = tokenizer.vocabulary();
    // Models of one family give different names to the special tokens that they hold in reserve.
    let differs = |&id: &TokenId| {
        own.bytes(id) != wanted.bytes(id) && !(own.is_special(id) && wanted.is_special(id))
    };
    if let Some(id) = (0..own.size().min(wanted.size()) as TokenId).find(differs) {
        let [own, wanted] = [own, wanted].map(|it| String::from_utf8_lossy(it.bytes(id)));
        bail!(
            "the draft model does not fit: its tokenizer has {own:?} as token {id}, \
             and the model's has {wanted:?}"
        );
    }
    Ok(())
}
