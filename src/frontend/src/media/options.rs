//! The flags for images and video.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use bytesize::ByteSize;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Images and video")]
pub struct MediaOptions {
    /// Fetch image and video URLs from this host, or HOST:PORT; repeat it or use commas for several
    #[arg(long, value_name = "HOST", value_delimiter = ',', alias = "allowed-media-domains")]
    pub media_host: Vec<String>,

    /// Read `file:` URLs that lie in this folder
    #[arg(long, value_name = "DIR", alias = "allowed-local-media-path")]
    pub media_path: Option<PathBuf>,

    /// Refuse more images while those of open requests take this much [default: an eighth of the memory]
    #[arg(long, value_name = "SIZE")]
    pub media_memory: Option<ByteSize>,

    /// Shrink each image or video frame to at most this many tokens [default: the model's own limit]
    #[arg(long, value_name = "N")]
    pub image_max_tokens: Option<NonZeroUsize>,

    /// Enlarge each image or video frame to at least this many tokens, for the Qwen families
    /// [default: the model's own limit]
    #[arg(long, value_name = "N")]
    pub image_min_tokens: Option<NonZeroUsize>,
}
