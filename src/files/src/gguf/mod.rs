//! Opens a GGUF model, which is one file or a set of splits: its metadata, and where each tensor
//! lies.

mod header;
mod metadata;
mod names;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
pub use header::Header;
pub use metadata::Metadata;
pub use names::{choose, has_extension, splits};

/// A copy of only a file's header starts with these bytes, and then the size of the whole file.
const HEADER_ONLY: [u8; 4] = *b"HEAD";

pub struct Gguf {
    pub metadata: Metadata,
    pub tensors: BTreeMap<String, GgufTensor>,
    /// This is false for a model of which only the headers have been downloaded.
    pub has_weights: bool,
}

/// A tensor in an open file. Its bytes have not been read.
#[derive(Clone)]
pub struct GgufTensor {
    /// ggml's number for the type.
    pub type_id: u32,
    /// The outermost dimension comes first, as in safetensors. The file has it last.
    pub shape: Vec<usize>,
    pub file: Arc<File>,
    /// The position of the first byte, from the start of the file.
    pub offset: u64,
    /// The bytes up to the next tensor or the end of the file. The caller knows the type's size,
    /// and must check that the tensor fits.
    pub room: u64,
}

/// Whether the model at `path` is a GGUF file. Every other model is a folder.
pub fn is_gguf(path: &Path) -> bool {
    path.is_file()
}

/// Whether the file starts as a GGUF file does. Ollama's have no extension to tell by.
pub fn has_magic(path: &Path) -> bool {
    let mut start = [0; 4];
    let read = File::open(path).and_then(|file| file.read_exact_at(&mut start, 0));
    read.is_ok() && start == header::MAGIC
}

/// Returns a file that [`Gguf::open`] takes for the one of `size` bytes that starts with `header`.
pub fn header_only(header: &[u8], size: u64) -> Vec<u8> {
    [&HEADER_ONLY[..], &size.to_le_bytes(), header].concat()
}

impl Gguf {
    /// `path` may be any of the splits.
    pub fn open(path: &Path) -> Result<Self> {
        let named = Self::open_split(path)?;
        let count = named.metadata.get::<u16>("split.count")?.map_or(1, usize::from);
        if count <= 1 {
            return Ok(named);
        }
        let names = splits(&path.file_name().unwrap_or_default().to_string_lossy());
        ensure!(
            names.len() == count,
            "{} is one of {count} splits, so its name must end as in -00001-of-{count:05}.gguf",
            path.display()
        );
        let open = |number: usize| -> Result<Self> {
            let split = Self::open_split(&path.with_file_name(&names[number]))?;
            let is_right = split.metadata.get("split.no")? == Some(number);
            ensure!(is_right, "{} is not split {} of this model", names[number], number + 1);
            Ok(split)
        };
        let mut whole = open(0)?;
        for number in 1..count {
            for (name, tensor) in open(number)?.tensors {
                ensure!(!whole.tensors.contains_key(&name), "two splits have the tensor {name:?}");
                whole.tensors.insert(name, tensor);
            }
        }
        let found = whole.tensors.len();
        let stated = whole.metadata.get("split.tensors.count")?.unwrap_or(found);
        ensure!(found == stated, "the splits have {found} tensors, but the first says {stated}");
        Ok(whole)
    }

    fn open_split(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        Self::read(file).with_context(|| format!("{} is not a valid GGUF file", path.display()))
    }

    fn read(mut file: File) -> Result<Self> {
        let (mut start, mut size) = ([0; 12], file.metadata()?.len());
        let has_weights = !(file.read_exact(&mut start).is_ok() && start.starts_with(&HEADER_ONLY));
        if has_weights {
            file.rewind()?;
        } else {
            size = u64::from_le_bytes(start[HEADER_ONLY.len()..].try_into()?);
        }
        let Header { metadata, mut tensors, .. } = Header::read(BufReader::new(&file), size)?;

        let (file, mut placed, mut end) = (Arc::new(file), BTreeMap::new(), size);
        tensors.sort_by_key(|tensor| tensor.offset);
        for header::TensorInfo { name, type_id, shape, offset } in tensors.into_iter().rev() {
            let room = end - offset;
            ensure!(!placed.contains_key(&name), "it has the tensor {name:?} twice");
            placed.insert(name, GgufTensor { type_id, shape, file: file.clone(), offset, room });
            end = offset;
        }
        Ok(Self { metadata, tensors: placed, has_weights })
    }
}
