//! Content as every chat API sends it: a string, or a list of typed parts.

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::media::{BlockSource, Link};
use super::{TextOrList, each, required};
use crate::request::{Attachment, Failure, MediaKind, Message, Role};

pub type Text = TextOrList<Vec<TextPart>>;

#[derive(Deserialize, JsonSchema)]
pub struct TextPart {
    /// text, image_url or video_url; or another API's name for one of them
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
    image_url: Option<Link>,
    video_url: Option<Link>,
    /// llama-server's name for video_url
    input_video: Option<Link>,
    /// low shrinks an image to about 512 by 512 pixels
    detail: Option<String>,
    source: Option<BlockSource>,
    #[schemars(skip)]
    fps: Option<IgnoredAny>,
    #[schemars(skip)]
    nframes: Option<IgnoredAny>,
    #[schemars(skip)]
    min_pixels: Option<IgnoredAny>,
    #[schemars(skip)]
    max_pixels: Option<IgnoredAny>,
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
    fn convert(self) -> Result<Part, Failure> {
        use MediaKind::{Image, Video};
        let sizes = [
            ("fps", self.fps),
            ("nframes", self.nframes),
            ("min_pixels", self.min_pixels),
            ("max_pixels", self.max_pixels),
        ];
        if let Some((field, _)) = sizes.into_iter().find(|(_, value)| value.is_some()) {
            return Err(Failure::invalid(field, "not supported: the model's processor decides"));
        }
        let linked = |kind, field, link| {
            Link::attachment(required(field, link)?, kind, self.detail).map(Part::Media)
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
            "image" => BlockSource::attachment(self.source, Image).map(Part::Media),
            "video" => BlockSource::attachment(self.source, Video).map(Part::Media),
            other => Err(Failure::invalid(
                "type",
                format!("only text, image and video parts are supported, not {other}"),
            )),
        }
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
