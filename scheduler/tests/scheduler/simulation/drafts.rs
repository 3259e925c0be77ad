//! Drafts of every quality, proposed whether or not they can be used.

use rand::RngExt;
use slabserve_scheduler::{BLOCK_TOKENS, Outcome, Row};

use super::History;
use crate::workload::pick;

impl History {
    /// Each client gets a draft with this chance.
    pub(super) fn propose(&mut self, chance: f64) {
        for (&seq, client) in &mut self.clients {
            client.draft.clear();
            if self.rng.random_bool(chance) {
                let right = client.expected.tokens[client.received.tokens.len()..].iter();
                let length = pick(&mut self.rng, &[0, 1, 3, 8, 20, 20]);
                let error_chance = pick(&mut self.rng, &[0.0, 0.0, 0.1, 0.5]);
                let draft_token = |&token| token ^ u32::from(self.rng.random_bool(error_chance));
                client
                    .draft
                    .extend(right.chain([0, 1].iter().cycle()).take(length).map(draft_token));
                self.scheduler.propose(seq, client.draft.clone());
            }
        }
    }

    pub(super) fn drafts_in_flight(&self) -> impl Iterator<Item = &Row> {
        let rows = self.in_flight.iter().flat_map(|(plan, _)| &plan.rows);
        rows.filter(|row| !row.input.draft().is_empty())
    }

    pub(super) fn note_verification(&mut self, row: &Row, outcomes: &[Outcome]) {
        let (drafted, accepted) = (row.input.draft().len(), outcomes.len() - 1);
        let Some(client) = self.clients.get_mut(&row.seq).filter(|_| drafted > 0) else { return };
        client.computed.as_mut().unwrap().1 += accepted;
        let has_window = row.tables.iter().any(|table| table.first > 0);
        self.note("draft accepted whole", accepted == drafted);
        self.note("draft accepted in part", (1..drafted).contains(&accepted));
        self.note("draft rejected", accepted == 0);
        self.note("draft moved a window", has_window && accepted >= BLOCK_TOKENS / 2);
        let has_ended = !matches!(outcomes[accepted], Outcome::Token(_));
        self.note("ended within a draft", has_ended && accepted > 0);
    }
}
