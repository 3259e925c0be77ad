//! The first pass: normalise and rotate, keep the queries, and write keys and values to the slab.

use slabserve_scheduler::BLOCK_TOKENS;

use super::Layer;
use crate::batch::PagedRow;
use crate::cpu::{Disjoint, PANEL, Stored, math, vectorized};

impl<W: Stored> Layer<W> {
    /// Leaves the scaled queries in `queries`, as `[tokens, heads, head_dim]`.
    pub(super) fn store(
        &self,
        rows: &[PagedRow],
        qkv: &[f32],
        rotations: &[f32],
        pages: &mut [[W; PANEL]],
        queries: &mut [f32],
    ) {
        let spec = &self.spec;
        let (query_width, kv_width) = (spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim);
        let rotation_width = 2 * spec.frequencies;
        let pieces: Vec<_> = rows
            .iter()
            .flat_map(|row| row.touched_blocks().map(move |block| (row, block)))
            .collect();
        let (pages, queries) = (Disjoint::new(pages), Disjoint::new(queries));

        self.workers.run(pieces.len(), |piece| {
            let (row, block) = pieces[piece];
            let start = row.positions.start.max(block * BLOCK_TOKENS);
            let mut key = vec![0.0; spec.head_dim];
            vectorized!(|_simd| for position in
                start..row.positions.end.min((block + 1) * BLOCK_TOKENS)
            {
                let token = row.token(position);
                let rotation = &rotations[token * rotation_width..][..rotation_width];
                let (raw_queries, kv) =
                    qkv[token * (query_width + 2 * kv_width)..].split_at(query_width);

                // SAFETY: each token is in one piece.
                let queries =
                    unsafe { queries.part(token * query_width..(token + 1) * query_width) };
                queries.copy_from_slice(raw_queries);
                for query in queries.chunks_mut(spec.head_dim) {
                    if let Some(norms) = &spec.head_norms {
                        math::rms_norm(query, &norms.query, norms.eps);
                    }
                    rotate(query, rotation, spec.scale);
                }

                for kv_head in 0..spec.kv_heads {
                    key.copy_from_slice(&kv[kv_head * spec.head_dim..][..spec.head_dim]);
                    if let Some(norms) = &spec.head_norms {
                        math::rms_norm(&mut key, &norms.key, norms.eps);
                    }
                    rotate(&mut key, rotation, 1.0);
                    let value = &kv[kv_width + kv_head * spec.head_dim..][..spec.head_dim];
                    // SAFETY: `Batch::new` has checked that one row writes each block.
                    let page = unsafe { pages.part(self.page(row.block(block), kv_head)) };
                    write(page, position % BLOCK_TOKENS, &key, value);
                }
            });
        });
    }
}

#[inline(always)]
fn rotate(head: &mut [f32], rotation: &[f32], scale: f32) {
    let (cos, sin) = rotation.split_at(rotation.len() / 2);
    let (xs, ys) = head.split_at_mut(cos.len());
    for ((x, y), (cos, sin)) in xs.iter_mut().zip(ys).zip(cos.iter().zip(sin)) {
        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    }
    head.iter_mut().for_each(|element| *element *= scale);
}

#[inline(always)]
fn write<W: Stored>(page: &mut [[W; PANEL]], slot: usize, key: &[f32], value: &[f32]) {
    if slot == 0 {
        // A panel is multiplied whole. Its unused lanes are discarded, but must not be slow to use.
        page.fill([W::zeroed(); PANEL]);
    }
    let (keys, values) = page.split_at_mut(key.len());
    for (lanes, &element) in keys.iter_mut().zip(key) {
        lanes[W::place(slot)] = W::narrow(element);
    }
    for (panel, elements) in values.chunks_mut(BLOCK_TOKENS).zip(value.chunks(PANEL)) {
        for (column, &element) in elements.iter().enumerate() {
            panel[slot][W::place(column)] = W::narrow(element);
        }
    }
}
