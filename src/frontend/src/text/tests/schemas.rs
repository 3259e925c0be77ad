//! Schemas as generators and MCP servers write them.

use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::{Value, json};

use super::call_syntaxes::*;
use super::grammars::{bind, formatted};
use crate::request::{Chat, Format, ToolChoice};

const TOO_COMPLEX: &str = "the schema is too complex to rewrite in 2s and 100 MB";

#[track_caller]
fn check(schema: Value, good: &[&str], bad: &[&str]) {
    formatted(Format::JsonSchema(schema)).unwrap().check(good, bad);
}

#[track_caller]
fn check_strings(mut schema: Value, good: &[&str], bad: &[&str]) {
    schema["type"] = "string".into();
    let [good, bad] =
        [good, bad].map(|it| Vec::from_iter(it.iter().map(|it| json!(it).to_string())));
    let [good, bad] = [&good, &bad].map(|it| Vec::from_iter(it.iter().map(String::as_str)));
    check(schema, &good, &bad);
}

#[test]
fn what_constrains_nothing_is_accepted() {
    for uri in ["http://json-schema.org/schema#", "https://example.com/own", "draft-07"] {
        let inner =
            json!({"$schema": uri, "type": "integer", "id": 7, "format": "int32", "enum": null});
        check(json!({"$schema": uri, "items": inner}), &["[1]"], &["[1.5]"]);
    }
    let idle = json!({
        "type": "object", "propertyNames": {"type": "string"}, "uniqueItems": true, "if": {},
        "deprecated": true, "contentSchema": {}, "dependencies": {}, "unevaluatedProperties": true,
        "$defs": {"unused": {"$ref": "elsewhere.json"}},
    });
    check(idle, &[r#"{"a":[1,1]}"#], &["1"]);
    check_strings(json!({"format": "path", "maxLength": 1e18}), &["a b"], &[]);
}

#[test]
fn nullable_allows_null_beside_anything() {
    for mut schema in
        [json!({"type": "string"}), json!({"enum": ["a"]}), json!({"$ref": "#/$defs/a"})]
    {
        schema["nullable"] = true.into();
        let list = json!({"items": schema, "$defs": {"a": {"const": "a"}}});
        check(list, &[r#"[null,"a"]"#], &["[1]"]);
    }
}

#[test]
fn formats_allow_only_real_values() {
    let days = ["2024-02-29", "2000-02-29", "0001-12-31"];
    let no_days = ["2021-02-29", "1900-02-29", "2021-04-31", "0000-01-01"];
    check_strings(json!({"format": "date"}), &days, &no_days);
    let moments = ["2021-02-29T10:00:00Z", "2021-02-28T10:00:60Z"];
    check_strings(json!({"format": "date-time"}), &["2024-02-29T23:59:59.5+01:00"], &moments);
    check_strings(json!({"format": "uri-reference"}), &["../a?b#c", "http://a.b/c"], &["a b"]);
    check_strings(json!({"format": "regex"}), &[r"^(a|[0-9a-z]+)\d{2}$"], &["(", "*", "[b-a]"]);
    check_strings(json!({"format": "base64"}), &["aGk="], &["aGk"]);
}

#[test]
fn patterns_are_javascripts() {
    let cases: [(&str, &[&str], &[&str]); 9] = [
        (r"^[^\0]+$", &["a"], &["a\0"]),
        (r"^[\w-.]+\/\<$", &["a-.b/<"], &["+/<"]),
        (r"^[^][[]{a}]$", &["\n[{a}]"], &["[{a}]"]),
        (r"^(?<year>\d{2})\cJ\u00e9\uD83E\uDD8A$", &["12\né🦊"], &["١٢\né🦊"]),
        (r"^a.[&&~~]$", &["ab&"], &["a\r&"]),
        (r"^(?=.*\d)(?=.*[A-Z]).{3,}$", &["a1B"], &["a1b", "1B"]),
        (r"^(?!\.)(?!.*\.\.)[a-z.]+$", &["a.b."], &[".a", "a..b"]),
        (r"^(?!admin$|root$)", &["admins", "é", ""], &["admin", "root"]),
        ("b", &["abc"], &["ac"]),
    ];
    for (pattern, good, bad) in cases {
        check_strings(json!({"pattern": pattern}), good, bad);
    }
}

#[test]
fn a_tagged_union_always_gets_its_tag() {
    let pet = |kind: &str| {
        let friend = json!({"$ref": "#"});
        json!({"type": "object", "properties": {"kind": {"const": kind}, "friend": friend}})
    };
    let mut schema = json!({
        "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
        "$defs": {"Cat": pet("cat"), "Dog": pet("dog")},
    });
    let good = [r#"{"kind":"cat"}"#, r#"{"kind":"dog","friend":{"kind":"cat"}}"#];
    let bad = ["{}", r#"{"kind":"cow"}"#, r#"{"kind":"dog","friend":{}}"#];
    check(schema.clone(), &good, &bad);
    schema["discriminator"] = json!({"propertyName": "kind"});
    check(schema, &good, &bad);
}

#[test]
fn a_value_matches_only_one_branch_of_one_of() {
    let either = json!({"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]});
    check(either, &[r#"{"a":1}"#, r#"{"b":1}"#], &["{}", r#"{"a":1,"b":1}"#, r#"{"b":1,"a":1}"#]);
    let lists =
        json!({"type": "array", "oneOf": [{"items": {"type": "null"}}, {"items": {"const": 1}}]});
    check(lists, &["[null]", "[1,1]"], &["[]", "[1,null]"]);
    check(json!({"oneOf": [{"enum": [1, 2]}, {"enum": [2.0, 3]}]}), &["1", "3"], &["2"]);
    check(
        json!({"type": "integer", "oneOf": [{"maximum": 5}, {"minimum": 3}]}),
        &["2", "6"],
        &["3", "5"],
    );
    check_strings(json!({"oneOf": [{"pattern": "^a"}, {"pattern": "b$"}]}), &["a", "b"], &["ab"]);
}

#[test]
fn negations_and_conditions_are_enforced() {
    check(json!({"properties": {"a": {"not": {}}}}), &["{}"], &[r#"{"a":1}"#]);
    check(
        json!({"not": {"enum": ["a", 1, null, true]}}),
        &[r#""ab""#, "2", "false"],
        &[r#""a""#, "1", "null", "true"],
    );
    let properties = json!({"a": {"enum": [1, 2]}, "b": {}});
    let (test, then) = (json!({"properties": {"a": {"const": 1}}}), json!({"required": ["b"]}));
    let conditional = json!({"properties": properties, "if": test, "then": then});
    check(conditional, &[r#"{"a":1,"b":0}"#, r#"{"a":2}"#], &[r#"{"a":1}"#, "{}"]);
    let dependent = json!({"properties": properties, "dependencies": {"a": ["b"]}});
    check(dependent, &["{}", r#"{"b":0}"#, r#"{"a":1,"b":0}"#], &[r#"{"a":1}"#]);
    check(json!({"contains": {"const": 1}}), &["[1,2]"], &["[]", "[2]"]);
}

#[test]
fn keys_follow_their_rules() {
    let record =
        |names| json!({"propertyNames": names, "additionalProperties": {"type": "integer"}});
    for names in [json!({"enum": ["ab"]}), json!({"pattern": "^a"}), json!({"minLength": 2})] {
        check(record(names), &[r#"{"ab":1}"#], &[r#"{"b":1}"#, r#"{"ab":null}"#]);
    }
    let patterns = json!({"^a": {"const": 1}, "b$": {"const": 1}, "^c$": {"const": 2}});
    let by_pattern = json!({"patternProperties": patterns, "additionalProperties": false});
    check(by_pattern, &[r#"{"ab":1,"xb":1,"c":2}"#], &[r#"{"ab":2}"#, r#"{"x":1}"#]);
    let one = json!({"properties": {"a": {}, "b": {}}, "minProperties": 1, "maxProperties": 1});
    check(one, &[r#"{"a":1}"#, r#"{"b":1}"#, r#"{"c":1}"#], &["{}", r#"{"a":1,"b":1}"#]);
    let closed = json!({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": false});
    check(closed, &[r#"{"a":1}"#], &[r#"{"b":1}"#]);
}

#[test]
fn references_are_followed_by_pointer_id_and_anchor() {
    let schema = json!({
        "$id": "https://example.com/a.json",
        "items": [{"$ref": "#/definitions/a%20b"}, {"$ref": "b.json"}, {"$ref": "#c"}],
        "additionalItems": false,
        "definitions": {
            "a b": {"const": 1},
            "b": {"$id": "b.json", "$ref": "#/$defs/x", "$defs": {"x": {"const": 2}}},
            "c": {"$anchor": "c", "const": 3},
        },
    });
    check(schema, &["[1,2,3]"], &["[1,3]", "[1,2,3,4]"]);
}

#[test]
fn an_item_of_a_set_cannot_be_repeated() {
    let set = |items| json!({"type": "array", "items": items, "uniqueItems": true});
    let good = [r#"[1, 12, "1", "a", "ab", [1,1], {"a":1}]"#];
    let bad = ["[1,1]", "[1, 1.0]", r#"["a","b","a"]"#, r#"[{"a":1,"b":2},{"b":2, "a":1}]"#];
    check(set(json!({})), &good, &bad);
    let record =
        json!({"properties": {"set": {"$ref": "#/$defs/a"}}, "$defs": {"a": set(json!({}))}});
    check(record, &[r#"{"set":[1,2],"list":[1,1]}"#], &[r#"{"set":[1,1]}"#]);
    let (format, thought) = (Format::JsonSchema(set(json!({}))), "<think>[1,1] \"</think>\n\n");
    let bound = bind(&HERMES, &question(), Some(format)).unwrap();
    bound.check(&[&format!("{thought}[1,12]")], &[&format!("{thought}[1,1]")]);
}

#[test]
fn a_set_with_few_possible_items_never_runs_into_a_dead_end() {
    let flag = json!({"properties": {"a": {"type": "boolean"}}, "additionalProperties": false, "type": "object"});
    let kinds = [
        json!({"enum": ["ab", "ac", "abc"]}),
        json!({"type": "integer", "minimum": 9, "maximum": 11}),
        json!({"type": "string", "pattern": "^[abc]x$"}),
        flag,
    ];
    let mut rng = StdRng::seed_from_u64(3);
    for items in kinds {
        let schema = json!({"type": "array", "items": items, "uniqueItems": true, "minItems": 3});
        let bound = bind(&LFM2, &question(), Some(Format::JsonSchema(schema))).unwrap();
        for _ in 0..10 {
            let set: Vec<Value> = serde_json::from_str(&bound.babble(&mut rng).text).unwrap();
            assert!(matches!(&set[..], [a, b, c] if a != b && b != c && a != c), "{set:?}");
        }
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_with_its_path() {
    let cases = [
        (json!({"pattern": r"(a)\1"}), "pattern: back-references"),
        (json!({"$ref": "other.json"}), r#"$ref: "other.json" is not in this schema"#),
        (json!({"type": "int"}), "type: "),
        (json!({"pattern": "^[[:digit:]]+$"}), "pattern: POSIX classes"),
        (json!({"pattern": "[^_[:^alpha:]]"}), "pattern: POSIX classes"),
        (json!({"minProperties": 2}), "minProperties: "),
        (json!({"properties": {"a": {}}, "minProperties": 3}), "minProperties: "),
        (json!({"type": "object", "not": {"maxProperties": 1}}), "not: "),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf: branches 1 and 0"),
        (json!({"contains": {}, "maxContains": 1}), "contains: "),
    ];
    for (inner, reason) in cases {
        let schema = json!({"properties": {"a b": {"anyOf": [true, inner]}}});
        let refusal = formatted(Format::JsonSchema(schema)).err().expect(reason).to_string();
        let start = format!(r#"format: $.properties["a b"].anyOf[1].{reason}"#);
        assert!(refusal.starts_with(&start), "{refusal}");
    }
}

#[test]
fn a_union_too_large_to_compare_is_refused() {
    let branches = Vec::from_iter((0..3000).map(|at| json!({"const": at})));
    let refusal = formatted(Format::JsonSchema(json!({"oneOf": branches}))).err().unwrap();
    assert_eq!(refusal.to_string(), format!("format: $.oneOf: {TOO_COMPLEX}"));
}

fn requiring(schemas: Vec<Value>) -> Chat {
    let tools = schemas.into_iter().enumerate().map(|(at, it)| tool(&format!("f{at}"), it));
    Chat { tools: tools.collect(), ..offering(ToolChoice::Required) }
}

#[test]
fn a_small_schema_that_grows_huge_is_refused() {
    let contains = |item, least: u32| json!({"contains": item, "minContains": least});
    let nested = [64, 64, 50].into_iter().fold(json!({"const": 1}), contains);
    let refusal = formatted(Format::JsonSchema(nested)).err().unwrap().to_string();
    assert!(refusal.ends_with(TOO_COMPLEX), "{refusal}");
}

#[test]
fn all_tools_share_one_limit() {
    let contains = |item, least: u32| json!({"contains": item, "minContains": least});
    let nested = [64, 64].into_iter().fold(json!({"const": "a".repeat(800)}), contains);
    let chat = requiring(vec![json!({"properties": {"a": nested}}); 20]);
    let refusal = bind(&HERMES, &chat, None).err().unwrap().to_string();
    assert!(refusal.ends_with(TOO_COMPLEX), "{refusal}");
    assert!(refusal.starts_with("tools: f") && !refusal.starts_with("tools: f0"), "{refusal}");
}

#[test]
fn a_hundred_ordinary_tools_are_accepted() {
    let kind = |name| json!({"properties": {"kind": {"const": name}}, "required": ["kind"], "type": "object"});
    let schema = json!({"properties": {
        "user": {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+$"},
        "target": {"oneOf": [kind("file"), kind("folder")]},
        "order": {"enum": ["up", "down"], "description": "Which way to sort."},
    }});
    let call = "<tool_call>\n{\"name\": \"f99\", \"arguments\": {\"user\": \"a.b\"}}\n</tool_call>";
    let bound = bind(&HERMES, &requiring(vec![schema; 100]), None).unwrap();
    bound.check(&[call], &[&call.replace('.', "..")]);
}

#[test]
fn a_repeated_key_does_not_count_twice() {
    let properties = json!({"a": {}, "b": {}, "c": {}});
    let (good, bad) = ([r#"{"a":1,"c":1}"#], [r#"{"x":1,"x":1}"#, r#"{"a":1,"a":1}"#]);
    check(json!({"properties": properties, "minProperties": 2}), &good, &bad);
    check(json!({"allOf": [{"properties": properties}], "minProperties": 2}), &good, &bad);
    check(json!({"required": ["a"], "minProperties": 2}), &good, &bad);
}

#[test]
fn unevaluated_items_are_those_after_a_tuple() {
    let mut schema = json!({"items": [{"const": 1}], "unevaluatedItems": false});
    check(schema.clone(), &["[1]"], &["[1,2]"]);
    schema["additionalItems"] = json!({"const": 2});
    check(schema, &["[1,2]"], &["[1,3]"]);
}

#[test]
fn a_refusal_by_the_compiler_has_the_path_of_its_subschema() {
    let empty = json!({"type": "integer", "minimum": 2, "maximum": 1});
    let too_fine = json!({"type": "number", "multipleOf": 1.234567890123e-30});
    let needing =
        |properties| json!({"type": "object", "properties": properties, "required": ["a"]});
    let list = json!({"type": "array", "minItems": 1, "items": empty});
    let mut recursive = needing(
        json!({"a": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "b": {"$ref": "#/$defs/B"}}),
    );
    recursive["$defs"] = json!({"B": {"items": too_fine}});
    let cases = [
        (needing(json!({"optional": empty, "a": empty})), "$.properties.a"),
        (needing(json!({"a": needing(json!({"a": list}))})), "$.properties.a.properties.a.items"),
        (needing(json!({"a": {"anyOf": [empty, too_fine]}})), "$.properties.a.anyOf[1]"),
        (
            needing(json!({"a": {"type": "integer", "allOf": [{"minimum": 2}, {"maximum": 1}]}})),
            "$.properties.a",
        ),
        (recursive, "$.$defs.B.items"),
    ];
    for (bad, path) in cases {
        let chat = requiring(vec![json!({}), bad.clone(), json!({})]);
        let refusal = bind(&HERMES, &chat, Some(Format::JsonObject)).err().unwrap().to_string();
        assert!(refusal.starts_with(&format!("tools: f1: {path}: ")), "{refusal}");
        let refusal = formatted(Format::JsonSchema(bad)).err().unwrap().to_string();
        assert!(refusal.starts_with(&format!("format: {path}: ")), "{refusal}");
    }
}

#[test]
fn a_keyword_that_is_skipped_frees_nothing_else() {
    let call = |name: &str, arguments: &str| {
        format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
    };
    let odd = [
        json!({"pattern": "a(?<!b)"}),
        json!({"$ref": "#/nowhere"}),
        json!({"type": "text"}),
        json!(7),
    ];
    for odd in odd {
        let mut chat = offering(ToolChoice::Required);
        let properties = json!({"odd": odd, "n": {"type": "integer", "maximum": 5}});
        chat.tools.push(tool("f", json!({"properties": properties, "required": ["n"]})));
        let good = [&*call("f", r#"{"odd": "x", "n": 5}"#), HERMES.call];
        let bad = [
            call("f", r#"{"n": 900}"#),
            call("f", "{}"),
            call("weather", "{}"),
            HERMES.call.replace('2', "900"),
        ];
        bind(&HERMES, &chat, None).unwrap().check(&good, &bad.each_ref().map(String::as_str));

        chat.tools[2].strict = true;
        let refusal = bind(&HERMES, &chat, None).err().unwrap().to_string();
        assert!(refusal.starts_with("tools: f: $.properties.odd"), "{refusal}");
    }
}

#[test]
fn a_strict_tool_is_held_to_its_schema_without_the_opener_too() {
    let mut tools = offering(ToolChoice::Auto).tools;
    tools[0].strict = true;
    let call = QWEN_XML.call.replace("<tool_call>", "").replace("Oslo", "a </parameter> b");
    let bound = bind(&QWEN_XML, &Chat { tools, ..question() }, None).unwrap();
    bound.check(&[&call], &[&call.replace('2', "900")]);
}
