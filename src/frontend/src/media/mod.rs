//! Converts image and video files to the plain images that a vision encoder takes. Knows nothing of
//! tensors.
//!
//! [`Vision::fetch`] gets the files. [`Vision::preprocess`] decodes and resizes them, which is
//! slow, and gives a [`MultimodalPrompt`], which puts them into a prompt.

mod held;
mod multimodal_prompt;
mod options;
mod processor;
mod resize;
mod sources;
mod still;
#[cfg(test)]
mod tests;
mod video;

use std::path::Path;

use anyhow::Result;
use bytesize::ByteSize;
use held::HeldImages;
pub use multimodal_prompt::MultimodalPrompt;
pub use options::MediaOptions;
pub use processor::{Depth, has_processor_config};
use processor::{MediaBudget, Processor};
use sources::{Charge, Sources};

use crate::request::{Attachment, Chat, Failure, MediaKind, PatchGeometry};

/// Unless the flags say otherwise, images may take `1 / MEMORY_PARTS` of the host's memory.
const MEMORY_PARTS: u64 = 8;

pub struct Vision {
    pub(crate) held: HeldImages,
    processor: Processor,
    sources: Sources,
}

impl MediaOptions {
    /// Validates the options that do not depend on the model.
    pub fn check(&self) -> Result<()> {
        Sources::new(self).map(drop)
    }
}

impl Vision {
    /// Loads the image processor for the model in `dir`, whose vision encoder has this geometry.
    pub fn load(
        dir: &Path,
        geometry: PatchGeometry,
        options: &MediaOptions,
        host_memory: ByteSize,
    ) -> Result<Self> {
        let usual = ByteSize(host_memory.as_u64() / MEMORY_PARTS);
        Ok(Self {
            held: HeldImages::new(options.media_memory.unwrap_or(usual)),
            processor: Processor::read(dir, geometry, options)?,
            sources: Sources::new(options)?,
        })
    }

    /// Replaces each remote or local URL with its content, if the operator allows it.
    pub async fn fetch(&self, chat: &mut Chat, charge: Charge<'_>) -> Result<(), Failure> {
        let mut fetch = self.sources.begin(charge);
        let attachments = chat.messages.iter_mut().flat_map(|message| &mut message.media);
        for (index, attachment) in attachments.enumerate() {
            let fetched = fetch.resolve(&mut attachment.source).await;
            let refuse = |problem| refusal(index, attachment.kind, problem);
            fetched.map_err(|problem| problem.downcast().unwrap_or_else(refuse))?;
        }
        Ok(())
    }

    pub fn takes_video(&self) -> bool {
        self.processor.takes_video()
    }

    /// Returns a rendered chat with a placeholder for each file, even if its template knows none.
    pub fn with_placeholders(&self, text: &str) -> String {
        self.processor.with_placeholders(text)
    }

    /// Decodes and resizes the chat's files. A file is refused from its header alone if it would
    /// take the total past `tokens`.
    pub fn preprocess(
        &self,
        chat: &Chat,
        tokens: usize,
        depth: Depth,
    ) -> Result<MultimodalPrompt<'_>, Failure> {
        let mut budget = MediaBudget::new(tokens);
        let view = |(index, attachment): (usize, &Attachment)| {
            let viewed = self.processor.view(attachment, depth, &mut budget);
            viewed.map_err(|problem| refusal(index, attachment.kind, problem))
        };
        let views = chat.attachments().enumerate().map(view).collect::<Result<_, _>>()?;
        Ok(MultimodalPrompt { processor: &self.processor, views })
    }
}

fn refusal(index: usize, kind: MediaKind, problem: anyhow::Error) -> Failure {
    Failure::invalid("messages", format!("attachment {} ({kind}): {problem:#}", index + 1))
}
