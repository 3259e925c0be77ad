//! Reasoning between two tags, at the start of a reply.

use super::Symbol;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThinkingTags {
    pub open: &'static str,
    pub close: &'static str,
    /// What the model writes between the opening tag and its reasoning.
    pub label: &'static str,
    /// What the model writes between the closing tag and its answer.
    pub gap: &'static str,
    /// The tags around an answer that follows reasoning.
    pub answer_tags: &'static [&'static str],
}

impl ThinkingTags {
    pub const USUAL: Self = Self { gap: "\n\n", ..Self::new("<think>", "</think>") };
    const ALL: [Self; 6] = [
        Self::USUAL,
        Self { gap: "", answer_tags: &["<response>", "</response>"], ..Self::USUAL },
        Self::new("[THINK]", "[/THINK]"),
        Self::new("<|START_THINKING|>", "<|END_THINKING|>"),
        Self { label: "thought\n", ..Self::new("<|channel>", "<channel|>") },
        Self { gap: "\n", ..Self::new("Here is my thought process:", "Here is my response:") },
    ];

    const fn new(open: &'static str, close: &'static str) -> Self {
        Self { open, close, label: "", gap: "", answer_tags: &[] }
    }

    /// The tags that the template writes, or else those that the tokenizer has.
    pub fn detect(template: &str, has_token: &dyn Fn(&str) -> bool) -> Option<Self> {
        let writes = |text: &&str| template.contains(text);
        let is_written =
            |it: &Self| [it.open, it.close].iter().any(writes) && it.answer_tags.iter().all(writes);
        let written = Self::ALL.into_iter().filter(is_written);
        let written = written.min_by_key(|it| it.answer_tags.is_empty());
        written.or_else(|| Self::ALL.into_iter().find(|it| has_token(it.open)))
    }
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
    /// The part of the label or the gap that is still to be skipped.
    skipped: &'static str,
    has_reasoned: bool,
}

impl Thinking {
    pub fn new(tags: ThinkingTags, stage: Stage) -> Self {
        Self { tags, stage, blanks: Vec::new(), skipped: "", has_reasoned: false }
    }

    pub fn is_past(&self) -> bool {
        self.stage == Stage::Answering
    }

    pub fn is_reasoning(&self) -> bool {
        self.stage == Stage::Reasoning
    }

    /// Whether the symbol is part of the label, the gap or the tags around the answer.
    pub fn skips(&mut self, symbol: Symbol) -> bool {
        let rest = self.skipped.strip_prefix(symbol.char_or_nul());
        self.skipped = rest.unwrap_or("");
        rest.is_some() || self.has_reasoned && self.tags.answer_tags.iter().any(|it| symbol.is(it))
    }

    /// Gives back the symbols that belong to the answer.
    pub fn push(&mut self, symbol: Symbol) -> Vec<Symbol> {
        match self.stage {
            Stage::Undecided if symbol.is_blank() => self.blanks.push(symbol),
            Stage::Undecided if symbol.is(self.tags.open) => {
                self.blanks.clear();
                (self.stage, self.skipped) = (Stage::Reasoning, self.tags.label);
            }
            Stage::Undecided => {
                self.blanks.push(symbol);
                return self.finish();
            }
            Stage::Reasoning if symbol.is(self.tags.close) => {
                (self.stage, self.skipped) = (Stage::Answering, self.tags.gap);
                self.has_reasoned = true;
            }
            Stage::Reasoning => {}
            Stage::Answering => return vec![symbol],
        }
        Vec::new()
    }

    pub fn finish(&mut self) -> Vec<Symbol> {
        self.stage = Stage::Answering;
        std::mem::take(&mut self.blanks)
    }
}
