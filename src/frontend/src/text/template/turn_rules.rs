//! Which sequences of turns a template writes in full, detected at load by rendering small chats.

use super::capabilities::{SOUGHT, offering};
use crate::request::Role::{Assistant, Developer, System, Tool, User};
use crate::request::{Chat, ChatEnding, Message, Role, ToolCall};

#[derive(Clone, Copy, Debug)]
pub struct TurnRules {
    pub folding: Folding,
    /// Otherwise neighbouring system and developer turns are joined.
    pub writes_two_instructions: bool,
    pub writes_two_user_turns: bool,
    pub writes_two_assistant_turns: bool,
    pub takes_empty_turns: bool,
    pub takes_assistant_first: bool,
    pub takes_user_after_results: bool,
    /// A user's turn after a result leaves the earlier text as it was, reasoning and tools too.
    pub user_turn_keeps_history: bool,
    /// It writes a result that answers no call.
    pub writes_lone_results: bool,
    /// It writes all the calls of a turn, and not only the first.
    pub writes_further_calls: bool,
    /// It writes arguments that are not a JSON object.
    pub writes_broken_arguments: bool,
    pub call_words: CallWords,
}

/// Which system and developer turns are written into the user's, for want of a place of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Folding {
    None,
    /// Those after the start of the chat.
    Late,
    All,
}

/// How the words that an assistant wrote beside its calls get into the prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallWords {
    /// The template writes them.
    Content,
    /// They are put into the rendered text, just before the calls.
    Inserted,
    /// They get a turn before that of the calls.
    OwnTurn,
}

type Render<'a> = &'a dyn Fn(TurnRules, &Chat) -> String;

impl TurnRules {
    /// Rewrites nothing.
    pub const LENIENT: Self = Self::all(true, Folding::None, CallWords::Content);
    /// Leaves only turns of the user and the assistant, one after the other.
    pub const STRICT: Self = Self::all(false, Folding::All, CallWords::Content);

    const fn all(allowed: bool, folding: Folding, call_words: CallWords) -> Self {
        Self {
            folding,
            writes_two_instructions: allowed,
            writes_two_user_turns: allowed,
            writes_two_assistant_turns: allowed,
            takes_empty_turns: allowed,
            takes_assistant_first: allowed,
            takes_user_after_results: allowed,
            user_turn_keeps_history: allowed,
            writes_lone_results: allowed,
            writes_further_calls: allowed,
            writes_broken_arguments: allowed,
            call_words,
        }
    }

    /// `render` returns an empty string for a chat that the template refuses. Each probe runs under
    /// the rules that were found before it.
    pub fn probe(rules: Self, render: impl Fn(Self, &Chat) -> String) -> Self {
        let rules = Self::probe_calls(Self::probe_turns(rules, &render), &render);
        Self { call_words: rules.probe_call_words(&render), ..rules }
    }

    fn probe_turns(mut rules: Self, render: Render) -> Self {
        let shows = |rules: Self, count, chat| shows(&render(rules, &chat), count);
        let writes = |rules: Self, roles: &[Role]| {
            let messages = roles.iter().enumerate().map(|(at, &role)| said(role, at));
            shows(rules, roles.len(), Vec::from_iter(messages).into())
        };
        rules.settle(|it| &mut it.writes_two_user_turns, |it| writes(it, &[User, User]));
        rules.settle(
            |it| &mut it.writes_two_assistant_turns,
            |it| writes(it, &[User, Assistant, Assistant, User]),
        );
        rules.settle(|it| &mut it.takes_assistant_first, |it| writes(it, &[Assistant, User]));
        let empty = vec![said(User, 0), Message::new(Assistant, ""), said(User, 1)];
        rules.settle(|it| &mut it.takes_empty_turns, |it| shows(it, 2, empty.clone().into()));
        rules.settle(
            |it| &mut it.writes_two_instructions,
            |it| writes(it, &[System, Developer, User]) && writes(it, &[Developer, System, User]),
        );
        // A template that moves a late turn to the front would change the whole prompt.
        let keeps_place = |role| {
            writes(rules, &[System, User, role])
                && writes(rules, &[User, role, Assistant, role, User])
        };
        if !keeps_place(System) || !keeps_place(Developer) {
            rules.folding = rules.folding.max(Folding::Late);
        }
        rules
    }

