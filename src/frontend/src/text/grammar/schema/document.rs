//! A user's schema as a whole: where its references lead, and where each part of it is.

use std::collections::HashMap;
use std::ptr::from_ref;

use percent_encoding::percent_decode_str;
use reqwest::Url;
use serde_json::Value;

use super::steps::Steps;

pub struct Document<'a> {
    pub root: &'a Value,
    /// The target of each subschema's `$ref`.
    targets: HashMap<*const Value, &'a Value>,
    pub steps: &'a Steps<'a>,
}

#[derive(Default)]
struct Index<'a> {
    named: HashMap<Url, &'a Value>,
    references: Vec<(&'a Value, Url)>,
}

impl<'a> Document<'a> {
    pub fn new(root: &'a Value, steps: &'a Steps<'a>) -> Self {
        let (mut index, base) = (Index::default(), Url::parse("file:///").expect("it is a URL"));
        index.named.insert(base.clone(), root);
        index.add(root, &base);
        let resolve = |(node, url): &(&'a Value, Url)| {
            let fragment = percent_decode_str(url.fragment().unwrap_or("")).decode_utf8_lossy();
            let mut resource = url.clone();
            resource.set_fragment(None);
            let inside = || index.named.get(&resource)?.pointer(&fragment);
            // Generators give every property an id, and still mean `#` to be the root.
            let is_local = node["$ref"].as_str()?.starts_with('#');
            let from_root = || root.pointer(&fragment).filter(|_| is_local);
            let target = index.named.get(url).copied().or_else(inside).or_else(from_root)?;
            Some((from_ref(*node), target))
        };
        let targets = index.references.iter().filter_map(resolve).collect();
        Self { root, targets, steps }
    }

    pub fn target(&self, node: &Value) -> Option<&'a Value> {
        self.targets.get(&from_ref(node)).copied()
    }

    /// Up to draft 7, a validator ignores the keywords beside a `$ref`.
    pub fn ignores_siblings(&self) -> bool {
        self.root["$schema"].as_str().is_some_and(|uri| uri.contains("draft-0"))
    }

    /// `nullable` is OpenAPI's, so it means nothing in a schema that names a draft of its own.
    pub fn is_nullable(&self, node: &Value) -> bool {
        node["nullable"] == true
            && !self.root["$schema"].as_str().is_some_and(|uri| uri.contains("json-schema.org"))
    }

    /// The JSON path of a keyword, such as `$.properties.tags.uniqueItems`.
    pub fn path(&self, node: &Value, keyword: &str) -> String {
        let keyword = if keyword.is_empty() { String::new() } else { step(keyword) };
        format!("${}{keyword}", path_from(self.root, node).unwrap_or_default())
    }
}

impl<'a> Index<'a> {
    fn add(&mut self, node: &'a Value, base: &Url) {
        // Each reference copies its base, so a long one would multiply the schema's size.
        const MAX_URL_BYTES: usize = 1024;
        let id = node["$id"].as_str().or(node["id"].as_str()).and_then(|id| base.join(id).ok());
        let id = id.filter(|id| id.as_str().len() <= MAX_URL_BYTES).map(|mut id| {
            if id.fragment() == Some("") {
                id.set_fragment(None);
            }
            id
        });
        let base = id.as_ref().unwrap_or(base);
        let anchor = node["$anchor"].as_str().and_then(|it| base.join(&format!("#{it}")).ok());
        let is_pointer = |url: &Url| url.fragment().is_some_and(|it| it.starts_with('/'));
        for name in id.iter().cloned().chain(anchor).filter(|name| !is_pointer(name)) {
            self.named.entry(name).or_insert(node);
        }
        if let Some(url) = node["$ref"].as_str().and_then(|it| base.join(it).ok()) {
            self.references.push((node, url));
        }
        let members = node.as_object().into_iter().flat_map(|it| it.values());
        members.chain(node.as_array().into_iter().flatten()).for_each(|it| self.add(it, base));
    }
}

fn path_from(value: &Value, node: &Value) -> Option<String> {
    match value {
        _ if std::ptr::eq(value, node) => Some(String::new()),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| path_from(item, node).map(|rest| format!("[{index}]{rest}"))),
        Value::Object(members) => {
            members.iter().find_map(|(key, it)| path_from(it, node).map(|rest| step(key) + &rest))
        }
        _ => None,
    }
}

fn step(key: &str) -> String {
    let is_plain =
        !key.is_empty() && key.chars().all(|it| it.is_alphanumeric() || "_$".contains(it));
    if is_plain { format!(".{key}") } else { format!("[{}]", Value::from(key)) }
}
