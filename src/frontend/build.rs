use std::error::Error;
use std::path::PathBuf;

use prost::Message;

/// protox stands in for protoc, so that users need not install it.
fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../../proto");
    let descriptors = protox::compile(["slabserve/v1/inference.proto"], ["../../proto"])?;
    let for_reflection = PathBuf::from(std::env::var("OUT_DIR")?).join("descriptors.bin");
    std::fs::write(for_reflection, descriptors.encode_to_vec())?;
    let generator = tonic_prost_build::configure().codec_path("crate::grpc::codec::BoundedCodec");
    Ok(generator.compile_fds(descriptors)?)
}
