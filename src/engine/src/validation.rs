//! Checks all that a request could bring to a kernel, so that a bad one fails alone.

use slabserve_core::{ModelInfo, TokenId};

use crate::request::{Failure, ImageInput, Request};

/// Also drops the stop tokens that are past the logits, since the model can never sample them.
pub fn validate(request: &mut Request, model: &ModelInfo) -> Result<(), Failure> {
    if request.adapter.is_some_and(|adapter| adapter.0 >= model.adapters) {
        return Err(Failure::invalid("model", "there is no such adapter"));
    }
    if request.pooling.is_some() == model.generates() {
        return Err(Failure::invalid("model", "this model does not do that task"));
    }
    check_ids("prompt", request.prompt.iter().copied(), model)?;
    check_ids("logit_bias", request.logits_processors.biases.iter().map(|&(id, _)| id), model)?;
    request.stop_tokens.retain(|&id| (id as usize) < model.vocab_size);

    let mut end = 0;
    for image in &request.images {
        let is_placed = end <= image.tokens.start && image.tokens.end <= request.prompt.len();
        if !(is_placed && fits_encoder(image, model)) {
            return Err(Failure::invalid("messages", "an image does not fit the vision encoder"));
        }
        end = image.tokens.end;
    }
    Ok(())
}

fn check_ids(
    field: &str,
    mut ids: impl Iterator<Item = TokenId>,
    &ModelInfo { vocab_size, .. }: &ModelInfo,
) -> Result<(), Failure> {
    match ids.find(|&id| id as usize >= vocab_size) {
        Some(id) => {
            Err(Failure::invalid(field, format!("token {id} is past the model's {vocab_size}")))
        }
        None => Ok(()),
    }
}

fn fits_encoder(ImageInput { image, tokens, .. }: &ImageInput, model: &ModelInfo) -> bool {
    let Some(vision) = model.vision else { return false };
    let [rows, columns] = vision.geometry.grid(image);
    let is_whole = |frame: &Vec<u8>| frame.len() == image.width * image.height * 3;
    let has_pixels = !image.frames.is_empty() && image.frames.iter().all(is_whole);
    let is_a_tile = vision.tile_tokens.is_none_or(|tile| tile == tokens.len());
    has_pixels && is_a_tile && !tokens.is_empty() && tokens.len() == rows * columns
}
