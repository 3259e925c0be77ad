//! Background work uses only what foreground work leaves, and gets a turn now and then so that it
//! never starves.

use super::Scheduler;
use crate::ServiceClass::{Background, Foreground};
use crate::budget::{self, Grants};
use crate::sequence::{Arrival, Demand, Sequence};

/// After this many steps with no background row, one background sequence gets a turn.
const MAX_STARVED_STEPS: u64 = 256;
/// A turn lasts until its sequence has sampled this many tokens.
const TURN_TOKENS: usize = 16;
/// Beside foreground rows, a turn's row is at most one part in this many of a background step.
const TURN_ROW_PARTS: usize = 8;

#[derive(Debug, Default)]
pub struct BackgroundTurns {
    /// The last step at which background work ran, or had nothing to run.
    served_at: u64,
    /// The sequence whose turn it is, and the length at which the turn ends.
    turn: Option<(Arrival, usize)>,
}

impl BackgroundTurns {
    /// The background sequence that for now is admitted and stepped like foreground work.
    pub fn current(&self) -> Option<Arrival> {
        self.turn.map(|(arrival, _)| arrival)
    }
}

impl Scheduler {
    /// Whether a sequence gives way to foreground work.
    pub(super) fn is_yielding(&self, sequence: &Sequence) -> bool {
        sequence.class == Background && self.background.current() != Some(sequence.arrival)
    }

    pub(super) fn has_foreground_running(&self) -> bool {
        self.waiting[Foreground].running() > 0
    }

    /// Whether a running sequence is left out of the next step.
    pub(super) fn sits_out(&self, sequence: &Sequence) -> bool {
        self.has_foreground_running() && self.is_yielding(sequence)
    }

    /// Ends a turn that is over, and begins one that is due.
    pub(super) fn update_background_turn(&mut self) {
        let step = self.planned_steps;
        if let Some((arrival, final_len)) = self.background.turn {
            let sequence = self.running.get(&arrival).or_else(|| self.parked.get(&arrival));
            self.background.turn.take_if(|_| sequence.is_none_or(|it| it.len() >= final_len));
            self.background.served_at = step;
        } else if step - self.background.served_at >= MAX_STARVED_STEPS {
            let running = self.running.values().find(|sequence| sequence.class == Background);
            let waiting = self.waiting[Background].front().map(|arrival| &self.parked[&arrival]);
            let next = running.or(waiting.filter(|sequence| self.may_run(sequence.tenant())));
            self.background.turn = next.map(|it| (it.arrival, it.len() + TURN_TOKENS));
            self.background.served_at = step;
        }
    }
}

impl BackgroundTurns {
    /// Divides a step of background work alone. A foreground request that arrives meanwhile has to
    /// wait for its end, so the step is kept short.
    pub fn divide_alone<'a>(
        &mut self,
        budget: usize,
        step: u64,
        running: impl Iterator<Item = &'a mut Sequence>,
    ) -> Grants<'a> {
        self.served_at = step;
        budget::divide(budget, step, running)
    }

    /// Divides a step among foreground sequences, after a few tokens for the current turn.
    pub fn divide_foreground<'a>(
        &self,
        (budget, background_budget): (usize, usize),
        step: u64,
        running: impl Iterator<Item = &'a mut Sequence>,
    ) -> Grants<'a> {
        let (foreground, mut background): (Vec<_>, Vec<_>) =
            running.partition(|sequence| sequence.class == Foreground);
        background.retain(|sequence| self.current() == Some(sequence.arrival));
        let turn_budget = background_budget.div_ceil(TURN_ROW_PARTS);
        let turn = budget::divide(turn_budget, step, background.into_iter()).pop();
        let turn_tokens = turn.as_ref().map_or(0, |&(_, tokens)| tokens);
        let mut grants = budget::divide(budget - turn_tokens, step, foreground.into_iter());
        if let Some(turn) = turn {
            grants.insert(if turn.0.demand() == Demand::Decode { 0 } else { grants.len() }, turn);
        }
        grants
    }
}
