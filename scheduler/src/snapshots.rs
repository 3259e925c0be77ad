//! The positions at which a running sequence snapshots its recurrent state and sliding windows.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::cache::Segment;

/// A long prompt also gets a snapshot about every this many tokens, where a chunk ends anyway.
const INTERVAL: usize = 2_048;

/// The snapshots that a sequence is to take, besides the one it leaves when it stops running. The
/// default has none.
#[derive(Debug, Default)]
pub struct Snapshots {
    /// A chunk must end at each of these positions, which costs the sequence a step.
    cuts: BTreeMap<usize, Segment>,
    /// No snapshot is taken past this position.
    last: usize,
}

impl Snapshots {
    pub fn new(prompt_len: usize, branch_points: &[usize]) -> Self {
        // A repeat of this prompt must compute its last token for the logits, so snapshot
        // before it.
        let positions = branch_points.iter().copied().chain([prompt_len - 1]);
        let cuts = positions.filter(|&position| position <= prompt_len);
        Self { cuts: cuts.map(|cut| (cut, Segment::Probationary)).collect(), last: prompt_len }
    }

    /// Adds a snapshot where two prompts were seen to diverge, since more are likely to
    /// branch there.
    pub fn add_branch_point(&mut self, position: usize) {
        if position <= self.last {
            self.cuts.insert(position, Segment::Protected);
        }
    }

    pub fn next_cut(&self, after: usize) -> Option<usize> {
        self.cuts.range(after + 1..).next().map(|(&cut, _)| cut)
    }

    pub fn due_after(&self, row: &Range<usize>) -> Option<Segment> {
        if row.end > self.last {
            return None;
        }
        let passes_interval = row.start / INTERVAL < row.end / INTERVAL;
        self.cuts.get(&row.end).copied().or(passes_interval.then_some(Segment::Probationary))
    }
}
