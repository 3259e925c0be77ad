use std::sync::Arc;

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use super::call_syntaxes::*;
use crate::request::{Chat, Failure, Format, Grammar, Output, TokenId, ToolChoice};
use crate::text::fixtures::EOS;
use crate::text::grammar::{Compiled, StopTokens, compile};
use crate::text::{CallCheck, ModelText, ReplyShape};

pub struct Bound {
    model: ModelText,
    shape: Arc<ReplyShape>,
    grammar: Arc<dyn Grammar>,
    call_check: CallCheck,
}

pub fn bind(
    fixture: &SyntaxFixture,
    chat: &Chat,
    format: Option<Format>,
) -> Result<Bound, Failure> {
    bind_to(fixture.model(), chat, format)
}

pub fn bind_to(model: ModelText, chat: &Chat, format: Option<Format>) -> Result<Bound, Failure> {
    let shape = shape(&model, chat, format.is_some());
    let stops = StopTokens { active: vec![EOS], hidden: vec![EOS] };
    let Compiled { grammar, check } =
        compile(&model, &shape, format.as_ref(), &stops, &Default::default())?
            .expect("it is bound");
    Ok(Bound { model, shape, grammar, call_check: check })
}

pub fn formatted(format: Format) -> Result<Bound, Failure> {
    bind(&HERMES, &question(), Some(format))
}

fn has(mask: &[u32], token: TokenId) -> bool {
    mask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
}

impl Bound {
    pub fn accepts(&self, reply: &str) -> bool {
        let mut state = self.grammar.start();
        let mut take = |&token| has(&state.allowed(), token) && state.advance(token).is_ok();
        tokens(&self.model, reply).iter().all(&mut take) && has(&state.allowed(), EOS)
    }

    /// Reads a reply that the grammar must accept.
    #[track_caller]
    pub fn read(&self, reply: &str) -> Output {
        assert!(self.accepts(reply), "refused: {reply}");
        self.parse(&tokens(&self.model, reply))
    }

    pub fn parse(&self, reply: &[TokenId]) -> Output {
        parse_ending(&self.model, &self.shape, Some(self.call_check.clone()), reply, || true, false)
    }

    #[track_caller]
    pub fn check(&self, good: &[&str], bad: &[&str]) {
        assert_eq!(good.iter().find(|it| !self.accepts(it)), None, "refused");
        assert_eq!(bad.iter().find(|it| self.accepts(it)), None, "accepted");
    }

    /// Generates a random reply under the grammar, biased toward closing tokens.
    pub fn babble(&self, rng: &mut StdRng) -> Output {
        let (mut state, mut reply) = (self.grammar.start(), Vec::new());
        let mut closing = [].iter();
        let ends = "</parameter>\n</think></arg_value></｜DSML｜parameter><|END_THINKING|>";
        let end_of_parameter = tokens(&self.model, ends);
        loop {
            let mask = state.allowed();
            let allowed: Vec<_> = (0..300).filter(|&token| has(&mask, token)).collect();
            let closes = |&token: &TokenId| token >= EOS || b"\"}])".contains(&(token as u8));
            let random =
                allowed.choose_weighted(rng, |it| if closes(it) { 30 } else { 1 }).unwrap();
            if reply.len() % 120 == 59 {
                closing = end_of_parameter.iter();
            }
            let token = *closing.next().filter(|it| allowed.contains(it)).unwrap_or(random);
            reply.push(token);
            if token == EOS || state.advance(token).unwrap() {
                return self.parse(&reply);
            }
        }
    }
}

#[test]
fn each_kind_of_format_binds_the_answer() {
    let check = |format, good: &[&str], bad: &[&str]| formatted(format).unwrap().check(good, bad);
    check(
        Format::JsonObject,
        &["{}", "{\n  \"a\": [1, null]\n}"],
        &["[]", "{", " {}", "{} ", "{  }"],
    );
    let schema = json!({"type": "integer", "maximum": 20});
    check(Format::JsonSchema(schema), &["2", "20"], &["21", "", "2.5"]);
    check(Format::Regex(r"\d+/é+".into()), &["1/é", "10/éé"], &["1/", "a/é"]);
    let choices = ["a", "ab", "\"\n|", "\x7f"].map(String::from);
    check(Format::Choice(choices.into()), &["a", "ab", "\"\n|", "\x7f"], &["b", "aa", ""]);
    check(Format::Grammar("start: \"(\" start? \")\"".into()), &["()", "(())"], &["(()"]);
}

