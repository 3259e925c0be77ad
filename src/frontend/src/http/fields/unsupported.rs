//! Fields that other servers honour and that would change the answer. Ignoring one would mislead
//! the client, so each is refused unless it has its neutral value.

use std::collections::HashMap;

use serde_json::Value;
use serde_json::value::RawValue;

use crate::http::body::JsonBody;
use crate::request::Failure;

/// Fields, and their harmless values as JSON. `null` is always harmless. A dot looks one level in.
pub type Unsupported = &'static [(&'static [&'static str], &'static [&'static str])];

pub const EVERYWHERE: Unsupported = &[
    // Sampling.
    (&["best_of"], &["1"]),
    (&["use_beam_search"], &["false"]),
    (&["dynatemp_range", "n_indent", "no_repeat_ngram_size"], &["0"]),
    (&["min_keep"], &["0", "1"]),
    (&["bad_words", "logits_processors", "lora"], &["[]"]),
    (&["allowed_token_ids", "lora_path", "adapters"], &[]),
    (&["t_max_predict_ms"], &["-1", "0"]),
    (&["bad_words_ids", "suppress_tokens"], &["[]"]),
    (&["options"], &["{}"]),
    // Grammars.
    (&["format"], &[r#""""#]),
    (&["grammar_lazy"], &["false"]),
    (&["guided_whitespace_pattern", "structural_tag", "regex", "ebnf"], &[]),
    (&["structured_outputs.whitespace_pattern", "structured_outputs.structural_tag"], &[]),
    (&["structured_outputs.disable_any_whitespace"], &["false"]),
    (&["structured_outputs.disable_additional_properties"], &["false"]),
    // The prompt.
    (&["suffix"], &[r#""""#]),
    (&["truncate_prompt_tokens", "prompt_embeds"], &[]),
    (&["image_data", "video_data", "multimodal_data", "images"], &["[]"]),
    (&["mm_processor_kwargs", "media_io_kwargs"], &["{}"]),
    // What the reply holds.
    (&["include_stop_str_in_output", "post_sampling_probs"], &["false"]),
    (&["return_tokens_as_token_ids"], &["false"]),
    (&["skip_special_tokens", "include_reasoning"], &["true"]),
    (&["prompt_logprobs", "audio"], &[]),
    (&["response_fields"], &["[]"]),
    (&["modalities"], &[r#"["text"]"#]),
];

pub const IN_CHATS: Unsupported = &[
    (&["echo", "add_special_tokens"], &["false"]),
    (&["chat_template", "web_search_options"], &[]),
    (&["functions", "documents"], &["[]"]),
    (&["function_call"], &[r#""none""#, r#""auto""#]),
    (&["reasoning_format"], &[r#""auto""#, r#""deepseek""#]),
];

/// Anthropic's API has this field, but OpenAI's take a system message instead.
pub const SYSTEM: Unsupported = &[(&["system"], &[r#""""#, "[]"])];

pub const IN_RAW_PROMPTS: Unsupported = &[
    (&["system"], &[r#""""#]),
    (&["reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"], &["-1"]),
    (&["add_special_tokens"], &["true"]),
    (&["tools"], &["[]"]),
    (&["tool_choice"], &[r#""none""#, r#""auto""#]),
];

/// Leaving one of these out would lose what the caller asked for, and another field can carry it.
const REPLACEMENTS: [(&str, &str); 9] = [
    ("conversation", "previous_response_id"),
    ("system", "a chat with a system message"),
    ("format", "response_format"),
    ("options", "top-level fields such as temperature and max_tokens"),
    ("images", "a chat with image_url parts"),
    ("functions", "tools"),
    ("function_call", "tool_choice"),
    ("regex", "structured_outputs.regex"),
    ("ebnf", "grammar"),
];

type Object<'a> = HashMap<String, &'a RawValue>;

pub fn refuse(body: &JsonBody, unsupported: Unsupported) -> Result<(), Failure> {
    for &(fields, harmless) in unsupported {
        for &field in fields {
            if find(body, field).is_some_and(|value| !is_harmless(value, harmless)) {
                let allowed = harmless.first().unwrap_or(&"null");
                let problem = match REPLACEMENTS.iter().find(|(name, _)| *name == field) {
                    Some((_, other)) => format!("not supported: use {other} instead"),
                    None => format!("not supported: leave it out or set it to {allowed}"),
                };
                return Err(Failure::invalid(field, problem));
            }
        }
    }
    Ok(())
}

fn find<'a>(body: &JsonBody<'a>, field: &str) -> Option<&'a RawValue> {
    let Some((outer, inner)) = field.split_once('.') else { return body.field(field) };
    serde_json::from_str::<Object>(body.field(outer)?.get()).ok()?.remove(inner)
}

fn is_harmless(value: &RawValue, harmless: &[&str]) -> bool {
    match serde_json::from_str(value.get()) {
        Ok(Value::Null) => true,
        Ok(Value::Number(number)) => harmless.iter().any(|it| it.parse().ok() == number.as_f64()),
        Ok(other) => harmless.iter().any(|it| it.parse::<Value>().is_ok_and(|it| it == other)),
        Err(_) => false,
    }
}
