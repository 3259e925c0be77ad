//! Which files a model's numbers come from.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::gguf::{is_gguf, splits};
use crate::shards::Shards;

/// The weights and settings of the model or adapter at `path`, in a fixed order. It errs on the side
/// of listing a file that is not read.
pub fn source_files(path: &Path) -> Vec<PathBuf> {
    let mut files = BTreeSet::new();
    if is_gguf(path) {
        let names = splits(&path.file_name().unwrap_or_default().to_string_lossy());
        files.extend(names.iter().map(|name| path.with_file_name(name)).chain([path.into()]));
    } else {
        let inside = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        files.extend(inside.filter(|file| has_numbers(file)));
        let shards = Shards::in_folder(path).into_iter().flat_map(|shards| shards.files);
        files.extend(shards.map(|name| path.join(name)));
    }
    files.into_iter().filter(|file| file.is_file()).collect()
}

fn has_numbers(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_text =
        ["tokenizer", "chat_template", "generation"].iter().any(|it| name.starts_with(it));
    !is_text && [".safetensors", ".json"].iter().any(|it| name.ends_with(it))
}
