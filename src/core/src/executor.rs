//! The interface between the step loop and the device.

use std::sync::Arc;

use anyhow::Result;

use crate::{
    CacheCopier, Image, ModelInfo, Plan, PoolSizes, SampledToken, SamplingInput, SeqId, TokenId,
    VisionPlan,
};

/// Runs one model on one device. It is not `Send`: it stays on the thread that loaded the model.
///
/// A step goes through `forward`, `sample`, `wait` and `release`. The device runs queued work in
/// order, and the next step's `forward` may come before this step's `wait`. After any error the
/// cache is in an unknown state, and the executor must be dropped.
pub trait Executor {
    fn info(&self) -> &ModelInfo;

    /// Replaces the KV and state pools with empty ones.
    fn allocate_cache(&mut self, sizes: PoolSizes) -> Result<()>;

    /// The most bytes that were in use since the pools were allocated, the pools included.
    fn peak_memory(&self) -> Result<usize>;

    /// Queues the forward pass and any pooling, and does not wait for them.
    fn forward(&mut self, batch: &ForwardBatch) -> Result<StepId>;

    /// Queues sampling, with one input for each of the step's first rows of logits.
    fn sample(&mut self, step: StepId, inputs: Vec<SamplingInput>) -> Result<()>;

    /// Waits for the step and returns what it sampled. A row whose logits are not finite is `None`.
    fn wait(&mut self, step: StepId) -> Result<Vec<Option<SampledToken>>>;

    /// Returns the result of each of the step's rows that pool. The step must have been waited for.
    fn pooled(&mut self, step: StepId) -> Result<Vec<Vec<f32>>>;

    /// Samples from the given rows of the step's logits, and waits. This verifies draft tokens.
    fn sample_rows(
        &mut self,
        step: StepId,
        rows: &[u32],
        inputs: Vec<SamplingInput>,
    ) -> Result<Vec<Option<SampledToken>>>;

    /// Computes logits for more of the step's tokens, samples from them, and waits. This gives
    /// prompt logprobs. Indices past the last input are padding.
    fn sample_tokens(
        &mut self,
        step: StepId,
        logits_indices: &[u32],
        inputs: Vec<SamplingInput>,
    ) -> Result<Vec<Option<SampledToken>>>;

    /// Frees the step's activations and logits.
    fn release(&mut self, step: StepId);

    /// What encoding an image of this many tokens costs, in floating-point operations.
    fn vision_cost(&self, tokens: usize) -> u64;

    /// Queues the vision encoder's work. `image_of` finds the image of a sequence's span.
    fn encode_images(
        &mut self,
        plan: VisionPlan,
        image_of: &dyn Fn(SeqId, usize) -> Arc<Image>,
    ) -> Result<()>;

    /// Encodes the largest batch of patches once, which compiles the encoder's kernels.
    fn warm_up_vision(&mut self) -> Result<()>;

    /// Moves blocks and slots to and from the host, if the executor was made for that.
    fn copier(&mut self) -> Option<Box<dyn CacheCopier + '_>> {
        None
    }
}

/// Names a step from its `forward` to its `release`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepId(pub u64);

/// A plan laid out for the device: its rows lie end to end, and padding follows them.
#[derive(Debug)]
pub struct ForwardBatch<'a> {
    pub plan: &'a Plan,
    pub tokens: Vec<InputToken>,
    /// The tokens that get a row of logits: the last known token of each row that samples, then
    /// every draft token, then padding.
    pub logits_indices: Vec<u32>,
    /// The step that is still in flight, to which [`InputToken::Sampled`] refers.
    pub previous: Option<StepId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputToken {
    /// A token of the vocabulary. Padding and an image's placeholders are zero.
    Known(TokenId),
    /// The token that the previous step samples for this row of its logits.
    Sampled(u32),
}
