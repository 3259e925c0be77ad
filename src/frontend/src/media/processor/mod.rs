//! Each model family's processor, which splits a file into images and writes their placeholders.

mod gemma;
mod idefics;
mod qwen;
mod settings;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use gemma::Gemma;
use idefics::Idefics;
use image::RgbImage;
use qwen::Qwen;
use serde_json::Value;
pub use settings::has_processor_config;
use sha2::{Digest, Sha256};
use slabserve_files::read_json;

use super::still::{EncodedImage, Size};
use super::video::Video;
use super::{MediaOptions, sources};
use crate::request::{Attachment, Image, MediaKind, PatchGeometry};

/// The pixel limit for all of a request's images, before resizing. It bounds decoding time.
const MAX_REQUEST_PIXELS: usize = 1 << 31;

pub struct Processor {
    pub geometry: PatchGeometry,
    family: ProcessorKind,
}

enum ProcessorKind {
    Qwen(Qwen),
    Idefics(Idefics),
    Gemma(Gemma),
}

/// The images and prompt text that one file becomes.
pub struct ProcessedMedia {
    pub kind: MediaKind,
    /// This text replaces the template's placeholder. It has one image token for each image.
    pub text: String,
    pub images: Vec<ProcessedImage>,
}

/// How a processor would split a file, worked out from its header alone.
struct MediaLayout<'a> {
    /// See [`ProcessedMedia::text`].
    text: String,
    /// How many images there are, and the size of each.
    count: usize,
    size: Size,
    decode: Box<dyn FnOnce() -> Result<Vec<ProcessedImage>> + 'a>,
}

/// How much of a file is read.
#[derive(Clone, Copy)]
pub enum Depth {
    /// Only enough to count tokens. The images have sizes, but no frames.
    Header,
    Pixels,
}

#[derive(Clone)]
pub struct ProcessedImage {
    pub image: Arc<Image>,
    pub digest: [u8; 32],
    /// Set for a later frame of a video: its temporal offset from the first frame.
    pub temporal_offset: Option<u32>,
}

/// The token and pixel budget that a request has left.
pub struct MediaBudget {
    limit: usize,
    tokens: usize,
    pixels: usize,
}

impl Processor {
    pub fn read(dir: &Path, geometry: PatchGeometry, options: &MediaOptions) -> Result<Self> {
        let config: Value = read_json(&dir.join("config.json"))?;
        let family = match config["model_type"].as_str().unwrap_or_default() {
            "gemma3" => ProcessorKind::Gemma(Gemma::read(dir, &config)?),
            "idefics3" => ProcessorKind::Idefics(Idefics::read(dir, geometry, options)?),
            "qwen2_5_vl" => ProcessorKind::Qwen(Qwen::read_2_5(dir, &config, geometry, options)?),
            "qwen3_vl" | "qwen3_vl_moe" | "qwen3_5" | "qwen3_5_moe" => {
                ProcessorKind::Qwen(Qwen::read_3(dir, geometry, options)?)
            }
            other => bail!("there is no image processor for {other:?}"),
        };
        Ok(Self { geometry, family })
    }

    pub fn takes_video(&self) -> bool {
        matches!(self.family, ProcessorKind::Qwen(_))
    }

    pub fn view(
        &self,
        &Attachment { kind, low_detail, ref source, .. }: &Attachment,
        depth: Depth,
        budget: &mut MediaBudget,
    ) -> Result<ProcessedMedia> {
        let frames = if kind == MediaKind::Video { sources::frames(source)? } else { None };
        let bytes = &*if frames.is_none() { sources::content(source)? } else { Default::default() };
        let MediaLayout { text, count, size, decode } = match (&self.family, kind) {
            (ProcessorKind::Qwen(qwen), MediaKind::Image) => {
                qwen.cut_image(budget.open(bytes)?, low_detail)?
            }
            (ProcessorKind::Qwen(qwen), MediaKind::Video) => {
                let video = match frames {
                    Some(frames) => Video::of_images(frames, |it| Ok(budget.open(it)?.size)),
                    None => Video::open(bytes),
                };
                qwen.cut_video(video?, low_detail)?
            }
            (ProcessorKind::Idefics(idefics), MediaKind::Image) => {
                idefics.cut(budget.open(bytes)?, low_detail)
            }
            (ProcessorKind::Gemma(gemma), MediaKind::Image) => gemma.cut(budget.open(bytes)?),
            (ProcessorKind::Idefics(_) | ProcessorKind::Gemma(_), MediaKind::Video) => {
                bail!("this model takes images, but not video")
            }
        };
        budget.take(count, size, self.geometry)?;
        let images = match depth {
            Depth::Header => vec![ProcessedImage::blank(size); count],
            Depth::Pixels => decode()?,
        };
        Ok(ProcessedMedia { kind, text, images })
    }

