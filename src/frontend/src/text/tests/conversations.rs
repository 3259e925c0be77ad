//! Conversations as agents hold them, in templates that are strict in the ways of published ones.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::call_syntaxes::offering;
use crate::request::Role::{Assistant, Developer, System, Tool, User};
use crate::request::{Chat, Message, Role, ToolCall, ToolChoice};
use crate::text::ChatTemplate;
use crate::text::fixtures::model;

const TOOLS: &str = "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}";
const WORDS: &str = "[{{ m.role }}]{{ m.content }}";
const CALLS: &str = "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}\
    {% for key, value in c.function.arguments | items %} {{ key }}={{ value }}{% endfor %};\
    {% endfor %}";

/// A template that writes `before`, and then `turn` for each message `m`.
fn template(before: &str, turn: &str) -> ChatTemplate {
    let syntax = if before.starts_with("{# <|") { "" } else { "{# <tool_call> #}" };
    let source = format!(
        "{syntax}{TOOLS}{before}{{% for m in messages %}}{turn}{{% endfor %}}\
         {{{{ '[assistant]' if add_generation_prompt }}}}"
    );
    let source = source.replace("WORDS", WORDS).replace("CALLS", CALLS);
    model(&[("chat_template.jinja", &source)]).chat_template.unwrap()
}

fn refusing(condition: &str) -> ChatTemplate {
    template("", &format!("{{{{ raise_exception('no') if {condition} }}}}WORDSCALLS"))
}

fn lenient() -> ChatTemplate {
    template("", "WORDSCALLS")
}

fn without_tools() -> ChatTemplate {
    let is_odd = "m.role != ['user', 'assistant'][loop.index0 % 2]";
    let source = format!(
        "{{% for m in messages %}}{{{{ raise_exception('no') if {is_odd} }}}}{WORDS}{{% endfor %}}\
         [assistant]"
    );
    model(&[("chat_template.jinja", &source)]).chat_template.unwrap()
}

/// As in Mistral's templates, calls and results do not count as turns.
fn alternating() -> ChatTemplate {
    template(
        "{% set ns = namespace(next='user') %}",
        "{% if m.role != 'tool' and not m.tool_calls and not (loop.first and m.role == 'system') %}\
         {{ raise_exception('no') if m.role != ns.next or not m.content }}\
         {% set ns.next = 'user' if m.role == 'assistant' else 'assistant' %}{% endif %}WORDSCALLS",
    )
}

fn with_system_turns_in_front() -> ChatTemplate {
    template(
        "{% for m in messages if m.role == 'system' %}WORDS{% endfor %}",
        "{% if m.role != 'system' %}WORDSCALLS{% endif %}",
    )
}

fn without_call_words() -> ChatTemplate {
    template("", "[{{ m.role }}]{{ m.content if not m.tool_calls }}CALLS")
}

fn one_call_a_turn() -> ChatTemplate {
    refusing("m.tool_calls and m.tool_calls | length > 1")
}

fn said(role: Role, words: &str) -> Message {
    Message::new(role, words)
}

/// Each call is named after its id.
fn calling(words: &str, ids: &[&str]) -> Message {
    let call = |&id: &&str| ToolCall { id: id.into(), name: id.into(), arguments: "{}".into() };
    Message { tool_calls: ids.iter().map(call).collect(), ..said(Assistant, words) }
}

fn result(id: &str, words: &str) -> Message {
    Message { tool_call_id: Some(id.into()), ..said(Tool, words) }
}

fn chat(messages: &[Message]) -> Chat {
    let mut chat = Chat { messages: messages.to_vec(), ..offering(ToolChoice::Auto) };
    chat.tools.truncate(1);
    chat.pair_results();
    chat
}

/// The prompt between the tools and the header of the reply.
fn render(template: &ChatTemplate, messages: &[Message]) -> String {
    let text = template.render(&chat(messages)).unwrap().text;
    text.trim_start_matches("(weather)").trim_end_matches("[assistant]").to_owned()
}

