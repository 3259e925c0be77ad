//! Loads a LoRA adapter as PEFT or mlx-lm saves it. Every update must match a module of the model,
//! because an adapter that applied in part would silently give wrong answers.

mod config;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use config::AdapterConfig;
use slabserve_kernels::{Tensor, Update};

use crate::checkpoint::Checkpoint;
use crate::vision::is_in_tower;
use crate::weights::{LoraTarget, Projection};

/// These modules wrap a model's layers, in a nesting that depends on the tool that saved it.
const WRAPPERS: [&str; 4] = ["model", "language_model", "text_model", "backbone"];

/// The modules that take no updates: a part of their tensors' names, and a description.
const FIXED: [(&str, &str); 5] = [
    ("embed_tokens.", "the embedding"),
    (".embeddings.", "the embedding"),
    (".experts.", "routed experts"),
    (".switch_mlp.", "routed experts"),
    (".kv_b_proj.", "the latent's own projection"),
];

pub struct Adapter {
    name: String,
    /// The updates, by the [`canonical`] name of their module.
    modules: BTreeMap<String, LoraModule>,
}

struct LoraModule {
    name: String,
    /// The two matrices, `[rank, inputs]` and `[outputs, rank]`.
    factors: [Tensor; 2],
    scale: f32,
    /// Beside an update to the head, PEFT saves the head that it was trained on.
    base: Option<Tensor>,
    is_applied: Cell<bool>,
}

impl Adapter {
    /// `gain` multiplies the adapter's own scale. If the model has no vision encoder, updates to
    /// one are left out.
    pub fn open(name: &str, dir: &Path, gain: f32, has_tower: bool) -> Result<Self> {
        let modules = read_modules(dir, gain, has_tower);
        let modules = modules.with_context(|| format!("cannot use the adapter {name}"))?;
        Ok(Self { name: name.into(), modules })
    }

    /// Returns the updates to the fused `parts`: one for each module, however many parts it is
    /// split into.
    pub fn updates(&self, parts: &[Projection]) -> Result<Vec<Update>> {
        let (mut updates, mut end) = (BTreeMap::new(), 0);
        for Projection { weight, lora_target, .. } in parts {
            let (output, count) = (end, weight.shape[0]);
            end += count;
            let Some(LoraTarget { module, whole, first }) = lora_target else { continue };
            let Some(own) = self.modules.get(&canonical(module)) else { continue };
            self.check_and_mark(own, whole)?;
            let LoraModule { factors: [down, up], scale, .. } = own;
            let begin = || Update { down: down.clone(), scale: *scale, ups: Vec::new() };
            let update = updates.entry(module).or_insert_with(begin);
            update.ups.push((output, up.rows(*first..first + count)));
        }
        Ok(updates.into_values().collect())
    }

    fn check_and_mark(&self, own: &LoraModule, base: &Tensor) -> Result<()> {
        let LoraModule { name, factors: [down, up], .. } = own;
        let (misfit, shape) = (self.misfit(), [up.shape[0], down.shape[1]]);
        ensure!(
            base.shape == shape,
            "{misfit}: it was made for a {name} of {shape:?}, and the model's is {:?}",
            base.shape
        );
        if let (false, Some(saved)) = (own.is_applied.replace(true), &own.base) {
            ensure!(is_alike(saved, base)?, "{misfit}: it brings other weights for {name}");
        }
        Ok(())
    }

    /// Fails if an update matched no module. Call this after the model is built.
    pub fn check_all_is_applied(&self) -> Result<()> {
        match self.modules.values().find(|module| !module.is_applied.get()) {
            Some(LoraModule { name, .. }) => {
                bail!("{}: it updates {name}, and the model has no such projection", self.misfit())
            }
            None => Ok(()),
        }
    }

    pub fn parameters(&self) -> usize {
        self.modules.values().flat_map(|module| &module.factors).map(Tensor::element_count).sum()
    }

    fn misfit(&self) -> String {
        format!("the adapter {} does not fit", self.name)
    }
}

fn read_modules(dir: &Path, gain: f32, has_tower: bool) -> Result<BTreeMap<String, LoraModule>> {
    ensure!(
        dir.extension().is_none_or(|it| it != "gguf"),
        "GGUF is not supported: give the folder that PEFT or mlx-lm saved"
    );
    ensure!(dir.is_dir(), "{} is not a folder", dir.display());
    let config = AdapterConfig::read(dir)?;
    let (file, prefix, endings) = config.layout();
    ensure!(dir.join(file).exists(), "{} has no {file}", dir.display());
    let stored = Checkpoint::of_file(dir, file)?;

    let mut modules = BTreeMap::new();
    for tensor in stored.names() {
        if is_in_tower(tensor) {
            ensure!(
                !has_tower,
                "it updates the vision tower ({tensor}), which is not supported; \
                 with --no-vision it can serve text"
            );
            continue;
        }
        if let Some((_, what)) = FIXED.iter().find(|(part, _)| tensor.contains(part)) {
            bail!("it updates {what} ({tensor}), which is not supported; merge it into the model");
        }
        let path = endings.iter().find_map(|ending| tensor.strip_suffix(ending));
        let path = path.with_context(|| format!("{tensor} is not one of LoRA's two matrices"))?;
        let name = path.strip_prefix(prefix).unwrap_or(path);
        if modules.get(&canonical(name)).is_some_and(|it: &LoraModule| it.name == name) {
            continue;
        }
        let part = |at: usize| stored.matrix(&format!("{path}{}", endings[at]));
        let factors = [config.outputs_first(part(0)?)?, config.outputs_first(part(1)?)?];
        let (rank, scale) = config.rank_and_scale(name);
        let ranks = [factors[0].shape[0], factors[1].shape[1]];
        ensure!(
            rank > 0 && ranks == [rank; 2],
            "{name} has matrices of ranks {ranks:?}, but adapter_config.json says {rank}"
        );
        let has_base = endings.get(2).is_some_and(|it| stored.has_prefix(&format!("{path}{it}")));
        let (base, scale) = (has_base.then(|| part(2)).transpose()?, scale * gain);
        ensure!(scale.is_finite(), "the scale of {name} is {scale}");
        let module =
            LoraModule { name: name.into(), factors, scale, base, is_applied: false.into() };
        ensure!(modules.insert(canonical(name), module).is_none(), "it updates {name} twice");
    }
    ensure!(!modules.is_empty(), "it updates no layer of the text model");
    Ok(modules)
}

/// Returns a name for `module` that is the same in every layout of its checkpoint.
fn canonical(module: &str) -> String {
    Vec::from_iter(module.split('.').filter(|part| !WRAPPERS.contains(part))).join(".")
}

/// Whether two weights are equal but for rounding to 16 bits. Of quantised weights, only the shapes
/// are compared.
fn is_alike(saved: &Tensor, base: &Tensor) -> Result<bool> {
    const ROWS_AT_ONCE: usize = 1024;
    if saved.shape != base.shape || base.scheme().is_some() {
        return Ok(saved.shape == base.shape);
    }
    for first in (0..base.shape[0]).step_by(ROWS_AT_ONCE) {
        let rows = first..base.shape[0].min(first + ROWS_AT_ONCE);
        let (saved, base) = (saved.rows(rows.clone()).to_f32()?, base.rows(rows).to_f32()?);
        if saved.iter().zip(base).any(|(it, base)| (it - base).abs() > base.abs() / 64.0 + 1e-6) {
            return Ok(false);
        }
    }
    Ok(true)
}
