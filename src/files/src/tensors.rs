//! Reads safetensors headers, which say where each tensor lies.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::Shards;

/// The safetensors format allows no larger header.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A tensor in an open file. Its bytes have not been read.
pub struct StoredTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub file: Arc<File>,
    /// The position of the first byte, from the start of the file.
    pub offset: u64,
    pub bytes: usize,
}

/// Finds every tensor of `shards` by name, and checks that each file has the size it should.
pub fn read_headers(dir: &Path, shards: &Shards) -> Result<HashMap<String, StoredTensor>> {
    let mut tensors = HashMap::new();
    for shard in &shards.files {
        let path = dir.join(shard);
        let file = File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        let (header, data_start) = read_header(&file)
            .with_context(|| format!("{} is corrupt: download it again", path.display()))?;
        let file = Arc::new(file);
        for (name, info) in header.tensors() {
            if shards.assigns(&name, shard) {
                let (start, end) = info.data_offsets;
                let tensor = StoredTensor {
                    dtype: info.dtype,
                    shape: info.shape.clone(),
                    file: file.clone(),
                    offset: data_start + start as u64,
                    bytes: end - start,
                };
                tensors.insert(name, tensor);
            }
        }
    }
    Ok(tensors)
}

/// Returns the header and the offset of the data after it.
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

impl StoredTensor {
    /// Whether the two tensors have the same type, shape and bytes. Reading stops at a difference.
    pub fn is_identical(&self, other: &Self) -> Result<bool> {
        const CHUNK_BYTES: usize = 1 << 20;
        if (self.dtype, &self.shape) != (other.dtype, &other.shape) {
            return Ok(false);
        }
        for start in (0..self.bytes).step_by(CHUNK_BYTES) {
            let read = |Self { file, offset, .. }: &Self| {
                let mut chunk = vec![0; CHUNK_BYTES.min(self.bytes - start)];
                file.read_exact_at(&mut chunk, offset + start as u64).map(|()| chunk)
            };
            if read(self)? != read(other)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use safetensors::tensor::TensorView;

    use super::*;

    #[test]
    fn large_tensors_that_differ_only_in_their_last_byte_are_not_identical() -> Result<()> {
        let same = vec![7; (2 << 20) + 5];
        let other = [&same[1..], &[8]].concat();
        let views = [("a", &same), ("b", &same), ("c", &other)]
            .map(|(name, it)| (name, TensorView::new(Dtype::U8, vec![it.len()], it).unwrap()));
        let dir = tempfile::tempdir()?;
        std::fs::write(dir.path().join("weights"), safetensors::serialize(views, None)?)?;

        let tensors = read_headers(dir.path(), &Shards::single("weights"))?;
        assert!(tensors["a"].is_identical(&tensors["b"])?);
        assert!(!tensors["a"].is_identical(&tensors["c"])?);
        Ok(())
    }
}
