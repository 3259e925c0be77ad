use serde_json::json;

use super::call_syntaxes::{offering, question};
use crate::request::{Chat, ChatEnding, Failure, Message, Role, ToolCall, ToolChoice};
use crate::text::ChatTemplate;
use crate::text::fixtures::{TEMPLATE, model};

fn compile(source: &str) -> ChatTemplate {
    let special_tokens = [("eos_token".into(), "$".into())].into();
    ChatTemplate::compile(source, special_tokens, &model(&[]).tokenizer).unwrap()
}

fn render(source: &str, chat: &Chat) -> Result<String, Failure> {
    compile(source).render(chat).map(|rendered| rendered.text)
}

fn after_a_call(arguments: &str) -> Chat {
    let call = ToolCall { id: "call_1".into(), name: "now".into(), arguments: arguments.into() };
    let mut chat = offering(ToolChoice::Auto);
    chat.messages.push(Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") });
    chat.messages
        .push(Message { tool_call_id: Some("call_1".into()), ..Message::new(Role::Tool, "noon") });
    chat
}

fn over_calls(body: &str) -> String {
    format!(
        "{{% for m in messages %}}{{% for c in m.tool_calls %}}{body}{{% endfor %}}{{% endfor %}}"
    )
}

#[test]
fn a_template_gets_past_arguments_in_the_form_that_it_wants() {
    let render = |source: &str, chat: &Chat| compile(source).render_unchecked(chat);
    let as_object = over_calls("{{ c.function.arguments | tojson }}");
    assert_eq!(render(&as_object, &after_a_call(r#"{"n":4}"#)).unwrap(), r#"{"n": 4}"#);
    assert_eq!(render(&as_object, &after_a_call("")).unwrap(), "{}");
    let as_string = over_calls("{{ '>' + c.function.arguments }}");
    assert_eq!(render(&as_string, &after_a_call(r#"{"n":4}"#)).unwrap(), r#">{"n":4}"#);
}

#[test]
fn a_template_that_knows_no_tools_gets_them_as_text() {
    let text = render(TEMPLATE, &after_a_call("{}")).unwrap();
    assert!(text.starts_with("[system]You can call these tools:") && text.contains("\"weather\""));
    let exchange = "[assistant]<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>\
                    [user]<tool_response>\nnoon\n</tool_response>[assistant]";
    assert!(text.ends_with(exchange), "{text}");
    assert_eq!(render(TEMPLATE, &offering(ToolChoice::None)).unwrap(), "[user]a[assistant]");
}

#[test]
fn a_template_with_an_unknown_syntax_gets_an_example_of_one_that_is_read() {
    let source = "{{ tools[0].function.name if tools }}{% for m in messages %}[{{ m.role }}]\
                  {{ m.content }}{% for c in m.tool_calls %}RUN {{ c }}{% endfor %}{% endfor %}";
    let text = render(source, &after_a_call("{}")).unwrap();
    assert!(text.starts_with("weather[system]To call a tool, write:\n<tool_call>\n"), "{text}");
    assert!(text.contains("[assistant]<tool_call>\n{\"name\": \"now\"") && !text.contains("RUN"));
    assert_eq!(render(source, &question()).unwrap(), "[user]a");
}

#[test]
fn a_model_with_a_syntax_of_its_own_is_shown_that_one() {
    let text = render(&format!("{{# <|/tool|> #}}{TEMPLATE}"), &after_a_call("{}")).unwrap();
    assert!(text.contains(r#"functools[{"name": "TOOL_NAME""#), "{text}");
    assert!(text.contains(r#"[assistant]functools[{"name": "now", "arguments": {}}]"#), "{text}");
}

#[test]
fn mistral_gets_ids_that_it_accepts_and_that_still_match() {
    let source = "{# [TOOL_CALLS] #}{{ tools }}|{{ messages[1].tool_calls[0].id if messages[1] and \
                  messages[1].tool_calls }}|{{ messages[-1].tool_call_id }}|{{ messages }}";
    let text = render(source, &after_a_call("{}")).unwrap();
    let parts: Vec<_> = text.split('|').collect();
    assert_eq!((parts[1].len(), parts[1]), (9, parts[2]));
}

#[test]
fn a_chat_may_end_before_the_header_or_inside_its_last_message() {
    let source =
        "{% for m in messages %}{{ m.content }}${% endfor %}{{ '>' if add_generation_prompt }}";
    let endings = [
        (ChatEnding::ReplyHeader, "a$>"),
        (ChatEnding::LastTurn, "a$"),
        (ChatEnding::LastWords, "a"),
    ];
    for (ending, text) in endings {
        assert_eq!(render(source, &Chat { ending, ..question() }).unwrap(), text);
    }
}

#[test]
fn variables_reach_the_template_but_cannot_replace_its_own() {
    let with = |name: &str| {
        let template_variables = json!({name: 7}).as_object().unwrap().clone();
        render("{{ depth }}{{ messages[0].content }}", &Chat { template_variables, ..question() })
    };
    assert_eq!(with("depth").unwrap(), "7a");
    for name in ["messages", "eos_token"] {
        assert_eq!(
            with(name).unwrap_err().to_string(),
            format!("chat_template_kwargs: may not set {name}")
        );
    }
}

#[test]
fn what_a_template_would_leave_out_is_joined() {
    let source = "{{ messages[0].content }}|{% for m in messages[1:] if not m.role == 'system' %}\
                  {{ m.content }}{{ m.tool_calls[0] if m.tool_calls }}{% endfor %}";
    let chat =
        |roles: &[Role]| Chat::from(Vec::from_iter(roles.iter().map(|&it| Message::new(it, "a"))));
    assert_eq!(
        render(source, &chat(&[Role::System, Role::Developer, Role::User])).unwrap(),
        "a\n\na|a"
    );
    assert_eq!(render(source, &chat(&[Role::User, Role::System])).unwrap(), "a\n\na|");
}

#[test]
fn tools_reach_a_template_that_has_its_own_name_for_them() {
    let turns = "{{ messages[-1].content }}";
    let smol =
        format!("{{# <tool_call> #}}{{{{ xml_tools[-1].function.name if xml_tools }}}}|{turns}");
    assert_eq!(render(&smol, &offering(ToolChoice::Auto)).unwrap(), "now|a");

    let fire = format!("{{# functools[ #}}{{{{ datetime | length ~ '|' ~ functions }}}}|{turns}");
    assert_eq!(render(&fire, &question()).unwrap(), "10|[]|a");
    let text = render(&fire, &offering(ToolChoice::Auto)).unwrap();
    assert!(text.starts_with("10|[\n    {\n        \"name\": \"weather\""), "{text}");
}

#[test]
fn a_template_may_change_its_messages() {
    let source = "{% for message in messages %}{% set message.content = message.content | upper %}\
                  {% endfor %}{{ messages[0].get('content') }}";
    assert_eq!(compile(source).render_unchecked(&question()).unwrap(), "A");
}

#[test]
fn past_reasoning_is_a_part_for_a_template_that_reads_only_that() {
    let source = "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}\
                  {% for part in m.content %}{{ part.text or '[THINK]' + part.thinking }}{% endfor %}\
                  {% endif %}{{ m.tool_calls[0].function.arguments if m.tool_calls }}{% endfor %}";
    let mut chat = Chat { tools: Vec::new(), ..after_a_call("{}") };
    chat.messages[1].reasoning = Some("hm".into());
    assert_eq!(compile(source).render_unchecked(&chat).unwrap(), "a[THINK]hm{}noon");
    assert!(!render(TEMPLATE, &chat).unwrap().contains("hm"));
}
