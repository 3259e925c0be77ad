//! One sequence's tokens and memory, and how far the plans have got through them.

mod rows;

use std::ops::Range;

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
    pub namespace: CacheNamespace,
    pub arrival: Arrival,
    pub share: Share,
    pub class: ServiceClass,
    pub priority: i32,
    pub is_paused: bool,
    /// The step of the latest row or admission. When not all fit in a step, the earliest go first.
    pub last_turn: u64,
    pub prompt_charge: PromptCharge,
    pub snapshots: Snapshots,
    /// The blocks that its last failed admission needed, by pool. Until that many are available,
    /// the prompt is not looked up again.
    pub last_needs: Vec<usize>,
    pub media: Media,
    /// The media spans ahead that end by this position are encoded.
    pub encoded: usize,
    /// Set while what comes before `planned` is still on its way from the tiers.
    pub load: Option<LoadId>,
    /// Set once a load has failed.
    pub skips_tiers: bool,
    /// The prompt, then the committed part of the reply.
    tokens: Vec<TokenId>,
    prompt_len: usize,
    pooling: Option<PoolingParams>,
    computes_whole_prompt: bool,
    /// The length at which the sequence ends.
    final_len: usize,
    /// No plan goes past this: the final length, or the first that is too long for its variant.
    max_len: usize,
    /// Tokens that uncommitted plans are sampling. They follow `tokens`, with values yet unknown.
    in_flight_tokens: usize,
    /// The number of positions that are computed once every plan so far has run.
    planned: usize,
    /// The length at the latest admission.
    admitted_len: usize,
    /// Below this length no row is planned while a token is in flight, because the sequence was
    /// lately paused and such a row might have to be discarded.
    no_overlap_until: usize,
    allocation: Allocation,
    spare: Spare,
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
            share,
            class,
            priority,
            is_paused: false,
            last_turn: 0,
            prompt_charge: PromptCharge::default(),
            snapshots,
            last_needs: Vec::new(),
            media: Media { spans: media.into(), tenant, scope },
            encoded: 0,
            load: None,
            skips_tiers: false,
            prompt_len: prompt.len(),
            pooling,
            computes_whole_prompt,
            final_len,
            max_len: final_len.min(first_long_len.unwrap_or(final_len)),
            tokens: prompt,
            in_flight_tokens: 0,
            planned: 0,
            admitted_len: 0,
            no_overlap_until: 0,
            allocation: Allocation::default(),
            spare: Spare::default(),
        }
    }

    pub fn tenant(&self) -> TenantId {
        self.namespace.tenant
    }

    pub fn prompt(&self) -> &[TokenId] {
        &self.tokens[..self.prompt_len]
    }

    /// The tokens that may come from the cache. The newest never does, as its logits are needed.
    pub fn skippable(&self) -> &[TokenId] {
        let needs_all = self.computes_whole_prompt && self.len() == self.prompt_len;
        if needs_all { &[] } else { &self.tokens[..self.len() - 1] }
    }

    /// The positions that are yet to be planned. The last token of a reply is never fed back.
    pub fn ahead(&self) -> Range<usize> {
        self.planned..self.len() - usize::from(self.is_sampling_last_token())
    }

    /// Whether the sequence is running, and has yet to publish its tokens up to `position`.
    pub fn will_publish(&self, position: usize) -> bool {
        // Nobody waits for a load that brings more than they need.
        let is_ahead = self.planned < position || self.load.is_some() && self.planned == position;
        is_ahead && self.is_publishing()
    }

    pub fn is_publishing(&self) -> bool {
        self.allocation.is_publishing()
    }

    /// The length once every plan so far is committed, if none of them stops the sequence.
    pub fn len(&self) -> usize {
        self.tokens.len() + self.in_flight_tokens
    }

    fn is_sampling_last_token(&self) -> bool {
        self.in_flight_tokens > 0 && self.len() == self.max_len
    }

    pub fn demand(&self) -> Demand {
        let awaits_token = self.in_flight_tokens > 0 && self.len() < self.no_overlap_until;
        let is_planned = self.is_sampling_last_token() || self.planned == self.len();
        if self.is_paused || self.load.is_some() || awaits_token || is_planned {
            Demand::Nothing
        } else if self.planned >= self.prompt_len && self.planned + 1 == self.len() {
            Demand::Decode
        } else {
            let end = self.snapshots.next_cut(self.planned).unwrap_or(self.tokens.len());
            let spans = &self.media.spans;
            let awaited =
                spans[MediaSpan::within(spans, self.planned.max(self.encoded)..end)].first();
            match awaited.map_or(end, |span| span.tokens.start).saturating_sub(self.planned) {
                0 => Demand::Nothing,
                chunk => Demand::Prefill { left: self.tokens.len() - self.planned, chunk },
            }
        }
    }

    /// The indices of the media spans that the next `tokens` reach into.
    pub fn spans_ahead(&self, tokens: usize) -> Range<usize> {
        MediaSpan::within(&self.media.spans, self.planned..self.planned.saturating_add(tokens))
    }

    /// The bidirectional span in which a row of the next `tokens` would end, counted from the
    /// row's start.
    pub fn span_cut_by(&self, tokens: usize) -> Option<Range<usize>> {
        let last = self.media.spans[self.spans_ahead(tokens)].last()?;
        let span = last.tokens.start.saturating_sub(self.planned)..last.tokens.end - self.planned;
        (last.is_bidirectional && tokens < span.end).then_some(span)
    }

    pub fn start_running(
        &mut self,
        cache: &mut CacheManager,
        hit: &Hit,
        segment: Segment,
        step: u64,
    ) {
        self.allocation = Allocation::new(cache, self.namespace, hit, segment, self.ahead().end);
        (self.planned, self.encoded) = (hit.tokens, 0);
        (self.last_turn, self.admitted_len) = (step, self.len());
        self.last_needs.clear();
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
        self.planned = 0;
    }

    /// Whether the sequence has just outgrown the short context and has more to generate.
    pub fn is_too_long_for_variant(&self) -> bool {
        self.tokens.len() == self.max_len && self.max_len < self.final_len
    }

    /// Switches to the long-context variant. The sequence must hold no memory.
    pub fn become_long(&mut self) {
        (self.namespace.variant.is_long, self.max_len) = (true, self.final_len);
    }

    /// Whether the sequence has ever been running.
    pub fn has_started(&self) -> bool {
        self.prompt_charge.cached_tokens.is_some()
    }

    /// Zero for a sequence that is not running.
    pub fn sampled_since_admission(&self) -> usize {
        if self.planned == 0 { 0 } else { self.len().saturating_sub(self.admitted_len) }
    }

    /// Whether even the newest committed token has been through the model.
    pub fn has_computed_all(&self) -> bool {
        self.planned >= self.tokens.len()
    }

    /// Counts the blocks that would come free if the sequence stopped running.
    pub fn count_released(&self, cache: &CacheManager, released: &mut ReleasedBlocks) {
        self.allocation.count_released(cache, released);
    }

    pub fn stop_publishing(&mut self, cache: &mut CacheManager) {
        self.allocation.stop_publishing(cache);
    }

    pub fn is_outgrown(&self, cache: &CacheManager) -> bool {
        self.allocation.is_outgrown(cache, &self.ahead())
    }

    /// Takes missing blocks, and returns whether the sequence now has all that it needs.
    pub fn try_grow(&mut self, cache: &mut CacheManager) -> bool {
        self.allocation.grow(cache, &self.ahead());
        !self.is_outgrown(cache)
    }

    /// The most tokens that may yet be sampled.
    pub fn tokens_left(&self) -> usize {
        self.max_len - self.len()
    }
}
