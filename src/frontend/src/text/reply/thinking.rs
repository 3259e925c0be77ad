//! Reasoning between two tags, at the start of a reply.

use super::Symbol;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThinkingTags {
    pub open: &'static str,
    pub close: &'static str,
    /// What the model writes between the closing tag and its answer.
    pub gap: &'static str,
}

impl ThinkingTags {
    pub const USUAL: Self = Self { open: "<think>", close: "</think>", gap: "\n\n" };
    pub const ALL: [Self; 3] = [
        Self::USUAL,
        Self { open: "[THINK]", close: "[/THINK]", gap: "" },
        Self { open: "<|START_THINKING|>", close: "<|END_THINKING|>", gap: "" },
    ];
}

/// Where a reply is, relative to its reasoning. The prompt decides where it starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// The model may yet open its reasoning.
    Undecided,
    Reasoning,
    #[default]
    Answering,
}

pub struct Thinking {
    tags: ThinkingTags,
    stage: Stage,
    /// Whitespace that may precede the opening tag.
    blanks: Vec<Symbol>,
    /// The part of the gap that is still to be skipped.
    gap: &'static str,
}

impl Thinking {
    pub fn new(tags: ThinkingTags, stage: Stage) -> Self {
        Self { tags, stage, blanks: Vec::new(), gap: "" }
    }

    pub fn is_reasoning(&self) -> bool {
        self.stage == Stage::Reasoning
    }

    /// Gives back the symbols that belong to the answer.
    pub fn push(&mut self, symbol: Symbol) -> Vec<Symbol> {
        match self.stage {
            Stage::Undecided if symbol.is_blank() => self.blanks.push(symbol),
            Stage::Undecided if symbol.is(self.tags.open) => {
                self.blanks.clear();
                self.stage = Stage::Reasoning;
            }
            Stage::Undecided => {
                self.blanks.push(symbol);
                return self.finish();
            }
            Stage::Reasoning if symbol.is(self.tags.close) => {
                (self.stage, self.gap) = (Stage::Answering, self.tags.gap);
            }
            Stage::Reasoning => {}
            Stage::Answering => match symbol {
                Symbol::Char(letter) if self.gap.starts_with(letter) => self.gap = &self.gap[1..],
                _ => {
                    self.gap = "";
                    return vec![symbol];
                }
            },
        }
        Vec::new()
    }

    pub fn finish(&mut self) -> Vec<Symbol> {
        self.stage = Stage::Answering;
        std::mem::take(&mut self.blanks)
    }
}
