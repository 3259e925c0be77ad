//! Where each tensor lies in a folder's safetensors files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;
use slabserve_files::read_json;
use slabserve_kernels::{Bytes, Codes, Float, Origin, Scheme, Tensor};

const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct Checkpoint {
    tensors: HashMap<String, Entry>,
    float: Float,
}

struct Entry {
    info: TensorInfo,
    file: Arc<File>,
    data_start: u64,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Checkpoint {
    pub fn open(dir: &Path) -> Result<Self> {
        let owners = read_index(dir)?;
        let shards = match &owners {
            Some(owners) => owners.values().cloned().collect(),
            None => find_shards(dir)?,
        };
        Self::of_shards(dir, &shards, owners)
    }

    pub fn of_file(dir: &Path, name: &str) -> Result<Self> {
        Self::of_shards(dir, &[name.to_owned()].into(), None)
    }

    fn of_shards(
        dir: &Path,
        shards: &BTreeSet<String>,
        owners: Option<BTreeMap<String, String>>,
    ) -> Result<Self> {
        let mut tensors = HashMap::new();
        for shard in shards {
            let path = dir.join(shard);
            let file =
                File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
            let (header, data_start) = read_header(&file)
                .with_context(|| format!("{} is corrupt: download it again", path.display()))?;
            let file = Arc::new(file);
            for (name, info) in header.tensors() {
                let owner = owners.as_ref().and_then(|owners| owners.get(&name));
                if owner.is_none_or(|owner| owner == shard) {
                    tensors
                        .insert(name, Entry { info: info.clone(), file: file.clone(), data_start });
                }
            }
        }
        let float = commonest_float(&tensors)?;
        Ok(Self { tensors, float })
    }

    /// The type of most of the weights.
    pub fn float(&self) -> Float {
        self.float
    }

    pub fn shape_of(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|entry| &entry.info.shape[..])
    }

    pub fn names(&self) -> BTreeSet<&str> {
        self.tensors.keys().map(String::as_str).collect()
    }

    /// Of floats, in whatever size it has.
    pub fn matrix(&self, name: &str) -> Result<Tensor> {
        let shape = &self.entry(name)?.info.shape;
        ensure!(
            shape.len() == 2 && !shape.contains(&0),
            "{name} has shape {shape:?}, and is no matrix"
        );
        self.plain(name, shape)
    }

    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.tensors.keys().any(|name| name.starts_with(prefix))
    }

    /// What precedes the module `part` in the tensors' names: nothing, or a path that ends in a dot.
    /// Of several, one that also has `sibling` is preferred, and then the one with most tensors.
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
        const CHUNK_BYTES: usize = 1 << 20;
        let (a, b) = match (self.tensors.get(a), self.tensors.get(b)) {
            (Some(a), Some(b)) => (a, b),
            (a, b) => return Ok(a.is_none() && b.is_none()),
        };
        if (a.info.dtype, &a.info.shape) != (b.info.dtype, &b.info.shape) {
            return Ok(false);
        }
        let size = a.info.data_offsets.1 - a.info.data_offsets.0;
        for start in (0..size).step_by(CHUNK_BYTES) {
            let read = |Entry { info, file, data_start }: &Entry| {
                let mut bytes = vec![0; CHUNK_BYTES.min(size - start)];
                let offset = data_start + (info.data_offsets.0 + start) as u64;
                file.read_exact_at(&mut bytes, offset).map(|()| bytes)
            };
            if read(a)? != read(b)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn is_quantized(&self) -> bool {
        self.tensors.keys().any(|name| name.ends_with(".scales") || name.ends_with("_blocks"))
    }

    /// `shape` is that of the values, even if they are stored as codes.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let has = |name: String| self.tensors.contains_key(&name);
        let is_packed = self.tensors.get(name).is_some_and(|it| it.info.dtype == Dtype::U32);
        match name.strip_suffix(".weight") {
            Some(module) if is_packed => self.quantized(module, shape),
            _ if has(format!("{name}_blocks")) => self.in_blocks(name, shape),
            _ => self.plain(name, shape),
        }
    }

    /// As MLX stores it. Packed shapes alone do not tell 4 bits in groups of 64 from 8 bits in groups
    /// of 32, but with the true width they do, whatever the config calls this module.
    fn quantized(&self, module: &str, shape: &[usize]) -> Result<Tensor> {
        let [weight, scales, biases] =
            ["weight", "scales", "biases"].map(|it| format!("{module}.{it}"));
        let [packed, factors] = [&self.entry(&weight)?.info, &self.entry(&scales)?.info];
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
        if scheme == Scheme::Mxfp4 {
            let codes =
                Codes::Mxfp4 { packed, exponents: self.bytes(&scales, &groups, Dtype::U8)? };
            return Ok(Tensor::from_codes(shape, self.float, scheme, codes));
        }
        let (scales, biases) = (self.plain(&scales, &groups)?, self.plain(&biases, &groups)?);
        Ok(Tensor::from_codes(
            shape,
            scales.float,
            scheme,
            Codes::Affine { packed, scales, biases },
        ))
    }

    /// mxfp4 as OpenAI stores it, which differs from MLX's way only in names and shapes.
    fn in_blocks(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let (scheme, mut groups) = (Scheme::Mxfp4, shape.to_vec());
        let width = groups.last_mut().filter(|width| width.is_multiple_of(scheme.group()));
        *width.with_context(|| {
            format!("{name}_blocks cannot hold the {shape:?} that config.json implies")
        })? /= scheme.group();
        let blocks = [&groups[..], &[scheme.group() / 2]].concat();
        let packed = self.bytes(&format!("{name}_blocks"), &blocks, Dtype::U8)?;
        let exponents = self.bytes(&format!("{name}_scales"), &groups, Dtype::U8)?;
        Ok(Tensor::from_codes(shape, self.float, scheme, Codes::Mxfp4 { packed, exponents }))
    }

    fn plain(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let dtype = self.entry(name)?.info.dtype;
        let Bytes { file, offset } = self.bytes(name, shape, dtype)?;
        let float = float_of(dtype)
            .with_context(|| format!("{name} is {dtype}; only F32, BF16 and F16 are supported"))?;
        Ok(Tensor { shape: shape.to_vec(), float, origin: Origin::File { file, offset } })
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        self.tensors.get(name).with_context(|| format!("the checkpoint has no tensor {name}"))
    }

    fn bytes(&self, name: &str, shape: &[usize], dtype: Dtype) -> Result<Bytes> {
        let Entry { info, file, data_start } = self.entry(name)?;
        ensure!(
            info.shape == shape,
            "{name} has shape {:?}, but config.json implies {shape:?}",
            info.shape
        );
        ensure!(info.dtype == dtype, "{name} is {}, not {dtype}", info.dtype);
        Ok(Bytes { file: file.clone(), offset: data_start + info.data_offsets.0 as u64 })
    }
}

