//! One reply's tokens to text: detokenise, parse, then match stop strings in the answer.

use std::sync::Arc;

use super::spelling::{echo, spell_out};
use crate::request::{
    Failure, FinishReason, Logprobs, Output, ReplyOptions, Request, Token, TokenId, Usage,
};
use crate::text::{CallCheck, Detokenizer, ModelText, ReplyParser, ReplyShape, StopMatcher};

pub struct OutputProcessor {
    model: Arc<ModelText>,
    detokenizer: Detokenizer,
    /// The parser gets them once the reply has `min_tokens`.
    stops: Option<StopMatcher>,
    parser: ReplyParser,
    hidden_tokens: Vec<TokenId>,
    stop_tokens: Vec<TokenId>,
    min_tokens: usize,
    /// The prompt, until it has been echoed.
    to_echo: Option<Vec<TokenId>>,
    decoded_chars: usize,
    usage: Usage,
}

impl OutputProcessor {
    pub fn new(
        model: Arc<ModelText>,
        request: &Request,
        options: &ReplyOptions,
        shape: Arc<ReplyShape>,
        check: Option<CallCheck>,
        hidden_tokens: Vec<TokenId>,
    ) -> Result<Self, Failure> {
        let prompt_tokens = if request.choice == 0 { request.prompt.len() } else { 0 };
        Ok(Self {
            detokenizer: Detokenizer::new(model.tokenizer.vocabulary(), shape.start),
            stops: Some(StopMatcher::new(&options.stop)?),
            parser: ReplyParser::new(shape, check),
            hidden_tokens,
            stop_tokens: request.stop_tokens.clone(),
            min_tokens: request.sampling.min_tokens,
            to_echo: options.echo.then(|| request.prompt.clone()),
            decoded_chars: 0,
            usage: Usage { prompt_tokens, ..Usage::default() },
            model,
        })
    }

    /// Returns the echo, if one was asked for.
    pub fn start(
        &mut self,
        cached_tokens: usize,
        prompt_logprobs: Vec<Logprobs>,
    ) -> Option<Output> {
        self.usage.cached_tokens = cached_tokens.min(self.usage.prompt_tokens);
        let echo = echo(self.model.tokenizer.vocabulary(), self.to_echo.take()?, prompt_logprobs);
        self.decoded_chars = echo.text.chars().count();
        Some(Output { echo: Some(echo.into()), ..Output::default() })
    }

    pub fn push(&mut self, Token { id, logprobs }: Token) -> Output {
        let vocabulary = self.model.tokenizer.vocabulary();
        let logprobs = logprobs.map(|it| spell_out(vocabulary, id, it, self.decoded_chars));
        let hidden = vocabulary.is_special(id) || self.hidden_tokens.contains(&id);
        let decoded = self.detokenizer.push(if hidden { &[] } else { vocabulary.bytes(id) });
        self.decoded_chars += decoded.chars().count();
        self.usage.completion_tokens += 1;
        let may_stop = self.usage.completion_tokens > self.min_tokens;
        if let Some(stops) = self.stops.take_if(|_| may_stop) {
            self.parser.stop_at(stops);
        }
        let was_reasoning = self.parser.is_reasoning();
        self.parser.push(&decoded);
        if let Some(marker) = self.parser.marker(id) {
            self.flush();
            self.parser.push_marker(marker);
        } else if hidden && !self.stop_tokens.contains(&id) {
            let spelling = String::from_utf8_lossy(self.model.tokenizer.vocabulary().bytes(id));
            if !spelling.is_empty() {
                self.parser.push_special_token(&spelling);
            }
        }
        self.usage.reasoning_tokens += usize::from(was_reasoning || self.parser.is_reasoning());
        Output { token_ids: vec![id], logprobs: Vec::from_iter(logprobs), ..self.parser.take() }
    }

    /// Whether the text has ended the reply, so that no more tokens are needed.
    pub fn has_ended(&self) -> bool {
        self.stop_string().is_some() || self.parser.has_ended()
    }

    /// Returns the text that was still held back when the tokens ended for `reason`, and the reason
    /// to report.
    pub fn finish(&mut self, reason: FinishReason) -> (Output, FinishReason) {
        self.flush();
        self.parser.finish(reason == FinishReason::Length);
        let reason = match reason {
            FinishReason::Length if !self.has_ended() => FinishReason::Length,
            _ if self.parser.has_complete_calls() => FinishReason::ToolCalls,
            _ => FinishReason::Stop,
        };
        (self.parser.take(), reason)
    }

    fn flush(&mut self) {
        self.parser.push(&self.detokenizer.finish());
    }

    /// The stop string that ended the text, if any.
    pub fn stop_string(&self) -> Option<&str> {
        self.parser.stop_string()
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }
}
