use serde_json::{Value, json};

use super::call_syntaxes::question;
use crate::request::Chat;
use crate::text::fixtures::model;

/// What `source` writes for each set of variables.
fn render<const N: usize>(source: &str, variables: [Value; N]) -> [String; N] {
    let source = format!("{{{{ messages[0].content }}}}{source}");
    let template = model(&[("chat_template.jinja", &source)]).chat_template.unwrap();
    variables.map(|variables| {
        let template_variables = variables.as_object().unwrap().clone();
        template.render(&Chat { template_variables, ..question() }).unwrap().text[1..].to_owned()
    })
}

fn at_each_level(source: &str) -> String {
    let levels = ["minimal", "low", "medium", "high", "xhigh", "max"];
    render(source, levels.map(|level| json!({"reasoning_effort": level}))).join(" ")
}

fn only(levels: &str) -> String {
    format!(
        "{{% if reasoning_effort is defined and reasoning_effort not in {levels} %}}\
         {{{{ raise_exception('no') }}}}{{% endif %}}{{{{ reasoning_effort }}}}"
    )
}

#[test]
fn an_effort_that_the_template_lacks_becomes_the_nearest_that_it_knows() {
    assert_eq!(
        at_each_level(&only("['low', 'medium', 'xhigh']")),
        "low low medium xhigh xhigh xhigh"
    );
    assert_eq!(at_each_level(&only("['none', 'high']")), ["high"; 6].join(" "));
    assert_eq!(at_each_level(&only("['deep']")).trim(), "");
    let highest_unless = "{{ 'high' if reasoning_effort == 'high' else 'max' }}";
    assert_eq!(at_each_level(highest_unless), "high high high high max max");
    let harmony = "{# <|channel|> <|message|> #}{{ reasoning_effort }}";
    assert_eq!(at_each_level(harmony), "low low medium high high high");
    assert_eq!(at_each_level("{{ reasoning_effort }}"), "minimal low medium high xhigh max");
}

#[test]
fn either_switch_reaches_a_template_under_its_own_name() {
    for name in ["enable_thinking", "thinking", "reasoning"] {
        for given in ["enable_thinking", "thinking"] {
            let switches = [json!({given: true}), json!({given: false}), json!({})];
            assert_eq!(render(&format!("{{{{ {name} }}}}"), switches), ["True", "False", ""]);
        }
    }
}

#[test]
fn a_template_with_no_switch_thinks_as_little_as_it_can() {
    let off = || [json!({"enable_thinking": false, "reasoning_effort": "high"})];
    assert_eq!(render(&only("['none', 'high']"), off()), ["none"]);
    assert_eq!(render(&only("['low', 'high']"), off()), ["low"]);
    assert_eq!(render("{{ thinking_budget }}", off()), ["0"]);
}
