//! Stands in for a card in tests. A launch records its kernel's text, and gives zeros.

use std::cell::RefCell;

use anyhow::Result;

use super::Card;

/// A kernel's name and its whole text.
pub type Text = (&'static str, String);

thread_local! {
    static RECORDING: RefCell<Option<(Card, Vec<Text>)>> = const { RefCell::new(None) };
}

/// Returns each distinct kernel that `run` would launch on `card`.
pub fn launched_by(card: Card, run: impl FnOnce() -> Result<()>) -> Result<Vec<Text>> {
    RECORDING.set(Some((card, Vec::new())));
    let result = run();
    let texts = RECORDING.take().map(|(_, texts)| texts).unwrap_or_default();
    result.map(|()| texts)
}

/// The card that this thread is recording for, if any.
pub fn card() -> Option<Card> {
    RECORDING.with_borrow(|recording| recording.as_ref().map(|&(card, _)| card))
}

pub fn record(text: Text) {
    RECORDING.with_borrow_mut(|recording| {
        if let Some((_, texts)) = recording.as_mut().filter(|(_, texts)| !texts.contains(&text)) {
            texts.push(text);
        }
    });
}
