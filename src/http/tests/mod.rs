mod operations;
mod replies;
mod requests;

use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

/// A body that both routes accept, with these fields added or replaced.
fn body(fields: Value) -> Value {
    let mut body = json!({"prompt": "a", "messages": [{"role": "user", "content": "a"}]});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}
