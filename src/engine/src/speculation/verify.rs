//! Takes in a step's sampled tokens, and samples on along each draft for as long as it is right.
//!
//! Each token is sampled exactly as it would be without a draft, and a draft token is accepted if
//! it equals that token. Most rows need one further round of sampling. With a grammar or mirostat,
//! each token has to wait for the one before it.

use std::collections::{HashMap, VecDeque};

use anyhow::Result;
use slabserve_core::{Outcome, Plan, Row, SampledToken, SamplingInput, SeqId};

use crate::pipeline::StepLogits;
use crate::request_state::RequestState;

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
) -> Result<Verified> {
    let (mut verifiers, mut first_logits) = (Vec::with_capacity(sampled.len()), sampled.len());
    for (row, sampled) in plan.sampling_rows().zip(sampled) {
        let mut verifier =
            DraftVerifier { row, first_logits, outcomes: Vec::new(), tokens: VecDeque::new() };
        verifier.push(sampled, states);
        first_logits += row.input.draft().len();
        verifiers.push(verifier);
    }

    while verifiers.iter().any(DraftVerifier::goes_on) {
        let (mut owners, mut inputs) = (Vec::new(), Vec::new());
        for (index, verifier) in verifiers.iter().enumerate().filter(|(_, it)| it.goes_on()) {
            inputs.extend(verifier.next_inputs(states));
            owners.resize(inputs.len(), index);
        }
        for (owner, sampled) in owners.into_iter().zip(logits.sample_rows(inputs)?) {
            if verifiers[owner].goes_on() {
                verifiers[owner].push(sampled, states);
            }
        }
    }

    let outcomes = verifiers.iter().flat_map(|verifier| &verifier.outcomes).copied().collect();
    let tokens = verifiers.into_iter().map(|it| (it.row.seq, it.tokens)).collect();
    Ok(Verified { outcomes, tokens })
}

impl DraftVerifier<'_> {
    fn push(&mut self, sampled: Option<SampledToken>, states: &mut HashMap<SeqId, RequestState>) {
        let outcome = match (sampled, states.get_mut(&self.row.seq)) {
            (Some(sampled), Some(state)) => {
                let outcome = state.accept(&sampled);
                self.tokens.extend((!state.has_failed()).then_some(sampled));
                outcome
            }
            (Some(sampled), None) => Outcome::Token(sampled.token),
            (None, _) => Outcome::Failed,
        };
        self.outcomes.push(outcome);
    }

    /// Whether the newest token equals the draft's, so that the next position's logits are valid.
    fn goes_on(&self) -> bool {
        let last = self.outcomes.len() - 1;
        self.row.accepts(last, self.outcomes[last])
    }

    /// The next sampling input and the later ones that are known ahead, each with its row of logits.
    fn next_inputs(
        &self,
        states: &mut HashMap<SeqId, RequestState>,
    ) -> Vec<(usize, SamplingInput)> {
        let state = states.get_mut(&self.row.seq).expect("a draft is verified in its own step");
        let (sampling, accepted) = (&mut state.sampling, self.outcomes.len());
        let rest =
            if sampling.can_look_ahead() { &self.row.input.draft()[accepted..] } else { &[] };
        let inputs = (0..=rest.len()).map(|count| sampling.input_after(&rest[..count]));
        (self.first_logits + accepted - 1..).zip(inputs).collect()
    }
}
