//! Gemma 3 stretches an image over one square.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::settings::Settings;
use super::{MediaLayout, ProcessedImage};
use crate::media::resize::Filter;
use crate::media::still::EncodedImage;
use crate::request::MediaKind;

/// The template writes this for an image, and it stays in front of the image's tokens.
pub const PLACEHOLDER: &str = "<start_of_image>";
pub const IMAGE_TOKEN: &str = "<image_soft_token>";

pub struct Gemma {
    side: usize,
    filter: Filter,
    colours: [[f32; 3]; 2],
}

impl Gemma {
    /// The size is that in the model's `config`, as the encoder takes no other.
    pub fn read(dir: &Path, config: &Value) -> Result<Self> {
        let settings = Settings::read(dir, MediaKind::Image)?;
        Ok(Self {
            side: config["vision_config"]["image_size"].as_u64().unwrap_or(224).try_into()?,
            filter: settings.filter(Filter::BILINEAR)?,
            colours: settings.colours([[0.5; 3]; 2])?,
        })
    }

    pub(super) fn cut<'a>(&'a self, image: EncodedImage<'a>) -> MediaLayout<'a> {
        let size = [self.side; 2];
        let decode = Box::new(move || {
            Ok(vec![ProcessedImage::new(
                vec![self.filter.resize(image.decode()?, size)?],
                self.colours,
            )])
        });
        let text = format!("\n\n{PLACEHOLDER}{IMAGE_TOKEN}<end_of_image>\n\n");
        MediaLayout { text, count: 1, size, decode }
    }
}
