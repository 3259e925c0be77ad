//! Parses the header of one GGUF file. No count or length in it is believed: memory is taken only
//! as the bytes arrive, and up to a limit.

use std::io::{self, ErrorKind, Read, Take};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::metadata::{Field, Metadata};

pub const MAGIC: [u8; 4] = *b"GGUF";

/// The largest published headers, which are mostly vocabulary, are a quarter of each limit.
const MAX_BYTES: u64 = 64 << 20;
const MAX_ITEMS: u64 = 6 << 20;

const MAX_ENTRIES: u64 = 1 << 16;
const MAX_DIMENSIONS: u32 = 4;
const DEFAULT_ALIGNMENT: u32 = 32;

// The types of metadata that are not plain numbers.
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

pub struct Header {
    pub metadata: Metadata,
    pub(super) tensors: Vec<TensorInfo>,
    /// The header's own length.
    pub bytes: u64,
}

pub struct TensorInfo {
    pub name: String,
    pub type_id: u32,
    pub shape: Vec<usize>,
    /// This counts from the start of the file, and lies within it.
    pub offset: u64,
}

impl Header {
    /// `size` is that of the whole file, of which `source` may have only the start.
    pub fn read(source: impl Read, size: u64) -> Result<Self> {
        let mut reader = Reader { source: source.take(MAX_BYTES), items: 0 };
        ensure!(reader.bytes::<4>()? == MAGIC, "it does not start with the letters GGUF");
        let version = reader.u32()?;
        ensure!(version.swap_bytes() > 3, "it is big-endian");
        ensure!(matches!(version, 2 | 3), "it has version {version}; 2 and 3 are supported");
        let (tensor_count, field_count) = (reader.u64()?, reader.u64()?);
        ensure!(
            tensor_count.max(field_count) <= MAX_ENTRIES,
            "it claims {tensor_count} tensors and {field_count} keys; the limit is {MAX_ENTRIES}"
        );

        let mut metadata = Metadata::default();
        for _ in 0..field_count {
            let key = reader.text()?;
            let field = reader.field().with_context(|| format!("cannot read {key:?}"))?;
            metadata.0.insert(key, field);
        }
        let mut tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>>>()?;

        let bytes = MAX_BYTES - reader.source.limit();
        let alignment = metadata.get("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
        ensure!(alignment.is_power_of_two(), "general.alignment is {alignment}");
        for TensorInfo { name, offset, .. } in &mut tensors {
            *offset = offset.saturating_add(bytes.next_multiple_of(alignment.into()));
            ensure!(
                *offset < size,
                "it has {size} bytes, but {name:?} starts at byte {offset}: download it again"
            );
        }
        Ok(Self { metadata, tensors, bytes })
    }

    /// Whether [`Self::read`] failed only because its source ended.
    pub fn is_cut_short(error: &anyhow::Error) -> bool {
        error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == ErrorKind::UnexpectedEof)
    }
}

struct Reader<R> {
    source: Take<R>,
    /// The items of all arrays so far.
    items: u64,
}

impl<R: Read> Reader<R> {
    fn tensor(&mut self) -> Result<TensorInfo> {
        let (name, dimensions) = (self.text()?, self.u32()?);
        ensure!(dimensions <= MAX_DIMENSIONS, "the tensor {name:?} has {dimensions} dimensions");
        let sizes = (0..dimensions).map(|_| Ok(usize::try_from(self.u64()?)?));
        let mut shape = sizes.collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let elements = shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size));
        ensure!(elements.is_some_and(|it| it > 0), "the tensor {name:?} has shape {shape:?}");
        Ok(TensorInfo { name, shape, type_id: self.u32()?, offset: self.u64()? })
    }

    fn field(&mut self) -> Result<Field> {
        Ok(match self.u32()? {
            ARRAY => self.array()?,
            STRING => Field::Single(self.text()?.into()),
            BOOL => Field::Single(Value::Bool(self.number(BOOL)? != 0.0)),
            kind => Field::number(self.number(kind)?),
        })
    }

    fn array(&mut self) -> Result<Field> {
        let (kind, count) = (self.u32()?, self.u64()?);
        self.items = self.items.saturating_add(count);
        ensure!(
            self.items <= MAX_ITEMS,
            "it claims {count} items; the limit is {MAX_ITEMS} in all"
        );
        Ok(match kind {
            STRING => Field::Texts((0..count).map(|_| self.text()).collect::<Result<_>>()?),
            _ => Field::Numbers((0..count).map(|_| self.number(kind)).collect::<Result<_>>()?),
        })
    }

    fn number(&mut self, kind: u32) -> Result<f64> {
        Ok(match kind {
            0 | BOOL => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            10 => self.u64()? as f64,
            11 => i64::from_le_bytes(self.bytes()?) as f64,
            12 => f64::from_le_bytes(self.bytes()?),
            _ => bail!("values of type {kind} are not supported"),
        })
    }

    fn text(&mut self) -> Result<String> {
        let (length, mut bytes) = (self.u64()?, Vec::new());
        self.ensure_within_limit(length)?;
        let found = (&mut self.source).take(length).read_to_end(&mut bytes)?;
        ensure!(found as u64 == length, cut_short());
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.ensure_within_limit(N as u64)?;
        match self.source.read_exact(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(cut_short().into()),
            outcome => Ok(outcome.map(|()| bytes)?),
        }
    }

    fn ensure_within_limit(&self, more: u64) -> Result<()> {
        ensure!(more <= self.source.limit(), "its header passes the limit of {MAX_BYTES} bytes");
        Ok(())
    }
}

fn cut_short() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "it ends within its header: download it again")
}
