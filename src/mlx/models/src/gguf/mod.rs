//! Turns a GGUF file back into the config and the named tensors of the checkpoint that it was
//! converted from, so that the families need not know the format. Start with `architectures.rs`.

mod architectures;
mod keys;
mod name_tables;
mod names;
mod rearranging;
mod settings;
mod view;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use architectures::Architecture;
use keys::Keys;
use serde_json::Value;
use slabserve_files::gguf::Gguf;
use slabserve_kernels::{Float, Tensor};
use view::View;

use crate::config::ModelConfig;

/// A file may have these and not need them: layers that share KV have no use for their own
/// projections, and some files of latent attention have its matrices in two forms.
const SPARE: [&str; 4] = ["k_proj.weight", "v_proj.weight", "k_norm.weight", "kv_b_proj.weight"];

pub struct GgufCheckpoint {
    /// The tensors, by the names that the family reads.
    views: BTreeMap<String, View>,
    /// The names that the family has asked for.
    used: RefCell<BTreeSet<String>>,
    float: Float,
}

impl GgufCheckpoint {
    pub fn open(path: &Path) -> Result<(ModelConfig, Self)> {
        let file = Gguf::open(path)?;
        Self::convert(file).with_context(|| format!("cannot use {}", path.display()))
    }

    fn convert(Gguf { metadata, tensors, has_weights }: Gguf) -> Result<(ModelConfig, Self)> {
        let architecture = Architecture::of(&metadata)?;
        let view = |(name, tensor): (String, _)| Ok((name.clone(), View::new(name, tensor)?));
        let stored = tensors.into_iter().map(view).collect::<Result<BTreeMap<_, _>>>()?;
        let keys = Keys::new(architecture.name, &metadata, &stored, has_weights)?;
        let config = architecture.config(&keys)?;

        let mut views = BTreeMap::new();
        for (name, view) in &stored {
            let Some(name) = names::Name::parse(name) else { continue };
            if let Some(layer) = name.layer.filter(|&layer| layer >= keys.layers) {
                // The layers that draft further tokens are not used.
                ensure!(
                    layer < keys.size("block_count")?,
                    "it has layer {layer}, past its block_count"
                );
                continue;
            }
            for (name, view) in rearranging::undo(architecture, &keys, name, view)? {
                let original = name.original(architecture, &keys)?;
                ensure!(!views.contains_key(&original), "two of its tensors stand for {original}");
                views.insert(original, view);
            }
        }
        let checkpoint = Self { views, used: RefCell::default(), float: commonest_float(&stored) };
        Ok((ModelConfig(Value::Object(config)), checkpoint))
    }

    pub fn float(&self) -> Float {
        self.float
    }

    pub fn is_quantized(&self) -> bool {
        self.views.values().any(|view| view.float().is_none())
    }

    pub fn shape_of(&self, name: &str) -> Option<&[usize]> {
        self.views.get(name).map(View::shape)
    }

    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.views.keys().any(|name| name.starts_with(prefix))
    }

    /// Finds a tensor and checks it. Rearranging one takes a read, so a dry run leaves that out.
    pub fn tensor(&self, name: &str, shape: &[usize], is_dry_run: bool) -> Result<Tensor> {
        let view = self.views.get(name);
        let view = view.with_context(|| format!("the GGUF file has no tensor for {name}"))?;
        view.check(shape)?;
        self.used.borrow_mut().insert(name.into());
        if is_dry_run { view.unread(shape, self.float) } else { view.read(shape, self.float) }
    }

    /// Call this once the model is built, which would answer wrongly if it lacked a tensor.
    pub fn check_all_is_used(&self) -> Result<()> {
        let used = self.used.borrow();
        for name in self.views.keys().filter(|name| !used.contains(*name)) {
            ensure!(
                SPARE.iter().any(|spare| name.ends_with(spare)),
                "the GGUF file has a tensor for {name}, but its metadata gives that no place"
            );
        }
        Ok(())
    }
}

/// Quantised blocks count as f16, which their scales are.
fn commonest_float(stored: &BTreeMap<String, View>) -> Float {
    let elements = |float: &Float| {
        let views = stored.values().filter(|view| view.float().unwrap_or(Float::F16) == *float);
        views.map(View::element_count).fold(0, usize::saturating_add)
    };
    Float::ALL.into_iter().max_by_key(elements).unwrap_or(Float::F16)
}
