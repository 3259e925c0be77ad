//! Puts a chat's images into its prompt: first into the text, and then among the tokens.

use super::processor::{ProcessedImage, ProcessedMedia, Processor};
use crate::request::{Failure, Grid, ImageInput, MediaKind, TokenId};
use crate::text::Tokenizer;

pub struct MultimodalPrompt<'a> {
    pub(super) processor: &'a Processor,
    /// One view per file, in chat order.
    pub(super) views: Vec<ProcessedMedia>,
}

impl MultimodalPrompt<'_> {
    /// Returns a rendered chat, or the start of one, with one placeholder for each image.
    pub fn spell(&self, text: &str) -> String {
        MediaKind::ALL.into_iter().fold(self.processor.with_placeholders(text), |text, kind| {
            let placeholder = self.processor.placeholder(kind);
            let mut spellings = self.of_kind(kind).map(|view| view.text.as_str());
            let mut pieces = text.split(placeholder);
            let first = pieces.next().unwrap_or_default().to_owned();
            pieces
                .fold(first, |whole, piece| whole + spellings.next().unwrap_or(placeholder) + piece)
        })
    }

    /// Repeats each placeholder in `ids` once for every token of its image. `marks` are token
    /// offsets, and are shifted to match.
    pub fn expand_placeholders(
        &self,
        tokenizer: &Tokenizer,
        ids: &mut Vec<TokenId>,
        marks: &mut [usize],
    ) -> Result<Vec<ImageInput>, Failure> {
        let mut found = Vec::new();
        for kind in MediaKind::ALL.into_iter().filter(|&kind| self.of_kind(kind).next().is_some()) {
            let placeholder = self.processor.image_token(kind);
            let id = tokenizer.id_of(placeholder);
            let places = Vec::from_iter((0..ids.len()).filter(|&at| Some(ids[at]) == id));
            let images = Vec::from_iter(self.of_kind(kind).flat_map(|view| &view.images));
            if places.len() != images.len() {
                let cause = match id {
                    None => "the tokenizer has no such token",
                    _ if places.len() > images.len() => "the chat template writes too many",
                    _ => "the chat template has no place for one of them",
                };
                let problem = format!(
                    "the prompt has {} of {placeholder} for {} images: {cause}",
                    places.len(),
                    images.len()
                );
                return Err(Failure::invalid("messages", problem));
            }
            found.extend(places.into_iter().zip(images));
        }
        found.sort_by_key(|&(at, _)| at);

        let (short, mut copied) = (std::mem::take(ids), 0);
        let mut placed: Vec<ImageInput> = Vec::with_capacity(found.len());
        for (at, processed) in found {
            ids.extend(&short[copied..at]);
            let [rows, columns] = self.processor.geometry.grid(&processed.image);
            let tokens = ids.len()..ids.len() + rows * columns;
            marks
                .iter_mut()
                .filter(|mark| **mark > tokens.start)
                .for_each(|mark| *mark += tokens.len() - 1);
            ids.resize(tokens.end, short[at]);
            copied = at + 1;
            let grid = self
                .processor
                .has_grids()
                .then(|| grid(processed, [rows, columns], tokens.start, placed.last()));
            placed.push(ImageInput {
                image: processed.image.clone(),
                digest: processed.digest,
                tokens,
                grid,
            });
        }
        ids.extend(&short[copied..]);
        Ok(placed)
    }

    fn of_kind(&self, kind: MediaKind) -> impl Iterator<Item = &ProcessedMedia> {
        self.views.iter().filter(move |view| view.kind == kind)
    }
}

/// Assigns M-RoPE positions. An image starts where text would on all three axes, and text resumes
/// after its highest position.
fn grid(
    processed: &ProcessedImage,
    [rows, columns]: [usize; 2],
    position: usize,
    previous: Option<&ImageInput>,
) -> Grid {
    /// Positions are multiplied as f32, which counts exactly up to 2^24.
    const MAX_DELAY: u32 = 1 << 20;
    let previous = previous.and_then(|image| Some((image.grid?, image.tokens.end)));
    let start = match (previous, processed.temporal_offset) {
        (Some((grid, _)), Some(_)) => grid.origin[1],
        (Some((grid, end)), None) => grid.next + (position - end) as u32,
        (None, _) => position as u32,
    };
    let delay = processed.temporal_offset.unwrap_or(0).min(MAX_DELAY);
    Grid {
        origin: [start + delay, start, start],
        columns,
        next: start + (delay + 1).max(rows.max(columns) as u32),
    }
}
