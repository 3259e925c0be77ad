//! `slabserve estimate`.

use anyhow::Result;
use bytesize::ByteSize;

use super::model::ModelOptions;

#[derive(clap::Args)]
pub struct Options {
    /// Plan for a device with this much free memory, not for the one at hand
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,

    #[command(flatten)]
    model: ModelOptions,
}

pub async fn run(Options { memory, model }: Options) -> Result<()> {
    model.print_estimate(memory).await
}
