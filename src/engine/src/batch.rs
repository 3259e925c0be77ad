//! Lays a plan out as the flat, padded batch that an executor takes.

use std::collections::HashMap;

use anyhow::{Context, Result};
use slabserve_core::{ForwardBatch, Input, InputToken, MEDIA_BIT, Plan, SeqId, StepId, TokenId};

/// A matmul's cost grows in tiles of about this many rows, so padding to it is nearly free.
const TILE: usize = 64;

/// `previous` is the step in flight, from which decode rows take their tokens on the device.
pub fn prepare<'a>(
    plan: &'a Plan,
    previous: Option<(StepId, &Plan)>,
    buckets: &Buckets,
) -> Result<ForwardBatch<'a>> {
    let sampling = previous.iter().flat_map(|(_, plan)| plan.sampling_rows());
    let sampled_at: HashMap<SeqId, u32> = sampling.map(|row| row.seq).zip(0..).collect();
    let (mut tokens, mut logits_indices, mut drafted) = (Vec::new(), Vec::new(), Vec::new());
    for row in &plan.rows {
        match &row.input {
            Input::Tokens(ids) | Input::Drafted(ids) => tokens.extend(ids.iter().map(known)),
            Input::LastSampled => {
                let index = sampled_at.get(&row.seq).context("a row's token is not in flight")?;
                tokens.push(InputToken::Sampled(*index));
            }
        }
        let end = tokens.len() as u32;
        let draft_start = end - row.input.draft().len() as u32;
        logits_indices.extend(row.samples.then_some(draft_start - 1));
        drafted.extend(draft_start..end);
    }
    logits_indices.append(&mut drafted);
    Ok(ForwardBatch {
        plan,
        tokens: buckets.pad(tokens, InputToken::Known(0)),
        logits_indices: buckets.pad(logits_indices, 0),
        previous: previous.map(|(step, _)| step),
    })
}

/// An image's tokens are in no vocabulary. Its embeddings replace whatever is looked up for them.
fn known(&id: &TokenId) -> InputToken {
    InputToken::Known(if id >= MEDIA_BIT { 0 } else { id })
}

/// The sizes to which steps are padded. On a GPU, a size that has not run before is slow.
#[derive(Default)]
pub struct Buckets(Vec<usize>);

impl Buckets {
    pub fn up_to(max_batch_tokens: usize) -> Self {
        let next = |&size: &usize| {
            let stride = if size < TILE { size } else { TILE.max(size.next_power_of_two() / 16) };
            Some(size + stride)
        };
        let sizes = std::iter::successors(Some(1), next);
        Self(sizes.take_while(|&size| size < max_batch_tokens).chain([max_batch_tokens]).collect())
    }

    /// Empty if steps are not padded.
    pub fn sizes(&self) -> &[usize] {
        &self.0
    }

    /// Fills `items` up to the smallest bucket that holds them. An empty list stays empty.
    pub fn pad<T: Clone>(&self, mut items: Vec<T>, padding: T) -> Vec<T> {
        if let Some(&size) = self.0.iter().find(|&&size| !items.is_empty() && size >= items.len()) {
            items.resize(size, padding);
        }
        items
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padded_steps_come_in_few_sizes_with_little_padding() {
        let buckets = Buckets::up_to(2048);
        assert!(buckets.sizes().len() <= 32, "{:?}", buckets.sizes());
        for count in 1..=2048 {
            let padded = buckets.pad(vec![(); count], ()).len();
            assert!(buckets.sizes().contains(&padded));
            assert!((count..count + TILE.max(count / 8)).contains(&padded), "{count} to {padded}");
        }
        assert_eq!(Buckets::up_to(5).sizes(), [1, 2, 4, 5]);
        assert_eq!(Buckets::default().pad(vec![(); 37], ()).len(), 37);
    }
}