#[test]
fn gbnf_means_what_it_means_to_llama_cpp() {
    let cases: [(&str, &[&str], &[&str]); 9] = [
        (r#"root ::= [a-z]+ "z" [^\n\]-]?"#, &["az", "zz", "az!"], &["z", "az-", "az]"]),
        (
            "\u{feff}# a\r\nroot ::= a-b{2,3} # b\r\na-b ::= \"#\" |\r\n  \"\\x41\"",
            &["#A", "AAA"],
            &["A", "AAAA"],
        ),
        (r#"root ::= | "a" ("b" | ) . "\u00e9"{1,}"#, &["", "a\né", "ab!éé"], &["a"]),
        (
            "root ::= sum\nsum ::= term (ws [-+] ws term)*\nterm ::= [0-9]+ | \"(\" ws sum \")\"\nws ::= \" \"*",
            &["1", "(1 + 23)-( (4))"],
            &["(1", "1 +", "()"],
        ),
        (r#"root ::= "a"{0} "b""#, &["b"], &["ab"]),
        (
            "root ::= item \"\\n\"\nitem ::= [0-9]+ [ \\n]* | \"(\" item \")\"",
            &["1\n", "(1\n)\n", "1 \n\n"],
            &["1"],
        ),
        (r#"root ::= "a" root?"#, &["a", "aaa"], &[""]),
        ("root ::= <s> !<s>{2} <[256]>", &["<s>ab<s>"], &["<s>a<s><s>"]),
        ("root::=[+-]\"/\"", &["-/", "+/"], &[",/"]),
    ];
    for (source, good, bad) in cases {
        formatted(Format::Grammar(source.into())).unwrap().check(good, bad);
    }
}

#[test]
fn a_bad_format_is_refused_with_its_reason() {
    let grammar = |source: &str| Format::Grammar(source.into());
    let cases = [
        (grammar("root ::= a"), "there is no rule a"),
        (grammar("a ::= \"x\""), "there is no rule root"),
        (grammar("root ::= a\na ::= (\"x\""), "line 2: expected )"),
        (grammar("root ::= \"x"), "ends too soon"),
        (grammar(&format!("root ::= {}", "(".repeat(9999))), "nested more than 24"),
        (grammar(&format!("root ::= \"a\"{}", "*".repeat(9999))), "nested more than 24"),
        (grammar("start: missing"), "missing"),
        (Format::Regex("(".into()), "unclosed group"),
        (Format::Regex("a?".repeat(9000)), "the limit is 16384"),
        (grammar(&" ".repeat(600_000)), "the limit is 524288"),
        (Format::JsonSchema(json!({"enum": [9007199254740993_u64]})), "is beyond"),
        (Format::Choice(Vec::new()), "at least one"),
        (Format::JsonSchema(json!(7)), "must be an object"),
        (Format::JsonSchema(json!({"$dynamicRef": "#a"})), "$dynamicRef"),
        (
            Format::JsonSchema(json!({"type": "integer", "minimum": 2, "maximum": 1})),
            "Unsatisfiable",
        ),
        (Format::JsonSchema(json!({"$ref": "other.json"})), "other.json"),
    ];
    for (format, reason) in cases {
        let refusal = formatted(format).err().expect(reason).to_string();
        assert!(refusal.starts_with("format: ") && refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn a_grammar_that_demands_a_stop_token_is_blamed_for_it() {
    let bound = formatted(Format::Grammar(r#"root ::= "a" </s>"#.into())).unwrap();
    let failure = bound.grammar.start().advance(b'a'.into()).unwrap_err().to_string();
    assert!(failure.starts_with("format: ") && failure.contains("end a reply"), "{failure}");
}

#[test]
fn a_long_chain_of_rules_does_not_overflow_the_stack() {
    let links: String = (0..25_000).map(|at| format!("r{at}::=r{}\n", at + 1)).collect();
    let source = format!("root::=r0\n{links}r25000::=\"a\" root?");
    match formatted(Format::Grammar(source)) {
        Ok(bound) => bound.check(&["aa"], &["b"]),
        Err(on_a_slow_machine) => assert!(on_a_slow_machine.to_string().contains("too complex")),
    }
}

#[test]
fn groups_nest_as_deep_as_is_stated() {
    let source = format!("root ::= {}{}", r#"("a" "#.repeat(24), ")?".repeat(24));
    formatted(Format::Grammar(source)).unwrap().check(&[&"a".repeat(24)], &[&"a".repeat(25)]);
}

#[test]
fn schemas_from_generators_are_followed() {
    let wide = json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX});
    formatted(Format::JsonSchema(wide)).unwrap().check(&["-7", "12345678901"], &["1.5"]);
    let double = json!({"type": "number", "minimum": f64::MIN, "maximum": f64::MAX});
    formatted(Format::JsonSchema(double)).unwrap().check(&["-7.25"], &["a"]);
    let properties =
        Value::from_iter((0..600).map(|at| (format!("p{at}"), json!({"type": "null"}))));
    let many = json!({"type": "object", "properties": properties});
    formatted(Format::JsonSchema(many)).unwrap().check(&[r#"{"p1":null,"p599":null}"#], &[]);
}

#[test]
fn a_grammar_that_grows_too_slow_fails_its_reply() {
    let bound = formatted(Format::Grammar("root ::= root root | [a-z]".into())).unwrap();
    let mut state = bound.grammar.start();
    let failure = (0..100_000).find_map(|_| state.advance(b'a'.into()).err()).unwrap();
    assert!(failure.to_string().starts_with("format: cannot be followed"), "{failure}");
}

#[test]
fn reasoning_is_free_but_cannot_end_the_reply() {
    let yes = || Some(Format::Choice(vec!["Yes".into()]));
    let undecided = bind(&HERMES, &question(), yes()).unwrap();
    undecided
        .check(&["Yes", "<think>No?</think>\n\nYes"], &["<think>Yes", "<think></think>\n\nNo"]);
    let mut opened = question();
    opened.template_variables.insert("opening".into(), "<think>\n".into());
    bind(&HERMES, &opened, yes()).unwrap().check(&["No?</think>\n\nYes"], &["Yes"]);
    let (thought, last) = (
        "<|channel|>analysis<|message|>No?<|end|><|start|>assistant",
        "<|channel|>final<|message|>Yes",
    );
    bind(&HARMONY, &question(), yes())
        .unwrap()
        .check(&[last, &format!("{thought}{last}")], &[thought]);
}

#[test]
fn a_required_call_is_written_in_the_models_own_way() {
    for fixture in &ALL {
        let bound = bind(fixture, &offering(ToolChoice::Required), None).unwrap();
        let wrong = [
            ("weather", "launch"),
            ("city", "town"),
            ("2}", "0}"),
            ("2\n", "0\n"),
            ("2)", "0)"),
            (">2<", ">0<"),
        ];
        let wrong = wrong.map(|(old, new)| fixture.call.replace(old, new));
        let wrong = wrong.iter().map(String::as_str).filter(|&it| it != fixture.call);
        bound.check(&[fixture.call], &Vec::from_iter(wrong.chain(["", "Hello"])));
    }
}

#[test]
fn a_model_that_does_not_reason_cannot_put_a_required_call_off() {
    let thought = |call| format!("<think>a</think>\n\n{call}");
    assert!(
        bind(&HERMES, &offering(ToolChoice::Required), None)
            .unwrap()
            .accepts(&thought(HERMES.call))
    );
    assert!(
        !bind(&LFM2, &offering(ToolChoice::Required), None).unwrap().accepts(&thought(LFM2.call))
    );
}

#[test]
fn a_strict_tool_binds_a_call_but_does_not_demand_one() {
    let mut chat = offering(ToolChoice::Auto);
    chat.tools[0].strict = true;
    for fixture in &ALL {
        let words =
            if fixture.name == HARMONY.name { "<|channel|>final<|message|>Hi" } else { "Hi" };
        let bound = bind(fixture, &chat, None).unwrap();
        bound.check(&[words, fixture.call], &[&fixture.call.replace("city", "town")]);
    }
    let twice = format!("Both: {0}\n{0} Done.", HERMES.call);
    bind(&HERMES, &chat, None).unwrap().check(&[&twice], &[]);
}

#[test]
fn required_calls_may_be_spaced_as_each_family_spaces_them() {
    let required = |fixture| bind(fixture, &offering(ToolChoice::Required), None).unwrap();
    let glm = [
        format!("<think>a</think>{0}{0}", GLM.call),
        format!("\n<think>a</think>\n{0}\n{0}", GLM.call),
    ];
    let olmo = OLMO.call.replace(')', ")\nnow()");
    let gemma = format!("<|channel>thought\na<channel|>{0}{0}", GEMMA.call);
    for (fixture, reply) in [(&GLM, &glm[0]), (&GLM, &glm[1]), (&OLMO, &olmo), (&GEMMA, &gemma)] {
        let output = required(fixture).read(reply);
        assert_eq!((output.calls.len(), &*output.text), (2, ""), "{reply}");
    }
}

#[test]
fn gemma_is_held_to_a_nested_schema_in_its_own_notation() {
    let stop = json!({"type": "object", "required": ["unit"], "properties": {
        "unit": {"type": "string", "enum": ["km", "mi"]}, "Note": {"type": ["string", "null"]},
    }});
    let schema = json!({"required": ["stops"], "properties": {
        "stops": {"type": "array", "items": stop}, "code": {"type": "string", "maxLength": 2},
    }});
    let chat = Chat { tools: vec![tool("f", schema)], ..offering(ToolChoice::Required) };
    let bound = bind(&GEMMA, &chat, None).unwrap();
    let call =
        |it: &str| format!("<|tool_call>call:f{{{}}}<tool_call|>", it.replace('`', r#"<|"|>"#));
    let good = call("code:\"ab\",stops:[{Note:`\"a\",\n{b:`,unit:`km`},{Note:null,unit:`mi`}]");
    let stops = json!([{"Note": "\"a\",\n{b:", "unit": "km"}, {"Note": null, "unit": "mi"}]);
    assert_eq!(calls(&bound.read(&good)), [("f", json!({"code": "ab", "stops": stops}))]);
    let bad = ["", "stops:[{}]", "stops:[{unit:`m`}]", "code:\"abc\",stops:[]"].map(call);
    bound.check(&[], &bad.each_ref().map(String::as_str));
}

#[test]
fn with_tools_and_a_format_a_reply_is_one_or_the_other() {
    let bound = bind(&HERMES, &offering(ToolChoice::Auto), Some(Format::JsonObject)).unwrap();
    bound.check(&["{}", HERMES.call], &["Hi"]);
}

#[test]
fn only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced() {
    let schema = json!({"properties": {"a": {"type": "array", "uniqueItems": true}}});
    let mut chat = Chat { tools: vec![tool("f", schema)], ..offering(ToolChoice::Required) };
    let call = |arguments: &str| {
        format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>")
    };
    for hard in [json!({"type": "string", "pattern": "^(?!x)"}), json!({"$ref": "other.json"})] {
        let tools =
            vec![tool("f", json!({"properties": {"pattern": hard}, "required": ["pattern"]}))];
        let bound = bind(&HERMES, &Chat { tools, ..chat.clone() }, None).unwrap();
        bound.check(&[&call(r#"{"pattern": "a"}"#)], &[&call("{}")]);
    }
    assert!(bind(&HERMES, &chat, None).is_ok());
    chat.tools[0].strict = true;
    let refusal = bind(&HERMES, &chat, Some(Format::JsonObject)).err().unwrap().to_string();
    assert!(refusal.starts_with("tools: ") && refusal.contains("uniqueItems"), "{refusal}");
}

#[test]
fn whatever_the_grammar_allows_the_parser_reads_as_valid_calls() {
    let mut chat = offering(ToolChoice::Required);
    let properties =
        json!({"a": {"type": "boolean"}, "b": {"enum": ["x", "1"]}, "c": {"const": [null]}});
    chat.tools.push(tool("flat", json!({"properties": properties, "required": ["b"]})));
    let (properties, definitions) =
        (json!({"a": {"$ref": "#/$defs/A"}}), json!({"A": {"const": "é"}}));
    chat.tools.push(tool(
        "deep",
        json!({"properties": properties, "required": ["a"], "$defs": definitions}),
    ));
    let is_valid = |name: &str, it: &Value| match name {
        "weather" => {
            it["city"].is_string() && it.get("days").is_none_or(|days| (1..=9).any(|n| *days == n))
        }
        "flat" => {
            it.get("a").is_none_or(Value::is_boolean)
                && (it["b"] == "x" || it["b"] == "1")
                && it.get("c").is_none_or(|c| *c == json!([null]))
        }
        "deep" => *it == json!({"a": "é"}),
        _ => *it == json!({}),
    };
    let mut rng = StdRng::seed_from_u64(2);
    for fixture in &ALL {
        let bound = bind(fixture, &chat, None).unwrap();
        for _ in 0..16 {
            let output = bound.babble(&mut rng);
            assert!(
                output.text.is_empty() && !output.calls.is_empty(),
                "{}: {output:?}",
                fixture.name
            );
            for (name, arguments) in calls(&output) {
                assert!(is_valid(name, &arguments), "{}: {name} {arguments}", fixture.name);
            }
        }
    }
}

#[test]
fn an_ordinary_token_that_stops_the_reply_waits_for_the_end_of_the_format() {
    let (model, [a, b]) = (HERMES.model(), [b'a', b'b'].map(TokenId::from));
    let (shape, format) =
        (ReplyShape::raw(&model.tokenizer, &[a], true), Format::Regex("[ab]c*".into()));
    let stops = StopTokens { active: vec![b], hidden: vec![b, EOS] };
    let mut state = compile(&model, &shape, Some(&format), &stops, &Default::default())
        .unwrap()
        .unwrap()
        .grammar
        .start();
    assert!(!has(&state.allowed(), b));
    assert_eq!(state.advance(a), Ok(false));
    assert!(has(&state.allowed(), b) && !has(&state.allowed(), EOS));
}
