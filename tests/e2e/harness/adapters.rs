//! The tiny adapters, which are named `BASE.NAME`.

use slabserve_frontend::grpc::proto::GenerateRequest;

use super::Folder;
use super::folder::fixtures;
use super::reference::{self, Case};

pub const PEFT_WEIGHTS: &str = "adapter_model.safetensors";
pub const CONFIG: &str = "adapter_config.json";

pub fn folder(name: &str) -> Folder {
    Folder::of_parts([fixtures().join("adapters").join(name)])
}

pub fn cases(name: &str) -> Vec<Case> {
    reference::read(&fixtures().join("adapters").join(name).join("answers.json"))
}

/// Returns the flags that load each adapter under its own name.
pub fn flags(names: &[&str]) -> String {
    let dir = fixtures().join("adapters");
    names.iter().map(|name| format!(" --lora {name}={}", dir.join(name).display())).collect()
}

/// The name `none` leaves `model` unset.
pub fn picking(name: &str, request: &GenerateRequest) -> GenerateRequest {
    GenerateRequest { model: (name != "none").then(|| name.into()), ..request.clone() }
}