#[test]
fn turns_are_rewritten_only_for_a_template_that_needs_it() {
    let messages = [
        said(Assistant, "a"),
        said(User, "b"),
        said(User, "c"),
        said(Assistant, "d"),
        calling("", &["f"]),
        result("f", "e"),
        said(User, "g"),
    ];
    assert_eq!(
        render(&lenient(), &messages),
        "[assistant]a[user]b[user]c[assistant]d[assistant]<tool_call>f;[tool]e[user]g"
    );
    assert_eq!(
        render(&alternating(), &messages),
        "[user] [assistant]a[user]b\n\nc[assistant]d<tool_call>f;[tool]e[assistant] [user]g"
    );
}

#[test]
fn a_late_system_turn_stays_late_in_a_template_that_would_move_it() {
    let messages = [said(System, "a"), said(User, "b"), said(Assistant, "c"), said(System, "d")];
    let text = render(&with_system_turns_in_front(), &messages);
    assert_eq!(text, "[system]a[user]b[assistant]c[user]d");
}

#[test]
fn a_system_turn_after_a_result_does_not_cost_the_reasoning_before_it() {
    let template = template(
        "{% set ns = namespace(last=0) %}{% for m in messages %}\
         {% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}{% endfor %}",
        "{% if m.role != 'system' %}WORDS{{ m.reasoning if loop.index > ns.last }}CALLS{% endif %}",
    );
    let call = Message { reasoning: Some("hm".into()), ..calling("", &["f"]) };
    let text = render(&template, &[said(User, "a"), call, result("f", "b"), said(System, "c")]);
    assert_eq!(text, "[user]a[assistant]hm<tool_call>f;[tool]b\n\nc");
}

#[test]
fn the_words_beside_calls_come_just_before_them() {
    let messages = [said(User, "a"), calling("b", &["f"]), result("f", "c")];
    assert_eq!(
        render(&without_call_words(), &messages),
        "[user]a[assistant]b\n<tool_call>f;[tool]c"
    );
    let bare =
        "[{{ m.role }}]{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}";
    assert_eq!(
        render(&template("{# <|start_header_id|> ipython #}", bare), &messages),
        r#"[user]a[assistant]b[assistant]{"name": "f", "arguments": {}}[tool]c"#
    );
    let harmony = bare.replace("function | tojson", "function.values() | join(' ')");
    assert_eq!(
        render(&template("{# <|channel|> <|message|> #}", &harmony), &messages),
        "[user]a[assistant]<|channel|>commentary<|message|>b<|end|><|start|>assistantf {}[tool]c"
    );
}

#[test]
fn each_call_gets_a_turn_and_its_result_if_the_template_takes_only_one() {
    let messages = [said(User, "a"), calling("b", &["f", "g"]), result("g", "G"), result("f", "F")];
    let first_only = template(
        "",
        &format!("WORDS{}", CALLS.replace("calls %", "calls if c == m.tool_calls[0] %")),
    );
    for template in [one_call_a_turn(), first_only] {
        assert_eq!(
            render(&template, &messages),
            "[user]a[assistant]b<tool_call>f;[tool]F[assistant]<tool_call>g;[tool]G"
        );
    }
}

#[test]
fn results_follow_their_calls_in_order_and_carry_their_names() {
    let template = template("", "{{ m.name }}WORDSCALLS");
    let messages =
        [calling("", &["f", "g", "h"]), result("h", "H"), said(User, "a"), result("f", "F")];
    assert_eq!(
        render(&template, &messages),
        "[assistant]<tool_call>f;<tool_call>g;<tool_call>h;f[tool]Fg[tool]h[tool]H[user]a"
    );
    let reused = [calling("a", &["f"]), calling("b", &["f"]), result("f", "F")];
    assert!(render(&template, &reused).ends_with("b<tool_call>f;f[tool]F"));
}

