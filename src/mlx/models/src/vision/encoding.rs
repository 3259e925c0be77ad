//! Runs one image through a vision encoder.
//!
//! The work is a series of passes, each of which takes one chunk of tokens through one block.
//! Encoding can pause after any pass, however large the image is, and the result does not depend on
//! where it pauses.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mlx_rs::{Array, ops, transforms};
use slabserve_kernels::{Backend, Prepared};

use super::layout::PatchLayout;
use super::{Image, VisionTower};

pub struct ImageEncoding {
    image: Arc<Image>,
    layout: PatchLayout,
    rotations: Array,
    chunks: Vec<Chunk>,
    /// The keys and values that the current block attends to.
    prepared: Option<Prepared>,
    passes: usize,
    work_done: u64,
}

struct Chunk {
    tokens: Range<usize>,
    /// The hidden states, and the queries, keys and values of the next block.
    state: Option<[Array; 2]>,
    /// The DeepStack features, and then the main embeddings.
    results: Vec<Array>,
}

impl ImageEncoding {
    /// A pass has at most `max_patches` patches, and fewer if those would take more than
    /// `max_work`.
    pub fn new(
        tower: &VisionTower,
        image: Arc<Image>,
        max_patches: usize,
        max_work: u64,
    ) -> Result<Self> {
        let grid @ [rows, columns] = tower.geometry.grid(&image);
        let is_whole = |frame: &Vec<u8>| frame.len() == image.width * image.height * 3;
        let is_sound =
            rows * columns > 0 && !image.frames.is_empty() && image.frames.iter().all(is_whole);
        ensure!(is_sound, "an image is empty or lacks pixels");
        let (layout, tokens) =
            (PatchLayout::new(tower.geometry, grid, tower.window), rows * columns);

        let costliest = tower.blocks.iter().map(|block| tower.work_per_token(block, tokens)).max();
        let affordable = usize::try_from(max_work / costliest.unwrap_or(1)).unwrap_or(usize::MAX);
        let count = tokens
            .div_ceil(affordable.min(max_patches / tower.geometry.patches_per_token()).max(1));
        let chunk = |at| Chunk {
            tokens: tokens * at / count..tokens * (at + 1) / count,
            state: None,
            results: Vec::new(),
        };

        let position = |[row, column]: [usize; 2]| [0, row as u32, column as u32];
        let positions = Vec::from_iter(layout.patches(0..tokens).into_iter().map(position));
        let (rotations, chunks) =
            (tower.rope.rotations_at(&positions)?, (0..count).map(chunk).collect());
        Ok(Self { image, layout, rotations, chunks, prepared: None, passes: 0, work_done: 0 })
    }

    /// Queues passes until `work` of [`VisionTower::work`] is under way. After the last pass,
    /// returns `[tokens, outputs]` in reading order for the embeddings and then for each DeepStack
    /// level.
    pub fn advance(
        &mut self,
        tower: &VisionTower,
        backend: &Backend,
        work: u64,
    ) -> Result<Option<Vec<Array>>> {
        let all_passes = (tower.blocks.len() + 1) * self.chunks.len();
        while self.passes < all_passes && self.work_done < work {
            self.pass(tower)?;
        }
        if self.passes < all_passes {
            return Ok(None);
        }
        let (gather, order) = (backend.gather()?, backend.upload(&self.layout.reading_order())?);
        let level = |level: usize| {
            let parts = Vec::from_iter(self.chunks.iter().map(|chunk| &chunk.results[level]));
            gather.rows(&ops::concatenate(&parts, 0)?, &order)
        };
        let mut levels =
            (0..self.chunks[0].results.len()).map(level).collect::<Result<Vec<_>>>()?;
        levels.rotate_right(1);
        transforms::async_eval(&levels)?;
        Ok(Some(levels))
    }

    /// Embeds a chunk or finishes a block for it, and then begins the next block.
    fn pass(&mut self, tower: &VisionTower) -> Result<()> {
        let (stage, index) = (self.passes / self.chunks.len(), self.passes % self.chunks.len());
        let block = stage.checked_sub(1).map(|block| &tower.blocks[block]);
        if let Some(block) = block.filter(|_| index == 0) {
            let qkv = Vec::from_iter(
                self.chunks.iter().flat_map(|chunk| &chunk.state).map(|[_, qkv]| qkv),
            );
            self.prepared =
                Some(block.attention.prepare(&ops::concatenate(&qkv, 0)?, Some(&self.rotations))?);
        }

        let Chunk { tokens, state, results } = &mut self.chunks[index];
        let x = match (block, state.take()) {
            (Some(block), Some([x, _])) => {
                let whole = tower.work_per_token(block, self.layout.token_count());
                self.work_done += (whole - tower.qkv_work_per_token()) * tokens.len() as u64;
                let all = self.prepared.as_ref().context("the block has not begun")?;
                let x =
                    block.finish(&x, all, &self.layout.runs(tokens.clone(), block.is_windowed))?;
                results.extend(
                    block
                        .deepstack
                        .as_ref()
                        .map(|deepstack| deepstack.apply(&x, tokens.len()))
                        .transpose()?,
                );
                x
            }
            _ => tower.embedding.apply(&self.image, &self.layout.patches(tokens.clone()))?,
        };
        match tower.blocks.get(stage) {
            Some(next) => {
                self.work_done += tower.qkv_work_per_token() * tokens.len() as u64;
                *state = Some([x.clone(), next.begin(&x)?]);
            }
            None => results.push(tower.merger.apply(&x, tokens.len())?),
        }
        self.passes += 1;
        Ok(transforms::async_eval(state.iter().flatten().chain(&*results))?)
    }

    /// Waits for every pass that has been queued.
    pub fn wait(&self) -> Result<()> {
        Ok(transforms::eval(
            self.chunks.iter().flat_map(|chunk| chunk.state.iter().flatten().chain(&chunk.results)),
        )?)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use slabserve_kernels::{BackendConfig, Device, Float};

    use super::*;
    use crate::ModelLoader;

    #[test]
    fn every_pass_counts_as_work_so_a_slice_can_end_after_any() -> Result<()> {
        let settings =
            BackendConfig { device: Device::Cpu, tuned: true, threads: 1, float: Float::F32 };
        let backend = Backend::open(settings)?;
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../tests/fixtures");
        let model =
            ModelLoader::open(&fixtures.join("vision/qwen2_5_vl"))?.load(&backend, &|| ())?;
        let tower = model.tower.unwrap();
        let side = 4 * tower.geometry.side();
        let frames = vec![vec![0; side * side * 3]];
        let image = Image { width: side, height: side, frames, colours: [[0.5; 3]; 2] };
        let mut encoding = ImageEncoding::new(&tower, image.into(), 16, u64::MAX)?;

        for passes in 1.. {
            let levels = encoding.advance(&tower, &backend, encoding.work_done + 1)?;
            assert_eq!(encoding.passes, passes);
            if let Some(levels) = levels {
                transforms::eval(&levels)?;
                break;
            }
        }
        assert_eq!((encoding.chunks.len(), encoding.work_done), (4, tower.work(16)));
        Ok(())
    }
}
