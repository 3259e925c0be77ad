//! Several sequences grow through scattered blocks that were first filled with NaN.

use std::ops::Range;

use anyhow::Result;
use mlx_rs::Array;
use mlx_rs::ops::indexing::TryIndexOp;
use rand::RngExt;
use rand::seq::SliceRandom;
use slabserve_core::{BLOCK_TOKENS, BlockCopy, BlockId, BlockTable, Media, MediaSpan, Row};

use super::{CheckContext, Matrix, row, skipped_on, values};
use crate::{AttentionSpec, Backend, Batch, Float, HeadNorms, KvFormat, KvSettings};

struct Case {
    spec: AttentionSpec,
    kv: KvSettings,
    /// The first sequence grows in long chunks to about this length; the others stay short.
    length: usize,
    /// The tuned slab has this many unused blocks first.
    skipped_blocks: usize,
    /// Whether a later layer reads the keys and values too.
    has_reader: bool,
    /// Whether each run has bidirectional spans.
    has_images: bool,
}

struct Step {
    /// The source and target of each block copy.
    copies: Vec<[u32; 2]>,
    runs: Vec<Run>,
    qkv: Matrix,
}

#[derive(Clone, Default)]
struct Run {
    positions: Range<usize>,
    blocks: Vec<u32>,
}

pub fn check(context: &mut CheckContext) -> Result<()> {
    let plain = AttentionSpec::plain;
    let mut norms = |dim, spread, has_values: bool| {
        let [query, key, value] = [(); 3].map(|()| context.vector(dim, spread));
        Some(HeadNorms { query, key, value: has_values.then_some(value), eps: 1e-6 })
    };
    let gemma4 = AttentionSpec { head_norms: norms(512, 1.0, true), ..plain(2, 1, 512) };
    let sliding =
        AttentionSpec { head_norms: norms(32, 2.0, true), window: Some(18), ..plain(4, 2, 32) };
    let head_norms = norms(32, 2.0, false);
    let (sinks, wide_sinks) = (Some(context.vector(20, 3.0)), Some(context.vector(4, 3.0)));
    let small = [
        plain(9, 3, 64),
        AttentionSpec { window: Some(21), frequencies: 3, ..plain(2, 2, 10) },
        AttentionSpec { window: Some(50), sinks, head_norms, ..plain(20, 1, 32) },
        AttentionSpec { softcap: Some(2.0), sinks: wide_sinks, ..plain(4, 2, 16) },
    ];
    let small = small.map(|spec| Case::of(spec, 150));
    let latent = |heads, rotary, rank| AttentionSpec {
        latent: Some(rank),
        scale: 0.1,
        ..plain(heads, 1, rotary)
    };
    let kept = [
        Case::of(plain(4, 2, 64), 100).kept_as(KvFormat::Q8, None),
        Case::of(AttentionSpec { frequencies: 3, ..plain(2, 2, 10) }, 100)
            .kept_as(KvFormat::Q4, Some(5)),
        Case::of(AttentionSpec { window: Some(70), ..plain(4, 1, 48) }, 100)
            .kept_as(KvFormat::Float, Some(20)),
        Case::of(plain(4, 2, 32), 100).kept_as(KvFormat::Fp8, None),
        Case::of(plain(2, 1, 10), 100).kept_as(KvFormat::Fp8, None),
        Case::of(latent(3, 6, 20), 100),
        Case { has_reader: true, ..Case::of(gemma4.clone(), 40) },
        Case { has_reader: true, ..Case::of(sliding.clone(), 100).kept_as(KvFormat::Q8, None) },
        Case { has_images: true, ..Case::of(sliding, 150) },
        Case { has_images: true, ..Case::of(plain(3, 1, 16), 150) },
        Case::of(latent(4, 16, 96), 100).kept_as(KvFormat::Q4, Some(33)),
    ];

    let llama = plain(32, 8, 128);
    let past_31_bits = (1 << 31) / (BLOCK_TOKENS * 2 * llama.kv_heads * llama.head_dim);
    let mut large = vec![
        Case { skipped_blocks: past_31_bits, ..Case::of(llama.clone(), 5000) },
        Case::of(AttentionSpec { window: Some(700), ..plain(6, 6, 96) }, 2000),
        Case::of(AttentionSpec { softcap: Some(5.0), ..plain(8, 2, 256) }, 2000),
        Case { skipped_blocks: 2 * past_31_bits, ..Case::of(llama.clone(), 2000) }
            .kept_as(KvFormat::Q8, None),
        Case::of(llama, 2000).kept_as(KvFormat::Float, Some(900)),
        Case::of(plain(8, 2, 256), 2000).kept_as(KvFormat::Q4, Some(1100)),
        Case::of(latent(16, 64, 512), 1500),
        Case::of(AttentionSpec { heads: 16, kv_heads: 2, ..gemma4.clone() }, 1500),
        Case::of(gemma4, 300).kept_as(KvFormat::Q8, None),
        Case {
            has_images: true,
            ..Case::of(AttentionSpec { window: Some(1024), ..plain(8, 4, 256) }, 2500)
        },
        Case::of(latent(128, 64, 512), 300).kept_as(KvFormat::Q8, None),
    ];
    // Each case compiles its own kernels, and the types share nearly all of their code.
    large.truncate(if context.tuned.float() == Float::Bf16 { large.len() } else { 1 });

    for case in context.cases(small.into_iter().chain(kept), large) {
        compare(context, case)?;
    }
    super::head_matrices::check(context)
}

