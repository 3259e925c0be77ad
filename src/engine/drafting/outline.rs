//! Checks a draft model against the model, says what it takes, and loads it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use slabserve_kernels::Backend;
use slabserve_models::{ModelLoader, ModelSummary};

use super::{DraftModel, DraftOptions};
use crate::engine::pools::Pools;
use crate::engine::runner::Runner;
use crate::engine::warm_up::warm_up;

/// The most sequences that a recurrent draft model follows at once.
const RECURRENT_SEATS: usize = 16;
/// Models with one tokenizer pad their logits differently, but by less than one part in this many.
const PADDING_PARTS: usize = 8;
/// A dearer draft model is paced as if it cost this share of a step, or it would never be tried.
const HIGHEST_COST: f32 = 1.0 / 3.0;

/// A draft model that fits the model, before any of its weights is read.
pub struct DraftOutline {
    blueprint: ModelLoader,
    backend: Backend,
    pub pools: Pools,
    /// Its weights and its slots. Its KV pool has as many blocks as the model's.
    pub fixed_bytes: usize,
    seats: usize,
    cost: f32,
}

impl DraftOutline {
    /// `None` unless the flags ask for one. `open` reads a model's folder.
    pub fn new(
        options: &DraftOptions,
        open: impl FnOnce(&Path) -> Result<ModelLoader>,
        backend: &Backend,
        target: &ModelSummary,
        parallel: usize,
    ) -> Result<Option<Self>> {
        let Some(dir) = options.draft_model.as_ref().filter(|_| options.longest() > 0) else {
            return Ok(None);
        };
        let blueprint = open(dir).context("cannot use the draft model")?.without_vision();
        let float = blueprint.float_on(backend.device());
        let backend = backend.clone().with_draft_room(0).with_float(float);
        let ModelSummary { model, weight_bytes, .. } =
            blueprint.dry_run(&backend).context("cannot use the draft model")?;
        let (own, wanted) = (model.vocabulary_size(), target.model.vocabulary_size());
        ensure!(
            own.abs_diff(wanted) <= own.max(wanted) / PADDING_PARTS,
            "the draft model does not fit: its vocabulary has {own} tokens, and the model's {wanted}"
        );
        let cost = weight_bytes as f32 / target.weight_bytes as f32;
        if cost > 0.5 {
            tracing::warn!("the draft model is over half the model's size, and may slow it down");
        }
        let pools = Pools::of(&model.states());
        let seats = if pools.is_recurrent() { parallel.min(RECURRENT_SEATS) } else { 0 };
        let fixed_bytes = weight_bytes + 2 * seats * pools.slot_bytes;
        Ok(Some(Self {
            blueprint,
            backend,
            pools,
            fixed_bytes,
            seats,
            cost: cost.min(HIGHEST_COST),
        }))
    }

    /// It is warm, and has only scratch pools until [`DraftModel::allocate`].
    pub fn load(&self, step_tokens: usize) -> Result<DraftModel> {
        let model = self.blueprint.load(&self.backend)?;
        let mut runner = Runner::new(self.backend.clone(), model, None, step_tokens)?;
        warm_up(&mut runner, RECURRENT_SEATS)?;
        DraftModel::new(runner, step_tokens, self.cost, self.seats)
    }
}
