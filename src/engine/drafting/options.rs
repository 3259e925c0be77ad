//! The flags of speculation.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;

const LONGEST_DRAFT: u64 = 256;

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Speculation")]
pub struct DraftOptions {
    /// `ngram` guesses that the reply repeats earlier text
    #[arg(long, value_enum, value_name = "TYPE", default_value_t = SpecType::None)]
    spec_type: SpecType,

    /// A smaller model with the same tokenizer, which guesses the reply: a hub id or a folder
    #[arg(long, value_name = "MODEL")]
    pub draft_model: Option<PathBuf>,

    /// Most tokens in one draft; 0 turns speculation off
    #[arg(long, value_name = "N", default_value_t = 8)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(..=LONGEST_DRAFT))]
    draft_max: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum SpecType {
    None,
    Ngram,
}

impl DraftOptions {
    pub(super) fn looks_up(&self) -> bool {
        self.spec_type == SpecType::Ngram && self.draft_max > 0
    }

    /// Zero if there is no speculation.
    pub(super) fn longest(&self) -> usize {
        if self.looks_up() || self.draft_model.is_some() { self.draft_max } else { 0 }
    }
}
