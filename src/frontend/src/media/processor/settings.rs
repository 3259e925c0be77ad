//! A processor's config, from whichever file a checkpoint keeps it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use slabserve_files::read_json;

use crate::media::resize::Filter;
use crate::request::MediaKind;

/// Whether `dir` says how to prepare images. Models of one family differ in sizes and colours, so
/// without that file any default would give wrong results. A damaged file is reported when it is
/// read.
pub fn has_processor_config(dir: &Path) -> bool {
    let is_missing = matches!(Settings::find(dir, MediaKind::Image), Ok(None));
    if is_missing {
        tracing::warn!(
            "{} has no preprocessor_config.json, so the model takes only text; for images, copy \
             that file from the model that this one was made from",
            dir.display()
        );
    }
    !is_missing
}

/// A processor's settings. A field that is absent has the family's default.
#[derive(Deserialize)]
pub struct Settings {
    image_mean: Option<[f32; 3]>,
    image_std: Option<[f32; 3]>,
    do_normalize: Option<bool>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f64>,
    resample: Option<u32>,
    pub do_resize: Option<bool>,
    pub size: Option<Edges>,
    pub min_pixels: Option<usize>,
    pub max_pixels: Option<usize>,
    pub fps: Option<f64>,
    pub min_frames: Option<usize>,
    pub max_frames: Option<usize>,
    pub do_image_splitting: Option<bool>,
    pub max_image_size: Option<Edges>,
}

/// For Qwen these are pixel counts, despite their names.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Edges {
    pub shortest_edge: Option<usize>,
    pub longest_edge: Option<usize>,
}

impl Settings {
    pub fn read(dir: &Path, kind: MediaKind) -> Result<Self> {
        Self::find(dir, kind)?.context("there is no preprocessor_config.json")
    }

    /// transformers 5 nests both parts in one file. Before that, video fell back on the images' file.
    fn find(dir: &Path, kind: MediaKind) -> Result<Option<Self>> {
        let places = [
            ("processor_config.json", "/video_processor"),
            ("video_preprocessor_config.json", ""),
            ("processor_config.json", "/image_processor"),
            ("preprocessor_config.json", ""),
        ];
        for (file, pointer) in &places[if kind == MediaKind::Video { 0 } else { 2 }..] {
            let path = dir.join(file);
            if path.exists()
                && let Some(part) = read_json::<Value>(&path)?.pointer(pointer)
            {
                return serde_path_to_error::deserialize(part)
                    .map(Some)
                    .with_context(|| format!("{file} is not valid"));
            }
        }
        Ok(None)
    }

    /// Returns the colour normalisation, as in [`crate::request::Image::colours`].
    pub fn colours(&self, [usual_mean, usual_deviation]: [[f32; 3]; 2]) -> Result<[[f32; 3]; 2]> {
        let colours = match self.do_normalize {
            Some(false) => [[0.0; 3], [1.0; 3]],
            _ => [self.image_mean.unwrap_or(usual_mean), self.image_std.unwrap_or(usual_deviation)],
        };
        let factor = if self.do_rescale == Some(false) { Some(1.0) } else { self.rescale_factor };
        let white = factor.map_or(1.0, |factor| (factor * 255.0) as f32);
        ensure!(
            white > 0.0 && colours[1].iter().all(|&it| it > 0.0),
            "image_std and rescale_factor must be positive"
        );
        Ok(colours.map(|values| values.map(|value| value / white)))
    }

    pub fn filter(&self, usual: u32) -> Result<Filter> {
        Filter::numbered(self.resample.unwrap_or(usual))
    }
}
