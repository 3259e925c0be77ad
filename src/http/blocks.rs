//! A reply as a list of blocks that open, grow and close, as Responses and Messages both stream it.

use crate::request::{CallDelta, Output};

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub index: usize,
    pub kind: Kind,
    /// Of a call, its arguments.
    pub text: String,
}

#[derive(Debug, PartialEq)]
pub enum Change {
    /// With no text yet.
    Opened(Block),
    /// With only the new text.
    Grew(Block),
    /// With all its text.
    Closed(Block),
}

#[derive(Default)]
pub struct Blocks {
    open: Option<Block>,
    opened: usize,
    calls: usize,
}

impl Blocks {
    pub fn of_whole(output: Output) -> Vec<Block> {
        let mut blocks = Self::default();
        let changes = blocks.push(output).into_iter().chain(blocks.close());
        changes
            .filter_map(|it| if let Change::Closed(block) = it { Some(block) } else { None })
            .collect()
    }

    pub fn push(&mut self, output: Output) -> Vec<Change> {
        let mut changes = Vec::new();
        for (kind, text) in [(Kind::Reasoning, output.reasoning), (Kind::Text, output.text)] {
            if !text.is_empty() && self.open.as_ref().is_none_or(|open| open.kind != kind) {
                changes.extend(self.start(kind));
            }
            changes.extend(self.grow(text));
        }
        for CallDelta { index, call } in output.calls {
            if index == self.calls {
                self.calls += 1;
                changes.extend(self.start(Kind::Call { id: call.id, name: call.name }));
            }
            changes.extend(self.grow(call.arguments));
        }
        changes
    }

    pub fn close(&mut self) -> Option<Change> {
        self.open.take().map(Change::Closed)
    }

    fn start(&mut self, kind: Kind) -> impl Iterator<Item = Change> {
        let block = Block { index: self.opened, kind, text: String::new() };
        self.opened += 1;
        let closed = self.open.replace(block.clone()).map(Change::Closed);
        closed.into_iter().chain([Change::Opened(block)])
    }

    fn grow(&mut self, text: String) -> Option<Change> {
        let open = self.open.as_mut().filter(|_| !text.is_empty())?;
        open.text.push_str(&text);
        Some(Change::Grew(Block { index: open.index, kind: open.kind.clone(), text }))
    }
}
