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

    fn whole(block: Block) -> Self {
        let block = text_if_broken(block);
        let Kind::Call { id, name } = block.kind.clone() else { return Self::opening(block) };
        let input = ToolCall::parse_arguments(&block.text).expect("a broken call has become text");
        Self::ToolUse { id, name, input }
    }
}

/// `input` can only be an object, so a call whose arguments do not parse is given as text.
fn text_if_broken(block: Block) -> Block {
    match &block.kind {
        Kind::Call { name, .. } if ToolCall::parse_arguments(&block.text).is_none() => {
            Block { index: block.index, kind: Kind::Text, text: format!("{name}({})", block.text) }
        }
        _ => block,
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

impl MessageEvent {
    /// A call is held until it ends, because only then is the type of its block known.
    pub fn of(change: Change) -> Vec<Self> {
        match change {
            Change::Opened(Block { kind: Kind::Call { .. }, .. })
            | Change::Grew(Block { kind: Kind::Call { .. }, .. }) => Vec::new(),
            Change::Opened(block) => vec![Self::start(block)],
            Change::Grew(block) => vec![Self::delta(block)],
            Change::Closed(call @ Block { kind: Kind::Call { .. }, index, .. }) => {
                let block = text_if_broken(call);
                let empty = Block { index, kind: block.kind.clone(), text: String::new() };
                vec![Self::start(empty), Self::delta(block), Self::ContentBlockStop { index }]
            }
            Change::Closed(block) => vec![Self::ContentBlockStop { index: block.index }],
        }
    }

    fn start(block: Block) -> Self {
        Self::ContentBlockStart { index: block.index, content_block: ContentBlock::opening(block) }
    }

    fn delta(Block { index, kind, text }: Block) -> Self {
        let delta = match kind {
            Kind::Reasoning => BlockDelta::Thinking { thinking: text },
            Kind::Text => BlockDelta::Text { text },
            Kind::Call { .. } => BlockDelta::Input { partial_json: text },
        };
        Self::ContentBlockDelta { index, delta }
    }
}
