mod decoding;
mod dialects;
mod grammars;
mod loading;
mod parsing;
mod stops;
mod templates;
mod tool_templates;
