//! Images as the vision encoder takes them.

/// An image, a tile of one or a few consecutive frames of a video, already resized.
#[derive(Debug, PartialEq)]
pub struct Image {
    pub width: usize,
    pub height: usize,
    /// Rows of 8-bit RGB. The last frame is repeated up to [`PatchGeometry::frames`].
    pub frames: Vec<Vec<u8>>,
    /// Each channel's mean and then its deviation, on a scale of 0 to 1.
    pub colours: [[f32; 3]; 2],
}

/// How a vision encoder cuts an image into patches, and merges patches into tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PatchGeometry {
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// The side of a token, in patches.
    pub merge: usize,
    /// The depth of a patch, in frames.
    pub frames: usize,
}

impl PatchGeometry {
    /// The side of a token, in pixels.
    pub fn side(self) -> usize {
        self.patch * self.merge
    }

    /// The rows and columns of tokens. Pixels past the last whole token are not seen.
    pub fn grid(self, image: &Image) -> [usize; 2] {
        [image.height / self.side(), image.width / self.side()]
    }

    pub fn patches_per_token(self) -> usize {
        self.merge * self.merge
    }
}
