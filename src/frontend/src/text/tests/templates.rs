use crate::request::{Failure, Message, Role};
use crate::text::ChatTemplate;
use crate::text::fixtures::model;

fn render(source: &str, roles: &[Role]) -> Result<String, Failure> {
    let messages = roles.iter().map(|&role| Message::new(role, "hi"));
    let template = ChatTemplate::compile(source, [].into(), &model(&[]).tokenizer).unwrap();
    template.render_unchecked(&Vec::from_iter(messages).into())
}

fn check(cases: &[(&str, &str)]) {
    for (source, expected) in cases {
        assert_eq!(render(source, &[Role::User]).unwrap(), *expected, "{source}");
    }
}

#[test]
fn python_style_jinja() {
    check(&[
        ("{{ 'yes' if messages[0].content.startswith('h') }}", "yes"),
        ("{{ 'a</think>\n\nb'.split('</think>')[-1].lstrip('\n') }}", "b"),
        (
            "{% for k, v in messages[0].items() %}{{ k }}={{ v }};{% endfor %}",
            "role=user;content=hi;",
        ),
        ("{{ [1, 2, 3][::-1] | join }}", "321"),
        ("  {% if true %}\na\n  {% endif %}\n", "a\n"),
        (
            "{% for i in range(5) %}{% if i == 0 %}{% continue %}{% endif %}{{ i }}{% break %}{% endfor %}",
            "1",
        ),
        ("a {%- generation %}\ngeneration {%- endgeneration -%} b", "agenerationb"),
        ("{{ strftime_now('%d %b %Y') | length }}", "11"),
        ("{{ tools is none }} {{ tools is iterable }} {{ '<&>' }}", "True False <&>"),
    ]);
}

#[test]
fn tojson_is_pythons() {
    let cases = [
        ("", r#"{"z": "é<🦊", "a": [1.0, {}]}"#),
        ("ensure_ascii=true", r#"{"z": "\u00e9<\ud83e\udd8a", "a": [1.0, {}]}"#),
        ("true", r#"{"z": "\u00e9<\ud83e\udd8a", "a": [1.0, {}]}"#),
        ("false, sort_keys=true", r#"{"a": [1.0, {}], "z": "é<🦊"}"#),
        ("sort_keys=true, separators=(',', ':')", r#"{"a":[1.0,{}],"z":"é<🦊"}"#),
        ("indent=1", "{\n \"z\": \"é<🦊\",\n \"a\": [\n  1.0,\n  {}\n ]\n}"),
    ];
    for (options, expected) in cases {
        let source = "{{ {'z': 'é<🦊', 'a': [1.0, {}]} | tojson(OPTIONS) }}";
        check(&[(&source.replace("OPTIONS", options), expected)]);
    }
}

#[test]
fn developer_becomes_system_unless_the_template_knows_it() {
    assert_eq!(render("{{ messages[0].role }}", &[Role::Developer]).unwrap(), "system");
    assert_eq!(
        render("{{ messages[0].role == 'developer' }}", &[Role::Developer]).unwrap(),
        "True"
    );
}

#[test]
fn a_refusal_carries_the_templates_message() {
    let source =
        "{% if messages[1].role == 'system' %}{{ raise_exception('too late') }}{% endif %}";
    let failure = render(source, &[Role::User, Role::System]).unwrap_err();
    assert!(matches!(failure, Failure::Invalid { problem, .. } if problem.contains("too late")));
}

#[test]
fn tojson_spells_floats_as_python_does() {
    let floats = "[1e-05, -1.5e-07, 0.0001, 1000000000000000.0, 1e+16, 1e+100, 0.0, 3]";
    check(&[(&format!("{{{{ {floats} | tojson }}}}"), floats)]);
}

#[test]
fn pythons_string_methods() {
    let cases = [
        ("'a.b.c'.rsplit('.', 1)", r#"["a.b", "c"]"#),
        ("'a..b'.rsplit('.')", r#"["a", "", "b"]"#),
        ("' a  b '.rsplit()", r#"["a", "b"]"#),
        ("' a b  c '.rsplit(maxsplit=1)", r#"[" a b", "c"]"#),
        ("'a.b.c'.partition('.')", r#"["a", ".", "b.c"]"#),
        ("'a.b.c'.rpartition('.')", r#"["a.b", ".", "c"]"#),
        ("'a'.partition('.')", r#"["a", "", ""]"#),
        ("'a'.rpartition('.')", r#"["", "", "a"]"#),
        ("'aab'.removeprefix('a').removeprefix('b')", r#""ab""#),
        ("'abb'.removesuffix('b').removesuffix('a')", r#""ab""#),
        ("'éab'.index('b')", "2"),
    ];
    for (call, expected) in cases {
        check(&[(&format!("{{{{ {call} | tojson }}}}"), expected)]);
    }
    for source in ["{{ 'a'.index('b') }}", "{{ 'a'.partition('') }}"] {
        assert!(render(source, &[Role::User]).is_err(), "{source}");
    }
}
