//! Divides one step's token budget among the running sequences.

use std::collections::BTreeMap;

use crate::sequence::{Demand, Sequence};
use crate::whole_rows::WholeRows;
use crate::{ServiceClass, TenantId};

/// Decode rows leave `1 / PARTS` of the budget to prefill, and a long prompt leaves as much of its
/// share to short ones.
const PARTS: usize = 4;

/// The sequences that get a row, each with its number of tokens.
pub type Grants<'a> = Vec<(&'a mut Sequence, usize)>;

/// How a model's steps are divided.
#[derive(Debug)]
pub enum Division {
    Chunks,
    /// For an encoder. Each class has its own counters.
    WholeRows([WholeRows; 2]),
}

impl Division {
    /// How many tokens each sequence computes, in the order of the rows. `running` is oldest first,
    /// and all of one class.
    pub fn divide<'a>(
        &mut self,
        class: ServiceClass,
        budget: usize,
        step: u64,
        running: impl Iterator<Item = &'a mut Sequence>,
    ) -> Grants<'a> {
        match self {
            Self::Chunks => divide_in_chunks(budget, step, running),
            Self::WholeRows(classes) => classes[class as usize].divide(budget, running),
        }
    }
}

fn divide_in_chunks<'a>(
    budget: usize,
    step: u64,
    running: impl Iterator<Item = &'a mut Sequence>,
) -> Grants<'a> {
    let count = running.size_hint().0;
    let mut decoding = Vec::with_capacity(count);
    let mut prefilling = BTreeMap::<TenantId, Vec<Claim>>::new();
    for sequence in running {
        let claim = |sequence, left, wanted| Claim { sequence, left, wanted, granted: 0 };
        match sequence.demand() {
            Demand::Decode => decoding.push(claim(sequence, 1, 1)),
            Demand::Prefill { left, chunk } => {
                prefilling.entry(sequence.tenant()).or_default().push(claim(sequence, left, chunk));
            }
            Demand::Nothing => {}
        }
    }
    let mut tenants: Vec<_> = prefilling.into_values().collect();

    // The rounding varies with the step, so that even a budget of one token is shared.
    let part = budget.saturating_add(step as usize % PARTS) / PARTS;
    let kept_for_prefill = part.min(tenants.iter().flatten().map(|claim| claim.wanted).sum());
    decoding.sort_by_key(|claim| claim.sequence.last_turn);
    let decoded = grant_in_order(&mut decoding, budget - kept_for_prefill);
    share_among_tenants(&mut tenants, budget - decoded);

    let claims = decoding.into_iter().chain(tenants.into_iter().flatten());
    let granted = claims.filter(|claim| claim.granted > 0);
    let mut grants = Vec::with_capacity(count);
    grants.extend(granted.map(|claim| (claim.sequence, claim.granted)));
    grants
}

/// Keeps each row from ending inside a bidirectional span. The sequence that has waited longest
/// passes the budget to finish its span, so that any budget makes progress. The others stop before
/// theirs.
pub fn keep_spans_whole(grants: &mut Grants) {
    let cutting =
        grants.iter().filter(|(sequence, tokens)| sequence.span_cut_by(*tokens).is_some());
    let finisher = cutting.min_by_key(|(sequence, _)| sequence.last_turn).map(|(it, _)| it.id);
    grants.retain_mut(|(sequence, tokens)| {
        if let Some(span) = sequence.span_cut_by(*tokens) {
            *tokens = if finisher == Some(sequence.id) { span.end } else { span.start };
        }
        *tokens > 0
    });
}

struct Claim<'a> {
    sequence: &'a mut Sequence,
    /// The tokens left to compute before the sequence samples.
    left: usize,
    /// The tokens that the sequence can use in this step.
    wanted: usize,
    granted: usize,
}

/// Shares the budget by weight, then gives what one tenant left unused to the others.
fn share_among_tenants(tenants: &mut [Vec<Claim>], mut budget: usize) {
    // With fewer tokens than tenants, the tenants take turns.
    tenants.sort_by_key(|prompts| prompts[0].sequence.last_turn);
    let weight = |prompts: &Vec<Claim>| prompts[0].sequence.queueing.share.weight;
    let mut weight_left: f64 = tenants.iter().map(weight).sum();
    for prompts in tenants.iter_mut() {
        let share = (budget as f64 * weight(prompts) / weight_left).ceil() as usize;
        weight_left -= weight(prompts);
        budget -= share_within_tenant(prompts, share.min(budget));
    }
    grant_in_order(tenants.iter_mut().flatten(), budget);
}

/// Serves a tenant's prompts in order of arrival, which starts replies soonest. The exception is a
/// prompt so short that one part of the share finishes it before its turn would come. Returns the
/// tokens granted.
fn share_within_tenant(prompts: &mut [Claim], share: usize) -> usize {
    let oldest_left = prompts[0].left;
    let mut overtaking = 0;
    // The oldest prompt gives up nothing if it can finish now, and never its only token.
    if 1 < share && share < oldest_left {
        let mut short: Vec<_> =
            prompts.iter_mut().filter(|claim| claim.left <= oldest_left / PARTS).collect();
        short.sort_by_key(|claim| claim.left);
        overtaking = grant_in_order(short, share.div_ceil(PARTS));
    }
    overtaking + grant_in_order(prompts, share - overtaking)
}

/// Meets each claim in full while the budget lasts. Returns the tokens granted.
fn grant_in_order<'a, 'b: 'a>(
    claims: impl IntoIterator<Item = &'a mut Claim<'b>>,
    budget: usize,
) -> usize {
    let mut left = budget;
    for claim in claims {
        let more = left.min(claim.wanted - claim.granted);
        claim.granted += more;
        left -= more;
    }
    budget - left
}
