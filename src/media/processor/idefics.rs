//! SmolVLM and Idefics3 stretch a picture over square tiles, and add one tile of the whole.

use std::path::Path;

use anyhow::{Result, ensure};
use image::{RgbImage, imageops};

use super::settings::Settings;
use super::{Allowance, Shown, View};
use crate::media::MediaOptions;
use crate::media::resize::Filter;
use crate::media::still::{Image, Size};
use crate::request::{Geometry, MediaKind};

pub const PLACEHOLDER: &str = "<image>";
const FENCE: &str = "<fake_token_around_image>";
const MAX_EDGE: usize = 4096;

pub struct Idefics {
    geometry: Geometry,
    /// What a picture's longer side first becomes.
    longest_edge: Option<usize>,
    tile: usize,
    splits: bool,
    max_tiles: usize,
    filter: Filter,
    colours: [[f32; 3]; 2],
}

impl Idefics {
    pub fn read(dir: &Path, geometry: Geometry, options: &MediaOptions) -> Result<Self> {
        let settings = Settings::read(dir, MediaKind::Image)?;
        let tile = settings.max_image_size.and_then(|size| size.longest_edge).unwrap_or(364);
        ensure!(
            (geometry.side()..=MAX_EDGE).contains(&tile),
            "max_image_size does not fit the model"
        );
        let longest_edge = settings.size.and_then(|size| size.longest_edge).unwrap_or(4 * 364);
        let tile_tokens = (tile / geometry.side()).pow(2);
        Ok(Self {
            geometry,
            longest_edge: (settings.do_resize != Some(false))
                .then_some(longest_edge.clamp(1, MAX_EDGE)),
            tile,
            splits: settings.do_image_splitting != Some(false),
            max_tiles: options
                .image_max_tokens
                .map_or(usize::MAX, |tokens| tokens.get() / tile_tokens),
            filter: settings.filter(Filter::LANCZOS)?,
            colours: settings.colours([[0.5; 3]; 2])?,
        })
    }

    pub fn view(&self, image: Image, low_detail: bool, allowance: &mut Allowance) -> Result<View> {
        let mut size =
            self.longest_edge.map_or(image.size, |edge| with_longest(image.size, edge, 2));
        let tiles = |size: Size| match self.splits && !low_detail {
            true => with_longest(size, size[0].max(size[1]).next_multiple_of(self.tile), 1)
                .map(|length| length.div_ceil(self.tile)),
            false => [1, 1],
        };
        let count = |[rows, columns]: Size| rows * columns + usize::from(rows * columns > 1);
        while count(tiles(size)) > self.max_tiles.max(1) {
            size =
                with_longest(image.size, (tiles(size)[0].max(tiles(size)[1]) - 1) * self.tile, 2);
        }
        let grid @ [rows, columns] = tiles(size);
        allowance.take(count(grid), [self.tile; 2], self.geometry)?;
        let whole = self.filter.resize(
            self.filter.resize(image.decode()?, size)?,
            grid.map(|tiles| tiles * self.tile),
        )?;

        let mut view = View { kind: MediaKind::Image, text: String::new(), pictures: Vec::new() };
        if count(grid) > 1 {
            for row in 0..rows {
                for column in 0..columns {
                    let [left, top, side] =
                        [column, row, 1].map(|tiles| (tiles * self.tile) as u32);
                    let tile = imageops::crop_imm(&whole, left, top, side, side).to_image();
                    self.show(&mut view, &format!("<row_{}_col_{}>", row + 1, column + 1), tile);
                }
                view.text.push('\n');
            }
            view.text.push('\n');
        }
        self.show(&mut view, "<global-img>", self.filter.resize(whole, [self.tile; 2])?);
        view.text += FENCE;
        Ok(view)
    }

    fn show(&self, view: &mut View, label: &str, tile: RgbImage) {
        view.text.extend([FENCE, label, PLACEHOLDER]);
        view.pictures.push(Shown::new(vec![tile], self.colours));
    }
}

/// The same shape with a longer side of `edge`. The other is cut to a whole number, and then raised
/// to a multiple of `unit`.
fn with_longest([height, width]: Size, edge: usize, unit: usize) -> Size {
    let aspect = width as f64 / height as f64;
    let whole = |length: f64| (length as usize).next_multiple_of(unit).max(1);
    if width >= height {
        [whole(edge as f64 / aspect), edge]
    } else {
        [edge, whole(edge as f64 * aspect)]
    }
}
