//! llama-server's native routes. Its OpenAI and Anthropic routes are in those APIs' modules.

mod completion;
mod prompts;
pub mod props;
mod settings;
pub mod slots;
pub mod text;

pub use completion::RawCompletion;
