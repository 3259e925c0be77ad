//! Tools that are built into another provider's API. Agents list them unasked, so they are left out
//! of the prompt and named in a header, not refused.

use std::collections::BTreeSet;

use axum::http::{HeaderMap, HeaderName, HeaderValue};

pub const IGNORED_TOOLS_HEADER: HeaderName = HeaderName::from_static("x-ignored-tools");

pub const OPENAI_TOOLS: &[&str] = &[
    "apply_patch",
    "code_interpreter",
    "computer",
    "file_search",
    "image_generation",
    "local_shell",
    "mcp",
    "shell",
    "tool_search",
    "web_search",
];
pub const ANTHROPIC_TOOLS: &[&str] =
    &["advisor", "code_execution", "tool_search", "web_fetch", "web_search"];

#[derive(Default)]
pub struct IgnoredTools(BTreeSet<&'static str>);

impl IgnoredTools {
    /// Notes a tool's type if it is one of `hosted`, or a version of one such as
    /// `web_search_preview`. Returns whether it is.
    pub fn note(&mut self, kind: Option<&str>, hosted: &[&'static str]) -> bool {
        let is_version_of = |name: &&str| {
            let version = kind.and_then(|kind| kind.strip_prefix(name));
            version.is_some_and(|it| it.is_empty() || it.starts_with('_'))
        };
        let found = hosted.iter().copied().find(is_version_of);
        self.0.extend(found);
        found.is_some()
    }

    pub fn headers(self) -> HeaderMap {
        let names = Vec::from_iter(self.0).join(", ");
        let value = HeaderValue::try_from(names).ok().filter(|it| !it.is_empty());
        value.map(|value| (IGNORED_TOOLS_HEADER, value)).into_iter().collect()
    }
}
