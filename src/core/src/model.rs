//! What a model says of itself. A dry run of its loading finds all of this without reading a weight.

use crate::{CacheLayout, PatchGeometry};

#[derive(Clone, Debug)]
pub struct ModelInfo {
    pub tasks: &'static [Task],
    /// The number of token ids that the model takes, which may exceed the tokenizer's.
    pub vocab_size: usize,
    /// How many values a pooled row gives. Zero if the model generates.
    pub pooled_size: usize,
    /// The longest sequence that the model was made for.
    pub context: usize,
    /// A sequence longer than this has other rotary frequencies, at all of its positions.
    pub short_context: Option<usize>,
    /// Empty if the model keeps nothing between steps.
    pub cache: CacheLayout,
    /// How many LoRA adapters a row may pick from.
    pub adapters: usize,
    pub vision: Option<VisionInfo>,
    pub footprint: Footprint,
}

impl ModelInfo {
    pub fn generates(&self) -> bool {
        self.tasks.contains(&Task::Generate)
    }
}

/// Something that a model can be asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// Continue a prompt, token by token.
    Generate,
    /// Pool a text into a vector.
    Embed,
    /// Pool a query and a document into one logit, which says how well they match.
    Score,
}

/// Describes a model's vision encoder.
#[derive(Clone, Copy, Debug)]
pub struct VisionInfo {
    pub geometry: PatchGeometry,
    /// The tokens of every image, if the encoder takes only one size.
    pub tile_tokens: Option<usize>,
    /// See [`MediaSpan::is_bidirectional`](crate::MediaSpan). Only images of one size can be so.
    pub is_bidirectional: bool,
    /// How many values the encoder holds for each token of an unfinished image.
    pub working_values: usize,
    /// How many values the embeddings of one token have.
    pub result_values: usize,
}

/// The sizes that decide how much memory a model takes beside its pools.
#[derive(Clone, Debug, Default)]
pub struct Footprint {
    pub weight_bytes: usize,
    pub adapter_bytes: usize,
    /// The formats of the weights in words, the commonest first.
    pub formats: String,
    /// The size of the checkpoint's float type.
    pub float_bytes: usize,
    /// The most values that any layer makes of one token.
    pub widest_layer: usize,
}
