//! The response object and its items.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::tools::{Callee, Callees, ToolName};
use crate::http::blocks::{Block, Kind};
use crate::http::error::ErrorDetail;
use crate::http::openai::choices::PromptDetails;
use crate::http::openai::custom_tools::custom_input;
use crate::http::{new_id, unix_time};
use crate::request::{Ending, FinishReason, ToolCall};

const ID_PREFIX: &str = "resp_";

#[derive(Clone, Serialize, JsonSchema)]
pub struct Response {
    pub id: String,
    object: &'static str,
    created_at: i64,
    model: String,
    status: Status,
    error: Option<ResponseError>,
    incomplete_details: Option<IncompleteDetails>,
    pub output: Vec<OutputItem>,
    usage: Option<ResponseUsage>,
    /// Whether the response is kept
    pub store: bool,
    #[serde(flatten)]
    repeated: Repeated,
}

// The request's fields that a response repeats.
#[derive(Clone, Deserialize, Serialize, JsonSchema)]
pub struct Repeated {
    instructions: Option<String>,
    max_output_tokens: Option<Value>,
    metadata: Option<Map<String, Value>>,
    parallel_tool_calls: Option<bool>,
    previous_response_id: Option<String>,
    reasoning: Option<Value>,
    temperature: Option<f64>,
    text: Option<Value>,
    tool_choice: Option<Value>,
    tools: Option<Vec<Value>>,
    top_p: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Clone, Serialize, JsonSchema)]
struct ResponseError {
    code: &'static str,
    message: String,
}

#[derive(Clone, Serialize, JsonSchema)]
struct IncompleteDetails {
    reason: &'static str,
}

#[derive(Clone, Serialize, JsonSchema)]
struct ResponseUsage {
    input_tokens: usize,
    input_tokens_details: PromptDetails,
    output_tokens: usize,
    output_tokens_details: OutputDetails,
    total_tokens: usize,
}

#[derive(Clone, Serialize, JsonSchema)]
struct OutputDetails {
    reasoning_tokens: usize,
}

impl Response {
    pub fn new(model: &str, mut repeated: Repeated) -> Self {
        // Typed clients reject null in these fields.
        repeated.parallel_tool_calls.get_or_insert(true);
        repeated.tool_choice.get_or_insert("auto".into());
        repeated.tools.get_or_insert_default();
        Self {
            id: new_id(ID_PREFIX),
            object: "response",
            created_at: unix_time(),
            model: model.to_owned(),
            status: Status::InProgress,
            error: None,
            incomplete_details: None,
            output: Vec::new(),
            usage: None,
            store: false,
            repeated,
        }
    }

    pub fn item_id(&self, block: &Block) -> String {
        let prefix = match block.kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call { .. } => "fc",
        };
        format!("{prefix}_{}{}", &self.id[ID_PREFIX.len()..], block.index)
    }

    pub fn finish(&mut self, &Ending { reason, usage, .. }: &Ending) -> Status {
        let is_cut = reason == FinishReason::Length;
        self.status = if is_cut { Status::Incomplete } else { Status::Completed };
        self.incomplete_details =
            is_cut.then_some(IncompleteDetails { reason: "max_output_tokens" });
        self.usage = Some(ResponseUsage {
            input_tokens: usage.prompt_tokens,
            input_tokens_details: PromptDetails { cached_tokens: usage.cached_tokens },
            output_tokens: usage.completion_tokens,
            output_tokens_details: OutputDetails { reasoning_tokens: usage.reasoning_tokens },
            total_tokens: usage.total_tokens(),
        });
        self.status
    }

    pub fn fail(&mut self, error: &ErrorDetail) {
        (self.status, self.store) = (Status::Failed, false);
        self.error = Some(ResponseError { code: "server_error", message: error.message.clone() });
    }
}

#[derive(Clone, Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputItem {
    Reasoning {
        id: String,
        status: Status,
        summary: [(); 0],
        content: Vec<OutputPart>,
    },
    Message {
        id: String,
        status: Status,
        role: &'static str,
        content: Vec<OutputPart>,
    },
    FunctionCall {
        #[serde(flatten)]
        call: CallHead,
        arguments: String,
    },
    CustomToolCall {
        #[serde(flatten)]
        call: CallHead,
        input: String,
    },
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct CallHead {
    id: String,
    status: Status,
    call_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
    pub name: String,
}

#[derive(Clone, Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputPart {
    ReasoningText { text: String },
    OutputText { text: String, annotations: [(); 0], logprobs: [(); 0] },
}

impl OutputItem {
    /// An item that is in progress has no parts yet: an event adds its part.
    pub fn new(id: String, block: &Block, status: Status, callees: &Callees) -> Self {
        let part = OutputPart::of(block).filter(|_| status != Status::InProgress);
        let content = Vec::from_iter(part);
        match block.kind.clone() {
            Kind::Reasoning => Self::Reasoning { id, status, summary: [], content },
            Kind::Text => Self::Message { id, status, role: "assistant", content },
            Kind::Call { id: call_id, name } => {
                let Callee { tool: ToolName { namespace, name }, is_custom } = callees.get(&name);
                let text = block.text.clone();
                let input = is_custom.then(|| custom_input(&text)).flatten();
                let is_whole =
                    input.is_some() || !is_custom && ToolCall::parse_arguments(&text).is_some();
                let is_broken = !is_whole && status != Status::InProgress;
                let status = if is_broken { Status::Incomplete } else { status };
                let call = CallHead { id, status, call_id, namespace, name };
                match is_custom {
                    true => Self::CustomToolCall { call, input: input.unwrap_or(text) },
                    false => Self::FunctionCall { call, arguments: text },
                }
            }
        }
    }
}

impl OutputPart {
    pub fn of(block: &Block) -> Option<Self> {
        let text = block.text.clone();
        match block.kind {
            Kind::Reasoning => Some(Self::ReasoningText { text }),
            Kind::Text => Some(Self::OutputText { text, annotations: [], logprobs: [] }),
            Kind::Call { .. } => None,
        }
    }
}
