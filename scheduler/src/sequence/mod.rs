//! One sequence's tokens and memory, and what it wants of the next step.

mod data;
mod rows;

use std::ops::Range;

use data::SequenceData;
use rows::Spare;

use crate::cache::{
    Allocation, CacheManager, CacheNamespace, Hit, Missing, ReleasedBlocks, Segment,
};
use crate::queue::PromptCharge;
use crate::snapshots::Snapshots;
use crate::{
    CacheUnit, LoadId, Media, MediaSpan, PoolingParams, SeqId, ServiceClass, Share, Submission,
    TenantId, TierKey, TokenId, Variant,
};

#[derive(Debug)]
pub struct Sequence {
    pub id: SeqId,
    pub arrival: Arrival,
    pub namespace: CacheNamespace,
    pub data: SequenceData,
    pub class: ServiceClass,
    pub queueing: Queueing,
    pub is_paused: bool,
    /// The step of the latest row or admission. When not all fit in a step, the earliest go first.
    pub last_turn: u64,
    pub snapshots: Snapshots,
    pub media: Media,
    /// The media spans ahead that end by this position are encoded.
    pub encoded: usize,
    /// Set while what comes before the planned position is still on its way from the tiers.
    pub load: Option<LoadId>,
    pooling: Option<PoolingParams>,
    allocation: Allocation,
    spare: Spare,
}

/// What decides when and how a sequence is admitted.
#[derive(Debug, Default)]
pub struct Queueing {
    pub share: Share,
    pub priority: i32,
    pub prompt_charge: PromptCharge,
    /// The blocks that its last failed admission needed, by pool. Until that many are available,
    /// the prompt is not looked up again.
    pub last_needs: Vec<usize>,
    /// Set once a load has failed.
    pub skips_tiers: bool,
    computes_whole_prompt: bool,
}

/// A sequence's number in the order of submission. Lower is older.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Arrival(pub u64);

/// What a running sequence wants from the next step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    /// The newest token of the reply is the only one left to compute.
    Decode,
    /// `left` tokens remain of the prompt, or of what a preemption lost. One row may take `chunk`.
    Prefill { left: usize, chunk: usize },
    /// The sequence's last row is already planned, it is paused, or it waits for the vision encoder
    /// or a load.
    Nothing,
}

impl Sequence {
    pub fn new(
        submission: Submission,
        arrival: Arrival,
        max_sequence_tokens: usize,
        short_context: Option<usize>,
        snapshots: Snapshots,
    ) -> Self {
        let Submission {
            seq,
            tenant,
            share,
            class,
            priority,
            scope,
            mut prompt,
            max_tokens,
            pooling,
            computes_whole_prompt,
            media,
            adapter,
            ..
        } = submission;
        media.iter().for_each(|span| span.stamp(&mut prompt));
        let final_len = prompt.len().saturating_add(max_tokens).min(max_sequence_tokens);
        let is_long = short_context.is_some_and(|short| prompt.len() > short);
        let first_long_len = short_context.filter(|_| !is_long).map(|short| short + 1);
        let variant = Variant { adapter, is_long };
        Self {
            id: seq,
            namespace: CacheNamespace { tenant, scope, variant, first_token: prompt[0] },
            arrival,
            data: SequenceData::new(prompt, final_len, first_long_len),
            class,
            queueing: Queueing { share, priority, computes_whole_prompt, ..Queueing::default() },
            is_paused: false,
            last_turn: 0,
            snapshots,
            media: Media { spans: media.into(), tenant, scope },
            encoded: 0,
            load: None,
            pooling,
            allocation: Allocation::default(),
            spare: Spare::default(),
        }
    }

    pub fn tenant(&self) -> TenantId {
        self.namespace.tenant
    }

    /// The tokens that may come from the cache. The newest never does, as its logits are needed.
    pub fn skippable(&self) -> &[TokenId] {
        let needs_all =
            self.queueing.computes_whole_prompt && self.data.len() == self.data.prompt_len;
        if needs_all { &[] } else { &self.data.tokens[..self.data.len() - 1] }
    }

