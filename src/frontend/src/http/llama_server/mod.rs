//! llama-server's own routes. Its OpenAI and Anthropic routes are those dialects'.

mod completion;
mod prompts;
pub mod props;
mod settings;
pub mod slots;
pub mod text;

pub use completion::RawCompletion;
