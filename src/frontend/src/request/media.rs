//! Pictures and clips: as they are sent, and as the engine gets them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use slabserve_models::{Geometry, Picture};
pub use slabserve_scheduler::Grid;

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

/// A picture, and the tokens of a prompt that stand for it.
#[derive(Clone, Debug)]
pub struct PlacedPicture {
    pub picture: Arc<Picture>,
    pub digest: [u8; 32],
    pub tokens: Range<usize>,
    pub grid: Option<Grid>,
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
