//! A stand-in for the model that depends on the block tables as the real one does.

use std::collections::BTreeMap;

use slabserve_scheduler::{
    BLOCK_TOKENS, End, Input, Outcome, Plan, Row, SeqId, Submission, TokenId,
};

/// Writes each input token into a slab, and draws from a hash of all that a row reads back. So a
/// wrong table, a skipped position or a block with two owners changes the reply.
pub struct Device {
    slab: Vec<Cell>,
    /// What the previous step drew. Older draws are gone, as on the real device.
    last_sampled: BTreeMap<SeqId, TokenId>,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    seq: u64,
    position: usize,
    token: TokenId,
}

#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub tokens: Vec<TokenId>,
    pub end: Option<End>,
}

impl Device {
    pub fn new(blocks: usize) -> Self {
        Self { slab: vec![Cell::default(); blocks * BLOCK_TOKENS], last_sampled: BTreeMap::new() }
    }

    pub fn run(&mut self, plan: &Plan) -> Vec<Outcome> {
        plan.rows.iter().for_each(|row| self.write(row));
        self.last_sampled.clear();
        plan.rows.iter().filter(|row| row.samples).map(|row| self.sample(row)).collect()
    }

    fn write(&mut self, row: &Row) {
        let tokens = match &row.input {
            Input::Tokens(tokens) => tokens.as_slice(),
            Input::LastSampled => &[self.last_sampled[&row.seq]],
        };
        for (position, &token) in (row.start..).zip(tokens) {
            self.slab[slot(row, position)] = Cell { seq: row.seq.0, position, token };
        }
    }

    fn sample(&mut self, row: &Row) -> Outcome {
        let positions = 0..row.start + row.input.token_count();
        let hash = positions.fold(0, |hash, position| mix(hash, self.slab[slot(row, position)]));
        self.last_sampled.insert(row.seq, token_of(hash));
        outcome_of(hash)
    }
}

/// What a request gets with the device to itself, worked out with no scheduler and no slab.
pub fn solo_reply(request: &Submission, max_sequence_tokens: usize) -> Reply {
    let (seq, mut hash) = (request.seq.0, 0);
    for (position, &token) in request.prompt.iter().enumerate() {
        hash = mix(hash, Cell { seq, position, token });
    }
    let mut tokens = Vec::new();
    for position in (request.prompt.len()..max_sequence_tokens).take(request.max_tokens) {
        match outcome_of(hash) {
            Outcome::Token(token) => {
                tokens.push(token);
                hash = mix(hash, Cell { seq, position, token });
            }
            Outcome::Stop(token) => {
                tokens.push(token);
                return Reply { tokens, end: Some(End::Stop) };
            }
            Outcome::Failed => return Reply { tokens, end: Some(End::Failed) },
        }
    }
    Reply { tokens, end: Some(End::Length) }
}

fn slot(row: &Row, position: usize) -> usize {
    row.blocks[position / BLOCK_TOKENS].0 as usize * BLOCK_TOKENS + position % BLOCK_TOKENS
}

fn mix(hash: u64, cell: Cell) -> u64 {
    let word = cell.seq << 48 | (cell.position as u64) << 32 | u64::from(cell.token);
    (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

fn token_of(hash: u64) -> TokenId {
    (hash >> 8) as TokenId
}

fn outcome_of(hash: u64) -> Outcome {
    match hash % 199 {
        0 => Outcome::Failed,
        1..=5 => Outcome::Stop(token_of(hash)),
        _ => Outcome::Token(token_of(hash)),
    }
}