    fn probe_calls(mut rules: Self, render: Render) -> Self {
        let shows = |rules: Self, count, chat| shows(&render(rules, &chat), count);
        let broken = exchange(calling(&[format!(r#"{{"x": "{}"#, tag(0))]));
        rules.settle(
            |it| &mut it.writes_broken_arguments,
            |it| shows(it, 1, with_tools(broken.clone())),
        );
        let two = vec![
            Message::new(User, "a"),
            calling(&[0, 1].map(arguments)),
            result(0, &tag(2)),
            result(1, &tag(3)),
        ];
        rules.settle(
            |it| &mut it.writes_further_calls,
            |it| {
                let text = render(it, &with_tools(two.clone()));
                (0..4).all(|at| text.contains(&tag(at)))
            },
        );
        let lone = vec![said(User, 0), said(Assistant, 1), result(0, &tag(2))];
        rules.settle(|it| &mut it.writes_lone_results, |it| shows(it, 3, with_tools(lone.clone())));

        let reasoning = Some("c".into());
        let before = exchange(Message { reasoning, ..calling(&[arguments(0)]) });
        let after = then(before.clone(), &[said(User, 1)]);
        rules.settle(
            |it| &mut it.takes_user_after_results,
            |it| shows(it, 2, with_tools(after.clone())),
        );
        let history = |messages| {
            render(rules, &Chat { ending: ChatEnding::LastTurn, ..with_tools(messages) })
        };
        let up_to_call = |text: String| text.split_once(&tag(0)).map(|(it, _)| it.to_owned());
        rules.user_turn_keeps_history = rules.takes_user_after_results
            && up_to_call(history(before)) == up_to_call(history(after));
        rules
    }

    fn probe_call_words(self, render: Render) -> CallWords {
        // Some templates leave the words out only in a later turn, or once one has answered.
        let spoken = |at| Message { content: tag(at), ..calling(&[arguments(at + 1)]) };
        let thought = Message { reasoning: Some("c".into()), ..spoken(2) };
        let twice = then(exchange(spoken(0)), &[thought, result(0, "b")]);
        let answered =
            then(twice.clone(), &[Message::new(Assistant, "d"), Message::new(User, "e")]);
        let keeps_words = |&call_words: &CallWords| {
            let rules = Self { call_words, ..self };
            [&twice, &answered].iter().all(|it| shows(&render(rules, &with_tools(it.to_vec())), 4))
        };
        let ways = [CallWords::Content, CallWords::Inserted, CallWords::OwnTurn];
        ways.into_iter().find(keeps_words).unwrap_or(CallWords::Content)
    }

    /// Turns a rule off if the template `passes` only without it.
    fn settle(&mut self, rule: fn(&mut Self) -> &mut bool, passes: impl Fn(Self) -> bool) {
        let mut without = *self;
        *rule(&mut without) = false;
        if !passes(*self) && passes(without) {
            *self = without;
        }
    }
}

pub fn tag(index: usize) -> String {
    format!("{SOUGHT}{index}z")
}

fn arguments(index: usize) -> String {
    format!(r#"{{"x": "{}"}}"#, tag(index))
}

fn call_id(index: usize) -> String {
    format!("a1b2c3d4{index}")
}

/// A turn with a call for each of these arguments.
pub fn calling(arguments: &[String]) -> Message {
    let call = |(at, arguments): (usize, &String)| ToolCall {
        id: call_id(at),
        name: "f".into(),
        arguments: arguments.clone(),
    };
    let tool_calls = arguments.iter().enumerate().map(call).collect();
    Message { tool_calls, ..Message::new(Assistant, "") }
}

pub fn result(call: usize, content: &str) -> Message {
    let (name, tool_call_id) = (Some("f".into()), Some(call_id(call)));
    Message { name, tool_call_id, ..Message::new(Tool, content) }
}

/// Whether the prompt has the first `count` tags, in their order.
fn shows(prompt: &str, count: usize) -> bool {
    let found: Option<Vec<_>> = (0..count).map(|at| prompt.find(&tag(at))).collect();
    found.is_some_and(|places| places.is_sorted())
}

fn said(role: Role, at: usize) -> Message {
    Message::new(role, tag(at))
}

fn with_tools(messages: Vec<Message>) -> Chat {
    offering("f", messages)
}

fn exchange(turn: Message) -> Vec<Message> {
    vec![Message::new(User, "a"), turn, result(0, "b")]
}

fn then(messages: Vec<Message>, more: &[Message]) -> Vec<Message> {
    [&messages, more].concat()
}
