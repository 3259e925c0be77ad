//! The events of a streamed response.

use schemars::JsonSchema;
use serde::Serialize;

use super::output::{OutputItem, OutputPart, Response, Status};
use super::tools::Callees;
use crate::http::blocks::{Block, Kind};
use crate::http::error::ErrorDetail;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ResponseEvent")]
pub struct Numbered {
    #[serde(flatten)]
    pub event: ResponseEvent,
    pub sequence_number: usize,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type")]
#[rustfmt::skip]
pub enum ResponseEvent {
    #[serde(rename = "response.created")]
    Created { response: Box<Response> },
    #[serde(rename = "response.in_progress")]
    InProgress { response: Box<Response> },
    #[serde(rename = "response.output_item.added")]
    ItemAdded { output_index: usize, item: OutputItem },
    #[serde(rename = "response.content_part.added")]
    PartAdded { #[serde(flatten)] at: ContentIndex, part: OutputPart },
    #[serde(rename = "response.reasoning_text.delta")]
    ReasoningDelta { #[serde(flatten)] at: ContentIndex, delta: String },
    #[serde(rename = "response.output_text.delta")]
    TextDelta { #[serde(flatten)] at: ContentIndex, delta: String, logprobs: [(); 0] },
    #[serde(rename = "response.function_call_arguments.delta")]
    ArgumentsDelta { #[serde(flatten)] at: ContentIndex, delta: String },
    #[serde(rename = "response.reasoning_text.done")]
    ReasoningDone { #[serde(flatten)] at: ContentIndex, text: String },
    #[serde(rename = "response.output_text.done")]
    TextDone { #[serde(flatten)] at: ContentIndex, text: String, logprobs: [(); 0] },
    #[serde(rename = "response.function_call_arguments.done")]
    ArgumentsDone { #[serde(flatten)] at: ContentIndex, name: String, arguments: String },
    #[serde(rename = "response.custom_tool_call_input.delta")]
    InputDelta { #[serde(flatten)] at: ContentIndex, delta: String },
    #[serde(rename = "response.custom_tool_call_input.done")]
    InputDone { #[serde(flatten)] at: ContentIndex, input: String },
    #[serde(rename = "response.content_part.done")]
    PartDone { #[serde(flatten)] at: ContentIndex, part: OutputPart },
    #[serde(rename = "response.output_item.done")]
    ItemDone { output_index: usize, item: OutputItem },
    #[serde(rename = "response.completed")]
    Completed { response: Box<Response> },
    #[serde(rename = "response.incomplete")]
    Incomplete { response: Box<Response> },
    #[serde(rename = "response.failed")]
    Failed { response: Box<Response> },
    #[serde(rename = "error")]
    Error { code: &'static str, message: String, param: Option<String>, error: ErrorDetail },
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct ContentIndex {
    item_id: String,
    output_index: usize,
    /// Always zero: an item has one part
    content_index: usize,
}

impl ContentIndex {
    fn new(item_id: String, block: &Block) -> Self {
        Self { item_id, output_index: block.index, content_index: 0 }
    }
}

impl ResponseEvent {
    /// OpenAI's API reference has the fields flat, but OpenAI's SDK raises only if they are nested.
    pub fn error(error: ErrorDetail) -> Self {
        let (message, param) = (error.message.clone(), error.param.clone());
        Self::Error { code: error.r#type, message, param, error }
    }
}

pub fn opened(item_id: String, block: Block, callees: &Callees) -> Vec<ResponseEvent> {
    let item = OutputItem::new(item_id.clone(), &block, Status::InProgress, callees);
    let at = ContentIndex::new(item_id, &block);
    let part = OutputPart::of(&block).map(|part| ResponseEvent::PartAdded { at, part });
    [ResponseEvent::ItemAdded { output_index: block.index, item }].into_iter().chain(part).collect()
}

/// A custom tool's input is inside JSON, so it is sent when that is whole.
pub fn grew(item_id: String, block: Block, callees: &Callees) -> Option<ResponseEvent> {
    let (at, delta) = (ContentIndex::new(item_id, &block), block.text);
    match block.kind {
        Kind::Reasoning => Some(ResponseEvent::ReasoningDelta { at, delta }),
        Kind::Text => Some(ResponseEvent::TextDelta { at, delta, logprobs: [] }),
        Kind::Call { name, .. } if callees.get(&name).is_custom => None,
        Kind::Call { .. } => Some(ResponseEvent::ArgumentsDelta { at, delta }),
    }
}

pub fn closed(item_id: String, block: Block, item: OutputItem) -> Vec<ResponseEvent> {
    let at = ContentIndex::new(item_id, &block);
    let part = OutputPart::of(&block).map(|part| ResponseEvent::PartDone { at: at.clone(), part });
    let Block { index: output_index, text, .. } = block;
    let mut events = match &item {
        OutputItem::Reasoning { .. } => vec![ResponseEvent::ReasoningDone { at, text }],
        OutputItem::Message { .. } => vec![ResponseEvent::TextDone { at, text, logprobs: [] }],
        OutputItem::FunctionCall { call, .. } => {
            vec![ResponseEvent::ArgumentsDone { at, name: call.name.clone(), arguments: text }]
        }
        OutputItem::CustomToolCall { input, .. } => vec![
            ResponseEvent::InputDelta { at: at.clone(), delta: input.clone() },
            ResponseEvent::InputDone { at, input: input.clone() },
        ],
    };
    events.extend(part.into_iter().chain([ResponseEvent::ItemDone { output_index, item }]));
    events
}
