//! Background work uses only what foreground work leaves, and gets a turn now and then so that it
//! never starves.

use super::Scheduler;
use crate::ServiceClass::{Background, Foreground};
use crate::VisionPlan;
use crate::budget::{Division, Grants};
use crate::sequence::{Arrival, Demand, Sequence};

/// After this many steps with no background row, one background sequence gets a turn.
const MAX_STARVED_STEPS: u64 = 256;
/// A turn lasts until its sequence has sampled this many tokens, or for this many steps.
const TURN_TOKENS: usize = 16;
const TURN_STEPS: u64 = 64;
/// A turn that gains its sequence nothing is followed by one twice as long. After this many in a
/// row, foreground work also waits in the queue until the sequence fits.
const MAX_FAILED_TURNS: u32 = 7;
/// Beside foreground rows, a turn gets one part in this many of a background step's budgets.
const TURN_PARTS: usize = 8;

#[derive(Debug, Default)]
pub struct BackgroundTurns {
    /// The last step at which background work ran, or had nothing to run.
    served_at: u64,
    /// The current turn, or else the latest.
    turn: Option<Turn>,
    is_active: bool,
}

#[derive(Clone, Copy, Debug)]
struct Turn {
    arrival: Arrival,
    final_len: usize,
    final_step: u64,
    /// The sequence's length and computed tokens when the turn began.
    progress: (usize, usize),
    /// How many turns in a row had gained it nothing by then.
    failures: u32,
}

impl BackgroundTurns {
    /// The background sequence that for now is admitted and stepped like foreground work.
    pub fn current(&self) -> Option<Arrival> {
        self.turn.filter(|_| self.is_active).map(|turn| turn.arrival)
    }

    pub fn is_overdue(&self) -> bool {
        self.turn.is_some_and(|turn| turn.failures >= MAX_FAILED_TURNS)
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
        let (step, last) = (self.plans.count, self.background.turn);
        if let Some(turn) = last.filter(|_| self.background.is_active) {
            let sequence = self.running.get(&turn.arrival).or(self.parked.get(&turn.arrival));
            if sequence.is_none_or(|it| it.data.len() >= turn.final_len) || step >= turn.final_step
            {
                (self.background.served_at, self.background.is_active) = (step, false);
            }
        } else if step - self.background.served_at >= MAX_STARVED_STEPS {
            let running = self.running.values().find(|sequence| sequence.class == Background);
            let waiting = self.waiting.front_that_may_run(Background).map(|it| &self.parked[&it]);
            let turn = running.or(waiting).map(|sequence| {
                let progress = (sequence.data.len(), sequence.data.ahead().start);
                let failed =
                    last.filter(|it| it.arrival == sequence.arrival && it.progress >= progress);
                let failures = failed.map_or(0, |turn| turn.failures + 1);
                let final_step = step + (TURN_STEPS << failures.min(u32::BITS));
                let final_len = sequence.data.len() + TURN_TOKENS;
                Turn { arrival: sequence.arrival, final_len, final_step, progress, failures }
            });
            self.background = BackgroundTurns { served_at: step, turn, is_active: turn.is_some() };
        }
    }

    /// Plans the vision encoder's work before the next plan, which may use what this finishes.
    pub fn plan_vision(&mut self) -> VisionPlan {
        let lookahead = self.config.max_batch_tokens;
        let has_background = self.waiting[Background].running() > 0;
        if !(has_background && self.has_foreground_running()) {
            return self.vision.plan(self.running.values_mut(), lookahead, 1);
        }
        let turn = self.background.current();
        let wants = |it: &&Sequence| !self.sits_out(it) && !it.spans_ahead(lookahead).is_empty();
        let parts = match self.running.values().filter(wants).map(|it| it.class).min() {
            // Half-encoded images of the sequences that sit out are kept, since nobody needs room.
            None => return VisionPlan::default(),
            Some(Foreground) => 1,
            Some(Background) => TURN_PARTS,
        };
        self.running.values_mut().for_each(|sequence| sequence.encoded = 0);
        let steps = |it: &&mut Sequence| it.class == Foreground || turn == Some(it.arrival);
        self.vision.plan(self.running.values_mut().filter(steps), lookahead, parts as u64)
    }
}

impl BackgroundTurns {
    /// Divides a step of background work alone. A foreground request that arrives meanwhile has to
    /// wait for its end, so the step is kept short.
    pub fn divide_alone<'a>(
        &mut self,
        division: &mut Division,
        budget: usize,
        step: u64,
        running: impl Iterator<Item = &'a mut Sequence>,
    ) -> Grants<'a> {
        let grants = division.divide(Background, budget, step, running);
        if !grants.is_empty() {
            self.served_at = step;
        }
        grants
    }

    /// Divides a step among foreground sequences, after a few tokens for the current turn.
    pub fn divide_foreground<'a>(
        &self,
        division: &mut Division,
        budget: usize,
        background_budget: usize,
        step: u64,
        running: impl Iterator<Item = &'a mut Sequence>,
    ) -> Grants<'a> {
        let (foreground, mut background): (Vec<_>, Vec<_>) =
            running.partition(|sequence| sequence.class == Foreground);
        background.retain(|sequence| self.current() == Some(sequence.arrival));
        let turn_budget = background_budget.div_ceil(TURN_PARTS);
        let turn = division.divide(Background, turn_budget, step, background.into_iter()).pop();
        let turn_tokens = turn.as_ref().map_or(0, |&(_, tokens)| tokens);
        let left = budget.saturating_sub(turn_tokens);
        let mut grants = division.divide(Foreground, left, step, foreground.into_iter());
        if let Some(turn) = turn {
            grants.insert(if turn.0.demand() == Demand::Decode { 0 } else { grants.len() }, turn);
        }
        grants
    }
}
