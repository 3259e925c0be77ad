//! Runs the slices of vision encoding that the scheduler grants, and keeps their results.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::{Context, Result};
use mlx_rs::{Array, transforms};
use slabserve_kernels::{Backend, Inlays};
use slabserve_models::{Encoding, Geometry, Picture, Tower};
use slabserve_scheduler::{EncoderTurn, MediaKey, MediaSpan, Plan, SeqId};

use super::options::EncoderLimits;
use crate::request::PlacedPicture;

pub struct Encoder {
    backend: Backend,
    tower: Tower,
    limits: EncoderLimits,
    unfinished: HashMap<MediaKey, Encoding>,
    finished: HashMap<MediaKey, Vec<Array>>,
}

impl Encoder {
    pub fn new(backend: Backend, tower: Tower, limits: EncoderLimits) -> Self {
        Self { backend, tower, limits, unfinished: HashMap::new(), finished: HashMap::new() }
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
        for key in &turn.dropped {
            self.unfinished.remove(key);
            self.finished.remove(key);
        }
        for slice in turn.slices {
            let encoding = match self.unfinished.entry(slice.key) {
                Entry::Occupied(begun) => begun.into_mut(),
                Entry::Vacant(place) => place.insert(begin(
                    &self.tower,
                    self.limits,
                    picture_of(slice.source.0, slice.source.1),
                )?),
            };
            // With no step to wait for, slices would pile up ahead of the next request.
            encoding.wait()?;
            if let Some(levels) = encoding.advance(&self.tower, &self.backend, slice.until)? {
                self.unfinished.remove(&slice.key);
                self.finished.insert(slice.key, levels);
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
                let levels =
                    self.finished.get(&row.media.key(index)).context("a picture is not encoded")?;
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
        let Geometry { patch, .. } = self.tower.geometry;
        let side =
            (self.limits.pass_patches.isqrt() * patch).next_multiple_of(self.tower.geometry.side());
        let picture = Picture {
            width: side,
            height: side,
            frames: vec![vec![0; side * side * 3]],
            colours: [[0.5; 3]; 2],
        };
        let levels = begin(&self.tower, self.limits, picture.into())?.advance(
            &self.tower,
            &self.backend,
            u64::MAX,
        )?;
        Ok(transforms::eval(levels.iter().flatten())?)
    }
}

fn begin(tower: &Tower, limits: EncoderLimits, picture: Arc<Picture>) -> Result<Encoding> {
    Encoding::new(tower, picture, limits.pass_patches, limits.scheduling.budget)
}
