//! Qwen's vision models keep an image's shape, and size it to whole tokens within a range of areas.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::settings::Settings;
use super::{MediaLayout, ProcessedImage};
use crate::media::MediaOptions;
use crate::media::resize::Filter;
use crate::media::still::{EncodedImage, Size};
use crate::media::video::Video;
use crate::request::{MediaKind, PatchGeometry};

const MAX_ASPECT: f64 = 200.0;
const LOW_DETAIL_PIXELS: usize = 512 * 512;
const CLIP_COLOURS: [[f32; 3]; 2] =
    [[0.481_454_66, 0.457_827_5, 0.408_210_73], [0.268_629_54, 0.261_302_6, 0.275_777_1]];

pub struct Qwen {
    geometry: PatchGeometry,
    images: Sizing,
    videos: Sizing,
    sampling: FrameSampling,
    time_encoding: TimeEncoding,
}

/// How the model is told when a frame is shown.
#[derive(Clone, Copy)]
enum TimeEncoding {
    /// Qwen2.5-VL: by its temporal position, which advances by this much a second.
    Positions(f64),
    /// Qwen3-VL: by a text timestamp, before each pair of frames. A clip's areas are then those of
    /// all frames.
    Timestamps,
}

struct Sizing {
    /// The minimum and maximum pixel counts from the config, and then from the flags, which are per
    /// frame.
    areas: [usize; 2],
    flags: [Option<usize>; 2],
    filter: Filter,
    colours: [[f32; 3]; 2],
}

struct FrameSampling {
    frames_a_second: f64,
    least: usize,
    most: usize,
}

pub fn placeholder(kind: MediaKind) -> &'static str {
    match kind {
        MediaKind::Image => "<|image_pad|>",
        MediaKind::Video => "<|video_pad|>",
    }
}

fn enclosed(kind: MediaKind) -> String {
    format!("<|vision_start|>{}<|vision_end|>", placeholder(kind))
}

impl Qwen {
    pub fn read_2_5(
        dir: &Path,
        config: &Value,
        geometry: PatchGeometry,
        options: &MediaOptions,
    ) -> Result<Self> {
        let time_encoding = TimeEncoding::Positions(
            config["vision_config"]["tokens_per_second"].as_f64().unwrap_or(4.0),
        );
        let areas = [[4, 1280], [128, 768]].map(|tokens| tokens.map(|tokens| tokens * 28 * 28));
        Self::read(dir, geometry, options, time_encoding, areas, CLIP_COLOURS)
    }

    pub fn read_3(dir: &Path, geometry: PatchGeometry, options: &MediaOptions) -> Result<Self> {
        Self::read(
            dir,
            geometry,
            options,
            TimeEncoding::Timestamps,
            [[1 << 16, 1 << 24], [1 << 12, 3 << 23]],
            [[0.5; 3]; 2],
        )
    }

    /// The last two arguments are defaults: the areas of images and of clips, and the colour
    /// normalisation.
    fn read(
        dir: &Path,
        geometry: PatchGeometry,
        options: &MediaOptions,
        time_encoding: TimeEncoding,
        areas: [[usize; 2]; 2],
        colours: [[f32; 3]; 2],
    ) -> Result<Self> {
        let flags = [options.image_min_tokens, options.image_max_tokens]
            .map(|tokens| tokens.map(|tokens| tokens.get().saturating_mul(geometry.side().pow(2))));
        let sizing = |settings: &Settings, [least, most]: [usize; 2]| {
            let size = settings.size.unwrap_or_default();
            let areas = [
                settings.min_pixels.or(size.shortest_edge).unwrap_or(least),
                settings.max_pixels.or(size.longest_edge).unwrap_or(most),
            ];
            anyhow::Ok(Sizing {
                areas,
                flags,
                filter: settings.filter(Filter::BICUBIC)?,
                colours: settings.colours(colours)?,
            })
        };
        let (images, videos) =
            (Settings::read(dir, MediaKind::Image)?, Settings::read(dir, MediaKind::Video)?);
        let sampling = FrameSampling {
            frames_a_second: videos.fps.unwrap_or(2.0),
            least: videos.min_frames.unwrap_or(4),
            most: videos.max_frames.unwrap_or(768),
        };
        Ok(Self {
            geometry,
            images: sizing(&images, areas[0])?,
            videos: sizing(&videos, areas[1])?,
            sampling,
            time_encoding,
        })
    }

    pub fn with_placeholders(&self, text: &str) -> String {
        let text = MediaKind::ALL
            .into_iter()
            .fold(text.to_owned(), |text, kind| text.replace(kind.mark(), &enclosed(kind)));
        match self.time_encoding {
            TimeEncoding::Positions(_) => text,
            // Each pair of frames gets its own vision start and end tokens.
            TimeEncoding::Timestamps => {
                text.replace(&enclosed(MediaKind::Video), placeholder(MediaKind::Video))
            }
        }
    }

