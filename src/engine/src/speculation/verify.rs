//! Reads a step's draws, and goes on drawing along each draft for as long as it proves right.
//!
//! Each draw is the very one that the sequence would make there without a draft. Most rows need one
//! further round; with a grammar or mirostat, each draw has to wait for the last.

use std::collections::{HashMap, VecDeque};

use anyhow::Result;
use slabserve_kernels::{Draw, Drawn};
use slabserve_scheduler::{Outcome, Plan, Row, SeqId};

use super::runner::{InFlight, Runner, sampling_rows};
use super::sequence::Sequence;

pub struct Verdict {
    pub plan: Plan,
    pub outcomes: Vec<Outcome>,
    /// What each sequence is to send, in order.
    pub draws: HashMap<SeqId, VecDeque<Drawn>>,
}

/// One row's way along its draft.
struct Walk<'a> {
    row: &'a Row,
    /// The row of logits that follows the draft's first token.
    first_logits: usize,
    outcomes: Vec<Outcome>,
    draws: VecDeque<Drawn>,
}

impl Verdict {
    pub fn of(
        step: InFlight,
        runner: &Runner,
        sequences: &mut HashMap<SeqId, Sequence>,
    ) -> Result<Self> {
        let logits = step.logits_with_drafts();
        let (plan, results) = runner.read(step)?;
        let (mut walks, mut first_logits) = (Vec::with_capacity(results.len()), results.len());
        for (row, drawn) in sampling_rows(&plan).zip(results) {
            let mut walk = Walk { row, first_logits, outcomes: Vec::new(), draws: VecDeque::new() };
            walk.take(drawn, sequences);
            first_logits += row.input.draft().len();
            walks.push(walk);
        }

        while let Some(logits) = logits.as_ref().filter(|_| walks.iter().any(Walk::goes_on)) {
            let (mut owners, mut draws) = (Vec::new(), Vec::new());
            for (index, walk) in walks.iter().enumerate().filter(|(_, walk)| walk.goes_on()) {
                draws.extend(walk.next_draws(sequences));
                owners.resize(draws.len(), index);
            }
            for (owner, drawn) in owners.into_iter().zip(runner.draw_from(logits, draws)?) {
                if walks[owner].goes_on() {
                    walks[owner].take(drawn, sequences);
                }
            }
        }

        let outcomes = walks.iter().flat_map(|walk| &walk.outcomes).copied().collect();
        let draws = walks.into_iter().map(|walk| (walk.row.seq, walk.draws)).collect();
        Ok(Self { plan, outcomes, draws })
    }
}

impl Walk<'_> {
    fn take(&mut self, drawn: Option<Drawn>, sequences: &mut HashMap<SeqId, Sequence>) {
        let outcome = match (drawn, sequences.get_mut(&self.row.seq)) {
            (Some(drawn), Some(sequence)) => {
                let outcome = sequence.accept(&drawn);
                self.draws.extend((!sequence.has_failed()).then_some(drawn));
                outcome
            }
            (Some(drawn), None) => Outcome::Token(drawn.token),
            (None, _) => Outcome::Failed,
        };
        self.outcomes.push(outcome);
    }

    fn goes_on(&self) -> bool {
        let last = self.outcomes.len() - 1;
        self.row.accepts(last, self.outcomes[last])
    }

    /// Its next draw and those that can be foreseen, each with its row of logits.
    fn next_draws(&self, sequences: &mut HashMap<SeqId, Sequence>) -> Vec<(usize, Draw)> {
        let sequence = sequences.get_mut(&self.row.seq).expect("a draft is read in its own step");
        let accepted = self.outcomes.len();
        let rest = if sequence.foresees() { &self.row.input.draft()[accepted..] } else { &[] };
        let draws = (0..=rest.len()).map(|count| sequence.draw_after(&rest[..count]));
        (self.first_logits + accepted - 1..).zip(draws).collect()
    }
}
