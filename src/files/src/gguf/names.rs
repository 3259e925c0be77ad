//! Reads the names of GGUF files as llama.cpp does: which are splits of one model, and which a tag
//! such as `Q4_K_M` picks.

use anyhow::{Result, bail};

const EXTENSION: &str = ".gguf";

const DEFAULT_TAGS: [&str; 2] = ["Q4_K_M", "Q8_0"];

/// Files with these words in their names go with a model, and are none themselves.
const SIDE_FILES: [&str; 6] = ["imatrix", "mmproj", "mtp-", "dflash-", "dspark-", "eagle3-"];

pub fn has_extension(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(EXTENSION)
}

/// Returns all the files of the model that `name` belongs to. Those of a split model are named as
/// `model-00002-of-00003.gguf`.
pub fn splits(name: &str) -> Vec<String> {
    let all = || {
        let (numbered, ending) = name.rsplit_once("-of-")?;
        let ((stem, own), (count, _)) = (numbered.rsplit_once('-')?, ending.split_once('.')?);
        let parse = |digits: &str| digits.parse::<u16>().ok().filter(|_| digits.len() == 5);
        let numbers = 1..=parse(count)?;
        let is_split = numbers.contains(&parse(own)?);
        is_split.then(|| numbers.map(|number| format!("{stem}-{number:05}-of-{ending}")).collect())
    };
    all().unwrap_or_else(|| vec![name.to_owned()])
}

/// Returns the files of the model that `tag` picks among `available`, the first split first. A tag
/// is a quantisation's name or a file's. The caller reports splits that are not available.
pub fn choose(available: &[String], tag: Option<&str>) -> Result<Vec<String>> {
    let is_model = |path: &&String| {
        let name = path.rsplit('/').next().unwrap_or_default();
        has_extension(name) && !SIDE_FILES.iter().any(|word| name.contains(word))
    };
    let mut models = Vec::from_iter(available.iter().filter(is_model));
    models.sort();
    let with_tag = |tag: &str| {
        // `Q8_0` should not pick `UD-Q8_0` if there is a plain one.
        models.iter().copied().filter(|path| has_word(path, tag)).min_by_key(|path| path.len())
    };
    let found = match tag {
        Some(file) if has_extension(file) => available.iter().find(|path| *path == file),
        // This is Ollama's name for the default.
        None | Some("latest") => {
            DEFAULT_TAGS.into_iter().find_map(with_tag).or(models.first().copied())
        }
        Some(tag) => with_tag(tag),
    };
    match (found, tag) {
        (Some(found), _) => Ok(splits(found)),
        (None, Some(tag)) if !models.is_empty() => {
            models.retain(|path| !path.contains("-of-") || path.contains("-00001-of-"));
            let names = Vec::from_iter(models.into_iter().map(String::as_str));
            bail!("no GGUF file matches `{tag}`; there are {}", names.join(", "))
        }
        (None, Some(tag)) => bail!("`{tag}` picks among GGUF models, and there are none"),
        (None, None) => bail!("none of the GGUF files is a model"),
    }
}

/// Only a whole word counts, so that `F16` does not pick `BF16`, nor `Q4_K` pick `Q4_K_M`.
fn has_word(path: &str, word: &str) -> bool {
    let (path, word) = (path.to_ascii_lowercase(), word.to_ascii_lowercase());
    path.match_indices(&word).any(|(at, _)| {
        (at == 0 || path[..at].ends_with(['-', '.', '/', '_']))
            && path[at + word.len()..].starts_with(['-', '.'])
    })
}