    /// Whether the sequence is running, and has yet to publish its tokens up to `position`.
    pub fn will_publish(&self, position: usize) -> bool {
        // Nobody waits for a load that brings more than they need.
        let is_ahead =
            self.data.planned < position || self.load.is_some() && self.data.planned == position;
        is_ahead && self.is_publishing()
    }

    pub fn is_publishing(&self) -> bool {
        self.allocation.is_publishing()
    }

    pub fn demand(&self) -> Demand {
        if self.is_paused || self.load.is_some() || self.data.is_planned() {
            Demand::Nothing
        } else if self.data.is_decoding() {
            Demand::Decode
        } else {
            let end = self.snapshots.next_cut(self.data.planned).unwrap_or(self.data.tokens.len());
            let spans = &self.media.spans;
            let awaited =
                spans[MediaSpan::within(spans, self.data.planned.max(self.encoded)..end)].first();
            match awaited.map_or(end, |span| span.tokens.start).saturating_sub(self.data.planned) {
                0 => Demand::Nothing,
                chunk => {
                    Demand::Prefill { left: self.data.tokens.len() - self.data.planned, chunk }
                }
            }
        }
    }

    /// The indices of the media spans that the next `tokens` reach into.
    pub fn spans_ahead(&self, tokens: usize) -> Range<usize> {
        MediaSpan::within(
            &self.media.spans,
            self.data.planned..self.data.planned.saturating_add(tokens),
        )
    }

    /// The bidirectional span in which a row of the next `tokens` would end, counted from the
    /// row's start.
    pub fn span_cut_by(&self, tokens: usize) -> Option<Range<usize>> {
        let last = self.media.spans[self.spans_ahead(tokens)].last()?;
        let span = last.tokens.start.saturating_sub(self.data.planned)
            ..last.tokens.end - self.data.planned;
        (last.is_bidirectional && tokens < span.end).then_some(span)
    }

    pub fn start_running(
        &mut self,
        cache: &mut CacheManager,
        hit: &Hit,
        segment: Segment,
        step: u64,
    ) {
        self.allocation =
            Allocation::new(cache, self.namespace, hit, segment, self.data.ahead().end);
        (self.data.planned, self.encoded) = (hit.tokens, 0);
        (self.last_turn, self.data.admitted_len) = (step, self.data.len());
        self.queueing.last_needs.clear();
    }

    /// Makes a sequence that has just started wait for these entries, and returns where they go.
    pub fn begin_load(
        &mut self,
        cache: &mut CacheManager,
        id: LoadId,
        missing: &Missing,
    ) -> Vec<(TierKey, CacheUnit)> {
        self.load = Some(id);
        self.allocation.units_to_load(cache, missing)
    }

    /// Releases the memory and leaves what was computed in the cache. The sequence keeps its
    /// tokens, even one in flight.
    pub fn stop_running(&mut self, cache: &mut CacheManager) {
        if self.load.take().is_none() {
            self.publish(cache, Some(Segment::Probationary));
        }
        std::mem::take(&mut self.allocation).release(cache);
        self.data.planned = 0;
    }

    /// Switches to the long-context variant. The sequence must hold no memory.
    pub fn become_long(&mut self) {
        (self.namespace.variant.is_long, self.data.max_len) = (true, self.data.final_len);
    }

    /// Whether the sequence has ever been running.
    pub fn has_started(&self) -> bool {
        self.queueing.prompt_charge.cached_tokens.is_some()
    }

    /// Counts the blocks that would come free if the sequence stopped running.
    pub fn count_released(&self, cache: &CacheManager, released: &mut ReleasedBlocks) {
        self.allocation.count_released(cache, released);
    }

    pub fn stop_publishing(&mut self, cache: &mut CacheManager) {
        self.allocation.stop_publishing(cache);
    }

    pub fn is_outgrown(&self, cache: &CacheManager) -> bool {
        self.allocation.is_outgrown(cache, &self.data.ahead())
    }

    /// Takes missing blocks, and returns whether the sequence now has all that it needs.
    pub fn try_grow(&mut self, cache: &mut CacheManager) -> bool {
        self.allocation.grow(cache, &self.data.ahead());
        !self.is_outgrown(cache)
    }
}
