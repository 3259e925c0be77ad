//! One model's step. A lone request is a batch of one.

use std::time::Instant;

use anyhow::Result;
use slabserve_scheduler::DeviceClaim;

use crate::NewRequest;
use crate::pipeline::Pipeline;
use crate::request::{Failure, Limits};
use crate::requests::Requests;
use crate::speculation::Proposer;

pub struct StepLoop {
    pub(crate) requests: Requests,
    pub(crate) pipeline: Pipeline,
    pub(crate) proposer: Proposer,
}

impl StepLoop {
    pub(crate) fn step(&mut self, now: Instant) -> Result<()> {
        self.requests.fail_overdue(now);
        self.requests.resume_prepared();
        self.requests.encode_images(self.pipeline.executor_mut())?;
        if self.proposer.should_propose(&self.requests) {
            // A draft starts from the newest token, so that token has to be read first.
            self.pipeline.flush(&mut self.requests)?;
            self.proposer.propose(&mut self.requests)?;
        }
        match self.requests.plan(now) {
            Some(plan) => self.pipeline.run(plan, &mut self.requests)?,
            None if self.pipeline.is_empty() => self.requests.wait_for_workers(),
            None => self.pipeline.flush(&mut self.requests)?,
        }
        self.requests.log_pool_map(now, self.is_idle());
        Ok(())
    }

    /// Does what may not wait for this model's turn, and says whether it has anything to step.
    pub(crate) fn claim_device(&mut self, now: Instant) -> Option<DeviceClaim> {
        self.requests.fail_overdue(now);
        self.requests.resume_prepared();
        let claim = self.requests.scheduler.claim_device();
        self.requests.log_scheduler();
        claim
    }

    pub(crate) fn submit(&mut self, call: Vec<NewRequest>) -> Result<(), Failure> {
        self.requests.add_all(call, self.pipeline.executor())
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.pipeline.flush(&mut self.requests)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.requests.states.is_empty() && self.pipeline.is_empty()
    }

    pub(crate) fn limits(&self) -> Limits {
        let (model, scheduler) = (self.pipeline.executor().info(), &self.requests.scheduler);
        Limits::new(model, scheduler.config(), self.requests.queue_timeout())
    }
}
