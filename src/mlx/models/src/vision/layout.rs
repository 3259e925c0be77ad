//! The order in which a vision encoder takes an image's patches: window by window, and token by
//! token.

use std::ops::Range;

use slabserve_kernels::Run;

use super::PatchGeometry;

pub struct PatchLayout {
    geometry: PatchGeometry,
    /// Rows and columns of tokens.
    pub grid: [usize; 2],
    /// The row and column of each token, in the encoder's order.
    tokens: Vec<[usize; 2]>,
    /// The range of patches that each window covers.
    windows: Vec<Range<usize>>,
}

impl PatchLayout {
    pub fn new(
        geometry: PatchGeometry,
        grid @ [rows, columns]: [usize; 2],
        window: Option<usize>,
    ) -> Self {
        let (side, patches) = (window.unwrap_or(rows.max(columns)), geometry.patches_per_token());
        let (mut tokens, mut windows) = (Vec::with_capacity(rows * columns), Vec::new());
        for top in (0..rows).step_by(side) {
            for left in (0..columns).step_by(side) {
                let start = tokens.len();
                for row in top..rows.min(top + side) {
                    tokens.extend((left..columns.min(left + side)).map(|column| [row, column]));
                }
                windows.push(start * patches..tokens.len() * patches);
            }
        }
        Self { geometry, grid, tokens, windows }
    }

    pub fn token_count(&self) -> usize {
        self.tokens.len()
    }

    /// The row and column of each patch of these tokens.
    pub fn patches(&self, tokens: Range<usize>) -> Vec<[usize; 2]> {
        let merge = self.geometry.merge;
        let of_token = |&[row, column]: &[usize; 2]| {
            (0..merge * merge)
                .map(move |at| [row * merge + at / merge, column * merge + at % merge])
        };
        self.tokens[tokens].iter().flat_map(of_token).collect()
    }

    /// Returns the ranges of patches that the patches of these tokens attend to.
    pub fn runs(&self, tokens: Range<usize>, is_windowed: bool) -> Vec<Run> {
        let patches = self.geometry.patches_per_token();
        let (start, end) = (tokens.start * patches, tokens.end * patches);
        if !is_windowed {
            return vec![Run { queries: start..end, keys: 0..self.tokens.len() * patches }];
        }
        let touched = self.windows.iter().filter(|window| window.start < end && start < window.end);
        touched
            .map(|keys| Run {
                queries: start.max(keys.start)..end.min(keys.end),
                keys: keys.clone(),
            })
            .collect()
    }

    /// Returns, for each token in reading order, its index in the encoder's order.
    pub fn reading_order(&self) -> Vec<u32> {
        let mut order = vec![0; self.tokens.len()];
        for (index, [row, column]) in self.tokens.iter().enumerate() {
            order[row * self.grid[1] + column] = index as u32;
        }
        order
    }
}
