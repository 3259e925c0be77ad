//! One model's step. A lone request is a batch of one.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use slabserve_scheduler::DeviceClaim;

use crate::pipeline::Pipeline;
use crate::request::{Failure, Limits};
use crate::requests::Requests;
use crate::speculation::Proposer;
use crate::tiers::Tiers;
use crate::{NewRequest, TenantNames, TierStore};

pub struct StepLoop {
    pub(crate) requests: Requests,
    pub(crate) pipeline: Pipeline,
    pub(crate) proposer: Proposer,
    pub(crate) tiers: Option<Tiers>,
}

impl StepLoop {
    pub(crate) fn step(&mut self, now: Instant) -> Result<()> {
        self.poll(now)?;
        self.requests.encode_images(self.pipeline.executor_mut())?;
        if self.proposer.should_propose(&self.requests) {
            // A draft starts from the newest token, so that token has to be read first.
            self.pipeline.flush(&mut self.requests)?;
            self.proposer.propose(&mut self.requests)?;
        }
        match self.requests.plan(now) {
            Some(plan) => self.pipeline.run(plan, &mut self.requests)?,
            None if self.pipeline.is_empty() => self.wait_briefly(),
            None => self.pipeline.flush(&mut self.requests)?,
        }
        self.requests.log_pool_map(now, self.is_idle());
        Ok(())
    }

    /// Does what may not wait for this model's turn, and says whether it has anything to step.
    pub(crate) fn claim_device(&mut self, now: Instant) -> Result<Option<DeviceClaim>> {
        self.poll(now)?;
        let claim = self.requests.scheduler.claim_device();
        self.requests.log_scheduler();
        Ok(claim)
    }

    /// Gives the prefix cache its lower tiers. `identity` comes from [`crate::ModelFiles`].
    pub fn use_tiers(&mut self, store: Arc<TierStore>, identity: [u8; 32], names: TenantNames) {
        let scheduler = &mut self.requests.scheduler;
        self.tiers = Tiers::new(store, identity, names, &mut self.pipeline, scheduler);
    }

    /// Takes in what has happened outside the steps: timeouts, finished workers and transfers.
    fn poll(&mut self, now: Instant) -> Result<()> {
        let Self { requests, pipeline, tiers, .. } = self;
        requests.fail_overdue(now);
        requests.resume_prepared();
        tiers.as_mut().map_or(Ok(()), |tiers| tiers.advance(now, requests, pipeline))
    }

    /// Waits for the workers and the transfers, when there is nothing to run.
    fn wait_briefly(&mut self) {
        self.requests.wait_for_workers();
        self.tiers.iter().for_each(Tiers::wait_for_transfers);
    }

    /// Lets the tiers have what they lack, before the model goes.
    pub(crate) fn close(&mut self, meanwhile: &dyn Fn()) -> Result<()> {
        let Self { requests, pipeline, tiers, .. } = self;
        tiers.as_mut().map_or(Ok(()), |tiers| tiers.close(requests, pipeline, meanwhile))
    }

    pub(crate) fn submit(&mut self, call: Vec<NewRequest>) -> Result<(), Failure> {
        self.requests.add_all(call, self.pipeline.executor())
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.pipeline.flush(&mut self.requests)
    }

    pub(crate) fn is_idle(&self) -> bool {
        let is_stored = self.tiers.as_ref().is_none_or(|it| it.is_idle(&self.requests.scheduler));
        self.requests.states.is_empty() && self.pipeline.is_empty() && is_stored
    }

    pub(crate) fn limits(&self) -> Limits {
        let (model, scheduler) = (self.pipeline.executor().info(), &self.requests.scheduler);
        Limits::new(model, scheduler.config(), self.requests.queue_timeout())
    }
}
