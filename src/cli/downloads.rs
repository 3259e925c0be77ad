//! `slabserve list` and `slabserve remove`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;

use super::columns;
use super::printer::shown;
use slabserve_files::hub::{Download, Inventory};

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Cache {
    /// The folder that models were downloaded into, in place of the Hugging Face cache
    #[arg(long, value_name = "DIR")]
    models_dir: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct RemoveOptions {
    /// A hub id, for all of the repository, or org/name:QUANT for one of its GGUF models
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<String>,

    #[command(flatten)]
    cache: Cache,
}

pub fn list(cache: &Cache) -> Result<()> {
    let row = |Download { name, bytes, is_complete }| {
        let state = if is_complete { "complete" } else { "incomplete" };
        [shown(&name, true).into(), state.into(), ByteSize(bytes).to_string()]
    };
    let downloads = Inventory::open(cache.models_dir.clone())?.list()?;
    let rows = [["model", "state", "size"].map(String::from)]
        .into_iter()
        .chain(downloads.into_iter().map(row));
    Ok(write!(io::stdout(), "{}", columns::align(&Vec::from_iter(rows), 2))?)
}

pub fn remove(RemoveOptions { models, cache }: &RemoveOptions) -> Result<()> {
    let inventory = Inventory::open(cache.models_dir.clone())?;
    for model in models {
        let freed = ByteSize(inventory.remove(model)?);
        writeln!(io::stdout(), "removed {model}, which freed {freed}")?;
    }
    Ok(())
}
