//! A tiny model for each way of writing calls.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::request::{Chat, Message, Output, Role, TokenId, Tool, ToolChoice};
use crate::text::fixtures::{self, EOS};
use crate::text::{CallCheck, Detokenizer, ModelText, ReplyParser, ReplyShape, SpecialTokens};

pub struct SyntaxFixture {
    pub name: &'static str,
    /// The text by which its template is detected.
    signs: &'static str,
    special: &'static [&'static str],
    /// A call of `weather` for Oslo and 2 days, in this syntax.
    pub call: &'static str,
}

pub const HERMES: SyntaxFixture = SyntaxFixture {
    name: "Hermes",
    signs: "<tool_call> <think>",
    special: &[],
    call: "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\", \"days\": 2}}\n</tool_call>",
};

pub const QWEN_XML: SyntaxFixture = SyntaxFixture {
    name: "Qwen XML",
    signs: "<tool_call><function=<parameter= <think>",
    special: &[],
    call: "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
};

pub const LFM2: SyntaxFixture = SyntaxFixture {
    name: "LFM2",
    signs: "",
    special: &["<|tool_call_start|>", "<|tool_call_end|>"],
    call: r#"<|tool_call_start|>[weather(city="Oslo", days=2)]<|tool_call_end|>"#,
};

pub const HARMONY: SyntaxFixture = SyntaxFixture {
    name: "harmony",
    signs: "<|channel|><|message|>",
    special: &["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"],
    call: r#"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo", "days": 2}"#,
};

pub const GLM: SyntaxFixture = SyntaxFixture {
    name: "GLM-4.6",
    signs: "<tool_call><arg_key> <think>",
    special: &[],
    call: "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
};

pub const COMMAND_R: SyntaxFixture = SyntaxFixture {
    name: "Command R7B",
    signs: "<|START_ACTION|> <|START_THINKING|>",
    special: &[],
    call: "<|START_ACTION|>[\n    {\"tool_call_id\": \"0\", \"tool_name\": \"weather\", \"parameters\": {\"city\": \"Oslo\", \"days\": 2}}\n]<|END_ACTION|>",
};

const DSML: SyntaxFixture = SyntaxFixture {
    name: "DeepSeek-V3.2",
    signs: "｜DSML｜",
    special: &[],
    call: "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"weather\">\n<｜DSML｜parameter name=\"city\" string=\"true\">Oslo</｜DSML｜parameter>\n<｜DSML｜parameter name=\"days\" string=\"false\">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
};