    pub(super) fn cut_image<'a>(
        &'a self,
        image: EncodedImage<'a>,
        low_detail: bool,
    ) -> Result<MediaLayout<'a>> {
        let size = self.images.fit(image.size, self.geometry.side(), 1, low_detail)?;
        let decode = Box::new(move || {
            let frame = self.images.filter.resize(image.decode()?, size)?;
            Ok(vec![ProcessedImage::new(vec![frame], self.images.colours)])
        });
        Ok(MediaLayout { text: placeholder(MediaKind::Image).into(), count: 1, size, decode })
    }

    pub(super) fn cut_video(&self, video: Video, low_detail: bool) -> Result<MediaLayout<'_>> {
        let (indices, depth, side) =
            (self.choose_frames(&video), self.geometry.frames, self.geometry.side());
        let size = match self.time_encoding {
            TimeEncoding::Positions(_) => self.videos.fit(video.size, side, 1, low_detail)?,
            TimeEncoding::Timestamps => {
                let growth = (side as f64 / video.size[0].min(video.size[1]) as f64).max(1.0);
                let size = video.size.map(|length| (length as f64 * growth) as usize);
                self.videos.fit(size, side, indices.len().next_multiple_of(depth), low_detail)?
            }
        };
        let spell = |group: &[usize]| match self.time_encoding {
            TimeEncoding::Positions(_) => placeholder(MediaKind::Video).into(),
            TimeEncoding::Timestamps => {
                let [first, last] = [group[0], group[group.len() - 1]]
                    .map(|index| index as f64 / video.frames_a_second);
                format!("<{:.1} seconds>{}", (first + last) / 2.0, enclosed(MediaKind::Video))
            }
        };
        let text: String = indices.chunks(depth).map(spell).collect();
        let count = indices.len().div_ceil(depth);
        let decode = Box::new(move || self.decode_video(&video, &indices, size));
        Ok(MediaLayout { text, count, size, decode })
    }

    /// Resizes frames to the size that was budgeted, whatever their own. They may come out rotated.
    fn decode_video(
        &self,
        video: &Video,
        indices: &[usize],
        size: Size,
    ) -> Result<Vec<ProcessedImage>> {
        let frames = video.decode(indices, |frame| {
            let is_turned = (frame.height() > frame.width()) != (video.size[0] > video.size[1]);
            self.videos.filter.resize(frame, if is_turned { [size[1], size[0]] } else { size })
        })?;
        let (mut frames, depth) = (frames.into_iter(), self.geometry.frames);
        let sampled_rate = indices.len() as f64 / video.frames as f64 * video.frames_a_second;
        let show = |number: usize| {
            let mut image =
                ProcessedImage::new(frames.by_ref().take(depth).collect(), self.videos.colours);
            if let TimeEncoding::Positions(a_second) = self.time_encoding {
                let interval = a_second as f32 * (depth as f64 / sampled_rate) as f32;
                image.temporal_offset = (number > 0).then_some((number as f32 * interval) as u32);
            }
            image
        };
        Ok((0..indices.len().div_ceil(depth)).map(show).collect())
    }

    /// Returns ascending frame indices: at least one, and all of them if the clip's frame rate is
    /// no higher than the sampling rate.
    fn choose_frames(&self, video: &Video) -> Vec<usize> {
        let FrameSampling { frames_a_second, least, most } = self.sampling;
        let wanted = (video.frames as f64 / video.frames_a_second * frames_a_second) as usize;
        let (total, count) = (video.frames, wanted.max(least).min(most).clamp(1, video.frames));
        match self.time_encoding {
            _ if count == total => (0..total).collect(),
            TimeEncoding::Positions(_) => {
                let count = (count - count % self.geometry.frames).max(1);
                (0..count).map(|at| at * total / count).collect()
            }
            TimeEncoding::Timestamps => {
                let step = (total - 1) as f64 / (count - 1).max(1) as f64;
                (0..count).map(|at| (at as f64 * step).round_ties_even() as usize).collect()
            }
        }
    }
}

impl Sizing {
    /// Returns the nearest size in whole tokens of `side` pixels, unless the area of `frames` is
    /// out of range.
    fn fit(&self, size: Size, side: usize, frames: usize, low_detail: bool) -> Result<Size> {
        let [height, width] = size.map(|length| length as f64);
        ensure!(
            height.max(width) / height.min(width) <= MAX_ASPECT,
            "it is {width}x{height}, but one side may be at most {MAX_ASPECT} times the other"
        );
        let [least, most] = [0, 1]
            .map(|end| self.flags[end].map_or(self.areas[end], |area| area.saturating_mul(frames)));
        let most = if low_detail { most.min(LOW_DETAIL_PIXELS * frames) } else { most };
        let (least, area) = (least.min(most), frames as f64 * height * width);
        let in_tokens = |tokens: &dyn Fn(f64) -> f64| {
            [height, width].map(|length| tokens(length) as usize * side)
        };

        let nearest = in_tokens(&|length| (length / side as f64).round_ties_even());
        let fitted = if frames * nearest[0] * nearest[1] > most {
            in_tokens(&|length| (length / (area / most as f64).sqrt() / side as f64).floor())
        } else if frames * nearest[0] * nearest[1] < least {
            in_tokens(&|length| (length * (least as f64 / area).sqrt() / side as f64).ceil())
        } else {
            nearest
        };
        Ok(fitted.map(|length| length.max(side)))
    }
}
