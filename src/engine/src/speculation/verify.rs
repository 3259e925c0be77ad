//! Takes in a step's sampled tokens, and samples on along each draft for as long as it is right.
//!
//! Each token is sampled exactly as it would be without a draft, and a draft token is accepted if
//! it equals that token. Most rows need one further round of sampling. With mirostat or an expensive input,
//! each token has to wait for the one before it.

use std::collections::{HashMap, HashSet, VecDeque};

use anyhow::Result;
use slabserve_core::{Plan, Row, SampledToken, SamplingInput, SeqId};
use slabserve_scheduler::Outcome;

use crate::pipeline::StepLogits;
use crate::request_state::RequestState;
use crate::workers::SamplingWorkers;

pub struct Verified {
    /// For the scheduler, in the order of the rows.
    pub outcomes: Vec<Outcome>,
    /// What each request is to send, in order.
    pub tokens: HashMap<SeqId, VecDeque<SampledToken>>,
}

/// A row without a draft is verified as a draft of no tokens.
struct DraftVerifier<'a> {
    row: &'a Row,
    /// The row of logits that follows the draft's first token.
    first_logits: usize,
    outcomes: Vec<Outcome>,
    tokens: VecDeque<SampledToken>,
}

pub fn verify(
    plan: &Plan,
    sampled: Vec<Option<SampledToken>>,
    logits: &mut StepLogits,
    states: &mut HashMap<SeqId, RequestState>,
    workers: &mut SamplingWorkers,
) -> Result<Verified> {
    let (mut verifiers, mut first_logits) = (Vec::with_capacity(sampled.len()), sampled.len());
    for (row, sampled) in plan.sampling_rows().zip(sampled) {
        let mut verifier =
            DraftVerifier { row, first_logits, outcomes: Vec::new(), tokens: VecDeque::new() };
        verifier.push(sampled, states, workers);
        first_logits += row.input.draft().len();
        verifiers.push(verifier);
    }

    let all = 0..verifiers.len();
    collect_prepared(&mut verifiers, all, states, workers);

    while verifiers.iter().any(DraftVerifier::goes_on) {
        let (mut owners, mut inputs) = (Vec::new(), Vec::new());
        for (index, verifier) in verifiers.iter().enumerate().filter(|(_, it)| it.goes_on()) {
            inputs.extend(verifier.next_inputs(states));
            owners.resize(inputs.len(), index);
        }
        for (owner, sampled) in owners.iter().copied().zip(logits.sample_rows(inputs)?) {
            if verifiers[owner].goes_on() {
                verifiers[owner].push(sampled, states, workers);
            }
        }
        collect_prepared(&mut verifiers, owners, states, workers);
    }

    let outcomes = verifiers.iter().flat_map(|verifier| &verifier.outcomes).copied().collect();
    let tokens = verifiers.into_iter().map(|it| (it.row.seq, it.tokens)).collect();
    Ok(Verified { outcomes, tokens })
}

/// Waits for the workers that took the newest tokens of the verifiers at `indices`. A verifier whose
/// worker is late stays paused, which ends its draft.
fn collect_prepared(
    verifiers: &mut [DraftVerifier],
    indices: impl IntoIterator<Item = usize>,
    states: &mut HashMap<SeqId, RequestState>,
    workers: &mut SamplingWorkers,
) {
    let is_paused =
        |&index: &usize| matches!(verifiers[index].outcomes.last(), Some(Outcome::Paused(_)));
    let paused = Vec::from_iter(indices.into_iter().filter(is_paused));
    workers.wait_for(&HashSet::from_iter(paused.iter().map(|&index| verifiers[index].row.seq)));
    for index in paused {
        let DraftVerifier { row, outcomes, tokens, .. } = &mut verifiers[index];
        let Some(prepared) = workers.take(row.seq) else { continue };
        let state = states.get_mut(&row.seq).expect("a live request");
        let (outcome, token) = state.resume(prepared).expect("the worker had a token");
        *outcomes.last_mut().expect("it was paused") = outcome;
        tokens.extend(token);
    }
}

impl DraftVerifier<'_> {
    fn push(
        &mut self,
        sampled: Option<SampledToken>,
        states: &mut HashMap<SeqId, RequestState>,
        workers: &mut SamplingWorkers,
    ) {
        let (outcome, token) = match states.get_mut(&self.row.seq) {
            Some(state) => state.accept(sampled, workers),
            None => (sampled.map_or(Outcome::Failed, |it| Outcome::Token(it.token)), None),
        };
        self.outcomes.push(outcome);
        self.tokens.extend(token);
    }

    /// Whether the newest token equals the draft's, so that the next position's logits are valid.
    fn goes_on(&self) -> bool {
        let last = self.outcomes.len() - 1;
        self.outcomes[last].accepts_draft(self.row, last)
    }

    /// The next sampling input and the later ones that are known ahead, each with its row of logits.
    fn next_inputs(
        &self,
        states: &mut HashMap<SeqId, RequestState>,
    ) -> Vec<(usize, SamplingInput)> {
        let state = states.get_mut(&self.row.seq).expect("a draft is verified in its own step");
        let (sampling, accepted) = (state.sampling_mut(), self.outcomes.len());
        let rest =
            if sampling.can_look_ahead() { &self.row.input.draft()[accepted..] } else { &[] };
        let inputs = (0..=rest.len()).map(|count| sampling.input_after(&rest[..count]));
        (self.first_logits + accepted - 1..).zip(inputs).collect()
    }
}
