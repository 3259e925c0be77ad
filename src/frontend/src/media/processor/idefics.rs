//! SmolVLM and Idefics3 stretch an image over square tiles, and add one overview tile of the whole
//! image.

use std::path::Path;

use anyhow::{Result, ensure};
use image::imageops;

use super::settings::Settings;
use super::{MediaLayout, ProcessedImage};
use crate::media::MediaOptions;
use crate::media::resize::Filter;
use crate::media::still::{EncodedImage, Size};
use crate::request::{MediaKind, PatchGeometry};

pub const PLACEHOLDER: &str = "<image>";
const FENCE: &str = "<fake_token_around_image>";
const MAX_EDGE: usize = 4096;

pub struct Idefics {
    /// The length to which an image's longer side is first resized.
    longest_edge: Option<usize>,
    tile: usize,
    splits: bool,
    max_tiles: usize,
    filter: Filter,
    colours: [[f32; 3]; 2],
}

impl Idefics {
    pub fn read(dir: &Path, geometry: PatchGeometry, options: &MediaOptions) -> Result<Self> {
        let settings = Settings::read(dir, MediaKind::Image)?;
        let tile = settings.max_image_size.and_then(|size| size.longest_edge).unwrap_or(364);
        ensure!(
            (geometry.side()..=MAX_EDGE).contains(&tile),
            "max_image_size does not fit the model"
        );
        let longest_edge = settings.size.and_then(|size| size.longest_edge).unwrap_or(4 * 364);
        let tile_tokens = (tile / geometry.side()).pow(2);
        Ok(Self {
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

    pub(super) fn cut<'a>(&'a self, image: EncodedImage<'a>, low_detail: bool) -> MediaLayout<'a> {
        let mut size =
            self.longest_edge.map_or(image.size, |edge| with_longest(image.size, edge, 2));
        let tiles = |size: Size| match self.splits && !low_detail {
            true => with_longest(size, size[0].max(size[1]).next_multiple_of(self.tile), 1)
                .map(|length| length.div_ceil(self.tile)),
            false => [1, 1],
        };
        let count = |grid: Size| parts(grid).count() + 1;
        while count(tiles(size)) > self.max_tiles.max(1) {
            size =
                with_longest(image.size, (tiles(size)[0].max(tiles(size)[1]) - 1) * self.tile, 2);
        }
        let grid = tiles(size);
        let decode = Box::new(move || self.decode(image, size, grid));
        MediaLayout { text: spelling(grid), count: count(grid), size: [self.tile; 2], decode }
    }

    /// The image is resized twice, as the reference does it: to `size`, and then to fill the grid.
    fn decode(&self, image: EncodedImage, size: Size, grid: Size) -> Result<Vec<ProcessedImage>> {
        let resized = self.filter.resize(image.decode()?, size)?;
        let whole = self.filter.resize(resized, grid.map(|tiles| tiles * self.tile))?;
        let crop = |[row, column]: Size| {
            let [left, top, side] = [column, row, 1].map(|tiles| (tiles * self.tile) as u32);
            imageops::crop_imm(&whole, left, top, side, side).to_image()
        };
        let mut tiles = Vec::from_iter(parts(grid).map(crop));
        tiles.push(self.filter.resize(whole, [self.tile; 2])?);
        Ok(tiles.into_iter().map(|tile| ProcessedImage::new(vec![tile], self.colours)).collect())
    }
}

/// The row and column of each tile, apart from the overview tile. A grid of one tile yields none.
fn parts([rows, columns]: Size) -> impl Iterator<Item = Size> {
    let count = if rows * columns > 1 { rows * columns } else { 0 };
    (0..count).map(move |at| [at / columns, at % columns])
}

fn spelling(grid @ [_, columns]: Size) -> String {
    let part = |[row, column]: Size| {
        let end = if column + 1 == columns { "\n" } else { "" };
        format!("{FENCE}<row_{}_col_{}>{PLACEHOLDER}{end}", row + 1, column + 1)
    };
    let parts: String = parts(grid).map(part).collect();
    let gap = if parts.is_empty() { "" } else { "\n" };
    format!("{parts}{gap}{FENCE}<global-img>{PLACEHOLDER}{FENCE}")
}

/// Scales a size to a longer side of `edge`. The other is cut to a whole number, and then raised to
/// a multiple of `unit`.
fn with_longest([height, width]: Size, edge: usize, unit: usize) -> Size {
    let aspect = width as f64 / height as f64;
    let whole = |length: f64| (length as usize).next_multiple_of(unit).max(1);
    if width >= height {
        [whole(edge as f64 / aspect), edge]
    } else {
        [edge, whole(edge as f64 * aspect)]
    }
}
