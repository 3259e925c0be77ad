//! Speculative decoding: proposes the next tokens of running sequences, so that one step can verify
//! several. A draft changes only the speed, because `verify.rs` accepts a draft token only where it
//! equals the token that is sampled there.

mod draft_model;
mod ngram;
mod policy;
#[cfg(test)]
mod tests;
mod verify;

use std::collections::HashMap;

use anyhow::Result;
pub use draft_model::{DraftModel, DraftModelConfig};
use ngram::NgramProposer;
use policy::{AcceptanceRate, SpeculationPolicy};
use slabserve_core::{SeqId, TokenId};
use slabserve_scheduler::Decoding;
pub use verify::{Verified, verify};

use crate::EngineConfig;
use crate::requests::Requests;

/// Beside a draft model, an n-gram draft is used only if it is at least this long.
const LONG_NGRAM_DRAFT: usize = 6;

pub struct Proposer {
    policy: SpeculationPolicy,
    uses_ngrams: bool,
    pub(crate) model: Option<DraftModel>,
    vocab_size: usize,
    sequences: HashMap<SeqId, SequenceDrafts>,
}

/// What the proposer has learnt of one sequence.
#[derive(Default)]
struct SequenceDrafts {
    ngrams: NgramProposer,
    ngram_acceptance: AcceptanceRate,
    model_acceptance: AcceptanceRate,
}

/// A draft that is worth making.
struct DraftCandidate {
    seq: SeqId,
    /// The n-gram draft. If it is empty, the draft model is to make one.
    tokens: Vec<TokenId>,
    /// For each token, the chance that it and all before it are accepted.
    chances: Vec<f32>,
}

#[derive(Default)]
struct DraftCandidates {
    candidates: Vec<DraftCandidate>,
    decode_rows: usize,
}

impl Proposer {
    pub fn new(config: &EngineConfig, model: Option<DraftModel>, vocab_size: usize) -> Self {
        let (policy, uses_ngrams) = (SpeculationPolicy::new(config), config.speculation.ngram);
        Self { policy, uses_ngrams, model, vocab_size, sequences: HashMap::new() }
    }

    /// Whether the next step should have drafts. This may be asked while a step is in flight.
    pub fn should_propose(&mut self, requests: &Requests) -> bool {
        let DraftCandidates { candidates, decode_rows } = self.draft_candidates(requests);
        let gain = candidates.iter().flat_map(|candidate| &candidate.chances).sum();
        self.policy.is_worthwhile(gain, decode_rows)
    }

    /// Offers the scheduler drafts for its next plan. No step may be in flight.
    pub fn propose(&mut self, requests: &mut Requests) -> Result<()> {
        let mut for_model = Vec::new();
        for DraftCandidate { seq, mut tokens, chances } in
            self.draft_candidates(requests).candidates
        {
            tokens.truncate(chances.len());
            if tokens.is_empty() {
                for_model.push((seq, chances.len()));
            } else {
                requests.scheduler.propose(seq, tokens);
            }
        }
        let Some(model) = &mut self.model else { return Ok(()) };
        for (seq, draft) in model.draft(&for_model, &mut requests.states, self.vocab_size)? {
            let sequence = self.sequences.get_mut(&seq).expect("the sequence was a candidate");
            sequence.model_acceptance.expect(draft.clone());
            requests.scheduler.propose(seq, draft);
        }
        Ok(())
    }

    /// Chooses a draft length for each decoding sequence, within the step's spare token budget.
    fn draft_candidates(&mut self, requests: &Requests) -> DraftCandidates {
        if !self.uses_ngrams && self.model.is_none() {
            return DraftCandidates::default();
        }
        let Requests { scheduler, states, .. } = requests;
        self.sequences.retain(|seq, _| states.contains_key(seq));
        if let Some(model) = &mut self.model {
            model.scheduler.retain(|seq| states.contains_key(&seq));
        }
        let forecast = scheduler.forecast();
        let (decode_rows, budget) = (forecast.decoding.len(), self.policy.budget(forecast.tokens));
        if budget == 0 {
            return DraftCandidates { candidates: Vec::new(), decode_rows };
        }
        let candidate =
            |it: &Decoding| self.candidate(it, states[&it.seq].sampling().history(), decode_rows);
        let mut candidates: Vec<_> = forecast.decoding.iter().map(candidate).collect();
        policy::keep_likeliest(budget, candidates.iter_mut().map(|it| &mut it.chances));
        candidates.retain(|candidate| !candidate.chances.is_empty());
        DraftCandidates { candidates, decode_rows }
    }

    fn candidate(&mut self, row: &Decoding, history: &[TokenId], rows: usize) -> DraftCandidate {
        let &Decoding { seq, tokens_left, has_media } = row;
        let (policy, sequence) = (&self.policy, self.sequences.entry(seq).or_default());
        // The step samples one more token after the draft.
        let most = policy.max_draft_tokens.min(tokens_left - 1);
        sequence.ngram_acceptance.update(history);
        sequence.model_acceptance.update(history);

        let mut tokens =
            if self.uses_ngrams { sequence.ngrams.propose(history, most) } else { Vec::new() };
        tokens.truncate(tokens.iter().take_while(|&&id| (id as usize) < self.vocab_size).count());
        // An unused n-gram draft is rated too, which shows at no cost when to use them again.
        sequence.ngram_acceptance.expect(tokens.clone());
        let chances = policy.chances(&sequence.ngram_acceptance, rows, 0.0, tokens.len());

        let wants_model = !has_media && chances.len() < most.min(LONG_NGRAM_DRAFT);
        let model = self.model.as_ref().filter(|model| {
            wants_model
                && model.scheduler.can_hold(history.len() + most - 1)
                && policy.affords(model.catch_up_cost(seq, history), rows, tokens_left)
        });
        match model.map(|it| policy.chances(&sequence.model_acceptance, rows, it.cost(), most)) {
            Some(chances) if !chances.is_empty() => {
                DraftCandidate { seq, tokens: Vec::new(), chances }
            }
            _ => DraftCandidate { seq, tokens, chances },
        }
    }
}

fn common_length<'a>(
    one: impl IntoIterator<Item = &'a TokenId>,
    other: impl IntoIterator<Item = &'a TokenId>,
) -> usize {
    one.into_iter().zip(other).take_while(|(one, other)| one == other).count()
}