pub const GEMMA: SyntaxFixture = SyntaxFixture {
    name: "Gemma 4",
    signs: r#"<|tool_call> <|"|> <|channel>"#,
    special: &["<|tool_call>", "<tool_call|>", r#"<|"|>"#, "<|channel>", "<channel|>"],
    call: r#"<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>"#,
};

pub const OLMO: SyntaxFixture = SyntaxFixture {
    name: "OLMo 3",
    signs: "<functions> <function_calls>",
    special: &[],
    call: r#"<function_calls>weather(city="Oslo", days=2)</function_calls>"#,
};

pub const ALL: [SyntaxFixture; 21] = [
    GEMMA,
    OLMO,
    GLM,
    SyntaxFixture {
        name: "GLM-4.7",
        special: &[
            "<tool_call>",
            "</tool_call>",
            "<arg_key>",
            "</arg_key>",
            "<arg_value>",
            "</arg_value>",
        ],
        call: "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
        ..GLM
    },
    COMMAND_R,
    SyntaxFixture {
        name: "Command R+",
        signs: "Action: tool_name",
        special: &[],
        call: "Action:\n```json\n[\n    {\"tool_name\": \"weather\", \"parameters\": {\"city\": \"Oslo\", \"days\": 2}}\n]```",
    },
    SyntaxFixture {
        name: "DeepSeek-V3",
        signs: "<｜tool▁call▁begin｜> ```json",
        special: &[],
        call: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{\"city\": \"Oslo\", \"days\": 2}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    },
    SyntaxFixture {
        name: "DeepSeek-V3.1",
        signs: "<｜tool▁call▁begin｜>",
        special: &["<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"],
        call: r#"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"city": "Oslo", "days": 2}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"#,
    },
    DSML,
    SyntaxFixture { name: "DeepSeek-V3.2 with a special token", special: &["｜DSML｜"], ..DSML },
    SyntaxFixture {
        name: "Phi-4-mini",
        signs: "<|/tool|>",
        special: &["<|tool_call|>", "<|/tool_call|>"],
        call: r#"functools[{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}]"#,
    },
    SyntaxFixture {
        name: "Granite",
        signs: "<|tool_call|>",
        special: &["<|tool_call|>"],
        call: r#"<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}]"#,
    },
    SyntaxFixture {
        name: "Nemotron",
        signs: "<TOOLCALL>",
        special: &[],
        call: r#"<TOOLCALL>[{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}]</TOOLCALL>"#,
    },
    HERMES,
    QWEN_XML,
    LFM2,
    HARMONY,
    SyntaxFixture {
        name: "Llama 3",
        signs: "<|start_header_id|> ipython",
        special: &["<|python_tag|>"],
        call: r#"{"name": "weather", "parameters": {"city": "Oslo", "days": 2}}"#,
    },
    SyntaxFixture {
        name: "Mistral's list",
        signs: "[TOOL_CALLS]",
        special: &["[TOOL_CALLS]"],
        call: r#"[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}]"#,
    },
    SyntaxFixture {
        name: "Mistral with ids",
        signs: "[TOOL_CALLS][CALL_ID][ARGS]",
        special: &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
        call: r#"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo", "days": 2}"#,
    },
    SyntaxFixture {
        name: "Mistral without ids",
        signs: "[TOOL_CALLS][ARGS] [THINK]",
        special: &["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
        call: r#"[TOOL_CALLS]weather[ARGS]{"city": "Oslo", "days": 2}"#,
    },
];

impl SyntaxFixture {
    pub fn model(&self) -> ModelText {
        model_with(self.special, &self.template())
    }

    /// It ends with the variable `opening`.
    pub fn template(&self) -> String {
        format!("{{# {} #}}{{{{ tools }}}}{{{{ messages }}}}{{{{ opening }}}}", self.signs)
    }
}

pub fn model_with(special: &[&str], template: &str) -> ModelText {
    model_with_words(special, &[], template)
}

/// Each of `words` is one ordinary token.
pub fn model_with_words(special: &[&str], words: &[&str], template: &str) -> ModelText {
    let mut tokenizer = fixtures::byte_level();
    for (id, text) in (EOS + 1..).zip(special.iter().chain(words)) {
        let mut token = tokenizer["added_tokens"][0].clone();
        (token["id"], token["content"]) = (id.into(), (*text).into());
        token["special"] = special.contains(text).into();
        tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    }
    fixtures::model(&[
        ("tokenizer.json", &tokenizer.to_string()),
        ("chat_template.jinja", template),
    ])
}

pub fn tool(name: &str, parameters: Value) -> Tool {
    let parameters = Some(parameters).filter(|it| !it.is_null());
    Tool { name: name.into(), parameters, ..Tool::default() }
}

/// Offers `weather`, and `now`, which takes nothing.
pub fn offering(tool_choice: ToolChoice) -> Chat {
    let properties = json!({"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}});
    let weather =
        tool("weather", json!({"type": "object", "properties": properties, "required": ["city"]}));
    Chat { tools: vec![weather, tool("now", Value::Null)], tool_choice, ..question() }
}

pub fn question() -> Chat {
    vec![Message::new(Role::User, "a")].into()
}

pub fn shape(model: &ModelText, chat: &Chat, has_format: bool) -> Arc<ReplyShape> {
    let template = model.chat_template.as_ref().unwrap();
    let prompt = template.render(chat).unwrap().text;
    ReplyShape::of_chat(&model.tokenizer, template, chat, &prompt, has_format).into()
}

pub fn tokens(model: &ModelText, text: &str) -> Vec<TokenId> {
    model.tokenizer.encode(text, SpecialTokens::AsWritten, usize::MAX).unwrap()
}

/// Feeds the parser its text in pieces, which end wherever `cuts` says.
pub fn parse(
    model: &ModelText,
    shape: &Arc<ReplyShape>,
    tokens: &[TokenId],
    cuts: impl FnMut() -> bool,
) -> Output {
    parse_ending(model, shape, None, tokens, cuts, false)
}

pub fn parse_ending(
    model: &ModelText,
    shape: &Arc<ReplyShape>,
    check: Option<CallCheck>,
    tokens: &[TokenId],
    mut cuts: impl FnMut() -> bool,
    is_cut: bool,
) -> Output {
    let vocabulary = model.tokenizer.vocabulary();
    let mut detokenizer = Detokenizer::new(vocabulary, shape.start);
    let mut parser = ReplyParser::new(shape.clone(), check);
    let (mut output, mut piece) = (Output::default(), String::new());
    for &token in tokens {
        if !vocabulary.is_special(token) {
            piece += &detokenizer.push(vocabulary.bytes(token));
        }
        let marker = parser.marker(token);
        if marker.is_some() || cuts() {
            parser.push(&std::mem::take(&mut piece));
            marker.into_iter().for_each(|marker| parser.push_marker(marker));
            output.append(parser.take());
        }
    }
    parser.push(&piece);
    parser.finish(is_cut);
    output.append(parser.take());
    output
}

/// Each call's name and arguments.
pub fn calls(output: &Output) -> Vec<(&str, Value)> {
    let read =
        |json: &str| serde_json::from_str(json).unwrap_or_else(|_| panic!("not JSON: {json}"));
    output.calls.iter().map(|it| (&*it.call.name, read(&it.call.arguments))).collect()
}
