//! A tensor of a GGUF file, and what must be done to it as it is read.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use slabserve_files::gguf::GgufTensor;
use slabserve_kernels::{Bytes, Codes, Float, GgmlType, Origin, Quantized, Tensor};

#[derive(Clone)]
pub struct View {
    name: String,
    kind: GgmlType,
    shape: Vec<usize>,
    bytes: Bytes,
    /// The number of rows in the file. A row is one step along the first dimension.
    stored_rows: usize,
    row_bytes: usize,
    /// The stored row of each row, if they are not in order. A list could be huge, since the shape
    /// is not checked until the tensor is read.
    row_order: Option<Arc<dyn Fn(usize) -> usize + Send + Sync>>,
    /// The input that each stored column takes, if they are not in order.
    pub input_order: Option<Arc<[u32]>>,
    /// This is applied to each value.
    pub change: Option<fn(f32) -> f32>,
}

impl View {
    pub fn new(name: String, stored: GgufTensor) -> Result<Self> {
        let GgufTensor { type_id, shape, file, offset, room } = stored;
        let kind = GgmlType::from_id(type_id).with_context(|| {
            format!("a Q4_K_M or Q8_0 file of the model would work, but in this one, {name}")
        })?;
        let (count, width) = (shape.iter().product::<usize>(), shape.last().copied().unwrap_or(0));
        let is_sound = width > 0 && (shape.len() > 1 || kind.format().is_none());
        let bytes = kind.bytes(width as u64).and(kind.bytes(count as u64)).filter(|_| is_sound);
        let bytes = bytes.with_context(|| format!("{name} cannot be {shape:?} of {kind:?}"))?;
        ensure!(
            bytes <= room,
            "{name} needs {bytes} bytes, but the file has {room} for it: download it again"
        );
        Ok(Self {
            name,
            kind,
            bytes: Bytes { file, offset },
            stored_rows: shape[0],
            row_bytes: usize::try_from(bytes)? / shape[0],
            shape,
            row_order: None,
            input_order: None,
            change: None,
        })
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn element_count(&self) -> usize {
        self.shape().iter().product()
    }

    /// Returns `None` for a quantised tensor.
    pub fn float(&self) -> Option<Float> {
        match self.kind {
            GgmlType::F32 => Some(Float::F32),
            GgmlType::F16 => Some(Float::F16),
            GgmlType::BF16 => Some(Float::Bf16),
            _ => None,
        }
    }

    /// Fails unless the size of `dimension` is the one that the metadata implies.
    pub fn ensure_size(&self, dimension: usize, size: usize) -> Result<()> {
        let Self { name, shape, .. } = self;
        ensure!(
            shape.get(dimension) == Some(&size),
            "{name} has shape {shape:?}, but the metadata implies {size} in dimension {dimension}"
        );
        Ok(())
    }

    /// Cuts the rows into runs of the given lengths.
    pub fn split<const N: usize>(&self, lengths: [usize; N]) -> Result<[Self; N]> {
        ensure!(!lengths.contains(&0), "{} cannot be cut into {lengths:?} rows", self.name);
        self.ensure_size(0, lengths.iter().sum())?;
        let mut end = 0;
        Ok(lengths.map(|length| {
            end += length;
            self.rows(end - length..end)
        }))
    }

    fn rows(&self, rows: Range<usize>) -> Self {
        let mut part = self.clone();
        (part.shape[0], part.stored_rows) = (rows.len(), rows.len());
        part.bytes.offset += (rows.start * self.row_bytes) as u64;
        part
    }

    /// Makes a view of `count` rows, of which each is the stored row that `source` gives.
    pub fn reordered(
        &self,
        count: usize,
        source: impl Fn(usize) -> usize + Send + Sync + 'static,
    ) -> Self {
        let mut view = Self { row_order: Some(Arc::new(source)), ..self.clone() };
        view.shape[0] = count;
        view
    }

    /// The converter drops and adds dimensions of one, and cuts some vectors into groups.
    pub fn check(&self, shape: &[usize]) -> Result<()> {
        let sizes = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&it| it != 1));
        let fits = match self.float() {
            Some(_) => shape == [self.element_count()] || sizes(shape) == sizes(&self.shape),
            None => shape == self.shape,
        };
        let Self { name, shape: own, .. } = self;
        ensure!(fits, "{name} has shape {own:?}, but the metadata implies {shape:?}");
        Ok(())
    }

    /// Returns a tensor of the right shape and type, but with nothing done to its values. `float`
    /// is the type of a quantised tensor wherever it is expanded.
    pub fn unread(&self, shape: &[usize], float: Float) -> Result<Tensor> {
        Tensor::from_ggml(shape, float, self.kind, self.bytes.clone())
    }

    pub fn read(&self, shape: &[usize], float: Float) -> Result<Tensor> {
        let tensor = match (self.kind.format(), self.float()) {
            _ if self.row_order.is_none() && self.input_order.is_none() => {
                self.unread(shape, float)?
            }
            // Blocks span columns, so those stay where they are, and the inputs are reordered.
            (Some(format), _) => {
                let codes = match self.row_order.as_deref() {
                    Some(source) => {
                        let rows = (0..self.shape[0]).map(source).collect();
                        let stored = [&[self.stored_rows][..], &self.shape[1..]].concat();
                        Codes::Reordered(self.unread(&stored, float)?, rows)
                    }
                    None => Codes::Ggml(self.kind, self.bytes.clone()),
                };
                let order = self.input_order.clone();
                Tensor::from_codes(shape, float, Quantized { format, codes, order })?
            }
            (None, own) => in_memory(shape, own.unwrap_or(float), self.reordered_floats()?),
        };
        let Some(change) = self.change else { return Ok(tensor) };
        let values = tensor.to_f32()?.into_iter().map(change);
        Ok(in_memory(shape, Float::F32, values.flat_map(f32::to_ne_bytes).collect()))
    }

    fn reordered_floats(&self) -> Result<Vec<u8>> {
        let stored = self.bytes.read(0..self.stored_rows * self.row_bytes)?;
        let ([_, size], mut bytes) = (self.kind.block(), vec![0; self.shape[0] * self.row_bytes]);
        for (index, row) in bytes.chunks_mut(self.row_bytes).enumerate() {
            let source = self.row_order.as_ref().map_or(index, |source| source(index));
            let source = &stored[source * self.row_bytes..][..self.row_bytes];
            row.copy_from_slice(source);
            let inputs = self.input_order.as_deref().unwrap_or_default();
            for (&input, value) in inputs.iter().zip(source.chunks(size)) {
                row[input as usize * size..][..size].copy_from_slice(value);
            }
        }
        Ok(bytes)
    }
}

fn in_memory(shape: &[usize], float: Float, bytes: Vec<u8>) -> Tensor {
    let origin = Origin::Memory { bytes: Arc::new(bytes), offset: 0 };
    Tensor { shape: shape.to_vec(), float, origin }
}
