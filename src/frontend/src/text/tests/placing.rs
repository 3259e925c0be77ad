use super::call_syntaxes::offering;
use crate::request::Role::{Assistant, Developer, System, User};
use crate::request::{Chat, ChatEnding, Message, Role, ToolChoice};
use crate::text::fixtures::model;

/// Writes the turns for which `condition` holds.
fn showing(condition: &str) -> String {
    format!(
        "{{% for m in messages %}}{{% if {condition} %}}[{{{{ m.role }}}}]{{{{ m.content }}}}{{% endif %}}{{% endfor %}}"
    )
}

const SYSTEM_IN_LAST_USER_TURN: &str = "{% for m in messages if m.role != 'system' %}[{{ m.role }}]\
    {{ messages[0].content + '|' if loop.last and m.role == 'user' and messages[0].role == 'system' }}\
    {{ m.content }}{% endfor %}";

/// Each message's content is its index.
fn chat(roles: &[Role]) -> Chat {
    Vec::from_iter(roles.iter().enumerate().map(|(at, &it)| Message::new(it, at.to_string())))
        .into()
}

fn render(source: &str, chat: &Chat) -> String {
    let rendered = model(&[("chat_template.jinja", source)]).chat_template.unwrap().render(chat);
    rendered.map_or_else(|failure| failure.to_string(), |rendered| rendered.text)
}

#[test]
fn a_system_prompt_with_no_place_joins_the_users_turn() {
    for condition in ["m.role != 'system'", "m.role != 'system' or raise_exception('no')"] {
        let text = render(&showing(condition), &chat(&[System, Developer, User, Assistant, User]));
        assert_eq!(text, "[user]0\n\n1\n\n2[assistant]3[user]4");
        assert_eq!(render(&showing(condition), &chat(&[System])), "[user]0");
    }
}

#[test]
fn a_late_system_turn_moves_but_the_first_keeps_its_place() {
    let first_only = "m.role != 'system' or loop.first";
    for condition in [first_only, &format!("{first_only} or raise_exception('no')")] {
        let text = render(&showing(condition), &chat(&[System, User, Assistant, User, System]));
        assert_eq!(text, "[system]0[user]1[assistant]2[user]3\n\n4");
    }
}

#[test]
fn a_system_prompt_for_the_last_user_turn_is_kept_when_another_turn_is_last() {
    let render = |chat: &Chat| render(SYSTEM_IN_LAST_USER_TURN, chat);
    assert_eq!(render(&chat(&[System, User, Assistant, User])), "[user]1[assistant]2[user]0|3");
    let begun = Chat { ending: ChatEnding::LastWords, ..chat(&[System, User, Assistant]) };
    assert_eq!(render(&begun), "[user]0\n\n1[assistant]2");
    let tools = offering(ToolChoice::Auto).tools;
    let text = render(&Chat { tools, ..chat(&[User, Assistant]) });
    assert!(text.starts_with("[user]You can call these tools:"), "{text}");
}

#[test]
fn a_message_that_cannot_be_placed_is_refused() {
    for (condition, index) in [("loop.last", 0), ("m.role != 'assistant'", 1)] {
        assert_eq!(
            render(&showing(condition), &chat(&[User, Assistant, User])),
            format!("messages[{index}]: the chat template has no place for this message")
        );
    }
}

#[test]
fn a_template_that_refuses_every_form_gives_its_own_reason() {
    let text = render("{{ raise_exception('no ' + messages[0].content + '!') }}", &chat(&[User]));
    assert!(text.contains("no 0!"), "{text}");
}
