//! Turns the tensors of a checkpoint into the kernels' tensors, plain or quantised.

mod quantized;
mod zero_points;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use quantized::Wanted;
use slabserve_files::{Dtype, Shards, StoredTensor, read_headers};
use slabserve_kernels::{Bytes, Float, Origin, Tensor};

pub struct Checkpoint {
    tensors: HashMap<String, StoredTensor>,
    float: Float,
    pub hints: Hints,
}

/// What the config says of quantised tensors that they cannot tell themselves.
#[derive(Default)]
pub struct Hints {
    /// Each size of block that may share a scale, as outputs and inputs. A table's shape does not
    /// tell it, since blocks at the edges may be smaller.
    pub blocks: Vec<[usize; 2]>,
    /// Whether the middle code is zero. It is `None` if modules differ in that.
    pub is_symmetric: Option<bool>,
    /// This is `None` if the config names neither AWQ nor GPTQ.
    pub has_zeros_less_one: Option<bool>,
    /// Whether each module must give the groups of its inputs.
    pub has_order: bool,
}

impl Checkpoint {
    pub fn open(dir: &Path) -> Result<Self> {
        Self::of_shards(dir, &Shards::in_folder(dir)?)
    }

    pub fn of_file(dir: &Path, name: &str) -> Result<Self> {
        Self::of_shards(dir, &Shards::single(name))
    }

    fn of_shards(dir: &Path, shards: &Shards) -> Result<Self> {
        let tensors = read_headers(dir, shards)?;
        let float = commonest_float(&tensors)?;
        Ok(Self { tensors, float, hints: Hints::default() })
    }

    /// Returns the type that most of the weights have.
    pub fn float(&self) -> Float {
        self.float
    }

    pub fn shape_of(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|entry| &entry.shape[..])
    }

    pub fn names(&self) -> BTreeSet<&str> {
        self.tensors.keys().map(String::as_str).collect()
    }

    /// Finds an unquantised matrix of any size.
    pub fn matrix(&self, name: &str) -> Result<Tensor> {
        let shape = &self.entry(name)?.shape;
        ensure!(
            shape.len() == 2 && !shape.contains(&0),
            "{name} has shape {shape:?}, and is no matrix"
        );
        self.plain(name, shape)
    }

    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.tensors.keys().any(|name| name.starts_with(prefix))
    }

    /// Returns what precedes the module `part` in the tensors' names: nothing, or a path that ends
    /// in a dot. Of several prefixes, one that also has `sibling` wins, and then the one with most
    /// tensors.
    pub fn find_prefix(&self, part: &str, sibling: &str) -> Option<&str> {
        let (part, mut counts) = (format!("{part}."), BTreeMap::<&str, usize>::new());
        for name in self.tensors.keys() {
            let mut prefixes = name.match_indices(&part).map(|(start, _)| &name[..start]);
            if let Some(prefix) = prefixes.find(|it| it.is_empty() || it.ends_with('.')) {
                *counts.entry(prefix).or_default() += 1;
            }
        }
        let has_sibling = |prefix: &str| self.has_prefix(&format!("{prefix}{sibling}."));
        let best = counts.into_iter().max_by_key(|&(prefix, count)| (has_sibling(prefix), count));
        best.map(|(prefix, _)| prefix)
    }

    /// Whether two tensors have the same type, shape and bytes, or are both absent.
    pub fn are_identical(&self, a: &str, b: &str) -> Result<bool> {
        match (self.tensors.get(a), self.tensors.get(b)) {
            (Some(a), Some(b)) => a.is_identical(b),
            (a, b) => Ok(a.is_none() && b.is_none()),
        }
    }

    pub fn is_quantized(&self) -> bool {
        const ENDINGS: [&str; 4] = [".scales", "_blocks", ".weight_packed", ".weight_scale"];
        let is_fp8 = self.tensors.values().any(|it| it.dtype == Dtype::F8_E4M3);
        is_fp8 || self.tensors.keys().any(|name| ENDINGS.iter().any(|it| name.ends_with(it)))
    }

    /// Finds a tensor and checks it. `shape` is that of the values, even if they are quantised.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let quantized = match shape.split_last_chunk() {
            Some((stack, &[outputs, inputs])) if !shape.contains(&0) => {
                Wanted { checkpoint: self, name, stack, outputs, inputs }.find()?
            }
            _ => None,
        };
        quantized.map_or_else(|| self.plain(name, shape), Ok)
    }

    fn plain(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let dtype = self.entry(name)?.dtype;
        let Bytes { file, offset } = self.bytes(name, shape, dtype)?;
        let float = float_of(dtype)
            .with_context(|| format!("{name} is {dtype}; only F32, BF16 and F16 are supported"))?;
        Ok(Tensor { shape: shape.to_vec(), float, origin: Origin::File { file, offset } })
    }

    fn entry(&self, name: &str) -> Result<&StoredTensor> {
        self.tensors.get(name).with_context(|| format!("the checkpoint has no tensor {name}"))
    }

    fn bytes(&self, name: &str, shape: &[usize], dtype: Dtype) -> Result<Bytes> {
        let stored = self.entry(name)?;
        ensure!(
            stored.shape == shape,
            "{name} has shape {:?}, but config.json implies {shape:?}",
            stored.shape
        );
        ensure!(stored.dtype == dtype, "{name} is {}, not {dtype}", stored.dtype);
        Ok(Bytes { file: stored.file.clone(), offset: stored.offset })
    }
}

fn float_of(dtype: Dtype) -> Option<Float> {
    match dtype {
        Dtype::F32 => Some(Float::F32),
        Dtype::BF16 => Some(Float::Bf16),
        Dtype::F16 => Some(Float::F16),
        _ => None,
    }
}

fn commonest_float(tensors: &HashMap<String, StoredTensor>) -> Result<Float> {
    let elements = |float: Float| -> usize {
        let stored = tensors.values().filter(|it| float_of(it.dtype) == Some(float));
        stored.map(|it| it.shape.iter().product::<usize>()).sum()
    };
    let floats = Float::ALL.into_iter().filter(|&float| elements(float) > 0);
    floats
        .max_by_key(|&float| elements(float))
        .context("the checkpoint has no f32, bf16 or f16 tensor")
}
