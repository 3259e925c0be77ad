use anyhow::Result;
use bytemuck::{bytes_of, cast_slice};
use mlx_rs::{Array, Dtype};

use super::{SamplerKernel, SamplerParams, SamplingInput, ZIPF_TOKENS};
use crate::Backend;
use crate::cuda::{Kernel, Source};
use crate::tensor::dims;

/// A row's entry in the table is this many words, and then its `SamplerParams`.
const ENTRY_HEAD: usize = 4;
const ENTRY_WORDS: usize = ENTRY_HEAD + size_of::<SamplerParams>() / size_of::<u32>();

const THREADS: usize = 1024;
/// `summarize.cu` cuts a row into this many parts, and writes this many words for each.
const PARTS: usize = 8;
const SUMMARY_WORDS: usize = 3;

pub struct Bisecting {
    /// The scratch floats for one row's adjusted logits, and as many again for its shortlists. It
    /// is rounded up to whole loads for every thread.
    room: usize,
    backend: Backend,
    summarize: Kernel<1, 1>,
    kernel: Kernel<3, 2>,
}

impl Bisecting {
    pub fn new(backend: &Backend, vocabulary: usize) -> Result<Self> {
        let room = vocabulary.next_multiple_of(4 * THREADS);
        let source = Source {
            name: "sample",
            code: concat!(include_str!("row.cuh"), include_str!("sample.cu")),
            float: backend.float(),
            threads: THREADS,
            constants: &[
                format!("VOCABULARY = {vocabulary}"),
                format!("ROOM = {room}, PARTS = {PARTS}"),
                format!("ZIPF_TOKENS = {ZIPF_TOKENS}"),
            ],
            ..Source::default()
        };
        let code = concat!(include_str!("row.cuh"), include_str!("summarize.cu"));
        let summarize = Kernel::new(Source { name: "summarize", code, ..source })?;
        Ok(Self { room, backend: backend.clone(), summarize, kernel: Kernel::new(source)? })
    }
}

impl SamplerKernel for Bisecting {
    fn records(&self, logits: &Array, inputs: Vec<SamplingInput>, width: usize) -> Result<Array> {
        let table = self.backend.upload(&table(&inputs, width))?;
        let summaries = (&dims([inputs.len() * PARTS, SUMMARY_WORDS])[..], Dtype::Float32);
        let [summaries] = self.summarize.launch([inputs.len(), PARTS], [logits], [summaries])?;
        let rows = logits.dim(0) as usize;
        let scratch =
            if inputs.iter().all(SamplingInput::is_plain) { 4 } else { rows * 2 * self.room };
        let shapes = [dims([inputs.len() * width]), dims([scratch])];
        let outputs = [(&shapes[0][..], Dtype::Uint32), (&shapes[1][..], Dtype::Float32)];
        self.kernel
            .launch([inputs.len(), 1], [logits, &summaries, &table], outputs)
            .map(|[records, _]| records)
    }
}

/// The kernel's table: the width of a record, an entry for each row, then the logit adjustments and
/// masks that the entries point to.
fn table(inputs: &[SamplingInput], width: usize) -> Vec<u32> {
    let mut table = vec![0; 1 + inputs.len() * ENTRY_WORDS];
    table[0] = width as u32;
    for (row, input) in inputs.iter().enumerate() {
        let adjustments_at = table.len() as u32;
        table.extend_from_slice(cast_slice(&input.adjustments));
        let mask_at = if input.allowed.is_some() { table.len() as u32 } else { 0 };
        table.extend(input.allowed.iter().flatten());
        let (head, params) = table[1 + row * ENTRY_WORDS..][..ENTRY_WORDS].split_at_mut(ENTRY_HEAD);
        head.copy_from_slice(&[
            input.is_plain().into(),
            adjustments_at,
            input.adjustments.len() as u32,
            mask_at,
        ]);
        params.copy_from_slice(cast_slice(bytes_of(&input.params)));
    }
    table
}
