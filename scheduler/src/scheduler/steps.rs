//! Plans a step from the running sequences, and takes in what came of it.

use std::collections::{HashMap, VecDeque};

use super::{Scheduler, drafts};
use crate::budget;
use crate::cache::CacheNamespace;
use crate::{Outcome, Plan, Progress, SchedulerConfig, SeqId, TokenId};

#[derive(Debug, Default)]
pub struct Plans {
    /// How many there have been, which is the number of the next step.
    pub count: u64,
    /// The draft tokens proposed for the next plan.
    pub drafts: HashMap<SeqId, Vec<TokenId>>,
    /// For each uncommitted plan, the namespace of each row. A row can fail after its
    /// sequence has gone, and what that left in the cache must still be found.
    uncommitted: VecDeque<Vec<CacheNamespace>>,
    /// Set while an uncommitted plan has drafts, so that its sequences' next positions are unknown.
    is_verifying: bool,
}

impl Plans {
    /// Whether each sequence has at most one token in flight, and no draft.
    pub fn allow_another(&self) -> bool {
        self.uncommitted.len() < 2 && !self.is_verifying
    }
}

impl Scheduler {
    /// Plans the next step, or returns `None` if nothing can run before another commit, submission,
    /// encoding or load. The previous plan may still be uncommitted, unless it has drafts, but not the
    /// one before it.
    pub fn plan(&mut self) -> Option<Plan> {
        let step = self.plans.count;
        assert!(self.plans.allow_another(), "two plans, or one with drafts, are uncommitted");
        self.grow_running();
        self.admit_waiting();

        let SchedulerConfig { max_batch_tokens, max_background_tokens, .. } = self.config;
        let background_budget = max_background_tokens.min(max_batch_tokens);
        let has_foreground = self.has_foreground_running();
        let budget = if has_foreground { max_batch_tokens } else { background_budget };
        let (division, running) = (&mut self.division, self.running.values_mut());
        let mut grants = if has_foreground {
            self.background.divide_foreground(division, budget, background_budget, step, running)
        } else {
            self.background.divide_alone(division, budget, step, running)
        };
        if self.config.max_overrun_tokens > 0 {
            budget::keep_spans_whole(&mut grants);
        }
        let mut rows = Vec::with_capacity(grants.len());
        grants.retain_mut(|(sequence, tokens)| {
            let Some(row) = sequence.next_row(&mut self.cache, *tokens, step) else {
                return false;
            };
            rows.push(row);
            true
        });
        let sequences = grants.iter_mut().map(|it| &mut *it.0);
        let drafted =
            drafts::lengthen(&mut rows, sequences, &self.plans.drafts, &mut self.cache, budget);
        self.plans.drafts.clear();
        self.plans.is_verifying = drafted > 0;
        self.totals.drafted_tokens += drafted as u64;
        if rows.is_empty() {
            return None;
        }

        let (mut copies, mut namespaces) = (Vec::new(), Vec::with_capacity(rows.len()));
        for ((sequence, _), row) in grants.into_iter().zip(&rows) {
            copies.extend(sequence.copies());
            namespaces.push(sequence.namespace);
            sequence.settle(row, &mut self.cache);
        }
        self.plans.uncommitted.push_back(namespaces);
        self.plans.count += 1;
        Some(Plan { copies, rows })
    }

    /// Takes note that a sequence's row in the oldest uncommitted plan pooled values that are not
    /// finite. The cache is treated as after an [`Outcome::Failed`].
    pub fn fail_pooled_row(&mut self, plan: &Plan, seq: SeqId) {
        let index = plan.rows.iter().position(|row| row.seq == seq).expect("it has a row");
        self.distrust(self.plans.uncommitted[0][index]);
    }

    /// Commits the oldest uncommitted plan. Each row that samples has one outcome, and one more for
    /// each draft token that it [accepts](Outcome::accepts_draft).
    pub fn commit(&mut self, plan: Plan, outcomes: &[Outcome]) -> Vec<Progress> {
        let namespaces = self.plans.uncommitted.pop_front().expect("a plan is uncommitted");
        self.plans.is_verifying &= !self.plans.uncommitted.is_empty();
        let mut rest = outcomes;
        for (row, namespace) in plan.rows.iter().zip(namespaces).filter(|(row, _)| row.samples) {
            if drafts::take_outcomes(row, &mut rest).contains(&Outcome::Failed) {
                self.distrust(namespace);
            }
        }
        assert!(rest.is_empty(), "each outcome belongs to a row");

        let (mut report, mut rest) = (Vec::with_capacity(outcomes.len()), outcomes);
        for row in plan.rows {
            let (seq, reported) = (row.seq, report.len());
            let outcomes = drafts::take_outcomes(&row, &mut rest);
            // The sequence may have ended or been cancelled since this row was planned.
            let Some(arrival) = self.arrivals.get(&seq) else { continue };
            let sequence = self.running.get_mut(arrival).or_else(|| self.parked.get_mut(arrival));
            let sequence = sequence.expect("a live sequence is running or parked");
            sequence.record(&mut self.cache, row, outcomes, &mut report);
            self.totals.accepted_tokens += outcomes.len().saturating_sub(1) as u64;
            for _ in report[reported..].iter().filter(|progress| progress.token.is_some()) {
                let shares = self.cache.part_taken_by(sequence.data.len())
                    * self.config.max_num_seqs() as f64;
                self.waiting[sequence.class]
                    .charge_generated_token(sequence.tenant(), shares.max(1.0));
            }
            if report[reported..].last().is_some_and(|progress| progress.end.is_some()) {
                self.cancel(seq);
            } else if sequence.data.is_too_long_for_variant() {
                let arrival = sequence.arrival;
                self.restart_as_long(arrival);
            } else if outcomes == [Outcome::Discarded] && sequence.data.has_computed_all() {
                // Its newest token has to be computed again for its logits.
                let arrival = sequence.arrival;
                self.preempt(arrival);
            }
        }
        report
    }

    /// Stops all reuse of what a namespace has computed. A NaN shows only in the logits:
    /// it may come from anything that the failed row read, and may have spread to
    /// sequences that shared that.
    fn distrust(&mut self, namespace: CacheNamespace) {
        for sequence in self.running.values_mut().filter(|sequence| sequence.namespace == namespace)
        {
            sequence.stop_publishing(&mut self.cache);
        }
        self.cache.forget(namespace);
    }
}
