//! An Anthropic message, as a whole response and as stream events.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::http::blocks::{Block, Change, Kind};
use crate::http::new_id;
use crate::request::{Ending, FinishReason, ToolCall, Usage};

#[derive(Serialize, JsonSchema)]
pub struct MessageReply {
    id: String,
    r#type: &'static str,
    role: &'static str,
    model: String,
    content: Vec<ContentBlock>,
    #[serde(flatten)]
    stop: Stop,
    usage: MessageUsage,
}

impl MessageReply {
    pub fn new(model: String, blocks: Vec<Block>, stop: Stop, usage: Usage) -> Self {
        let (id, usage) = (new_id("msg_"), usage.into());
        let content = blocks.into_iter().map(ContentBlock::whole).collect();
        Self { id, r#type: "message", role: "assistant", model, content, stop, usage }
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ContentBlock {
    Thinking { thinking: String, signature: &'static str },
    Text { text: String },
    ToolUse { id: String, name: String, input: Map<String, Value> },
}

impl ContentBlock {
    /// A call's `input` is empty until its deltas come.
    fn opening(Block { kind, text, .. }: Block) -> Self {
        match kind {
            Kind::Reasoning => Self::Thinking { thinking: text, signature: "" },
            Kind::Text => Self::Text { text },
            Kind::Call { id, name } => Self::ToolUse { id, name, input: Map::new() },
        }
    }

    /// `input` can only be an object, so a call whose arguments do not parse is given as text.
    fn whole(block: Block) -> Self {
        let Kind::Call { id, name } = block.kind.clone() else { return Self::opening(block) };
        match ToolCall::parse_arguments(&block.text) {
            Some(input) => Self::ToolUse { id, name, input },
            None => Self::Text { text: format!("{name}({})", block.text) },
        }
    }
}

#[derive(Default, Serialize, JsonSchema)]
pub struct Stop {
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
}

impl Stop {
    pub fn of(ending: &Ending) -> Self {
        let (reason, stop_sequence) = match (ending.reason, &ending.stop_string) {
            (FinishReason::Length, _) => ("max_tokens", None),
            (FinishReason::ToolCalls, _) => ("tool_use", None),
            (FinishReason::Stop, None) => ("end_turn", None),
            (FinishReason::Stop, Some(stop)) => ("stop_sequence", Some(stop.clone())),
        };
        Self { stop_reason: Some(reason), stop_sequence }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct MessageUsage {
    /// The prompt's tokens that were not cached
    input_tokens: usize,
    cache_read_input_tokens: usize,
    output_tokens: usize,
}

impl From<Usage> for MessageUsage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens - usage.cached_tokens,
            cache_read_input_tokens: usage.cached_tokens,
            output_tokens: usage.completion_tokens,
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum MessageEvent {
    MessageStart { message: MessageReply },
    ContentBlockStart { index: usize, content_block: ContentBlock },
    ContentBlockDelta { index: usize, delta: BlockDelta },
    ContentBlockStop { index: usize },
    MessageDelta { delta: Stop, usage: MessageUsage },
    MessageStop,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type")]
pub enum BlockDelta {
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: String },
    #[serde(rename = "text_delta")]
    Text { text: String },
    #[serde(rename = "input_json_delta")]
    Input { partial_json: String },
}

impl From<Change> for MessageEvent {
    fn from(change: Change) -> Self {
        match change {
            Change::Opened(block) => Self::ContentBlockStart {
                index: block.index,
                content_block: ContentBlock::opening(block),
            },
            Change::Grew(Block { index, kind, text }) => {
                let delta = match kind {
                    Kind::Reasoning => BlockDelta::Thinking { thinking: text },
                    Kind::Text => BlockDelta::Text { text },
                    Kind::Call { .. } => BlockDelta::Input { partial_json: text },
                };
                Self::ContentBlockDelta { index, delta }
            }
            Change::Closed(block) => Self::ContentBlockStop { index: block.index },
        }
    }
}