    /// The token that stands for a file in a rendered chat.
    pub fn placeholder(&self, kind: MediaKind) -> &'static str {
        match self.family {
            ProcessorKind::Qwen(_) => qwen::placeholder(kind),
            ProcessorKind::Idefics(_) => idefics::PLACEHOLDER,
            ProcessorKind::Gemma(_) => gemma::PLACEHOLDER,
        }
    }

    /// The token that stands for an image in a file's text, and then for each of its tokens.
    pub fn image_token(&self, kind: MediaKind) -> &'static str {
        match self.family {
            ProcessorKind::Gemma(_) => gemma::IMAGE_TOKEN,
            _ => self.placeholder(kind),
        }
    }

    pub fn with_placeholders(&self, text: &str) -> String {
        match &self.family {
            ProcessorKind::Qwen(qwen) => qwen.with_placeholders(text),
            _ => text.replace(MediaKind::Image.mark(), self.placeholder(MediaKind::Image)),
        }
    }

    /// Whether an image's tokens have three-axis M-RoPE positions.
    pub fn has_grids(&self) -> bool {
        matches!(self.family, ProcessorKind::Qwen(_))
    }
}

impl ProcessedImage {
    fn blank([height, width]: Size) -> Self {
        let image = Image { width, height, frames: Vec::new(), colours: Default::default() };
        Self { image: image.into(), digest: [0; 32], temporal_offset: None }
    }

    fn new(frames: Vec<RgbImage>, colours: [[f32; 3]; 2]) -> Self {
        let (width, height) = frames[0].dimensions();
        let mut digest = Sha256::new();
        [width, height].iter().for_each(|side| digest.update(side.to_le_bytes()));
        colours.as_flattened().iter().for_each(|value| digest.update(value.to_le_bytes()));
        frames.iter().for_each(|frame| digest.update(frame.as_raw()));
        let frames = frames.into_iter().map(RgbImage::into_raw).collect();
        let image = Image { width: width as usize, height: height as usize, frames, colours };
        Self { image: image.into(), digest: digest.finalize().into(), temporal_offset: None }
    }
}

impl MediaBudget {
    pub fn new(tokens: usize) -> Self {
        Self { limit: tokens, tokens: 0, pixels: 0 }
    }

    fn open<'a>(&mut self, bytes: &'a [u8]) -> Result<EncodedImage<'a>> {
        let image = EncodedImage::open(bytes)?;
        self.pixels += image.size[0] * image.size[1];
        ensure!(
            self.pixels <= MAX_REQUEST_PIXELS,
            "too many pixels: the limit is {MAX_REQUEST_PIXELS} in one request"
        );
        Ok(image)
    }

    /// Deducts the cost of `count` images of this size.
    fn take(&mut self, count: usize, [height, width]: Size, geometry: PatchGeometry) -> Result<()> {
        self.tokens += count * (height / geometry.side()) * (width / geometry.side());
        let Self { tokens, limit, .. } = self;
        // Clients recognise a context overflow by the first four words.
        ensure!(
            tokens <= limit,
            "prompt is too long: its images have {tokens} tokens, but the limit is {limit}; \
             send fewer pixels or frames, or set --image-max-tokens"
        );
        Ok(())
    }
}
