//! What coding agents and agent SDKs send with their default settings.

use super::*;
use crate::http::anthropic::Messages;
use crate::http::openai::{ChatCompletion, Choices, Responses};
use crate::request::ToolChoice;

type ChatCompletions = Choices<ChatCompletion>;

fn function(name: &str) -> Value {
    json!({"type": "function", "name": name})
}

fn namespace(name: &str, tools: &[Value]) -> Value {
    json!({"type": "namespace", "name": name, "description": "About", "tools": tools})
}

fn calling(name: &str, arguments: Value) -> String {
    format!("<tool_call>{}</tool_call>", json!({"name": name, "arguments": arguments}))
}

#[tokio::test]
async fn a_call_gives_its_namespace_and_its_name_apart() {
    let tools = json!([
        function("r"),
        namespace("a", &[function("r"), function("w")]),
        namespace("b", &[function("r")]),
    ]);
    let request = json!({"input": "a", "tools": tools});
    let offered = chat::<Responses>(request.clone()).tools;
    assert_eq!(Vec::from_iter(offered.iter().map(|it| &*it.name)), ["r", "a__r", "w", "b__r"]);
    assert_eq!(offered[1].description.as_deref(), Some("[a: About]"));

    for (called, namespace, name) in
        [("r", None, "r"), ("w", Some("a"), "w"), ("b__r", Some("b"), "r")]
    {
        let reply = calling(called, json!({}));
        let whole = answer(&reply, RESPONSES, request.clone()).await["output"][0].take();
        let streamed = column(&events(&reply, RESPONSES, request.clone()).await, "/item");
        assert_eq!(streamed.len(), 2);
        for item in streamed.iter().chain([&whole]) {
            assert_eq!((item["namespace"].as_str(), &item["name"]), (namespace, &json!(name)));
        }
        let choice = json!({"type": "function", "namespace": namespace, "name": name});
        let next =
            chat::<Responses>(json!({"input": [whole], "tools": tools, "tool_choice": choice}));
        assert_eq!(next.messages[0].tool_calls[0].name, called);
        assert_eq!(next.tool_choice, ToolChoice::Named(called.into()));
    }
}