/// Which shard holds each tensor. Converters often leave behind an index of files that are gone.
fn read_index(dir: &Path) -> Result<Option<BTreeMap<String, String>>> {
    if !dir.join(INDEX).exists() {
        return Ok(None);
    }
    let Index { weight_map } = read_json(&dir.join(INDEX))?;
    for shard in weight_map.values() {
        let is_plain = Path::new(shard)
            .components()
            .all(|part| matches!(part, std::path::Component::Normal(_)));
        ensure!(is_plain, "{INDEX} names {shard:?}, which is outside the model's folder");
    }
    if weight_map.values().any(|shard| dir.join(shard).exists()) || find_shards(dir).is_err() {
        return Ok(Some(weight_map));
    }
    tracing::warn!("{INDEX} names no file that exists; using the safetensors files beside it");
    Ok(None)
}

fn find_shards(dir: &Path) -> Result<BTreeSet<String>> {
    if dir.join(SINGLE).exists() {
        return Ok([SINGLE.to_owned()].into());
    }
    let mut shards = BTreeSet::new();
    for entry in fs::read_dir(dir)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.starts_with("model") && name.ends_with(".safetensors") {
            // One numbered shard implies the others, so that a missing one is named.
            shards.extend(numbered_set(&name).unwrap_or_else(|| vec![name]));
        }
    }
    if shards.is_empty() {
        bail!("{} has no {SINGLE} and no shards of it", dir.display());
    }
    Ok(shards)
}

/// Every name of the set that `model-00002-of-00003.safetensors` belongs to.
fn numbered_set(name: &str) -> Option<Vec<String>> {
    let (number, total) =
        name.strip_prefix("model-")?.strip_suffix(".safetensors")?.split_once("-of-")?;
    let (width, count) = (number.len(), total.parse::<u16>().ok()?);
    let set: Vec<_> =
        (1..=count).map(|n| format!("model-{n:0width$}-of-{total}.safetensors")).collect();
    set.iter().any(|member| member == name).then_some(set)
}

/// The header, and the offset of the data after it.
fn read_header(mut file: &File) -> Result<(Metadata, u64)> {
    let size = file.metadata()?.len();
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    ensure!(length <= MAX_HEADER_BYTES.min(size), "it has no safetensors header");
    let mut text = vec![0; length as usize];
    file.read_exact(&mut text)?;
    let header: Metadata = serde_json::from_slice(&text)?;
    let expected = (8 + length).saturating_add(header.data_len() as u64);
    ensure!(size == expected, "it has {size} bytes, and its header describes {expected}");
    Ok((header, 8 + length))
}

fn float_of(dtype: Dtype) -> Option<Float> {
    match dtype {
        Dtype::F32 => Some(Float::F32),
        Dtype::BF16 => Some(Float::Bf16),
        Dtype::F16 => Some(Float::F16),
        _ => None,
    }
}

fn commonest_float(tensors: &HashMap<String, Entry>) -> Result<Float> {
    let elements = |float: Float| -> usize {
        let infos = tensors
            .values()
            .map(|entry| &entry.info)
            .filter(|info| float_of(info.dtype) == Some(float));
        infos.map(|info| info.shape.iter().product::<usize>()).sum()
    };
    let floats = Float::ALL.into_iter().filter(|&float| elements(float) > 0);
    floats
        .max_by_key(|&float| elements(float))
        .context("the checkpoint has no f32, bf16 or f16 tensor")
}
