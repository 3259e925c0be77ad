//! The grammar of a whole reply: free reasoning, then the format or the calls.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};

use super::call_check;
use super::calls::{self, Calls};
use super::lark::{ANY_TEXT, Lark, literal, one_of};
use crate::request::TokenId;
use crate::text::reply::calls::harmony::{CHANNEL, END, MESSAGE, START};
use crate::text::reply::calls::xml;
use crate::text::reply::{CallSyntax, ReplyShape, Stage};

pub fn whole_reply(
    shape: &ReplyShape,
    format: Option<GrammarWithLexer>,
    hidden: TokenId,
) -> TopLevelGrammar {
    let mut lark = Lark::new(&shape.markers, hidden);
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
    let mut start = format!("{reasoning} {answer}");
    let may_recover = shape.stage != Stage::Answering || shape.has_free_text();
    if may_recover && !shape.tools.is_empty() && shape.syntax.opener().is_some() {
        start += &format!(" | {}", call_check::branch(&mut lark, &shape.tools));
    }
    lark.finish(&start)
}

fn reasoning(lark: &mut Lark, shape: &ReplyShape) -> String {
    let tags = shape.thinking_tags;
    // Families differ in the gap before a call. An answer that may start with a line break of its
    // own follows the whole gap.
    let gap = if shape.has_format || shape.syntax.opener().is_none() {
        literal(tags.gap)
    } else if shape.must_call {
        tags.gap.chars().map(|it| format!("{}? ", literal(&it.to_string()))).collect()
    } else {
        String::new()
    };
    let drafts = lark.text_with(&shape.syntax.markers());
    let line_break = if shape.syntax == CallSyntax::Xml(xml::Form::Glm) { r#""\n"?"# } else { "" };
    let mut rest = || format!("{drafts} {} {gap}", lark.text_through(tags.close));
    match (shape.stage, shape.syntax) {
        (Stage::Answering, _) => String::new(),
        (_, CallSyntax::Harmony) => {
            let [channel, message, start] = [CHANNEL, MESSAGE, START].map(|it| lark.marker(it));
            let thoughts = lark.text_through(END);
            format!(r#"({channel} "analysis" {message} {thoughts} {start} "assistant")?"#)
        }
        (Stage::Reasoning, _) => rest(),
        (Stage::Undecided, _) => format!("({line_break} {1} {0})?", rest(), lark.marker(tags.open)),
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
