//! OpenAI's API: chat completions, text completions, responses and embeddings.

mod chat;
mod chat_calls;
mod choices;
mod completions;
mod conversation;
mod custom_tools;
pub mod embeddings;
pub mod responses;
mod tools;

pub use chat::ChatCompletion;
pub use choices::Choices;
pub use completions::TextCompletion;
pub use conversation::{CHAT_FIELDS, read_chat};
pub use responses::Responses;
