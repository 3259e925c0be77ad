//! Runs the slices of vision encoding that the scheduler grants, and keeps their results.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::{Result, bail};
use mlx_rs::{Array, transforms};
use slabserve_kernels::{Backend, Inlays};
use slabserve_models::{Geometry, ImageEncoding, Picture, VisionTower};
use slabserve_scheduler::{EncoderTurn, MediaKey, MediaSpan, Plan, SeqId, Slice};

use super::options::EncoderLimits;
use crate::request::PlacedPicture;

pub struct Encoder {
    backend: Backend,
    tower: VisionTower,
    limits: EncoderLimits,
    pictures: HashMap<MediaKey, Stage>,
}

enum Stage {
    Begun(ImageEncoding),
    /// The result's levels.
    Finished(Vec<Array>),
}

impl Encoder {
    pub fn new(backend: Backend, tower: VisionTower, limits: EncoderLimits) -> Self {
        Self { backend, tower, limits, pictures: HashMap::new() }
    }

    pub fn geometry(&self) -> Geometry {
        self.tower.geometry
    }

    pub fn span(&self, PlacedPicture { tokens, digest, grid, .. }: &PlacedPicture) -> MediaSpan {
        MediaSpan {
            tokens: tokens.clone(),
            digest: *digest,
            work: self.tower.work(tokens.len()),
            grid: *grid,
        }
    }

    pub fn run(
        &mut self,
        turn: EncoderTurn,
        picture_of: impl Fn(SeqId, usize) -> Arc<Picture>,
    ) -> Result<()> {
        let Self { backend, tower, limits, pictures } = self;
        for key in &turn.dropped {
            pictures.remove(key);
        }
        for Slice { key, source: (seq, span), until } in turn.slices {
            let stage = match pictures.entry(key) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => {
                    place.insert(Stage::Begun(begin(tower, *limits, picture_of(seq, span))?))
                }
            };
            // A pass is never cut, so a picture may be finished before its last slice.
            let Stage::Begun(encoding) = stage else { continue };
            // With no step to wait for, slices would pile up ahead of the next request.
            encoding.wait()?;
            if let Some(levels) = encoding.advance(tower, backend, until)? {
                *stage = Stage::Finished(levels);
            }
        }
        Ok(())
    }

    /// What the plan's rows read of their pictures. A row may begin or end inside one.
    pub fn inlays(&self, plan: &Plan) -> Result<Inlays> {
        let (mut inlays, mut offset) = (Inlays::default(), 0);
        for row in &plan.rows {
            let end = row.start + row.input.token_count();
            for index in MediaSpan::within(&row.media.spans, row.start..end) {
                let Some(Stage::Finished(levels)) = self.pictures.get(&row.media.key(index)) else {
                    bail!("a picture is not encoded")
                };
                let tokens = &row.media.spans[index].tokens;
                let first = tokens.start.max(row.start);
                inlays.push(
                    offset + first - row.start,
                    levels,
                    first - tokens.start..tokens.end.min(end) - tokens.start,
                )?;
            }
            offset += end - row.start;
        }
        Ok(inlays)
    }

    /// Encodes a picture as large as a pass, which compiles the kernels and shows the peak of memory.
    pub fn warm_up(&self) -> Result<()> {
        let Self { backend, tower, limits, .. } = self;
        let side = limits.pass_patches.isqrt() * tower.geometry.patch;
        let picture = black_square(side.next_multiple_of(tower.geometry.side()));
        let levels = begin(tower, *limits, picture)?.advance(tower, backend, u64::MAX)?;
        Ok(transforms::eval(levels.iter().flatten())?)
    }
}

fn begin(
    tower: &VisionTower,
    limits: EncoderLimits,
    picture: Arc<Picture>,
) -> Result<ImageEncoding> {
    ImageEncoding::new(tower, picture, limits.pass_patches, limits.scheduling.budget)
}

fn black_square(side: usize) -> Arc<Picture> {
    let frames = vec![vec![0; side * side * 3]];
    Picture { width: side, height: side, frames, colours: [[0.5; 3]; 2] }.into()
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::path::Path;

    use slabserve_kernels::{Device, Float, Settings};
    use slabserve_models::ModelLoader;
    use slabserve_scheduler::{EncoderConfig, Media};

    use super::*;

    #[test]
    fn a_picture_is_encoded_once_wherever_its_slices_end() -> Result<()> {
        let settings = Settings { device: Device::Cpu, tuned: true, threads: 1, float: Float::F32 };
        let backend = Backend::open(settings)?;
        let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/vision/qwen2_5_vl");
        let tower = ModelLoader::open(&dir)?.load(&backend)?.tower.unwrap();
        let (picture, work) = (black_square(4 * tower.geometry.side()), tower.work(16));
        let limits = EncoderLimits { scheduling: EncoderConfig::default(), pass_patches: 16 };
        let mut encoder = Encoder::new(backend, tower, limits);
        let mut media = Media::default();
        media.spans = [MediaSpan { tokens: 0..16, digest: [0; 32], work, grid: None }].into();
        let key = media.key(0);

        for first in [1, work / 2, work - 1] {
            let slices = [first, work].map(|until| Slice { key, source: (SeqId(0), 0), until });
            let begun = Cell::new(0);
            encoder.run(EncoderTurn { dropped: vec![key], slices: slices.into() }, |_, _| {
                begun.update(|count| count + 1);
                picture.clone()
            })?;
            assert_eq!(begun.get(), 1, "with a first slice of {first} in {work}");
            assert!(matches!(encoder.pictures[&key], Stage::Finished(_)));
        }
        Ok(())
    }
}