/// A short case that needs the same kernels as a model's layer. Its numbers are the case's own,
/// because a model's may magnify rounding.
pub fn self_check(context: &mut CheckContext, layer: &AttentionSpec) -> Result<()> {
    let head_norms = layer.head_norms.as_ref().map(|norms| {
        let [query, key, value] = [(); 3].map(|()| context.vector(layer.head_dim, 1.5));
        HeadNorms { query, key, value: norms.value.is_some().then_some(value), eps: 1e-6 }
    });
    let spec = AttentionSpec {
        scale: ((layer.head_dim + layer.latent.unwrap_or(0)) as f32).sqrt().recip(),
        softcap: layer.softcap.map(|_| 2.0),
        sinks: layer.sinks.as_ref().map(|sinks| context.vector(sinks.len(), 3.0)),
        head_norms,
        shares_kv: false,
        ..layer.clone()
    };
    let case = Case { has_reader: layer.shares_kv, kv: context.tuned.kv(), ..Case::of(spec, 60) };
    compare(context, case)
}

fn compare(context: &mut CheckContext, mut case: Case) -> Result<()> {
    let block_bytes = context.tuned.clone().with_kv(case.kv).block_bytes(&case.spec);
    if 2 * case.skipped_blocks * block_bytes > context.room_for_slabs {
        case.skipped_blocks = 0;
    }
    let (steps, blocks) = random_steps(context, &case);
    let AttentionSpec { heads, kv_heads, head_dim, window, softcap, latent, .. } = case.spec;
    let KvSettings { format, bound } = case.kv;
    let name = format!(
        "attention {heads}/{kv_heads}x{head_dim}, window {window:?}, cap {softcap:?}, \
         latent {latent:?}, {format:?}, bound {bound:?}, from block {}{}{}",
        case.skipped_blocks,
        if case.has_reader { ", shared" } else { "" },
        if case.has_images { ", with images" } else { "" },
    );
    let play = |backend: &Backend, format| {
        play(&backend.clone().with_kv(KvSettings { format, bound }), &case, &steps, blocks)
    };
    // The most error that KV quantisation may add, with room to spare.
    let most_noise = match format {
        KvFormat::Float => return context.compare(name, |backend| play(backend, format)),
        KvFormat::Q8 => 0.02,
        KvFormat::Fp8 => 0.08,
        KvFormat::Q4 => 0.25,
    };
    // An element's last bit may change its code, so two versions can differ by a whole code.
    // Each is compared with unquantised KV instead, and the tuned one must lose no more.
    let exact = context.expected(|backend| play(backend, KvFormat::Float))?;
    let portable = noise(&values(play(&context.portable, format)?)?, &exact);
    let tuned = noise(&values(play(&context.tuned, format)?)?, &exact);
    let tolerance = 1.05 * context.check_portable(&name, portable, most_noise);
    context.record(name, tuned, tolerance);
    Ok(())
}

/// Runs a short case on the tuned kernels alone.
#[cfg(test)]
pub fn launch(context: &mut CheckContext, spec: AttentionSpec, format: KvFormat) -> Result<()> {
    let case = Case::of(spec, 20).kept_as(format, None);
    let (steps, blocks) = random_steps(context, &case);
    play(&context.tuned.clone().with_kv(case.kv), &case, &steps, blocks).map(drop)
}

impl Case {
    fn of(spec: AttentionSpec, length: usize) -> Self {
        Self {
            spec,
            kv: KvSettings::default(),
            length,
            skipped_blocks: 0,
            has_reader: false,
            has_images: false,
        }
    }

    fn kept_as(self, format: KvFormat, bound: Option<usize>) -> Self {
        Self { kv: KvSettings { format, bound }, ..self }
    }
}

/// The relative error: the L2 norm of the difference over that of `want`.
fn noise(got: &[f32], want: &[f32]) -> f32 {
    let square = |value: f32| f64::from(value).powi(2);
    let lost: f64 = got.iter().zip(want).map(|(got, want)| square(got - want)).sum();
    (lost / want.iter().copied().map(square).sum::<f64>()).sqrt() as f32
}

