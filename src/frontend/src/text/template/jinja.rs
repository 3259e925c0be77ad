//! Runs a compiled template once.

use minijinja::{Environment, Error};

use super::call_words::TakenWords;
use super::capabilities::TemplateCapabilities;
use super::plain_schemas::restate;
use super::rewriting::rewrite;
use super::turn_rules::CallWords;
use super::turns;
use super::variables::Variables;
use crate::request::{Chat, Message, ToolChoice};

pub const NAME: &str = "chat_template";

pub struct Jinja {
    pub environment: Environment<'static>,
    pub variables: Variables,
    /// As [`super::call_words::probe_opening`] finds it.
    pub call_opening: Option<String>,
}

impl Jinja {
    /// Renders `messages` with the tools and the variables of `chat`.
    pub fn run(
        &self,
        capabilities: &TemplateCapabilities,
        chat: &Chat,
        messages: &[Message],
        opens_reply: bool,
    ) -> Result<String, Error> {
        // A model that is shown tools calls them, whatever it is told, so `tool_choice: none` hides
        // them.
        let tools = if chat.tool_choice == ToolChoice::None { &[][..] } else { &chat.tools };
        let shown = (capabilities.writes_tools && !tools.is_empty()).then(|| {
            turns::tools(&Vec::from_iter(tools.iter().map(|it| restate(it, capabilities.schemas))))
        });
        let mut messages = rewrite(capabilities, messages, tools);
        let inserts = capabilities.rules.call_words == CallWords::Inserted;
        let opening = self.call_opening.as_ref().filter(|_| inserts);
        let taken = opening.map(|opening| (TakenWords::take(&mut messages), opening));

        let messages = turns::turns(capabilities, &messages);
        let context = self.variables.fill(chat, messages, shown, opens_reply)?;
        let text = self.environment.get_template(NAME)?.render(context)?;
        Ok(match taken {
            Some((words, opening)) => words.insert(&text, opening, capabilities.syntax),
            None => text,
        })
    }
}
