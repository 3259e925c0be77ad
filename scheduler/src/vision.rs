//! Shares out the vision encoder's budget, and decides which of its results are kept.
//!
//! There are no reference counts. Each call of `plan` (a round) marks what the running sequences are
//! about to read, and whatever is not marked may be evicted.

use std::collections::{BTreeMap, BTreeSet};

use crate::sequence::Sequence;
use crate::{MediaKey, MediaSpan, TenantId, VisionChunk, VisionPlan};

/// The most images that may be partly encoded at once, since each holds all of its activations.
const MAX_UNFINISHED: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct VisionConfig {
    /// The most floating-point operations in one [`VisionPlan`]. At least 1.
    pub budget: u64,
    /// Embeddings that no sequence is about to read are evicted while the cache has more tokens
    /// than this.
    pub cache_tokens: usize,
}

#[derive(Debug)]
pub struct VisionScheduler {
    config: VisionConfig,
    unfinished: BTreeMap<MediaKey, u64>,
    finished: BTreeMap<MediaKey, Kept>,
    /// The keys of `finished`, ordered by the round in which each was last wanted.
    by_age: BTreeSet<(u64, MediaKey)>,
    kept_tokens: usize,
    /// When each tenant last had some of the budget.
    served: BTreeMap<TenantId, u64>,
    round: u64,
    pub encoded_tokens: u64,
}

#[derive(Debug)]
struct Kept {
    tokens: usize,
    wanted_at: u64,
}

impl Default for VisionConfig {
    fn default() -> Self {
        Self { budget: u64::MAX, cache_tokens: 0 }
    }
}

impl VisionScheduler {
    pub fn new(config: VisionConfig) -> Self {
        let (unfinished, finished, by_age, served) = Default::default();
        Self {
            config,
            unfinished,
            finished,
            by_age,
            kept_tokens: 0,
            served,
            round: 0,
            encoded_tokens: 0,
        }
    }

    /// Plans one round, and tells each sequence how much of its next `lookahead` tokens is encoded.
    /// `running` is oldest first.
    /// The round gets one part in `budget_parts` of the budget.
    pub fn plan<'a>(
        &mut self,
        running: impl Iterator<Item = &'a mut Sequence>,
        lookahead: usize,
        budget_parts: u64,
    ) -> VisionPlan {
        self.round += 1;
        let mut wanting: Vec<_> =
            running.filter(|it| !it.spans_ahead(lookahead).is_empty()).collect();
        let dropped = self.drop_unwanted(&wanting, lookahead);

        // A full cache stops new work only while some sequence can make room by moving on.
        let can_drain = wanting.iter().any(|sequence| {
            self.finished.contains_key(&sequence.media.key(sequence.spans_ahead(lookahead).start))
        });
        let may_begin = !can_drain || self.kept_tokens <= self.config.cache_tokens.max(lookahead);

        wanting.sort_by_key(|sequence| self.served.get(&sequence.tenant()).copied());
        let (mut chunks, mut budget) = (Vec::new(), self.config.budget.div_ceil(budget_parts));
        for sequence in wanting {
            sequence.encoded = 0;
            for span in sequence.spans_ahead(lookahead) {
                let key = sequence.media.key(span);
                let has_room = may_begin && self.unfinished.len() < MAX_UNFINISHED;
                let may_work = budget > 0 && (has_room || self.unfinished.contains_key(&key));
                if may_work && !self.finished.contains_key(&key) {
                    let until = self.advance(key, &sequence.media.spans[span], &mut budget);
                    chunks.push(VisionChunk { key, source: (sequence.id, span), until });
                }
                if !self.finished.contains_key(&key) {
                    break;
                }
                sequence.encoded = sequence.media.spans[span].tokens.end;
            }
        }
        VisionPlan { dropped, chunks }
    }

    fn drop_unwanted(&mut self, wanting: &[&mut Sequence], lookahead: usize) -> Vec<MediaKey> {
        let keys =
            wanting.iter().flat_map(|it| it.spans_ahead(lookahead).map(|span| it.media.key(span)));
        let wanted: BTreeSet<_> = keys.collect();
        for key in &wanted {
            if let Some(kept) = self.finished.get_mut(key) {
                self.by_age.remove(&(std::mem::replace(&mut kept.wanted_at, self.round), *key));
                self.by_age.insert((self.round, *key));
            }
        }
        self.served.retain(|tenant, _| wanting.iter().any(|it| it.tenant() == *tenant));

        // Only each sequence's next image gets work. A later one, which another sequence began and
        // abandoned, would count toward `MAX_UNFINISHED` and could block the next.
        let next = wanting.iter().filter_map(|it| {
            let mut keys = it.spans_ahead(lookahead).map(|span| it.media.key(span));
            keys.find(|key| !self.finished.contains_key(key))
        });
        let next: BTreeSet<_> = next.collect();
        let abandoned = self.unfinished.extract_if(.., |key, _| !next.contains(key));
        let mut dropped: Vec<_> = abandoned.map(|(key, _)| key).collect();
        while self.kept_tokens > self.config.cache_tokens
            && let Some(&(wanted_at, key)) = self.by_age.first()
            && wanted_at < self.round
        {
            self.by_age.pop_first();
            self.kept_tokens -= self.finished.remove(&key).expect("it is listed").tokens;
            dropped.push(key);
        }
        dropped
    }

    /// Spends budget on a span, and returns how much of its work is then done.
    fn advance(&mut self, key: MediaKey, span: &MediaSpan, budget: &mut u64) -> u64 {
        let done = self.unfinished.remove(&key).unwrap_or(0);
        let until = span.work.min(done.saturating_add(*budget));
        *budget -= until - done;
        self.served.insert(key.tenant, self.round);
        if until < span.work {
            self.unfinished.insert(key, until);
        } else {
            let tokens = span.tokens.len();
            self.finished.insert(key, Kept { tokens, wanted_at: self.round });
            self.by_age.insert((self.round, key));
            self.kept_tokens += tokens;
            self.encoded_tokens += tokens as u64;
        }
        until
    }
}
