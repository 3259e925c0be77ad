//! A fake device that knows what each key and state was computed from, and panics if a row reads
//! one that is not exactly its own.

use std::collections::{BTreeMap, BTreeSet};

use slabserve_scheduler::{
    BLOCK_TOKENS, BlockId, BlockTable, CacheScope, CacheUnit, Input, Outcome, Plan, Row,
    SchedulerConfig, SeqId, Submission, TenantId, TokenId,
};

pub struct Device {
    config: SchedulerConfig,
    pools: Vec<BTreeMap<BlockId, [Option<Value>; BLOCK_TOKENS]>>,
    /// Each slot's state, then what it would be after each draft token that is recorded there.
    slots: BTreeMap<u32, Vec<Value>>,
    sequences: BTreeMap<SeqId, Sequence>,
    names: Names,
    /// The sequences that sampled in the previous step. Older samples are gone, as on a
    /// real device.
    last_sampled: BTreeSet<SeqId>,
    failed: Sequences,
}

/// A key, or a recurrent state.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Value {
    /// All that the model had consumed when it computed this.
    prefix: Prefix,
    /// The sequences whose rows this value depends on, directly or not.
    sources: Sequences,
}

/// What a block or a slot holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Contents(Vec<Option<Value>>);

/// Stands for exactly one tenant, scope and list of tokens. Not a hash: see [`Names`].
type Prefix = usize;

/// A bit for each sequence. A test with more than 128 must have none that fails.
type Sequences = u128;

struct Sequence {
    bit: Sequences,
    tokens: Vec<TokenId>,
    /// The prefix of each length, from zero up.
    prefixes: Vec<Prefix>,
    failed_before_it: Sequences,
}

impl Device {
    pub fn new(config: &SchedulerConfig) -> Self {
        let (slots, sequences, names, last_sampled, failed) = Default::default();
        let pools = vec![BTreeMap::new(); config.pools.len()];
        Self { config: config.clone(), pools, slots, sequences, names, last_sampled, failed }
    }

    pub fn expect(&mut self, request: &Submission) {
        let mut sequence = Sequence {
            bit: 1 << (self.sequences.len() % 128),
            tokens: Vec::new(),
            prefixes: vec![self.names.empty(request.tenant, request.scope)],
            failed_before_it: self.failed,
        };
        request.prompt.iter().for_each(|&token| sequence.push(token, &mut self.names));
        self.sequences.insert(request.seq, sequence);
    }

    /// Marks a sequence as failed, once the scheduler has been told of the failure.
    pub fn condemn(&mut self, seq: SeqId) {
        self.failed |= self.sequences[&seq].bit;
    }

    pub fn copy_out(&self, unit: CacheUnit) -> Contents {
        Contents(match unit {
            CacheUnit::Block { pool, block } => self.pools[pool][&block].into(),
            CacheUnit::Slot(slot) => self.slots[&slot.0].iter().copied().map(Some).collect(),
        })
    }

    pub fn copy_in(&mut self, unit: CacheUnit, Contents(values): Contents) {
        match unit {
            CacheUnit::Block { pool, block } => {
                self.pools[pool].insert(block, values.try_into().unwrap());
            }
            CacheUnit::Slot(slot) => {
                _ = self.slots.insert(slot.0, values.into_iter().flatten().collect())
            }
        }
    }

    /// Runs a plan. `sample` is given all the tokens of each sequence that samples.
    pub fn run(&mut self, plan: &Plan, sample: fn(SeqId, &[TokenId]) -> Outcome) -> Vec<Outcome> {
        check_aliasing(plan);
        for copy in &plan.copies {
            let pool = &mut self.pools[copy.pool];
            pool.insert(copy.to, pool[&copy.from]);
        }
        for row in &plan.rows {
            let sequence = self.sequences.get_mut(&row.seq).unwrap();
            row.input
                .draft()
                .iter()
                .for_each(|&draft_token| sequence.push(draft_token, &mut self.names));
            self.check_shape(row);
            let sources = self.read(row);
            self.write(row, sources);
        }
        // Read again, since real rows run at once: none may have overwritten what an
        // earlier one reads.
        plan.rows.iter().for_each(|row| _ = self.read_keys(row, end_of(row)));

        let sampling = || plan.rows.iter().filter(|row| row.samples);
        self.last_sampled = sampling().map(|row| row.seq).collect();
        let mut outcomes = Vec::new();
        for row in sampling() {
            let sequence = self.sequences.get_mut(&row.seq).unwrap();
            assert_eq!(end_of(row), sequence.tokens.len(), "each position is sampled once");
            let known = end_of(row) - row.input.draft().len();
            sequence.tokens.truncate(known);
            sequence.prefixes.truncate(known + 1);
            for index in 0.. {
                let outcome = sample(row.seq, &sequence.tokens);
                let token = match outcome {
                    Outcome::Token(token) | Outcome::Stop(token) | Outcome::Paused(token) => token,
                    Outcome::Discarded | Outcome::Failed => 0,
                };
                sequence.push(token, &mut self.names);
                outcomes.push(outcome);
                if row.input.draft().get(index).is_none_or(|&it| outcome != Outcome::Token(it)) {
                    break;
                }
            }
        }
        outcomes
    }

