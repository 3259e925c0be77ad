//! Images and video among a message's parts, as each API spells them.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Text, inside, not_one_of, required};
use crate::request::{Attachment, Failure, MediaKind, MediaSource};

const SIZE_FIELDS: [&str; 4] = ["fps", "nframes", "min_pixels", "max_pixels"];

/// Chat completions nest the URL in an object, and the Responses API does not.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be a URL, or an object with a url")]
pub enum Link {
    Url(String),
    Nested {
        #[serde(alias = "data")]
        url: String,
        detail: Option<String>,
        #[serde(flatten)]
        #[schemars(skip)]
        others: HashMap<String, Option<IgnoredAny>>,
    },
}

/// The `source` of an Anthropic content block.
#[derive(Deserialize, JsonSchema)]
pub struct BlockSource {
    /// base64 or url
    pub(super) r#type: String,
    pub(super) data: Option<String>,
    /// The blocks of a document
    pub(super) content: Option<Text>,
    url: Option<String>,
}

impl Link {
    /// Builds an attachment. `detail` is the content part's own `detail` field, if it has one.
    pub fn attachment(
        self,
        kind: MediaKind,
        detail: Option<String>,
    ) -> Result<Attachment, Failure> {
        let (url, detail) = match self {
            Self::Url(url) => (url, detail),
            Self::Nested { url, detail: nested, others } => {
                refuse_sizes(SIZE_FIELDS.map(|field| others.get(field).copied().flatten()))?;
                (url, nested.or(detail))
            }
        };
        let low_detail = match detail.as_deref() {
            Some("low") => true,
            None | Some("auto" | "high" | "original") => false,
            Some(other) => return Err(not_one_of("detail", "auto, low, high or original", other)),
        };
        // llama-server also takes base64 alone.
        let is_base64 = |byte: u8| byte.is_ascii_alphanumeric() || b"+/=\r\n".contains(&byte);
        let url = if url.bytes().all(is_base64) { format!("data:;base64,{url}") } else { url };
        Ok(Attachment { low_detail, ..Attachment::new(kind, MediaSource::Url(url.into())) })
    }
}

/// Refuses Qwen's settings for one image or clip. `values` is in the order of `SIZE_FIELDS`.
pub(super) fn refuse_sizes(values: [Option<IgnoredAny>; 4]) -> Result<(), Failure> {
    match SIZE_FIELDS.into_iter().zip(values).find(|(_, value)| value.is_some()) {
        Some((field, _)) => {
            Err(Failure::invalid(field, "not supported: the model's processor decides"))
        }
        None => Ok(()),
    }
}

impl BlockSource {
    pub fn attachment(source: Option<Self>, kind: MediaKind) -> Result<Attachment, Failure> {
        let Self { r#type, data, url, .. } = required("source", source)?;
        let url = match r#type.as_str() {
            "base64" => required("data", data).map(|data| format!("data:;base64,{data}")),
            "url" => required("url", url),
            other => Err(not_one_of("type", "base64 or url", other)),
        };
        let url = url.map_err(|failure| inside("source", failure))?;
        Ok(Attachment::new(kind, MediaSource::Url(url.into())))
    }
}
