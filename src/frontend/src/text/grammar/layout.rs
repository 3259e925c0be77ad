//! The grammar of a whole reply: free reasoning, then the format or the calls.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};

use super::calls::{self, Calls};
use super::lark::{ANY_TEXT, Lark, literal, one_of};
use crate::text::reply::calls::harmony::{CHANNEL, END, MESSAGE, START};
use crate::text::reply::{CallSyntax, ReplyShape, Stage};

pub fn whole_reply(shape: &ReplyShape, format: Option<GrammarWithLexer>) -> TopLevelGrammar {
    let mut lark = Lark::new(&shape.markers);
    let format = match format {
        Some(format) if shape.markers.is_empty() => return TopLevelGrammar::from_grammar(format),
        format => format.map(|format| lark.nest(format)),
    };
    let reasoning = reasoning(&mut lark, shape);
    let calls = (!shape.tools.is_empty()).then(|| calls::calls(&mut lark, shape));
    let answer = match (format, calls) {
        (_, Some(calls)) if shape.must_call => calls.alone,
        (None, Some(Calls { among_text: Some(mixture), .. })) => mixture,
        (format, calls) => {
            let words = words(&lark, shape, format);
            one_of([words].into_iter().chain(calls.map(|calls| calls.alone)))
        }
    };
    lark.finish(&format!("{reasoning} {answer}"))
}

fn reasoning(lark: &mut Lark, shape: &ReplyShape) -> String {
    let tags = shape.thinking_tags;
    let mut rest = || format!("{} {}", lark.text_through(tags.close), literal(tags.gap));
    match (shape.stage, shape.syntax) {
        (Stage::Answering, _) => String::new(),
        (_, CallSyntax::Harmony) => {
            let [channel, message, start] = [CHANNEL, MESSAGE, START].map(|it| lark.marker(it));
            let thoughts = lark.text_through(END);
            format!(r#"({channel} "analysis" {message} {thoughts} {start} "assistant")?"#)
        }
        (Stage::Reasoning, _) => rest(),
        (Stage::Undecided, _) => format!("({1} {0})?", rest(), lark.marker(tags.open)),
    }
}

/// The rule for an answer with no tool calls.
fn words(lark: &Lark, shape: &ReplyShape, format: Option<String>) -> String {
    match shape.syntax {
        CallSyntax::Harmony if shape.stage != Stage::Answering => {
            let [channel, message] = [CHANNEL, MESSAGE].map(|it| lark.marker(it));
            format!(r#"{channel} "final" {message} {}"#, format.as_deref().unwrap_or(ANY_TEXT))
        }
        // A brace at the start would open a call.
        CallSyntax::Llama3 => format.unwrap_or(r"/\s*[^{\s](?s:.*)/".into()),
        _ => format.unwrap_or(ANY_TEXT.into()),
    }
}
