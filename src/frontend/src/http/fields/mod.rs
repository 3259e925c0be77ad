//! Request fields that several APIs take, and the means to read the rest.

mod billing_line;
mod format;
mod hosted_tools;
mod media;
mod pooling;
mod prompt_list;
mod reply;
mod samplers;
mod template;
mod text;
mod text_or_list;
mod thinking;
pub mod unsupported;

pub use format::{FormatFields, ResponseFormat};
pub use hosted_tools::{ANTHROPIC_TOOLS, IGNORED_TOOLS_HEADER, IgnoredTools, OPENAI_TOOLS};
pub use pooling::{PoolingFields, PoolingUsage};
pub use prompt_list::PromptList;
pub use reply::ReplyFields;
pub use samplers::{SAMPLER_ORDER, SamplerFields};
pub use template::TemplateFields;
pub use text::{Source, Text, TextPart, append, append_line};
pub use text_or_list::TextOrList;
pub use thinking::{ThinkingFields, set_reasoning_effort};

use crate::request::Failure;

pub fn required<T>(field: &str, value: Option<T>) -> Result<T, Failure> {
    value.ok_or_else(|| Failure::invalid(field, "is required"))
}

/// Converts the items of the list `field`. An error's field path is prefixed with its item's path.
pub fn each<T, U>(
    field: &str,
    items: impl IntoIterator<Item = T>,
    mut convert: impl FnMut(T) -> Result<U, Failure>,
) -> Result<Vec<U>, Failure> {
    let located = |(at, item)| convert(item).map_err(|it| inside(&format!("{field}[{at}]"), it));
    items.into_iter().enumerate().map(located).collect()
}

pub fn inside(parent: &str, failure: Failure) -> Failure {
    match failure {
        Failure::Invalid { field, problem } => {
            Failure::invalid(format!("{parent}.{field}"), problem)
        }
        other => other,
    }
}

pub fn not_one_of(field: &str, allowed: &str, found: &str) -> Failure {
    Failure::invalid(field, format!("must be {allowed}, not {found:?}"))
}
