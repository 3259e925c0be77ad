//! Images and clips, as they are sent.

use std::fmt;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    pub kind: MediaKind,
    pub source: MediaSource,
    /// OpenAI's `detail: "low"`.
    pub low_detail: bool,
    /// Where its mark is in the message's content, in bytes. Any other such character was typed.
    pub offset: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MediaKind {
    Image,
    Video,
}

#[derive(Clone, Debug, PartialEq)]
pub enum MediaSource {
    /// `data:`, `http:`, `https:` or `file:`.
    Url(Arc<str>),
    Bytes(Arc<[u8]>),
}

impl Attachment {
    pub fn new(kind: MediaKind, source: MediaSource) -> Self {
        Self { kind, source, low_detail: false, offset: 0 }
    }
}

impl MediaKind {
    pub const ALL: [Self; 2] = [Self::Image, Self::Video];

    /// Keeps an attachment's place in a message's text. Unicode reserves these for internal use.
    pub const fn mark(self) -> char {
        match self {
            Self::Image => '\u{fdd0}',
            Self::Video => '\u{fdd1}',
        }
    }

    pub fn of_mark(mark: char) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.mark() == mark)
    }

    pub fn is_mark(letter: char) -> bool {
        Self::of_mark(letter).is_some()
    }
}

impl fmt::Display for MediaKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Image => "image",
            Self::Video => "video",
        })
    }
}
