//! Guesses the next tokens of running sequences, so that one step can verify several.
//!
//! A guess can change only the speed: `verdict.rs` accepts it where it equals the real draw.

mod lookup;
mod model;
mod options;
mod outline;
mod pace;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use anyhow::Result;
use lookup::Lookup;
pub use model::DraftModel;
pub use options::DraftOptions;
pub use outline::DraftOutline;
use pace::Acceptance;
pub use pace::Pace;
use slabserve_scheduler::{Decoding, Scheduler, SeqId, TokenId};

use super::sequence::Sequence;

/// Beside a draft model, lookup drafts only where it has found this much.
const LONG_FIND: usize = 6;

pub struct Drafter {
    pace: Pace,
    looks_up: bool,
    model: Option<DraftModel>,
    vocabulary: usize,
    tracks: HashMap<SeqId, Track>,
}

/// One sequence's.
#[derive(Default)]
struct Track {
    lookup: Lookup,
    of_lookup: Acceptance,
    of_model: Acceptance,
}

/// A draft that is worth making.
struct Wish {
    seq: SeqId,
    /// What lookup found. If nothing, the draft model is to guess.
    found: Vec<TokenId>,
    /// For each token, the chance that it and all before it are accepted.
    chances: Vec<f32>,
}

impl Drafter {
    pub fn new(
        options: &DraftOptions,
        pace: Pace,
        model: Option<DraftModel>,
        vocabulary: usize,
    ) -> Self {
        Self { pace, looks_up: options.looks_up(), model, vocabulary, tracks: HashMap::new() }
    }

    /// Whether the next step should have drafts. It may be asked while a step is in flight.
    pub fn is_due(&mut self, scheduler: &Scheduler, sequences: &HashMap<SeqId, Sequence>) -> bool {
        let (wishes, rows) = self.wishes(scheduler, sequences);
        self.pace.repays(wishes.iter().flat_map(|wish| &wish.chances).sum(), rows)
    }

    /// Every step must have been committed.
    pub fn propose(
        &mut self,
        scheduler: &mut Scheduler,
        sequences: &mut HashMap<SeqId, Sequence>,
    ) -> Result<()> {
        let mut lengths = Vec::new();
        for Wish { seq, mut found, chances } in self.wishes(scheduler, sequences).0 {
            found.truncate(chances.len());
            if found.is_empty() {
                lengths.push((seq, chances.len()));
            } else {
                scheduler.propose(seq, found);
            }
        }
        let Some(model) = &mut self.model else { return Ok(()) };
        for (seq, draft) in model.draft(&lengths, sequences, self.vocabulary)? {
            self.tracks.get_mut(&seq).expect("it had a wish").of_model.expect(draft.clone());
            scheduler.propose(seq, draft);
        }
        Ok(())
    }

    /// With the number of rows that decode.
    fn wishes(
        &mut self,
        scheduler: &Scheduler,
        sequences: &HashMap<SeqId, Sequence>,
    ) -> (Vec<Wish>, usize) {
        if !self.looks_up && self.model.is_none() {
            return (Vec::new(), 0);
        }
        self.tracks.retain(|seq, _| sequences.contains_key(seq));
        let outlook = scheduler.outlook();
        let (rows, room) = (outlook.decoding.len(), self.pace.room(outlook.tokens));
        if room == 0 {
            return (Vec::new(), rows);
        }
        let wish = |it: &Decoding| self.wish(it, sequences[&it.seq].history(), rows);
        let mut wishes: Vec<_> = outlook.decoding.iter().map(wish).collect();
        pace::share(room, wishes.iter_mut().map(|wish| &mut wish.chances));
        wishes.retain(|wish| !wish.chances.is_empty());
        (wishes, rows)
    }

    fn wish(&mut self, decoding: &Decoding, history: &[TokenId], rows: usize) -> Wish {
        let &Decoding { seq, tokens_left, has_media } = decoding;
        let (pace, track) = (&self.pace, self.tracks.entry(seq).or_default());
        // The step draws one token after the draft.
        let most = pace.longest.min(tokens_left - 1);
        track.of_lookup.judge(history);
        track.of_model.judge(history);

        let mut found = if self.looks_up { track.lookup.guess(history, most) } else { Vec::new() };
        found.truncate(found.iter().take_while(|&&id| (id as usize) < self.vocabulary).count());
        // It is judged even if it is not used, so lookup knows at no cost when to start again.
        track.of_lookup.expect(found.clone());
        let chances = pace.chances(&track.of_lookup, rows, 0.0, found.len());

        let is_wanted = !has_media && chances.len() < most.min(LONG_FIND);
        let model = self.model.as_ref().filter(|model| {
            is_wanted
                && model.can_hold(history.len() + most - 1)
                && pace.affords(model.catching_up(seq, history), rows, tokens_left)
        });
        match model.map(|model| pace.chances(&track.of_model, rows, model.cost(), most)) {
            Some(chances) if !chances.is_empty() => Wish { seq, found: Vec::new(), chances },
            _ => Wish { seq, found, chances },
        }
    }
}

fn common_length<'a>(
    one: impl IntoIterator<Item = &'a TokenId>,
    other: impl IntoIterator<Item = &'a TokenId>,
) -> usize {
    one.into_iter().zip(other).take_while(|(one, other)| one == other).count()
}
