//! `slabserve estimate`.

use anyhow::{Context, Result};
use bytesize::ByteSize;

use super::model::ModelOptions;
use crate::startup::Machine;

const MAX_MAC_GB: usize = 4096;

#[derive(clap::Args)]
pub struct Options {
    /// Plan for a device with this much free memory, not for the one at hand
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,

    /// Plan for the GPU of a Mac with this much memory in all, such as 16GB
    #[arg(long, value_name = "GB", value_parser = mac_bytes, conflicts_with_all = ["memory", "device"])]
    mac: Option<usize>,

    #[command(flatten)]
    model: ModelOptions,
}

pub async fn run(Options { memory, mac, model }: Options) -> Result<()> {
    let machine = match (memory, mac) {
        (Some(free), _) => Machine::WithFreeMemory(free.as_u64().try_into()?),
        (_, Some(bytes)) => Machine::Mac(bytes),
        (None, None) => Machine::This,
    };
    model.print_estimate(machine).await
}

/// Apple's GB of memory is a GiB, however it is spelt.
fn mac_bytes(text: &str) -> Result<usize> {
    let text = text.to_lowercase();
    let number = ["gib", "gb", "g", ""].iter().find_map(|unit| text.strip_suffix(unit));
    let gb =
        number.and_then(|it| it.trim().parse().ok()).filter(|it| (1..=MAX_MAC_GB).contains(it));
    Ok(gb.with_context(|| format!("must be a whole number of GB, from 1 to {MAX_MAC_GB}"))? << 30)
}
