//! Where each tensor lies in a folder's safetensors files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;
use slabserve_kernels::{Float, Origin, Tensor};

use crate::config::read_json;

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
        let mut tensors = HashMap::new();
        for shard in &shards {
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

    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.tensors.keys().any(|name| name.starts_with(prefix))
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let Entry { info, file, data_start } = self
            .tensors
            .get(name)
            .with_context(|| format!("the checkpoint has no tensor {name}"))?;
        ensure!(
            info.shape == shape,
            "{name} has shape {:?}, but config.json implies {shape:?}",
            info.shape
        );
        let float = float_of(info.dtype).with_context(|| {
            format!("{name} is {}; only F32, BF16 and F16 are supported", info.dtype)
        })?;
        let origin =
            Origin::File { file: file.clone(), offset: data_start + info.data_offsets.0 as u64 };
        Ok(Tensor { shape: shape.to_vec(), float, origin })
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
