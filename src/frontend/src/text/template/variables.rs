//! The variables that a template is given. A few expect more than transformers gives them.

use std::collections::BTreeMap;

use minijinja::value::{Kwargs, Serde};
use minijinja::{Error, Template, Value, functions};
use serde_json::Value as Json;

use super::python::strftime_now;
use super::tojson::tojson;
use crate::request::Chat;

pub struct Variables {
    /// SmolLM3's name for `tools`.
    has_xml_tools: bool,
    /// FireFunction takes its tools as JSON text in `functions`, and the date in `datetime`.
    has_functions: bool,
    has_datetime: bool,
    /// Jinja lets a template assign only to namespaces, but some were written for llama.cpp's
    /// engine, which has no such rule.
    changes_messages: bool,
}

impl Variables {
    pub fn of(template: &Template) -> Self {
        let names = template.undeclared_variables(false);
        let replaces_tools = |name: &str| names.contains(name) && !names.contains("tools");
        Self {
            has_xml_tools: replaces_tools("xml_tools"),
            has_functions: replaces_tools("functions"),
            has_datetime: names.contains("datetime"),
            changes_messages: template.source().contains("set message."),
        }
    }

    pub fn fill(
        &self,
        chat: &Chat,
        messages: Vec<Json>,
        tools: Option<Vec<Json>>,
        opens_reply: bool,
    ) -> Result<Value, Error> {
        let mut values = BTreeMap::from([("documents", Value::from(()))]);
        if self.has_xml_tools {
            values.insert("xml_tools", Serde(&tools).into());
        }
        if self.has_functions {
            let functions = Vec::from_iter(tools.iter().flatten().map(|tool| &tool["function"]));
            let options = Kwargs::from_iter([("indent", Value::from(4))]);
            values
                .insert("functions", tojson(&Serde(functions).into(), None, None, options)?.into());
        }
        if self.has_datetime {
            // The time of day would change the prompt with every request.
            values.insert("datetime", strftime_now("%Y-%m-%d")?.into());
        }
        values.extend(
            chat.template_variables.iter().map(|(name, it)| (&**name, Value::from(Serde(it)))),
        );

        let convert = |message: &Json| match Value::from(Serde(message)) {
            message if self.changes_messages => functions::namespace(Some(message.into())),
            message => Ok(message),
        };
        values.insert("messages", messages.iter().map(convert).collect::<Result<Value, Error>>()?);
        values.insert("tools", Serde(tools).into());
        values.insert("add_generation_prompt", opens_reply.into());
        Ok(Value::from_pairs(values))
    }
}
