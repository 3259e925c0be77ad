//! Resampling as Pillow and torchvision do it.

use anyhow::{Context, Result, bail};
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;

use super::still::Size;

#[derive(Clone, Copy)]
pub struct Filter(ResizeAlg);

impl Filter {
    pub const LANCZOS: u32 = 1;
    pub const BILINEAR: u32 = 2;
    pub const BICUBIC: u32 = 3;

    /// Returns the filter that has this number in Pillow.
    pub fn numbered(number: u32) -> Result<Self> {
        Ok(Self(match number {
            0 => ResizeAlg::Nearest,
            Self::LANCZOS => ResizeAlg::Convolution(FilterType::Lanczos3),
            Self::BILINEAR => ResizeAlg::Convolution(FilterType::Bilinear),
            Self::BICUBIC => ResizeAlg::Convolution(FilterType::CatmullRom),
            _ => bail!("resample must be 0 to 3, not {number}"),
        }))
    }

    /// Resizes horizontally and then vertically, as the references do. Each pass rounds and clips,
    /// so the order matters.
    pub fn resize(self, image: RgbImage, [height, width]: Size) -> Result<RgbImage> {
        let rows = image.height();
        self.pass(self.pass(image, width.try_into()?, rows)?, width.try_into()?, height.try_into()?)
    }

    fn pass(self, image: RgbImage, width: u32, height: u32) -> Result<RgbImage> {
        if image.dimensions() == (width, height) {
            return Ok(image);
        }
        let mut bytes = vec![0; width as usize * height as usize * 3];
        let from =
            TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), image.as_raw())?;
        let mut to = TypedImage::from_buffer(width, height, &mut bytes)?;
        Resizer::new().resize_typed(&from, &mut to, &ResizeOptions::new().resize_alg(self.0))?;
        RgbImage::from_raw(width, height, bytes).context("it lacks pixels")
    }
}
