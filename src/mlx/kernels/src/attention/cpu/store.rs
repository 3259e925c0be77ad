//! The first pass: normalise and rotate the step's keys, and write them and the values to the slab.

use slabserve_core::BLOCK_TOKENS;

use super::pages::Pages;
use super::{Inputs, Layer};
use crate::HeadNorms;
use crate::batch::PagedRow;
use crate::cpu::{Disjoint, math, vectorized};

impl<P: Pages> Layer<P> {
    pub(super) fn store(&self, rows: &[PagedRow], inputs: Inputs, slab: &mut [u8]) {
        let spec = &self.spec;
        let [_, keys_at, values_at, _, width] = spec.columns();
        let pieces: Vec<_> = rows
            .iter()
            .flat_map(|row| row.touched_blocks().map(move |block| (row, block)))
            .collect();
        let slab = Disjoint::new(slab);

        self.workers.run(pieces.len(), |piece| {
            let (row, block) = pieces[piece];
            let start = row.positions.start.max(block * BLOCK_TOKENS);
            let mut both = vec![0.0; spec.head_dim + spec.value_dim()];
            let (key, value) = both.split_at_mut(spec.head_dim);
            vectorized!(|_simd| for position in
                start..row.positions.end.min((block + 1) * BLOCK_TOKENS)
            {
                let (token, slot) = (row.token(position), position % BLOCK_TOKENS);
                let qkv = &inputs.qkv[token * width..];
                for kv_head in 0..spec.kv_heads {
                    key.copy_from_slice(&qkv[keys_at + kv_head * key.len()..][..key.len()]);
                    if let Some(norms) = &spec.head_norms {
                        math::rms_norm(key, &norms.key, norms.eps);
                    }
                    self.rotate(key, inputs, token);
                    value.copy_from_slice(&qkv[values_at + kv_head * value.len()..][..value.len()]);
                    if let Some(HeadNorms { value: Some(weight), eps, .. }) = &spec.head_norms {
                        math::rms_norm(value, weight, *eps);
                    }
                    self.pages.hadamard(value);
                    // SAFETY: `Batch::new` has checked that one row writes each block.
                    let page = unsafe { slab.part(self.page(row.block(block), kv_head)) };
                    if slot == 0 {
                        // A panel is multiplied whole. Its unused lanes are discarded, but are
                        // zeroed so that stale bits cannot slow the arithmetic.
                        page.fill(0);
                    }
                    self.pages.write(page, slot, key, value);
                }
            });
        });
    }

    /// Applies RoPE to a query or a key, and then the KV format's Hadamard transform.
    #[inline(always)]
    pub(super) fn rotate(&self, head: &mut [f32], inputs: Inputs, token: usize) {
        let count = self.spec.frequencies;
        math::rotate(head, &inputs.rotations[token * 2 * count..][..2 * count]);
        self.pages.hadamard(head);
    }
}
