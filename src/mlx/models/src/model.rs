//! A loaded model: a decoder or an encoder, and a pooler if it does not generate.

use anyhow::{Result, bail, ensure};
use mlx_rs::Array;
use slabserve_core::{Row, Task};
use slabserve_kernels::{AdapterChoices, Batch, Slab, Stateful};

use crate::encoder::Encoder;
use crate::{Decoder, Pooler, VisionTower};

pub struct Model {
    backbone: Backbone,
    pub pooler: Option<Pooler>,
    /// The vision encoder. Its embeddings reach [`Self::forward`] in the batch.
    pub tower: Option<VisionTower>,
    /// The longest sequence that the model was made for.
    pub context: usize,
    /// A sequence longer than this has other rotary frequencies, at all of its positions.
    pub short_context: Option<usize>,
    /// The number of LoRA adapters that a row may pick from.
    pub adapters: usize,
}

enum Backbone {
    Decoder(Box<Decoder>),
    Encoder(Box<Encoder>),
}

impl Model {
    pub(crate) fn of_decoder(mut decoder: Decoder, pooler: Option<Pooler>) -> Self {
        let Decoder { context, short_context, adapters, .. } = decoder;
        let (tower, backbone) = (decoder.tower.take(), Backbone::Decoder(decoder.into()));
        Self { backbone, pooler, tower, context, short_context, adapters }
    }

    pub(crate) fn of_encoder(encoder: Encoder, pooler: Pooler) -> Self {
        let (context, backbone) = (encoder.context, Backbone::Encoder(encoder.into()));
        Self {
            backbone,
            pooler: Some(pooler),
            tower: None,
            context,
            short_context: None,
            adapters: 0,
        }
    }

    pub fn tasks(&self) -> &'static [Task] {
        match &self.pooler {
            None => &[Task::Generate],
            Some(pooler) if pooler.scores() => &[Task::Score],
            Some(_) => &[Task::Embed],
        }
    }

    /// Maps the `[tokens]` of `rows` to `[tokens, hidden]`. `slabs` has one slab for each of
    /// [`Self::states`].
    pub fn forward(
        &self,
        tokens: &Array,
        rows: &[Row],
        batch: &Batch,
        slabs: &mut [Slab],
    ) -> Result<Array> {
        match &self.backbone {
            Backbone::Decoder(decoder) => decoder.forward(tokens, batch, slabs),
            Backbone::Encoder(encoder) => encoder.forward(tokens, rows, batch),
        }
    }

    /// Maps rows of [`Self::forward`]'s result to `[rows, vocabulary]`.
    pub fn logits(&self, hidden: &Array, adapters: &AdapterChoices) -> Result<Array> {
        match &self.backbone {
            Backbone::Decoder(decoder) => decoder.logits(hidden, adapters),
            Backbone::Encoder(_) => bail!("an encoder has no logits"),
        }
    }

    pub fn states(&self) -> Vec<&dyn Stateful> {
        match &self.backbone {
            Backbone::Decoder(decoder) => decoder.states(),
            Backbone::Encoder(_) => Vec::new(),
        }
    }

    pub fn vocabulary_size(&self) -> usize {
        match &self.backbone {
            Backbone::Decoder(decoder) => decoder.vocabulary.size,
            Backbone::Encoder(encoder) => encoder.vocabulary_size,
        }
    }

    /// Refuses a context length at which the model would give wrong results.
    pub fn check_context(&self, context: usize) -> Result<()> {
        let limit = match &self.backbone {
            Backbone::Decoder(decoder) => return decoder.check_context(context),
            Backbone::Encoder(encoder) => encoder.context,
        };
        ensure!(context <= limit, "--ctx-size is {context}, but the encoder has {limit} positions");
        Ok(())
    }
}