/// Generates random steps, and counts their blocks. The first step fills every block with NaN.
fn random_steps(context: &mut CheckContext, case: &Case) -> (Vec<Step>, usize) {
    const STEPS: usize = 8;
    let [.., width] = case.spec.columns();
    let mut sequences = vec![Run::default(); 5];
    let mut plans = Vec::new();
    for step in 0..STEPS {
        let chunk = case.length / 5;
        let count = |index: usize| match (index, step) {
            (0, ..5) => context.rng.random_range(chunk / 2..chunk * 3 / 2),
            (0, _) => [1, 3, 9][step - 5],
            _ => [0, 1, 1, 1, 2, 5, 16, 23][context.rng.random_range(0..8)],
        };
        plans.push((0..sequences.len()).map(count).collect::<Vec<_>>());
    }
    let length_of = |index: usize| plans.iter().map(|counts| counts[index]).sum::<usize>();
    let blocks: usize =
        (0..sequences.len()).map(|index| length_of(index).div_ceil(BLOCK_TOKENS)).sum();
    let blocks = blocks + STEPS;
    let mut free: Vec<_> = (0..blocks as u32).collect();
    free.shuffle(&mut context.rng);

    let fill = |&block| Run { positions: 0..BLOCK_TOKENS, blocks: vec![block] };
    let poison = Matrix { values: vec![f32::NAN; blocks * BLOCK_TOKENS * width], width };
    let mut steps =
        vec![Step { copies: vec![], runs: free.iter().map(fill).collect(), qkv: poison }];
    for counts in plans {
        // One sequence goes on in a copy of its last block.
        let moved = sequences[context.rng.random_range(0..5)].blocks.last_mut();
        let copies = moved
            .map(|block| [std::mem::replace(block, free.remove(0)), *block])
            .into_iter()
            .collect();
        let mut runs = Vec::new();
        for (run, &count) in sequences.iter_mut().zip(&counts).filter(|&(_, &count)| count > 0) {
            run.positions = run.positions.end..run.positions.end + count;
            run.blocks
                .extend(free.drain(..run.positions.end.div_ceil(BLOCK_TOKENS) - run.blocks.len()));
            runs.push(run.clone());
        }
        let tokens = counts.iter().sum::<usize>() + context.rng.random_range(0..4);
        steps.push(Step { copies, runs, qkv: context.matrix(tokens, width, 2.0) });
    }
    (steps, blocks)
}

/// Two spans with text between them. The first begins before the run, as it may after a cache hit.
fn images_in(run: &Range<usize>) -> Media {
    let at = |fifths: usize| run.start + run.len() * fifths / 5;
    let spans = [run.start.saturating_sub(3)..at(1), at(2)..at(4 + run.len() % 2)];
    let span =
        |tokens| MediaSpan { tokens, digest: [0; 32], work: 0, grid: None, is_bidirectional: true };
    let spans = spans.into_iter().filter(|tokens| !tokens.is_empty()).map(span).collect();
    Media { spans, ..Media::default() }
}

fn play(backend: &Backend, case: &Case, steps: &[Step], blocks: usize) -> Result<Vec<Array>> {
    let skipped = skipped_on(backend, case.skipped_blocks);
    let id = |block: u32| BlockId(block + skipped as u32);
    let attention = backend.attention(case.spec.clone())?;
    let reader = AttentionSpec { shares_kv: true, ..case.spec.clone() };
    let reader = case.has_reader.then(|| backend.attention(reader)).transpose()?;
    let frequencies = (0..case.spec.frequencies).map(|index| 0.7f32.powi(index as i32));
    let rope = backend.rope(frequencies.collect(), 1.1)?;
    let mut slabs = [attention.new_slab(skipped + blocks)?, attention.new_slab(skipped + blocks)?];
    slabs.iter_mut().for_each(|slab| slab.pool = Some(0));

    let mut results = Vec::new();
    for Step { copies, runs, qkv } in steps {
        let copies = Vec::from_iter(copies.iter().map(|&[from, to]| BlockCopy {
            pool: 0,
            from: id(from),
            to: id(to),
        }));
        let paged = |Run { positions, blocks }: &Run| {
            let window = backend.window(&case.spec);
            let first = window.first_visible(positions.start) / BLOCK_TOKENS;
            let sink_block = window.reads_sink_block(positions.start).then(|| id(blocks[0]));
            let table = BlockTable {
                first,
                blocks: blocks[first..].iter().copied().map(id).collect(),
                sink_block,
            };
            let media = if case.has_images { images_in(positions) } else { Media::default() };
            Row { tables: vec![table], media, ..row(positions.clone()) }
        };
        let real: usize = runs.iter().map(|run| run.positions.len()).sum();
        let qkv = qkv.on(backend)?;
        let batch = Batch::new(&Vec::from_iter(runs.iter().map(paged)), qkv.dim(0) as usize)?;
        let rotations = rope.rotations(&batch)?;
        // Run twice, as two layers would, so that the second reuses the tables of the first.
        for slab in &mut slabs {
            if !copies.is_empty() {
                attention.copy_blocks(&copies, slab)?;
            }
            let mut attended = attention.apply(&qkv, &rotations, &batch, slab)?;
            if let Some(reader) = &reader {
                let queries = qkv.try_index((.., ..attended.dim(1)))?.contiguous()?;
                attended = reader.apply(&queries, &rotations, &batch, slab)?;
            }
            mlx_rs::transforms::eval([&attended, slab.fence()])?;
            results.push(attended.try_index(..real as i32)?);
        }
    }
    Ok(results.split_off(slabs.len()))
}