    fn check_shape(&self, row: &Row) {
        let tokens = &self.sequences[&row.seq].tokens;
        match &row.input {
            Input::Tokens(input) | Input::Drafted(input) => {
                assert_eq!(input, &tokens[row.start..end_of(row)])
            }
            Input::LastSampled => {
                assert!(self.last_sampled.contains(&row.seq) && end_of(row) == tokens.len());
            }
        }
        assert_eq!(row.tables.len(), self.config.pools.len());
        for (table, pool) in row.tables.iter().zip(&self.config.pools) {
            assert_eq!(table.first + table.blocks.len(), end_of(row).div_ceil(BLOCK_TOKENS));
            assert!(table.blocks.iter().all(|block| (block.0 as usize) < pool.blocks));
            assert_eq!(table.sink_block.is_some(), pool.keeps_sink && table.first > 0);
            let held = table.blocks.len() + table.sink_block.iter().len();
            assert!(held <= pool.most_held(self.config.max_batch_tokens));
        }
        assert_eq!(row.state.is_some(), self.config.state_slots.is_some());
        assert!(row.state.is_none_or(|state| Some(state.to.0 as usize) < self.config.state_slots));
    }

    /// Checks what the row reads, and returns the sequences whose work it builds on.
    fn read(&self, row: &Row) -> Sequences {
        let sequence = &self.sequences[&row.seq];
        let mut sources = sequence.bit | self.read_keys(row, row.start);
        match row.state.map(|state| state.from) {
            Some(Some(from)) => {
                let state = self.slots[&from.0][row.state.unwrap().replayed];
                assert_eq!(state.prefix, sequence.prefixes[row.start], "wrong state for {row:?}");
                sources |= state.sources;
            }
            Some(None) => assert_eq!(row.start, 0, "only the first token has no state"),
            None => {}
        }
        assert_eq!(sources & sequence.failed_before_it, 0, "{row:?} reads a failure's output");
        sources
    }

    fn read_keys(&self, row: &Row, end: usize) -> Sequences {
        let prefixes = &self.sequences[&row.seq].prefixes;
        let mut sources = 0;
        for ((table, pool), config) in row.tables.iter().zip(&self.pools).zip(&self.config.pools) {
            let first = config.window.map_or(0, |window| (row.start + 1).saturating_sub(window));
            assert!(table.first * BLOCK_TOKENS <= first, "{row:?} lacks a visible key");
            let sink_block = table.sink_block.map(|_| 0);
            for base in (table.first * BLOCK_TOKENS..end).step_by(BLOCK_TOKENS).chain(sink_block) {
                let block = &pool[&block_at(table, base)];
                let first = if config.keeps_sink && base == 0 { 0 } else { first };
                for position in first.max(base)..end.min(base + BLOCK_TOKENS) {
                    let key = block[position - base].expect("the key has been written");
                    assert!(key.prefix == prefixes[position + 1], "wrong key {position}: {row:?}");
                    sources |= key.sources;
                }
            }
        }
        sources
    }

    fn write(&mut self, row: &Row, sources: Sequences) {
        let prefixes = &self.sequences[&row.seq].prefixes;
        for (table, pool) in row.tables.iter().zip(&mut self.pools) {
            for position in row.start..end_of(row) {
                let block = pool.entry(block_at(table, position)).or_default();
                block[position % BLOCK_TOKENS] =
                    Some(Value { prefix: prefixes[position + 1], sources });
            }
        }
        if let Some(state) = row.state {
            let ends = &prefixes[end_of(row) - row.input.draft().len()..=end_of(row)];
            let values = ends.iter().map(|&prefix| Value { prefix, sources });
            self.slots.insert(state.to.0, values.collect());
        }
    }
}

fn check_aliasing(plan: &Plan) {
    let mut targets = BTreeSet::new();
    assert!(plan.copies.iter().all(|copy| targets.insert((copy.pool, copy.to))));
    assert!(plan.copies.iter().all(|copy| !targets.contains(&(copy.pool, copy.from))));

    let mut written = BTreeSet::new();
    for row in &plan.rows {
        for (pool, table) in row.tables.iter().enumerate() {
            for &block in &table.blocks[row.start / BLOCK_TOKENS - table.first..] {
                assert!(written.insert((pool, block)), "{block:?} has two writers");
            }
        }
    }

    let moves = || plan.rows.iter().filter_map(|row| row.state);
    for written in moves().map(|state| state.to) {
        let users = moves().filter(|state| state.to == written || state.from == Some(written));
        assert_eq!(users.count(), 1, "{written:?} is written while another row uses it");
    }
}

impl Sequence {
    fn push(&mut self, token: TokenId, names: &mut Names) {
        self.prefixes.push(names.extended(self.prefixes[self.tokens.len()], token));
        self.tokens.push(token);
    }
}

/// Numbers prefixes in the order in which they turn up.
#[derive(Default)]
struct Names {
    empty: BTreeMap<(TenantId, CacheScope), Prefix>,
    extensions: Vec<Vec<(TokenId, Prefix)>>,
}

impl Names {
    fn empty(&mut self, tenant: TenantId, scope: CacheScope) -> Prefix {
        *self.empty.entry((tenant, scope)).or_insert_with(|| {
            self.extensions.push(Vec::new());
            self.extensions.len() - 1
        })
    }

    fn extended(&mut self, prefix: Prefix, token: TokenId) -> Prefix {
        if let Some(&(_, known)) = self.extensions[prefix].iter().find(|next| next.0 == token) {
            return known;
        }
        let new = self.extensions.len();
        self.extensions.push(Vec::new());
        self.extensions[prefix].push((token, new));
        new
    }
}

fn block_at(table: &BlockTable, position: usize) -> BlockId {
    let sink_block = table.sink_block.filter(|_| position < BLOCK_TOKENS);
    sink_block.unwrap_or_else(|| table.blocks[position / BLOCK_TOKENS - table.first])
}

pub fn end_of(row: &Row) -> usize {
    row.start + row.input.token_count()
}
