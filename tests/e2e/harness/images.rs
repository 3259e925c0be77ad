//! The tiny vision models, and chats with the files in `tests/fixtures/media`.

use std::path::PathBuf;

use slabserve_frontend::grpc::proto::media::Source;
use slabserve_frontend::grpc::proto::{GenerateRequest, Media, Message};

use super::folder::fixtures;
use super::reference::{self, Case};
use super::{Folder, greedy};

pub const FAMILIES: [&str; 5] = ["gemma3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"];

pub fn model(family: &str) -> Folder {
    Folder::of_parts(["tokenizer", family].map(|part| fixtures().join("vision").join(part)))
}

/// Only the last case has an image that is resampled.
pub fn cases(family: &str) -> Vec<Case> {
    reference::read(&fixtures().join("vision").join(family).join("reference.json"))
}

pub fn smolvlm_case() -> Case {
    reference::read(&fixtures().join("smolvlm.json")).remove(0)
}

pub fn path(name: &str) -> PathBuf {
    fixtures().join("media").join(name)
}

pub fn bytes(name: &str) -> Vec<u8> {
    std::fs::read(path(name)).unwrap()
}

pub fn request(case: &Case) -> GenerateRequest {
    let turns = case.turns.iter().flatten().map(|turn| message(&turn[0], &turn[1..]));
    GenerateRequest { messages: turns.collect(), ..greedy(Vec::new(), case.tokens.len()) }
}

/// Each part is text, or the name of a file.
pub fn asking(parts: &[&str]) -> GenerateRequest {
    GenerateRequest { messages: vec![message("user", parts)], ..greedy(Vec::new(), 4) }
}

fn message(role: &str, parts: &[impl AsRef<str>]) -> Message {
    let mut message = Message { role: role.into(), ..Message::default() };
    for part in parts.iter().map(AsRef::as_ref) {
        let source = match part.rsplit_once('.') {
            Some((_, "png" | "jpg")) => Source::Image(bytes(part)),
            Some((_, "mov")) => Source::Video(bytes(part)),
            _ => {
                message.content += part;
                continue;
            }
        };
        message.media.push(Media {
            source: Some(source),
            offset: message.content.len() as u32,
            low_detail: false,
        });
    }
    message
}
