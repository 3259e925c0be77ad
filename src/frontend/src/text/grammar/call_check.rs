//! Checks a whole call that the model wrote where the grammar left it free.
//!
//! The reply's grammar has a branch for this, which starts with the hidden token. It takes a tool's
//! name, and then its arguments as JSON or its custom input.

use std::sync::Arc;
use std::time::{Duration, Instant};

use llguidance::Matcher;
use llguidance::toktrie::TokEnv;
use serde_json::Value;

use super::lark::{Lark, literal, one_of};
use super::{arguments, hidden_token};
use crate::request::{Tool, ToolCall};
use crate::text::reply::CallCheck;
use crate::text::schema_types::{listed, parts};

/// Other replies may be waiting. Real calls take a few milliseconds.
const MAX_CHECK_TIME: Duration = Duration::from_secs(1);

pub fn branch(lark: &mut Lark, tools: &[Tool]) -> String {
    let hidden = lark.hidden();
    let call = |tool: &Tool| match arguments::input_grammar(lark, tool) {
        Some(input) => format!("{} {hidden} {input}", literal(&tool.name)),
        None => format!("{} {}", literal(&tool.name), arguments::json(lark, tool)),
    };
    format!("{hidden} {}", one_of(tools.iter().map(call)))
}

/// `start` has taken no token, and `tools` have been rewritten.
pub fn new(start: Matcher, tokens: TokEnv, tools: Vec<Tool>) -> CallCheck {
    Arc::new(move |ToolCall { name, arguments, .. }: &ToolCall| {
        let (trie, began) = (tokens.tok_trie(), Instant::now());
        // The hidden token comes before each part.
        let accepts = |parts: &[&str]| {
            let mut matcher = start.clone();
            let spell =
                |part: &&str| [vec![hidden_token(trie)], trie.greedy_tokenize(part.as_bytes())];
            let take =
                |token| began.elapsed() < MAX_CHECK_TIME && matcher.consume_token(token).is_ok();
            parts.iter().flat_map(spell).flatten().all(take)
                && matcher.is_accepting().unwrap_or(false)
        };
        let tool = tools.iter().find(|tool| tool.name == *name);
        let (Some(tool), Some(arguments)) = (tool, ToolCall::parse_arguments(arguments)) else {
            return false;
        };
        if tool.grammar.is_some() {
            let input = arguments.get(Tool::INPUT).and_then(Value::as_str);
            return input.is_some_and(|input| arguments.len() == 1 && accepts(&[name, input]));
        }
        let (mut arguments, schema) = (Value::Object(arguments), tool.parameters.as_ref());
        accepts(&[&format!("{name}{arguments}")])
            || schema.is_some_and(|schema| {
                sort_keys(&mut arguments, schema, vec![schema]);
                accepts(&[&format!("{name}{arguments}")])
            })
    })
}

/// The grammar takes keys only in the schema's order, and then those that it does not list.
fn sort_keys(value: &mut Value, root: &Value, schemas: Vec<&Value>) {
    if !value.is_array() && !value.is_object() {
        return;
    }
    let schemas = parts(root, schemas);
    for (index, item) in value.as_array_mut().into_iter().flatten().enumerate() {
        let inner =
            schemas.iter().map(|it| listed(it, "prefixItems").get(index).unwrap_or(&it["items"]));
        sort_keys(item, root, inner.collect());
    }
    let Value::Object(members) = value else { return };
    for (key, member) in members.iter_mut() {
        let inner = schemas
            .iter()
            .map(|it| it["properties"].get(key).unwrap_or(&it["additionalProperties"]));
        sort_keys(member, root, inner.collect());
    }
    // In a union, the branch that lists the most of the keys decides.
    let mut lists =
        Vec::from_iter(schemas.iter().rev().filter_map(|it| it["properties"].as_object()));
    if schemas.iter().any(|it| it.get("anyOf").is_some()) {
        lists
            .sort_by_cached_key(|list| members.keys().filter(|&it| !list.contains_key(it)).count());
    }
    let mut unsorted = std::mem::take(members);
    members.extend(
        lists.iter().flat_map(|it| it.keys()).filter_map(|it| unsorted.swap_remove_entry(it)),
    );
    members.extend(unsorted);
}
