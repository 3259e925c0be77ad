//! Finds the subschema that llguidance refuses. It does not say, so each is compiled alone.

use std::collections::HashSet;
use std::ptr::from_ref;

use serde_json::Value;

use super::{MAX_LOGGED, Rewriter, Steps, Use};
use crate::text::schema_types::listed;

/// How llguidance starts its message about a schema that no value matches.
const UNSATISFIABLE: &str = "Unsatisfiable";

/// Puts the JSON path of the innermost schema at fault before the reason for its refusal.
/// `refusal_of` compiles a rewritten schema, and `reason` is why the whole of `schema` was refused.
pub fn locate(
    schema: &Value,
    reason: String,
    purpose: Use,
    steps: &Steps,
    refusal_of: &dyn Fn(Value) -> Option<String>,
) -> String {
    // The skipped keywords have been logged already.
    let rewriter = Rewriter { skipped: MAX_LOGGED, ..Rewriter::new(schema, purpose, steps) };
    let mut search = Search { rewriter, refusal_of, ancestors: Vec::new(), seen: HashSet::new() };
    let (node, reason) = search.innermost(schema, reason);
    format!("{}: {}", search.rewriter.document.path(node, ""), without_definition(&reason))
}

struct Search<'a> {
    rewriter: Rewriter<'a>,
    refusal_of: &'a dyn Fn(Value) -> Option<String>,
    ancestors: Vec<*const Value>,
    seen: HashSet<*const Value>,
}

impl<'a> Search<'a> {
    /// A schema that refers to an ancestor is refused along with it, and gives that ancestor.
    fn innermost(&mut self, node: &'a Value, reason: String) -> (&'a Value, String) {
        self.ancestors.push(from_ref(node));
        let mut found = (node, reason.clone());
        for (child, is_needed) in self.children(node) {
            let fault = if self.ancestors.contains(&from_ref(child)) {
                (child, reason.clone())
            } else {
                let explains = |own: &String| explains(own, is_needed, &reason);
                let Some(own) = self.refusal(child).filter(explains) else { continue };
                self.innermost(child, own)
            };
            let is_inside = !self.ancestors.contains(&from_ref(fault.0));
            if !std::ptr::eq(fault.0, node) {
                found = fault;
            }
            if is_inside {
                break;
            }
        }
        self.ancestors.pop();
        found
    }

    fn refusal(&mut self, node: &'a Value) -> Option<String> {
        if !self.seen.insert(from_ref(node)) || !self.rewriter.steps.allow(1) {
            return None;
        }
        (self.refusal_of)(self.rewriter.standalone(node).ok()?)
    }

    /// The subschemas, and whether no value matches `node` if none matches them. Those come first.
    fn children(&self, node: &'a Value) -> Vec<(&'a Value, bool)> {
        let members = |keyword: &str| node[keyword].as_object().into_iter().flatten();
        let under =
            |keywords: &'static [&str]| keywords.iter().flat_map(move |it| listed(node, it));
        let required: HashSet<_> = under(&["required"]).filter_map(Value::as_str).collect();
        let has_items = node["minItems"].as_u64().is_some_and(|least| least > 0);
        let optional = &["anyOf", "oneOf", "then", "else", "additionalProperties", "propertyNames"];

        let mut children = Vec::from_iter(self.rewriter.document.target(node).map(|it| (it, true)));
        children
            .extend(members("properties").map(|(key, it)| (it, required.contains(key.as_str()))));
        children.extend(under(&["allOf", "contains"]).map(|it| (it, true)));
        children
            .extend(under(&["prefixItems", "items", "additionalItems"]).map(|it| (it, has_items)));
        children.extend(under(optional).map(|it| (it, false)));
        children.extend(members("patternProperties").map(|(_, it)| (it, false)));
        children.sort_by_key(|&(_, is_needed)| !is_needed);
        children
    }
}

/// Whether a subschema's `own` refusal is the cause of its parent's.
fn explains(own: &str, is_needed: bool, parents: &str) -> bool {
    let cause = without_definition(own).rsplit(": ").next().unwrap_or(own);
    parents.contains(cause)
        || is_needed && [own, parents].iter().all(|it| it.contains(UNSATISFIABLE))
}

/// llguidance names a definition of the rewritten schema, which the user has never seen.
fn without_definition(reason: &str) -> &str {
    reason.split_once("\n  while processing").map_or(reason, |(before, _)| before)
}
