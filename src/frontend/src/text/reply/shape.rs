//! What one reply may hold and how it is marked up. Its parser and its grammar both follow this.

use super::calls::harmony::{CHANNEL, END, MESSAGE, START};
use super::{CallSyntax, Marker, Stage, ThinkingTags};
use crate::request::{Chat, ChatEnding, TokenId, Tool, ToolChoice};
use crate::text::{ChatTemplate, Start, Tokenizer};

#[derive(Clone, Debug, PartialEq)]
pub struct ReplyShape {
    /// A reply with a format keeps every byte, so it starts as if in the middle of a text.
    pub start: Start,
    pub has_format: bool,
    pub markers: Vec<Marker>,
    pub thinking_tags: ThinkingTags,
    pub stage: Stage,
    pub syntax: CallSyntax,
    /// The tools that the reply may call.
    pub tools: Vec<Tool>,
    pub must_call: bool,
    pub single_call: bool,
    /// The tokens with which the template ends a turn. The model's files may not list them as EOS.
    pub turn_ends: Vec<TokenId>,
}

impl ReplyShape {
    /// The continuation of a raw prompt is all text.
    pub fn raw(tokenizer: &Tokenizer, prompt: &[TokenId], has_format: bool) -> Self {
        let continues = prompt.iter().any(|&id| !tokenizer.vocabulary().is_special(id));
        Self {
            start: if continues || has_format { Start::MidText } else { Start::NewText },
            has_format,
            markers: Vec::new(),
            thinking_tags: ThinkingTags::USUAL,
            stage: Stage::Answering,
            syntax: CallSyntax::HERMES,
            tools: Vec::new(),
            must_call: false,
            single_call: false,
            turn_ends: Vec::new(),
        }
    }

    /// `prompt` is `chat` as `template` rendered it.
    pub fn of_chat(
        tokenizer: &Tokenizer,
        template: &ChatTemplate,
        chat: &Chat,
        prompt: &str,
        has_format: bool,
    ) -> Self {
        let capabilities = template.for_chat(chat).capabilities();
        let (syntax, tags) =
            (capabilities.syntax, capabilities.thinking_tags.unwrap_or(ThinkingTags::USUAL));
        let last_words = chat.messages.last().filter(|_| chat.ending == ChatEnding::LastWords);
        let last_words = last_words.map_or("", |message| &message.content);
        let is_named = matches!(chat.tool_choice, ToolChoice::Named(_));
        let must_call = is_named || chat.tool_choice == ToolChoice::Required;
        let stage = match stage_after(prompt, last_words, tags) {
            _ if syntax == CallSyntax::Harmony => match chat.ending {
                ChatEnding::LastWords => Stage::Answering,
                _ => Stage::Undecided,
            },
            // A model that does not use the reasoning tag must not escape its grammar through it.
            Stage::Undecided
                if (has_format || must_call) && capabilities.thinking_tags.is_none() =>
            {
                Stage::Answering
            }
            stage => stage,
        };
        let is_callable = |tool: &&Tool| match &chat.tool_choice {
            ToolChoice::None => false,
            ToolChoice::Named(name) => *name == tool.name,
            ToolChoice::Auto | ToolChoice::Required => true,
        };
        let tools: Vec<_> = chat.tools.iter().filter(is_callable).cloned().collect();

        let mut markers = Vec::new();
        if syntax == CallSyntax::Harmony || !tools.is_empty() {
            markers.extend(syntax.markers());
        }
        if !has_format {
            markers.extend(syntax.answer_tags());
        }
        if syntax != CallSyntax::Harmony && stage != Stage::Answering {
            markers.extend([tags.open, tags.close]);
            markers.extend(tags.answer_tags.iter().filter(|_| !has_format));
        }
        // A model that never learnt to call tools never learnt when to stop.
        let may_not_stop = must_call && !capabilities.writes_tools;
        Self {
            start: if last_words.is_empty() && !has_format {
                Start::NewText
            } else {
                Start::MidText
            },
            has_format,
            markers: markers
                .into_iter()
                .map(|text| Marker { text, token: tokenizer.special_id_of(text) })
                .collect(),
            thinking_tags: tags,
            stage,
            syntax,
            tools,
            must_call,
            single_call: is_named || may_not_stop || chat.single_call,
            turn_ends: template.for_chat(chat).turn_ends().to_vec(),
        }
    }

    /// Whether a grammar decides what the reply may hold.
    pub fn is_constrained(&self) -> bool {
        !self.has_free_text() || self.tools.iter().any(|tool| tool.strict)
    }

    /// Whether the answer may hold any text around its calls.
    pub fn has_free_text(&self) -> bool {
        !self.has_format && !self.must_call
    }

    /// What closes the reasoning, and what closes it for good if the model opens it again. `None`
    /// if the reply has none.
    pub fn reasoning_ends(&self) -> Option<[String; 2]> {
        match (self.stage, self.syntax) {
            (Stage::Answering, _) => None,
            // The first leaves the channel open, so that the model can still call a tool.
            (_, CallSyntax::Harmony) => {
                Some([END.into(), format!("{END}{START}assistant{CHANNEL}final{MESSAGE}")])
            }
            _ => Some([self.thinking_tags.close; 2].map(String::from)),
        }
    }
}

/// Looks only at the end of the prompt, because anyone may write a tag in an earlier turn.
fn stage_after(prompt: &str, last_words: &str, tags: ThinkingTags) -> Stage {
    let is_open =
        last_words.trim_start().starts_with(tags.open) && !last_words.contains(tags.close);
    let before_label = prompt.trim_end().strip_suffix(tags.label.trim_end());
    if is_open || before_label.is_some_and(|it| it.ends_with(tags.open)) {
        Stage::Reasoning
    } else if !last_words.is_empty() || prompt.trim_end().ends_with(tags.close) {
        Stage::Answering
    } else {
        Stage::Undecided
    }
}
