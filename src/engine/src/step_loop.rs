//! The one loop. A lone request is a batch of one.

use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::Result;

use crate::handle::{Command, Inbox};
use crate::pipeline::Pipeline;
use crate::request::Limits;
use crate::requests::Requests;
use crate::speculation::Proposer;

pub struct StepLoop {
    pub(crate) requests: Requests,
    pub(crate) pipeline: Pipeline,
    pub(crate) proposer: Proposer,
}

impl StepLoop {
    /// Returns when told to stop. An error leaves the pools in an unknown state, so it is fatal.
    pub fn run(mut self, inbox: &mut Inbox) -> Result<()> {
        inbox.announce(self.limits());
        while self.handle(inbox.receive(self.is_idle())).is_continue() {
            self.step(Instant::now())?;
        }
        Ok(())
    }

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

    pub(crate) fn handle(&mut self, commands: Vec<Command>) -> ControlFlow<()> {
        for command in commands {
            match command {
                Command::Submit(call, admitted) => {
                    _ = admitted.send(self.requests.add_all(call, self.pipeline.executor()));
                }
                Command::Cancel(seq) => _ = self.requests.cancel(seq),
                Command::Stop => return ControlFlow::Break(()),
            }
        }
        ControlFlow::Continue(())
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.requests.states.is_empty() && self.pipeline.is_empty()
    }

    pub(crate) fn limits(&self) -> Limits {
        let (model, scheduler) = (self.pipeline.executor().info(), &self.requests.scheduler);
        Limits {
            tasks: model.tasks,
            vocab_size: model.vocab_size,
            max_sequence_tokens: scheduler.max_sequence_tokens(),
            max_num_seqs: scheduler.max_num_seqs(),
            max_queue: scheduler.max_waiting(),
            queue_timeout: self.requests.queue_timeout(),
            geometry: model.vision.map(|vision| vision.geometry),
        }
    }
}
