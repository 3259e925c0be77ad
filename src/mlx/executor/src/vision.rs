//! Runs the chunks of vision encoding that the scheduler grants, and holds the encoder cache.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::{Result, bail};
use mlx_rs::{Array, transforms};
use slabserve_core::{Image, MediaKey, MediaSpan, Plan, SeqId, VisionChunk, VisionPlan};
use slabserve_kernels::{Backend, MultimodalEmbeddings};
use slabserve_models::{ImageEncoding, VisionTower};

/// Limits how much of an image goes through a block of the encoder together.
#[derive(Clone, Copy, Debug)]
pub struct VisionBatching {
    pub max_patches: usize,
    /// In floating-point operations.
    pub max_work: u64,
}

pub struct VisionEncoder {
    backend: Backend,
    tower: VisionTower,
    batching: VisionBatching,
    cache: HashMap<MediaKey, CacheEntry>,
}

enum CacheEntry {
    Begun(ImageEncoding),
    /// The embeddings, one array for each level.
    Finished(Vec<Array>),
}

impl VisionEncoder {
    pub fn new(backend: Backend, tower: VisionTower, batching: VisionBatching) -> Self {
        Self { backend, tower, batching, cache: HashMap::new() }
    }

    pub fn cost(&self, tokens: usize) -> u64 {
        self.tower.work(tokens)
    }

    pub fn run(
        &mut self,
        plan: VisionPlan,
        image_of: &dyn Fn(SeqId, usize) -> Arc<Image>,
    ) -> Result<()> {
        let Self { backend, tower, batching, cache } = self;
        for key in &plan.dropped {
            cache.remove(key);
        }
        for VisionChunk { key, source: (seq, span), until } in plan.chunks {
            let entry = match cache.entry(key) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(CacheEntry::Begun(begin(tower, *batching, image_of(seq, span))?))
                }
            };
            // A batch of patches is never cut, so an image may be finished before its last chunk.
            let CacheEntry::Begun(encoding) = entry else { continue };
            // With no step to wait for, chunks would pile up ahead of the next request.
            encoding.wait()?;
            if let Some(levels) = encoding.advance(tower, backend, until)? {
                *entry = CacheEntry::Finished(levels);
            }
        }
        Ok(())
    }

    /// The embeddings that the plan's rows read. A row may begin or end inside an image.
    pub fn embeddings(&self, plan: &Plan) -> Result<MultimodalEmbeddings> {
        let (mut embeddings, mut offset) = (MultimodalEmbeddings::default(), 0);
        for row in &plan.rows {
            let end = row.start + row.input.token_count();
            for index in MediaSpan::within(&row.media.spans, row.start..end) {
                let Some(CacheEntry::Finished(levels)) = self.cache.get(&row.media.key(index))
                else {
                    bail!("an image is not encoded")
                };
                let tokens = &row.media.spans[index].tokens;
                let first = tokens.start.max(row.start);
                let rows = first - tokens.start..tokens.end.min(end) - tokens.start;
                embeddings.push(offset + first - row.start, levels, rows)?;
            }
            offset += end - row.start;
        }
        Ok(embeddings)
    }

    /// Encodes an image that fills one batch of patches, which also shows the peak of memory.
    pub fn warm_up(&self) -> Result<()> {
        let Self { backend, tower, batching, .. } = self;
        let side = batching.max_patches.isqrt() * tower.geometry.patch;
        let image = black_square(side.next_multiple_of(tower.geometry.side()));
        let levels = begin(tower, *batching, image)?.advance(tower, backend, u64::MAX)?;
        Ok(transforms::eval(levels.iter().flatten())?)
    }
}

fn begin(
    tower: &VisionTower,
    batching: VisionBatching,
    image: Arc<Image>,
) -> Result<ImageEncoding> {
    ImageEncoding::new(tower, image, batching.max_patches, batching.max_work)
}

fn black_square(side: usize) -> Arc<Image> {
    let frames = vec![vec![0; side * side * 3]];
    Image { width: side, height: side, frames, colours: [[0.5; 3]; 2] }.into()
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::path::Path;

    use slabserve_core::Media;
    use slabserve_kernels::{BackendConfig, Device, Float};
    use slabserve_models::ModelLoader;

    use super::*;

    #[test]
    fn an_image_is_encoded_once_wherever_its_chunks_end() -> Result<()> {
        let config =
            BackendConfig { device: Device::Cpu, tuned: true, threads: 1, float: Float::F32 };
        let backend = Backend::open(config)?;
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../tests/fixtures");
        let model =
            ModelLoader::open(&fixtures.join("vision/qwen2_5_vl"))?.load(&backend, &|| ())?;
        let tower = model.tower.unwrap();
        let (image, work) = (black_square(4 * tower.geometry.side()), tower.work(16));
        let batching = VisionBatching { max_patches: 16, max_work: u64::MAX };
        let mut encoder = VisionEncoder::new(backend, tower, batching);
        let span =
            MediaSpan { tokens: 0..16, digest: [0; 32], work, grid: None, is_bidirectional: false };
        let key = Media { spans: [span].into(), ..Media::default() }.key(0);

        for first in [1, work / 2, work - 1] {
            let chunks =
                [first, work].map(|until| VisionChunk { key, source: (SeqId(0), 0), until });
            let begun = Cell::new(0);
            encoder.run(VisionPlan { dropped: vec![key], chunks: chunks.into() }, &|_, _| {
                begun.update(|count| count + 1);
                image.clone()
            })?;
            assert_eq!(begun.get(), 1, "with a first chunk of {first} in {work}");
            assert!(matches!(encoder.cache[&key], CacheEntry::Finished(_)));
        }
        Ok(())
    }
}
