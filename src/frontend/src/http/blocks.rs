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
    /// The block's text, or the arguments of a tool call.
    pub text: String,
}

#[derive(Debug, PartialEq)]
pub enum Change {
    /// A block has started, and has no text yet.
    Opened(Block),
    /// A block has grown. It carries only the new text.
    Grew(Block),
    /// A block has ended. It carries all of its text.
    Closed(Block),
}

impl Change {
    pub fn into_closed(self) -> Option<Block> {
        if let Self::Closed(block) = self { Some(block) } else { None }
    }
}

#[derive(Default)]
pub struct Blocks {
    open: Option<Block>,
    opened: usize,
    calls: usize,
}

impl Blocks {
    pub fn push(&mut self, output: Output) -> Vec<Change> {
        // One token may end a call and go on with text, so the open call comes first.
        let mut calls = output.calls.into_iter().peekable();
        let mut changes = Vec::new();
        while let Some(more) = calls.next_if(|delta| delta.index < self.calls) {
            changes.extend(self.grow(more.call.arguments));
        }
        for (kind, text) in [(Kind::Reasoning, output.reasoning), (Kind::Text, output.text)] {
            if !text.is_empty() && self.open.as_ref().is_none_or(|open| open.kind != kind) {
                changes.extend(self.start(kind));
            }
            changes.extend(self.grow(text));
        }
        for CallDelta { index, call } in calls {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::ToolCall;

    fn calling(arguments: &str) -> Output {
        let call = ToolCall { arguments: arguments.into(), ..ToolCall::default() };
        Output { calls: vec![CallDelta { index: 0, call }], ..Output::default() }
    }

    #[test]
    fn words_in_the_token_that_ends_a_call_stay_out_of_its_arguments() {
        let mut blocks = Blocks::default();
        blocks.push(calling("{"));
        let changes = blocks.push(Output { text: "ok".into(), ..calling("}") });
        assert!(matches!(&changes[1], Change::Closed(call) if call.text == "{}"));
        let words = Block { index: 1, kind: Kind::Text, text: "ok".into() };
        assert_eq!(blocks.close(), Some(Change::Closed(words)));
    }
}
