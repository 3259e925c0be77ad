//! Turns the tensors of a checkpoint into the kernels' tensors, plain or quantised.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use slabserve_files::{Dtype, Shards, StoredTensor, read_headers};
use slabserve_kernels::{
    Bytes, Codes, Factors, Float, Grid, Integers, Number, Offsets, Origin, Packing, Quantized,
    Scheme, Tables, Tensor,
};

pub struct Checkpoint {
    tensors: HashMap<String, StoredTensor>,
    float: Float,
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
        Ok(Self { tensors, float })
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
        self.tensors.keys().any(|name| name.ends_with(".scales") || name.ends_with("_blocks"))
    }

    /// Finds a tensor and checks it. `shape` is that of the values, even if they are quantised.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let has = |name: String| self.tensors.contains_key(&name);
        let is_packed = self.tensors.get(name).is_some_and(|it| it.dtype == Dtype::U32);
        match name.strip_suffix(".weight") {
            Some(module) if is_packed => self.quantized(module, shape),
            _ if has(format!("{name}_blocks")) => self.in_blocks(name, shape),
            _ => self.plain(name, shape),
        }
    }

    /// Finds a weight that MLX quantised. Packed shapes alone do not tell 4 bits in groups of 64
    /// from 8 bits in groups of 32, but with the true width they do, whatever the config says.
    fn quantized(&self, module: &str, shape: &[usize]) -> Result<Tensor> {
        let [weight, scales, biases] =
            ["weight", "scales", "biases"].map(|it| format!("{module}.{it}"));
        let [packed, factors] = [self.entry(&weight)?, self.entry(&scales)?];
        let [width, words, groups] =
            [shape, &packed.shape, &factors.shape].map(|shape| shape.last().copied().unwrap_or(0));
        let bits = words.saturating_mul(32).checked_div(width).unwrap_or(0);
        let group = width.checked_div(groups).unwrap_or(0);
        let scheme = match factors.dtype {
            Dtype::U8 => ((bits, group) == (4, 32)).then_some(Scheme::Mxfp4),
            _ => Scheme::affine(bits, group).ok(),
        };
        let Some(scheme) = scheme.filter(|_| width.is_multiple_of(group)) else {
            bail!(
                "{weight} has shape {:?} and scales of {:?}, which in no supported quantisation is \
                 the {shape:?} that config.json implies",
                packed.shape,
                factors.shape
            )
        };
        let rows_of = |last: usize| [&shape[..shape.len() - 1], &[last]].concat();
        let packed = self.bytes(&weight, &rows_of(width * bits / 32), Dtype::U32)?;
        let groups = rows_of(width / group);
        let matrix = [shape[..shape.len() - 1].iter().product(), width];
        let grid = |name: &str, dtype| -> Result<_> {
            let number = float_of(dtype).map_or(Number::E8m0, Number::Float);
            Ok(Grid::new(self.bytes(name, &groups, dtype)?, number, matrix, [1, group]))
        };
        let (format, offsets) = match scheme {
            Scheme::Mxfp4 => (scheme.with(Factors::Exponents), Offsets::None),
            _ => (
                scheme.in_model_of(self.plain(&scales, &groups)?.float),
                Offsets::Biases(grid(&biases, factors.dtype)?),
            ),
        };
        let (codes, scales) =
            (Integers::new(packed, matrix, Packing::Rows), grid(&scales, factors.dtype)?);
        let codes =
            Codes::Tables(Box::new(Tables { codes, scales, global_scales: Vec::new(), offsets }));
        Tensor::from_codes(shape, self.float, Quantized { format, codes, order: None })
    }

    /// Finds an mxfp4 weight as OpenAI stores it, which differs from MLX's way only in names and
    /// shapes.
    fn in_blocks(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let (scheme, mut groups) = (Scheme::Mxfp4, shape.to_vec());
        let width = groups.last_mut().filter(|width| width.is_multiple_of(32));
        *width.with_context(|| {
            format!("{name}_blocks cannot hold the {shape:?} that config.json implies")
        })? /= 32;
        let blocks = [&groups[..], &[16]].concat();
        let packed = self.bytes(&format!("{name}_blocks"), &blocks, Dtype::U8)?;
        let exponents = self.bytes(&format!("{name}_scales"), &groups, Dtype::U8)?;
        let matrix = [shape[..shape.len() - 1].iter().product(), shape[shape.len() - 1]];
        let codes = Codes::Tables(Box::new(Tables {
            codes: Integers::new(packed, matrix, Packing::Rows),
            scales: Grid::new(exponents, Number::E8m0, matrix, [1, 32]),
            global_scales: Vec::new(),
            offsets: Offsets::None,
        }));
        let format = scheme.with(Factors::Exponents);
        Tensor::from_codes(shape, self.float, Quantized { format, codes, order: None })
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
