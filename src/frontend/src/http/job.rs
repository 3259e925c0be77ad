//! A parsed request, in a form that all APIs share.

use std::time::Duration;

use super::body::JsonBody;
use super::fields::unsupported::{self, refuse};
use super::fields::{
    FormatFields, IgnoredTools, ReplyFields, ResponseFormat, SamplerFields, ThinkingFields,
};
use super::openapi::{Describe, describe};
use crate::request::{Chat, Failure, Format, Prompt, ReplyOptions, Sampling, SamplingOptions};

const MAX_PROMPTS: usize = 256;

pub struct Job {
    pub prompts: Vec<Prompt>,
    pub options: ReplyOptions,
    pub names: FieldNames,
    pub delivery: Delivery,
    pub ignored_tools: IgnoredTools,
}

#[derive(Debug, PartialEq)]
pub enum Delivery {
    Whole,
    Streamed { ping: Option<Duration> },
}

impl Job {
    pub const FIELDS: &[Describe] = &[
        describe::<ReplyFields>,
        describe::<SamplingOptions>,
        describe::<SamplerFields>,
        describe::<FormatFields>,
    ];

    /// Reads the fields that every API takes.
    pub fn read(body: &JsonBody, prompts: Vec<Prompt>) -> Result<Self, Failure> {
        refuse(body, unsupported::EVERYWHERE)?;
        if prompts.len() > MAX_PROMPTS {
            let problem = format!("{} prompts, but the limit is {MAX_PROMPTS}", prompts.len());
            return Err(Failure::invalid("prompt", problem));
        }
        let fields: ReplyFields = body.parse()?;
        let renamed = [
            fields.n_cmpl.map(|_| ("n", "n_cmpl")),
            fields.stop_sequences.as_ref().map(|_| ("stop", "stop_sequences")),
        ];
        let mut job = Self {
            prompts,
            delivery: fields.delivery()?,
            ignored_tools: IgnoredTools::default(),
            names: FieldNames(renamed.into_iter().flatten().collect()),
            options: fields.options(body.parse()?)?,
        };
        body.parse::<SamplerFields>()?.apply(&mut job.options.sampling)?;
        for (field, format) in body.parse::<FormatFields>()?.formats()? {
            job.require_format(field, format)?;
        }
        Ok(job)
    }

    pub fn of_chat(body: &JsonBody, chat: Chat, ignored: IgnoredTools) -> Result<Self, Failure> {
        let mut job =
            Self { ignored_tools: ignored, ..Self::read(body, vec![Prompt::Chat(chat)])? };
        let budget = body.parse::<ThinkingFields>()?.budget()?;
        job.options.reasoning_budget = budget.or(job.options.reasoning_budget);
        Ok(job)
    }

    /// Reads the format for an API that keeps a `response_format` under another name.
    pub fn require_format_in(
        &mut self,
        field: &'static str,
        wire: Option<ResponseFormat>,
    ) -> Result<(), Failure> {
        let format = wire.map(|wire| wire.format(field)).transpose()?.flatten();
        format.map_or(Ok(()), |format| self.require_format(field, format))
    }

    fn require_format(&mut self, field: &'static str, format: Format) -> Result<(), Failure> {
        match (&self.options.format, &format) {
            // A schema may accompany a request for any JSON object, and narrows it.
            (None, _) | (Some(Format::JsonObject), Format::JsonSchema(_)) => {
                self.options.format = Some(format);
                self.names.rename(Format::FIELD, field);
            }
            (Some(earlier), _) if *earlier == format => {}
            (Some(_), _) => {
                let problem = format!("conflicts with {}", self.names.theirs(Format::FIELD));
                return Err(Failure::invalid(field, problem));
            }
        }
        Ok(())
    }

    /// The count is checked here so that the refusal names `field`, not `n_probs`.
    pub fn report_logprobs(&mut self, field: &str, alternatives: usize) -> Result<(), Failure> {
        if alternatives > Sampling::MAX_LOGPROBS {
            let problem = format!("must be at most {}, not {alternatives}", Sampling::MAX_LOGPROBS);
            return Err(Failure::invalid(field, problem));
        }
        self.options.sampling.n_probs = Some(alternatives);
        self.options.without_logprobs = false;
        Ok(())
    }
}

/// The service's names for fields, each with the name that the client used. The last pair wins.
pub struct FieldNames(Vec<(&'static str, &'static str)>);

impl FieldNames {
    pub fn rename(&mut self, ours: &'static str, theirs: &'static str) {
        self.0.push((ours, theirs));
    }

    pub fn translate(&self, failure: Failure) -> Failure {
        match failure {
            Failure::Invalid { field, problem } => Failure::invalid(self.theirs(&field), problem),
            other => other,
        }
    }

    /// A path inside a renamed field is dropped, because the client's field has another shape.
    fn theirs<'a>(&self, path: &'a str) -> &'a str {
        let field = path.split(['[', '.']).next();
        self.0.iter().rfind(|(ours, _)| field == Some(ours)).map_or(path, |(_, theirs)| theirs)
    }
}
