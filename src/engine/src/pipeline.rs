//! Launches, samples and reads steps: for the loop, the warm-up and the draft model alike.

use anyhow::Result;
use slabserve_core::{Executor, Plan, Row, SampledToken, SamplingInput, StepId};

use crate::batch::{self, Buckets};

pub struct Pipeline {
    executor: Box<dyn Executor>,
    buckets: Buckets,
    overlap: bool,
    /// The step whose forward pass and sampling are queued, and whose output is not yet read.
    in_flight: Option<(StepId, Plan)>,
}

/// Says how a step's rows are sampled, and takes in the result.
pub trait StepHandler {
    fn sampling_input(&mut self, row: &Row) -> SamplingInput;

    fn process_output(&mut self, output: StepOutput) -> Result<()>;
}

pub struct StepOutput<'a> {
    pub plan: Plan,
    /// One for each row that samples. `None` if the row's logits were not finite.
    pub sampled: Vec<Option<SampledToken>>,
    /// One for each row that pools.
    pub pooled: Vec<Vec<f32>>,
    pub logits: StepLogits<'a>,
}

/// Samples more from a finished step, which is still on the device.
pub struct StepLogits<'a> {
    executor: &'a mut dyn Executor,
    buckets: &'a Buckets,
    step: StepId,
}

impl Pipeline {
    /// With overlap, the device runs step n+1 while the host processes step n.
    pub fn run(&mut self, plan: Plan, handler: &mut impl StepHandler) -> Result<()> {
        let previous = self.in_flight.as_ref().map(|(step, plan)| (*step, plan));
        let step = self.executor.forward(&batch::prepare(&plan, previous, &self.buckets)?)?;
        self.flush(handler)?;

        // Sampling is queued only now, so that penalties and grammars have seen step n's tokens.
        let inputs = plan.sampling_rows().map(|row| handler.sampling_input(row)).collect();
        self.executor.sample(step, inputs)?;

        // Until drafts are verified, nobody knows where their sequences go on from.
        let must_wait = !self.overlap || plan.has_drafts();
        self.in_flight = Some((step, plan));
        if must_wait { self.flush(handler) } else { Ok(()) }
    }

    /// Waits for the step in flight, if there is one, and hands its output to `handler`.
    pub fn flush(&mut self, handler: &mut impl StepHandler) -> Result<()> {
        let Some((step, plan)) = self.in_flight.take() else { return Ok(()) };
        let sampled = self.executor.wait(step)?;
        let pooled = self.executor.pooled(step)?;
        let logits = StepLogits { executor: &mut *self.executor, buckets: &self.buckets, step };
        handler.process_output(StepOutput { plan, sampled, pooled, logits })?;
        self.executor.release(step);
        Ok(())
    }

    pub fn new(executor: Box<dyn Executor>, buckets: Buckets, overlap: bool) -> Self {
        Self { executor, buckets, overlap, in_flight: None }
    }

    pub fn is_empty(&self) -> bool {
        self.in_flight.is_none()
    }

    pub fn overlaps(&self) -> bool {
        self.overlap
    }

    pub fn buckets(&self) -> &Buckets {
        &self.buckets
    }

    pub fn executor(&self) -> &dyn Executor {
        &*self.executor
    }

    pub fn executor_mut(&mut self) -> &mut dyn Executor {
        &mut *self.executor
    }
}

impl StepLogits<'_> {
    /// Samples each input from the row of the step's logits that it names.
    pub fn sample_rows(
        &mut self,
        inputs: impl IntoIterator<Item = (usize, SamplingInput)>,
    ) -> Result<Vec<Option<SampledToken>>> {
        let (rows, inputs) = unzip(inputs);
        self.executor.sample_rows(self.step, &rows, inputs)
    }

    /// Samples each input from the logits that follow the token of the step that it names.
    pub fn sample_tokens(
        &mut self,
        inputs: impl IntoIterator<Item = (usize, SamplingInput)>,
    ) -> Result<Vec<Option<SampledToken>>> {
        let (tokens, inputs) = unzip(inputs);
        self.executor.sample_tokens(self.step, &self.buckets.pad(tokens, 0), inputs)
    }
}

fn unzip(
    inputs: impl IntoIterator<Item = (usize, SamplingInput)>,
) -> (Vec<u32>, Vec<SamplingInput>) {
    inputs.into_iter().map(|(index, input)| (index as u32, input)).unzip()
}
