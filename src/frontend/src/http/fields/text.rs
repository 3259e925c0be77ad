//! Content as every chat API sends it: a string, or a list of typed parts.

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::media::{BlockSource, Link, refuse_sizes};
use super::{TextOrList, each, inside, not_one_of, required};
use crate::request::{Attachment, Failure, MediaKind, Message, Role};

pub type Text = TextOrList<Vec<TextPart>>;

#[derive(Default, Deserialize, JsonSchema)]
pub struct TextPart {
    /// text, image_url or video_url; or another API's name for one of them
    pub r#type: String,
    pub text: Option<String>,
    pub refusal: Option<String>,
    pub image_url: Option<Link>,
    pub video_url: Option<Link>,
    /// llama-server's name for video_url
    pub input_video: Option<Link>,
    /// low shrinks an image to about 512 by 512 pixels
    pub detail: Option<String>,
    pub source: Option<Source>,
    /// The tool that a tool_reference names
    pub tool_name: Option<String>,
    /// Of a document or a search_result
    pub title: Option<String>,
    /// A note on a document
    pub context: Option<String>,
    /// The text of a search_result
    pub content: Option<Text>,
    #[schemars(skip)]
    pub fps: Option<IgnoredAny>,
    #[schemars(skip)]
    pub nframes: Option<IgnoredAny>,
    #[schemars(skip)]
    pub min_pixels: Option<IgnoredAny>,
    #[schemars(skip)]
    pub max_pixels: Option<IgnoredAny>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be an object with a type, or the origin of a search result")]
pub enum Source {
    Block(BlockSource),
    Origin(String),
}

enum Part {
    Words(String),
    Media(Attachment),
}

impl Text {
    /// Joins the text parts, for a field that cannot hold images.
    pub fn join(self, field: &str) -> Result<String, Failure> {
        let message = self.into_message(Role::User, field)?;
        let problem = || Failure::invalid(field, "can hold only text");
        message.media.is_empty().then_some(message.content).ok_or_else(problem)
    }

    /// A line break separates neighbouring text parts.
    pub fn into_message(self, role: Role, field: &str) -> Result<Message, Failure> {
        let parts = match self {
            Self::Text(text) => return Ok(Message::new(role, text)),
            Self::List(parts) => each(field, parts, TextPart::convert)?,
        };
        let (mut message, mut gap) = (Message::new(role, ""), "");
        for part in parts {
            match part {
                Part::Words(words) => {
                    message.content.extend([std::mem::replace(&mut gap, "\n"), &words])
                }
                Part::Media(attachment) => {
                    message.attach(attachment);
                    gap = "";
                }
            }
        }
        Ok(message)
    }
}

impl TextPart {
    pub fn into_message(self, role: Role) -> Result<Message, Failure> {
        let mut message = Message::new(role, "");
        match self.convert()? {
            Part::Words(words) => message.content = words,
            Part::Media(attachment) => message.attach(attachment),
        }
        Ok(message)
    }

    fn convert(self) -> Result<Part, Failure> {
        use MediaKind::{Image, Video};
        refuse_sizes([self.fps, self.nframes, self.min_pixels, self.max_pixels])?;
        let linked = |kind, field, link| {
            Link::attachment(required(field, link)?, kind, self.detail).map(Part::Media)
        };
        let (source, origin) = match self.source {
            Some(Source::Block(source)) => (Some(source), None),
            Some(Source::Origin(origin)) => (None, Some(origin)),
            None => (None, None),
        };
        let titled = |note: Option<String>, text: String| {
            let lines = [self.title, note, Some(text)].into_iter().flatten();
            Part::Words(Vec::from_iter(lines).join("\n"))
        };
        match self.r#type.as_str() {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                required("text", self.text).map(Part::Words)
            }
            "refusal" => required("refusal", self.refusal).map(Part::Words),
            "image_url" | "input_image" => linked(Image, "image_url", self.image_url),
            "video_url" | "input_video" => {
                linked(Video, "video_url", self.video_url.or(self.input_video))
            }
            "image" => BlockSource::attachment(source, Image).map(Part::Media),
            "video" => BlockSource::attachment(source, Video).map(Part::Media),
            "tool_reference" => required("tool_name", self.tool_name).map(Part::Words),
            "search_result" => {
                Ok(titled(origin, required("content", self.content)?.join("content")?))
            }
            "document" => {
                let text = document_text(required("source", source)?);
                Ok(titled(self.context, text.map_err(|failure| inside("source", failure))?))
            }
            other => Err(Failure::invalid(
                "type",
                format!("only text, image and video parts are supported, not {other}"),
            )),
        }
    }
}

fn document_text(source: BlockSource) -> Result<String, Failure> {
    match source.r#type.as_str() {
        "text" => required("data", source.data),
        "content" => required("content", source.content)?.join("content"),
        other => Err(not_one_of("type", "text or content", other)),
    }
}

/// Adds the content of `next`, with its media, to `turn`.
pub fn append(turn: &mut Message, next: &mut Message) {
    append_line(&mut turn.content, &next.content);
    let start = turn.content.len() - next.content.len();
    turn.media
        .extend(next.media.drain(..).map(|it| Attachment { offset: start + it.offset, ..it }));
}

pub fn append_line(text: &mut String, line: &str) {
    let is_words = |letter: Option<char>| letter.is_some_and(|letter| !MediaKind::is_mark(letter));
    if is_words(text.chars().next_back()) && is_words(line.chars().next()) {
        text.push('\n');
    }
    text.push_str(line);
}
