//! Requests and replies as every API shares them. The engine's half is token ids only.

mod chat;
mod event;
mod media;
mod options;
mod pairing;
mod pooling;
mod prompt;

pub use chat::{Chat, ChatEnding, Message, Role, THINKING_SWITCHES, Tool, ToolCall, ToolChoice};
pub use event::{
    CallDelta, Candidate, Completion, Echo, Ending, Event, Output, Timings, TokenLogprobs, Usage,
};
pub use media::{Attachment, MediaKind, MediaSource};
pub use options::{Format, ReplyOptions, service_class};
pub use pooling::{EmbedRequest, EmbeddingInput, Pooled, PoolingOptions, Ranked, RerankRequest};
pub use prompt::Prompt;
pub use slabserve_engine::request::*;
