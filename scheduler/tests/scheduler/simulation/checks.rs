//! What must hold at every step of a history, besides what the device checks.

use std::collections::BTreeSet;

use slabserve_scheduler::{BLOCK_TOKENS, Cell, Input, Plan, Row, SchedulerStats};

use super::{Client, History};
use crate::device::end_of;

impl History {
    pub(super) fn check_plan(&mut self, plan: &Plan, before: SchedulerStats) {
        let tokens: usize = plan.rows.iter().map(|row| row.input.token_count()).sum();
        assert!((1..=self.config.max_batch_tokens).contains(&tokens));
        let stats = self.scheduler.stats();
        assert!(plan.rows.len() <= stats.running);

        let has_windows = self.config.pools.iter().any(|pool| pool.window.is_some());
        if !has_windows && self.config.state_slots.is_none() {
            assert!(plan.copies.is_empty() && stats.unsnapshotted_tokens == 0);
        }
        if !has_windows && !self.config.prefix_cache {
            let tables = plan.rows.iter().flat_map(|row| &row.tables);
            let blocks: BTreeSet<_> = tables.flat_map(|table| &table.blocks).collect();
            assert!(blocks.len() <= stats.active_blocks);
        }

        let streams = self.clients.values().filter(|client| !client.received.tokens.is_empty());
        let is_crowded = stats.waiting == 0 && streams.count() > self.config.max_batch_tokens;
        let took_from_cache = before.free_blocks == 0 && stats.cached_blocks < before.cached_blocks;
        let is_alone = before.running == 1 && before.waiting == 0;
        self.note("more streams than budget", is_crowded);
        self.note("evicted", took_from_cache && is_alone);
        self.note("block copied", !plan.copies.is_empty());
        self.note("snapshot missing", stats.unsnapshotted_tokens > 0);
        plan.rows.iter().for_each(|row| self.check_row(row));
    }

    fn check_row(&mut self, row: &Row) {
        assert!(row.start < end_of(row));
        let client = self.clients.get_mut(&row.seq).expect("only live requests have rows");
        let is_hit = client.computed.is_none() && row.start > 0;
        let (first, latest) = client.computed.unwrap_or((row.start, row.start));
        let has_resumed = row.start != latest;
        let was_dropped_in_flight = std::mem::take(&mut client.dropped_in_flight);
        client.computed = Some((first, end_of(row) - row.input.draft().len()));
        assert!(client.draft.starts_with(row.input.draft()));
        let is_cut = (1..client.draft.len()).contains(&row.input.draft().len());

        if !self.config.prefix_cache {
            assert!(!is_hit && (!has_resumed || row.start == 0), "a row goes on or starts again");
        }
        let leaves_slot = row.state.is_some_and(|state| state.from.is_some_and(|f| f != state.to));
        let replays = row.state.is_some_and(|state| state.replayed > 0);
        self.note("draft cut short", is_cut);
        self.note("replayed in place", replays && !leaves_slot);
        self.note("replayed from a snapshot", replays && leaves_slot);
        self.note("cache hit", is_hit);
        self.note("cache hit within a block", is_hit && !row.start.is_multiple_of(BLOCK_TOKENS));
        self.note("snapshot read", is_hit && leaves_slot);
        self.note("resumed from the cache", has_resumed && row.start > 0);
        self.note("resumed after a preemption in flight", has_resumed && was_dropped_in_flight);
        self.note("input still on the device", row.input == Input::LastSampled);
        let keeps_sink = row.tables.iter().any(|table| table.sink_block.is_some());
        self.note("cache hit with a sink block", is_hit && keeps_sink);
        self.note("window moved", row.tables.iter().any(|table| table.first > 0));
    }

    pub(super) fn check_accounts(&self) {
        let stats = self.scheduler.stats();
        assert_eq!(stats.running + stats.waiting, self.clients.len());
        assert!(stats.running <= self.max_num_seqs());
        let blocks = stats.active_blocks + stats.cached_blocks + stats.free_blocks;
        assert_eq!(blocks, self.config.pools.iter().map(|pool| pool.blocks).sum());
        let slots = stats.active_slots + stats.cached_slots + stats.free_slots;
        assert_eq!(slots, self.config.state_slots.unwrap_or(0));
        assert!(self.config.prefix_cache || stats.cached_blocks + stats.cached_slots == 0);

        let map = self.scheduler.map(1000);
        let count = |cells: &[Cell]| {
            [Cell::Active, Cell::Cached]
                .map(|state| cells.iter().filter(|&&it| it == state).count())
        };
        assert_eq!(count(&map.blocks), [stats.active_blocks, stats.cached_blocks]);
        assert_eq!(count(&map.slots), [stats.active_slots, stats.cached_slots]);

        // Nothing has leaked: the largest clients, if they are the running ones, explain it all.
        let mut sizes: Vec<_> = self.clients.values().map(Client::most_blocks).collect();
        sizes.sort_unstable();
        let explained: usize = sizes[stats.waiting..].iter().sum();
        assert!(stats.active_blocks <= explained * self.config.pools.len());
        assert!(stats.active_slots <= stats.running);
    }

    pub(super) fn note(&mut self, case: &'static str, has_happened: bool) {
        if has_happened {
            self.seen.insert(case);
        }
    }
}

impl Client {
    /// The most blocks that the client holds in one pool: for its tokens, one being sampled, a
    /// draft and, at first, a copy's source.
    fn most_blocks(&self) -> usize {
        (self.prompt_len + self.received.tokens.len() + 1 + self.draft.len()).div_ceil(BLOCK_TOKENS)
            + 1
    }
}