#[test]
fn broken_arguments_are_shown_as_they_were_written() {
    for broken in [r#"{"x": "Os"#, "[1]"] {
        let mut call = calling("", &["f"]);
        call.tool_calls[0].arguments = broken.into();
        let text = render(&lenient(), &[said(User, "a"), call]);
        assert_eq!(text, format!("[user]a[assistant]<tool_call>f arguments={broken};"));
    }
}

#[test]
fn a_schema_that_the_template_fails_on_is_restated() {
    let walking = "{# <tool_call> #}{% for t in tools or [] %}{% for name, it in t.function.parameters.properties | items %}\
                   {{ name + ':' + it.type + ' ' + it.description + ';' }}{% endfor %}{% endfor %}";
    let mut chat = chat(&[said(User, "a")]);
    let properties =
        json!({"x": {"type": ["string", "null"]}, "y": {"type": "integer", "description": "Y"}});
    chat.tools[0].parameters = Some(json!({"properties": properties}));
    assert_eq!(
        template(walking, "WORDS").render(&chat).unwrap().text,
        r#"(weather)x:object JSON schema: {"type":["string","null"]};y:integer Y;[user]a[assistant]"#
    );
}

/// A random conversation. Its words count up from `<0>`, in the order that the prompt must have.
struct Conversation {
    messages: Vec<Message>,
    words: usize,
    random: StdRng,
}

impl Conversation {
    fn new(seed: u64) -> Self {
        let mut this = Self { messages: Vec::new(), words: 0, random: StdRng::seed_from_u64(seed) };
        this.say_some(&[System, Developer]);
        this.say_some(&[Assistant]);
        this.say(User);
        this
    }

    fn word(&mut self) -> String {
        self.words += 1;
        format!("<{}>", self.words - 1)
    }

    fn say(&mut self, role: Role) {
        let word = self.word();
        self.messages.push(said(role, &word));
    }

    fn say_some(&mut self, roles: &[Role]) {
        while self.random.random_bool(0.4) {
            let role = roles[self.random.random_range(0..roles.len())];
            self.say(role);
        }
    }

    /// Adds a reply, and what a client sends after it.
    fn grow(&mut self) {
        self.say_some(&[Assistant]);
        let words = if self.random.random_bool(0.7) { self.word() } else { String::new() };
        let ids = Vec::from_iter((0..self.random.random_range(0..3)).map(|it| format!("c{it}")));
        let mut reply = calling(&words, &Vec::from_iter(ids.iter().map(String::as_str)));
        for call in &mut reply.tool_calls {
            call.arguments =
                [r#"{"x": 1}"#, r#"{"x": "#, ""][self.random.random_range(0..3)].into();
        }
        self.messages.push(reply);
        let results = Vec::from_iter(ids.iter().map(|id| result(id, &self.word())));
        self.messages.extend(results.into_iter().rev());
        self.say_some(&[System, Developer, User]);
        if ids.is_empty() {
            self.say(User);
        }
    }
}

#[test]
fn any_conversation_renders_whole_and_each_prompt_extends_the_last() {
    let templates = [
        lenient(),
        without_tools(),
        alternating(),
        with_system_turns_in_front(),
        without_call_words(),
        one_call_a_turn(),
        refusing("m.role == 'system' and not loop.first"),
    ];
    for (which, template) in templates.iter().enumerate() {
        for seed in 0..20 {
            let (mut conversation, mut last) = (Conversation::new(seed), String::new());
            for _ in 0..4 {
                let text = template.render(&chat(&conversation.messages)).unwrap().text;
                let places = (0..conversation.words).map(|it| text.find(&format!("<{it}>")));
                let is_whole = places.collect::<Option<Vec<_>>>().is_some_and(|it| it.is_sorted());
                assert!(is_whole && text.starts_with(&last), "{which}, {seed}:\n{last}\n{text}");
                last = text;
                conversation.grow();
            }
        }
    }
}