#[tokio::test]
async fn a_custom_tool_among_the_additional_tools_gets_its_input_as_text() {
    let format = json!({"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"});
    let tool = json!({"type": "custom", "name": "x", "format": format});
    let added = json!({"type": "additional_tools", "role": "developer", "tools": [tool]});
    let request = json!({"input": [added, {"role": "user", "content": "a"}]});
    let (input, arguments) = ("say(\"a\")\n", json!({"input": "say(\"a\")\n"}));
    let reply = calling("x", arguments.clone());

    let item = answer(&reply, RESPONSES, request.clone()).await["output"][0].take();
    assert_eq!(
        [&item["type"], &item["input"], &item["status"]],
        ["custom_tool_call", input, "completed"]
    );
    let events = events(&reply, RESPONSES, request).await;
    let expected = "output_item.added custom_tool_call_input.delta custom_tool_call_input.done \
                    output_item.done completed";
    assert_eq!(outline(&events)[2..].join(" ").replace("response.", ""), expected);
    assert_eq!([joined(&events, "/delta"), joined(&events, "/item/input")], [input; 2]);

    let result =
        json!({"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "b"});
    let next = chat::<Responses>(json!({"input": [added, item, result, added]}));
    let ([call, result], [tool]) = (&next.messages[..], &next.tools[..]) else { panic!() };
    assert_eq!(call.tool_calls[0].arguments, arguments.to_string());
    assert_eq!((result.role, &*result.content), (Role::Tool, "b"));
    assert!(tool.parameters.as_ref().unwrap().to_string().contains("start: /.+/s"));
}

#[test]
fn a_custom_tools_regex_binds_its_whole_input() {
    let format = json!({"type": "grammar", "syntax": "regex", "definition": "a/|b"});
    let tools = json!([{"type": "custom", "name": "x", "format": format}]);
    let choice = json!({"type": "custom", "name": "x"});
    let mut chat = chat::<Responses>(json!({"input": "a", "tools": tools, "tool_choice": choice}));
    let tool = chat.tools.remove(0);
    assert!(tool.strict && chat.tool_choice == ToolChoice::Named("x".into()));
    assert_eq!(tool.grammar.unwrap(), r"start: /a\/|b/");
}

#[tokio::test]
async fn a_chat_completion_has_custom_tools_too() {
    let grammar = json!({"syntax": "lark", "definition": "start: /.+/s"});
    let tool = json!({"type": "custom", "custom": {"name": "x", "format": {"type": "grammar", "grammar": grammar}}});
    let request = body(json!({"tools": [tool]}));
    let (input, arguments) = ("\"\n", json!({"input": "\"\n"}));
    let reply = calling("x", arguments.clone());

    let message = answer(&reply, CHAT, request.clone()).await["choices"][0]["message"].take();
    let call = &message["tool_calls"][0];
    assert_eq!(
        *call,
        json!({"id": call["id"], "type": "custom", "custom": {"name": "x", "input": input}})
    );
    let deltas = column(&events(&reply, CHAT, request).await, "/choices/0/delta/tool_calls/0");
    let parts = ["/type", "/custom/name", "/custom/input"].map(|it| joined(&deltas, it));
    assert_eq!(parts, ["custom", "x", input]);

    let choice = json!({"type": "custom", "custom": {"name": "x"}});
    let next = chat::<ChatCompletions>(
        json!({"messages": [message], "tools": [tool], "tool_choice": choice}),
    );
    assert_eq!(next.messages[0].tool_calls[0].arguments, arguments.to_string());
    assert_eq!(next.tool_choice, ToolChoice::Named("x".into()));
    assert_eq!(next.tools[0].grammar.as_deref(), Some("start: /.+/s"));
}

#[tokio::test]
async fn a_hosted_tool_is_left_out_and_named_in_a_header_unless_it_is_forced() {
    let (_server, client) = serve_tools(&ScriptedEngine::saying("")).await;
    let hosted = |kind| json!({"type": kind, "name": "web_search"});
    for (path, base, own, forcing) in [
        (RESPONSES, json!({"input": "a"}), function("w"), json!({"type": "web_search"})),
        (CHAT, body(json!({})), weather(), json!({"type": "web_search"})),
        (MESSAGES, body(json!({})), json!({"name": "w"}), hosted("tool")),
    ] {
        let tools = json!([hosted("web_search_20250305"), own, hosted("tool_search")]);
        for (tools, expected) in [(&tools, Some("tool_search, web_search")), (&json!([own]), None)]
        {
            for stream in [false, true] {
                let request = with(base.clone(), json!({"tools": tools, "stream": stream}));
                let response = client.post(path, &request).await;
                let header =
                    response.headers().get("x-ignored-tools").map(|it| it.to_str().unwrap());
                assert_eq!((response.status().as_u16(), header), (200, expected), "{path}");
            }
        }
        let forced = with(base, json!({"tools": tools, "tool_choice": forcing}));
        let (status, json) = status_and_json(client.post(path, &forced).await).await;
        assert_eq!(status, 400);
        assert!(json["error"]["message"].as_str().unwrap().starts_with("tool_choice"), "{json}");
    }
}

#[test]
fn verbosity_reaches_the_template() {
    let low = json!({"verbosity": "low"});
    let response = chat::<Responses>(json!({"input": "a", "text": low}));
    for chat in [response, chat::<ChatCompletions>(body(low.clone()))] {
        assert_eq!(json!(chat.template_variables), low);
    }
}

#[test]
fn every_switch_for_thinking_works_in_every_api() {
    for is_on in [false, true] {
        for switch in [
            json!({"enable_thinking": is_on}),
            json!({"think": is_on}),
            json!({"thinking": is_on}),
            json!({"thinking": {"type": if is_on { "enabled" } else { "disabled" }}}),
            json!({"reasoning": {"enabled": is_on}}),
            json!({"think": !is_on, "chat_template_kwargs": {"enable_thinking": is_on}}),
        ] {
            let request = with(body(json!({"input": "a", "prompt": null})), switch);
            for read in [chat::<ChatCompletions>, chat::<Responses>, chat::<Messages>] {
                let variables = read(request.clone()).template_variables;
                assert_eq!(json!(variables), json!({"enable_thinking": is_on}), "{request}");
            }
        }
    }
    for budget in [
        json!({"thinking": {"type": "enabled", "budget_tokens": 5}}),
        json!({"thinking_budget": 5}),
        json!({"reasoning": {"max_tokens": 5}}),
    ] {
        assert_eq!(job::<ChatCompletions>(body(budget)).options.reasoning_budget, Some(5));
    }
}

#[test]
fn the_billing_line_is_left_out_wherever_a_client_puts_it() {
    let line = "x-anthropic-billing-header: cc_version=1.2.abc; cc_entrypoint=cli;";
    let blocks = |texts: [&str; 2]| json!(texts.map(|text| json!({"type": "text", "text": text})));
    let words = "Use x=1; be brief";
    for system in [
        blocks([line, words]),
        blocks([words, line]),
        json!(format!("{line}\n{words}")),
        json!(format!("{line}{words}")),
    ] {
        let messages = json!([{"role": "system", "content": system}]);
        let relayed = chat::<ChatCompletions>(json!({"messages": messages}));
        for chat in [chat::<Messages>(body(json!({"system": system}))), relayed] {
            assert_eq!(chat.messages[0].content, words);
        }
    }
    let quoted = json!({"system": line, "messages": [{"role": "user", "content": line}]});
    assert_eq!(chat::<Messages>(quoted).messages, [Message::new(Role::User, line)]);
}

#[test]
fn anthropics_blocks_that_hold_only_text_are_read_as_text() {
    let parts = json!([{"type": "text", "text": "b"}]);
    let document = |source| json!({"type": "document", "title": "a", "source": source});
    for (block, text) in [
        (json!({"type": "tool_reference", "tool_name": "a"}), "a"),
        (document(json!({"type": "text", "media_type": "text/plain", "data": "b"})), "a\nb"),
        (document(json!({"type": "content", "content": parts})), "a\nb"),
        (
            json!({"type": "search_result", "title": "a", "source": "s", "content": parts}),
            "a\ns\nb",
        ),
    ] {
        let result = json!({"type": "tool_result", "tool_use_id": "c", "content": [block]});
        let messages = json!([{"role": "user", "content": [result, block]}]);
        let turns = chat::<Messages>(json!({"messages": messages})).messages;
        assert_eq!([&turns[0].content, &turns[1].content], [text; 2]);
    }
}
