//! Where a running sequence saves its recurrent state and its windows.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::cache::Segment;

/// A long prompt is also saved about this often, wherever a chunk ends anyway.
const INTERVAL: usize = 2_048;

/// The default wants none. The one that a sequence leaves when it stops running is not among these.
#[derive(Debug, Default)]
pub struct Snapshots {
    /// A chunk must end at each of these positions, which costs the sequence a step.
    cuts: BTreeMap<usize, Segment>,
    /// None is wanted past this position.
    last: usize,
}

impl Snapshots {
    pub fn new(prompt_len: usize, branch_points: &[usize]) -> Self {
        // The same prompt again must compute its last token, to have logits.
        let positions = branch_points.iter().copied().chain([prompt_len - 1]);
        let cuts = positions.filter(|&position| position <= prompt_len);
        Self { cuts: cuts.map(|cut| (cut, Segment::Probationary)).collect(), last: prompt_len }
    }

    /// Two prompts have been seen to agree up to here, so more are likely to.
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
