//! Writes out the stored items that a request refers to, so that the rest of the route sees a
//! request with its whole conversation.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Bytes;
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::output::OutputItem;
use super::store::{Item, ResponseStore};
use super::stored::not_stored;
use crate::http::body::JsonBody;
use crate::http::error::ApiError;
use crate::http::fields::TextOrList;
use crate::http::new_id;
use crate::request::Failure;
use crate::service::KeyScope;

#[derive(Deserialize, JsonSchema)]
pub struct StoreFields {
    /// A stored response whose input and output come before `input`
    previous_response_id: Option<String>,
    /// Whether to keep the response, which is the default
    store: Option<bool>,
}

#[derive(Deserialize)]
struct Input<'a> {
    #[serde(borrow)]
    input: Option<TextOrList<Vec<&'a RawValue>>>,
}

#[derive(Deserialize)]
struct Reference {
    r#type: Option<String>,
    role: Option<String>,
    id: String,
}

/// A request's whole conversation.
pub struct History {
    items: Vec<Source>,
    /// How many of them come from the previous response.
    earlier: usize,
    pub is_to_be_stored: bool,
}

enum Source {
    Stored(Arc<Item>),
    Sent(Box<RawValue>),
}

impl History {
    pub fn read(body: &JsonBody, store: &ResponseStore, scope: KeyScope) -> Result<Self, ApiError> {
        let StoreFields { previous_response_id, store: wish } = body.parse()?;
        let mut items = Vec::new();
        if let Some(id) = previous_response_id {
            let entry = store.get(scope, &id).ok_or_else(|| not_stored("previous_response_id"))?;
            items.extend(entry.items().cloned().map(Source::Stored));
        }
        let earlier = items.len();
        match body.parse::<Input>()?.input {
            Some(TextOrList::Text(text)) => {
                let message = BTreeMap::from([("role", "user"), ("content", &text)]);
                items.push(Source::Sent(raw(&message)));
            }
            Some(TextOrList::List(list)) => {
                for (index, sent) in list.into_iter().enumerate() {
                    let missing = || not_stored(&format!("input[{index}].id"));
                    items.push(match referred_id(sent) {
                        Some(id) => Source::Stored(store.item(scope, &id).ok_or_else(missing)?),
                        None => Source::Sent(sent.to_owned()),
                    });
                }
            }
            None => {}
        }
        Ok(Self { items, earlier, is_to_be_stored: wish != Some(false) })
    }

    /// How many bytes the stored items add to the body.
    pub fn added_bytes(&self) -> usize {
        let stored = self.items.iter().filter(|item| matches!(item, Source::Stored(_)));
        stored.map(|item| item.json().len()).sum()
    }

    /// The body with every item in its `input`.
    pub fn written_into(&self, body: &JsonBody) -> Vec<u8> {
        let items = Vec::from_iter(self.items.iter().map(Source::json)).join(&b',');
        body.with_field("input", &[b"[", &items[..], b"]"])
    }

    /// Numbers the item at fault as the client's own `input` does.
    pub fn renumber(&self, failure: Failure) -> Failure {
        let Failure::Invalid { field, problem } = &failure else { return failure };
        let parts = field.strip_prefix("input[").and_then(|rest| rest.split_once(']'));
        let Some((Ok(index), rest)) = parts.map(|(index, rest)| (index.parse::<usize>(), rest))
        else {
            return failure;
        };
        match index.checked_sub(self.earlier) {
            Some(own) => Failure::invalid(format!("input[{own}]{rest}"), problem),
            None => Failure::invalid("previous_response_id", format!("{field}: {problem}")),
        }
    }

    pub fn into_items(self) -> Vec<Arc<Item>> {
        let item = |source| match source {
            Source::Stored(item) => item,
            Source::Sent(json) => input_item(&json).into(),
        };
        self.items.into_iter().map(item).collect()
    }
}

impl Source {
    fn json(&self) -> &[u8] {
        match self {
            Self::Stored(item) => &item.json,
            Self::Sent(json) => json.get().as_bytes(),
        }
    }
}

pub fn too_large(limit: usize) -> ApiError {
    let message =
        format!("input: with its stored items, the body is over {limit} bytes (--max-body)");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

/// A reference may leave out its type, as a message may.
fn referred_id(item: &RawValue) -> Option<String> {
    let Reference { r#type, role, id } = serde_json::from_str(item.get()).ok()?;
    r#type.map_or(role.is_none(), |it| it == "item_reference").then_some(id)
}

/// Gives an item the form in which it is listed: with an id, a type and content in parts.
fn input_item(json: &RawValue) -> Item {
    let mut fields: BTreeMap<String, Box<RawValue>> =
        serde_json::from_str(json.get()).unwrap_or_default();
    let text = |name: &str| serde_json::from_str::<String>(fields.get(name)?.get()).ok();
    let (r#type, role) = (text("type").unwrap_or("message".into()), text("role"));
    let key = new_id(if r#type == "message" { "msg_" } else { "item_" });
    let id = text("id").unwrap_or_else(|| key.clone());
    if let Some(content) = text("content").filter(|_| r#type == "message") {
        let part = if role.as_deref() == Some("assistant") { "output_text" } else { "input_text" };
        fields
            .insert("content".into(), raw(&[BTreeMap::from([("type", part), ("text", &content)])]));
    }
    fields.extend([("id".into(), raw(&id)), ("type".into(), raw(&r#type))]);
    Item { key, id, json: to_bytes(&fields) }
}

pub fn output_item(item: &OutputItem) -> Arc<Item> {
    let json = to_bytes(item);
    let Reference { id, .. } = serde_json::from_slice(&json).expect("an output item has an id");
    Item { key: id.clone(), id, json }.into()
}

/// JSON with no spare capacity, so that the store counts all of its memory.
pub fn to_bytes(value: &impl Serialize) -> Bytes {
    Box::<str>::from(raw(value)).into_boxed_bytes().into()
}

fn raw(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("every key is a string")
}
