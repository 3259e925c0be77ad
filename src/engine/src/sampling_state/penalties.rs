//! The repetition, frequency and presence penalties, from counts that slide with the history.

use std::collections::BTreeMap;

use slabserve_core::LogitAdjustment;

use crate::request::{Penalties, TokenId};

#[derive(Clone)]
pub struct PenaltyState {
    penalties: Penalties,
    /// One window for the repetition penalty, and one for frequency and presence. A disabled
    /// penalty has an empty window.
    windows: [Window; 2],
    /// How often each token is in each window. A token in neither window has no entry.
    counts: BTreeMap<TokenId, [u32; 2]>,
}

#[derive(Clone, Copy)]
struct Window {
    /// Nothing before this position is ever counted.
    from: usize,
    length: usize,
}

impl PenaltyState {
    pub fn new(penalties: Penalties, prompt: &[TokenId]) -> Self {
        let Penalties { repeat, frequency, presence, counts_prompt, .. } = penalties;
        let repeat_length = if repeat == 1.0 { 0 } else { penalties.repeat_window };
        let is_counting = frequency != 0.0 || presence != 0.0;
        let windows = [
            Window { from: 0, length: repeat_length },
            Window {
                from: if counts_prompt { 0 } else { prompt.len() },
                length: if is_counting { penalties.count_window } else { 0 },
            },
        ];
        let mut counts = BTreeMap::<_, [u32; 2]>::new();
        for (which, window) in windows.into_iter().enumerate() {
            let inside = &prompt[window.start(prompt.len())..];
            inside.iter().for_each(|&token| counts.entry(token).or_default()[which] += 1);
        }
        Self { penalties, windows, counts }
    }

    /// Moves the windows on to the last token of `history`.
    pub fn push(&mut self, history: &[TokenId]) {
        let newest = history.len() - 1;
        for (which, window) in self.windows.into_iter().enumerate().filter(|(_, it)| it.length > 0)
        {
            self.counts.entry(history[newest]).or_default()[which] += 1;
            for token in &history[window.start(newest)..window.start(history.len())] {
                let counts = self.counts.get_mut(token).expect("it was counted when it entered");
                counts[which] -= 1;
                if *counts == [0, 0] {
                    self.counts.remove(token);
                }
            }
        }
    }

    /// How many distinct tokens are penalised.
    pub fn len(&self) -> usize {
        self.counts.len()
    }

    pub fn adjustments(&self) -> impl Iterator<Item = LogitAdjustment> {
        let Penalties { repeat, frequency, presence, .. } = self.penalties;
        self.counts.iter().map(move |(&token, &[repeats, count])| LogitAdjustment {
            token,
            bias: 0.0,
            repeat: if repeats > 0 { repeat } else { 1.0 },
            penalty: if count > 0 { count as f32 * frequency + presence } else { 0.0 },
        })
    }
}

impl Window {
    fn start(self, end: usize) -> usize {
        end.saturating_sub(self.length).max(self.from)
    }
}
