//! Decodes a file of any supported format to upright, opaque, 8-bit RGB.

use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};

/// A 50-megapixel photo fits, and so does its decoding in the `image` crate's 512 MiB.
pub const MAX_PIXELS: usize = 1 << 26;
const MAX_SIDE: usize = 1 << 16;

/// Height and width.
pub type Size = [usize; 2];

/// A file of which only the header has been read.
pub struct EncodedImage<'a> {
    decoder: Box<dyn ImageDecoder + 'a>,
    orientation: Orientation,
    /// The size after the image is rotated upright.
    pub size: Size,
}

impl<'a> EncodedImage<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        use ImageFormat::*;
        let Ok(format @ (Jpeg | Png | WebP | Gif | Bmp)) = image::guess_format(bytes) else {
            bail!("the file is not a JPEG, PNG, WebP, GIF or BMP image")
        };
        let decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder();
        let mut decoder = Box::new(decoder.map_err(explain)?);
        let (width, height) = decoder.dimensions();
        let mut size = check_size([height as usize, width as usize])?;
        // Refuse a truncated JPEG, because the decoder would fill the missing part with grey.
        ensure!(format != Jpeg || jpeg_ends(bytes), "the file is corrupt: the JPEG is cut short");

        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        use Orientation::*;
        if let Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH = orientation {
            size.reverse();
        }
        Ok(Self { decoder, orientation, size })
    }

    /// Decodes the image, or the first frame of an animation.
    pub fn decode(self) -> Result<RgbImage> {
        let image = DynamicImage::from_decoder(self.decoder).map_err(explain)?;
        let mut image = if image.has_alpha() { on_white(image)?.into() } else { image };
        image.apply_orientation(self.orientation);
        Ok(image.into_rgb8())
    }
}

pub fn check_size(size @ [height, width]: Size) -> Result<Size> {
    ensure!(height > 0 && width > 0, "the file is corrupt: it has no pixels");
    ensure!(
        height.max(width) <= MAX_SIDE && height * width <= MAX_PIXELS,
        "too many pixels: it is {width}x{height}, but the limit is {MAX_PIXELS} in all and {MAX_SIDE} on a side"
    );
    Ok(size)
}

fn explain(error: image::ImageError) -> anyhow::Error {
    let verdict = match error {
        image::ImageError::Limits(_) => "too many pixels",
        image::ImageError::Unsupported(_) => "the file is corrupt or of an unsupported kind",
        _ => "the file is corrupt",
    };
    anyhow::anyhow!("{verdict}: {error}")
}

/// Composites the image on white. Dropping the alpha would show the colours under it, which are
/// often all black.
fn on_white(image: DynamicImage) -> Result<RgbImage> {
    let image = image.into_rgba8();
    let blend = |&[red, green, blue, alpha]: &[u8; 4]| {
        [red, green, blue]
            .map(|colour| 255 - ((u32::from(255 - colour) * u32::from(alpha) + 127) / 255) as u8)
    };
    let colours = image.as_raw().as_chunks().0.iter().map(blend).collect::<Vec<_>>();
    RgbImage::from_raw(image.width(), image.height(), colours.into_flattened())
        .context("it lacks pixels")
}

/// Whether an end marker follows the first scan. Before that, a thumbnail may have one of its own.
fn jpeg_ends(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    let mut rest = &bytes[2..];
    loop {
        rest = match *rest {
            [0xff, START_OF_SCAN, ..] => return rest.windows(2).any(|pair| pair == [0xff, 0xd9]),
            [0xff, 0xc0..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ..] => &rest[1..],
            [] => return false,
        }
    }
}
