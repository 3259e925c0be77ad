//! Fields that other servers honour and that would change the answer. Ignoring one would be a
//! silent lie, so each is refused unless its value asks for nothing.

use std::collections::HashMap;

use serde_json::Value;
use serde_json::value::RawValue;

use super::body::JsonBody;
use crate::request::Failure;

/// Fields, and their harmless values as JSON. `null` is always harmless.
const UNSUPPORTED: &[(&[&str], &[&str])] = &[
    (&["best_of"], &["1"]),
    (&["use_beam_search", "include_stop_str_in_output"], &["false"]),
    (&["suffix"], &[r#""""#]),
    (&["bad_words", "lora"], &["[]"]),
    (&["prompt_logprobs", "truncate_prompt_tokens", "allowed_token_ids"], &[]),
    (&["skip_special_tokens"], &["true"]),
    (&["dynatemp_range"], &["0"]),
    // Tools and structured output.
    (&["tools", "functions"], &["[]"]),
    (&["tool_choice", "function_call"], &[r#""none""#, r#""auto""#]),
    (&["response_format"], &[r#"{"type":"text"}"#, "{}"]),
    (&["grammar"], &[r#""""#]),
    (&["json_schema", "structured_outputs"], &[]),
    (&["guided_json", "guided_regex", "guided_choice", "guided_grammar"], &[]),
    // Templates and media.
    (&["chat_template", "audio"], &[]),
    (&["chat_template_kwargs"], &["{}"]),
    (&["add_generation_prompt"], &["true"]),
    (&["continue_final_message"], &["false"]),
    (&["modalities"], &[r#"["text"]"#]),
];

pub fn refuse_unsupported(body: &JsonBody) -> Result<(), Failure> {
    let given: HashMap<String, &RawValue> = body.parse()?;
    for &(fields, harmless) in UNSUPPORTED {
        for &field in fields {
            if given.get(field).is_some_and(|value| !is_harmless(value, harmless)) {
                let allowed = harmless.first().unwrap_or(&"null");
                let problem = format!("not supported: leave it out or set it to {allowed}");
                return Err(Failure::invalid(field, problem));
            }
        }
    }
    Ok(())
}

fn is_harmless(value: &RawValue, harmless: &[&str]) -> bool {
    match serde_json::from_str(value.get()) {
        Ok(Value::Null) => true,
        Ok(Value::Number(number)) => harmless.iter().any(|it| it.parse().ok() == number.as_f64()),
        Ok(other) => harmless.contains(&other.to_string().as_str()),
        Err(_) => false,
    }
}
