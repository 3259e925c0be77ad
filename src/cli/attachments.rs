//! `--image` and `--video`. The files are the user's own, so they need no `--media-path`.

use anyhow::{Context, Result};

use slabserve_frontend::request::{Attachment, MediaKind, MediaSource, Message, Role};

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct AttachmentFlags {
    /// An image to show the model, as a file or a URL; repeat it for several
    #[arg(long, value_name = "FILE")]
    image: Vec<String>,

    /// A video to show the model, as a file or a URL; repeat it for several. It needs ffmpeg
    #[arg(long, value_name = "FILE")]
    video: Vec<String>,
}

impl AttachmentFlags {
    /// Starts a user message with the images, then the videos, and no text yet.
    pub fn read(&self) -> Result<Message> {
        let mut question = Message::new(Role::User, "");
        for (kind, names) in [(MediaKind::Image, &self.image), (MediaKind::Video, &self.video)] {
            for name in names {
                question.attach(read(kind, name)?);
            }
        }
        Ok(question)
    }
}

pub fn read(kind: MediaKind, name: &str) -> Result<Attachment> {
    let source = if ["data:", "http://", "https://"].iter().any(|scheme| name.starts_with(scheme)) {
        MediaSource::Url(name.into())
    } else {
        let path = name.strip_prefix("file://").unwrap_or(name);
        MediaSource::Bytes(
            std::fs::read(path).with_context(|| format!("cannot read the {kind} {name}"))?.into(),
        )
    };
    Ok(Attachment::new(kind, source))
}
