//! Checks the tools that a chat offers.

use std::collections::HashSet;

use crate::request::{Chat, Failure, Tool, ToolChoice};
use crate::text::is_name_letter;

const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 128;

pub fn check_tools(Chat { tools, tool_choice, .. }: &Chat) -> Result<(), Failure> {
    if tools.len() > MAX_TOOLS {
        let problem = format!("{} tools, but the limit is {MAX_TOOLS}", tools.len());
        return Err(Failure::invalid("tools", problem));
    }
    let mut names = HashSet::new();
    for (index, tool) in tools.iter().enumerate() {
        let is_new = names.insert(tool.name.as_str());
        let repeated = (!is_new).then(|| format!("another tool is named {}", tool.name));
        if let Some(problem) = problem(tool).or(repeated) {
            return Err(Failure::invalid(format!("tools[{index}]"), problem));
        }
    }
    let problem = match tool_choice {
        ToolChoice::Required if tools.is_empty() => "a call is required, but there are no tools",
        ToolChoice::Named(name) if !names.contains(name.as_str()) => "names none of the tools",
        _ => return Ok(()),
    };
    Err(Failure::invalid("tool_choice", problem))
}

fn problem(Tool { name, parameters, .. }: &Tool) -> Option<String> {
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_name_letter) {
        return Some(format!("its name must be 1 to {MAX_NAME_BYTES} letters, digits or _-.:/"));
    }
    let schema = parameters.as_ref()?;
    let is_of_object =
        schema.is_object() && schema["type"].as_str().is_none_or(|it| it == "object");
    (!is_of_object).then(|| "its parameters must be the JSON schema of an object".into())
}
