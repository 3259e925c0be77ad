//! Turns clap's errors into advice, and keeps keys out of them.

use std::error::Error as _;
use std::ffi::OsString;
use std::num::{IntErrorKind, ParseIntError};
use std::path::Path;

use clap::Error;
use clap::error::{ContextKind, ContextValue, ErrorKind};

use slabserve_frontend::service::near_miss;

/// Ollama's commands, and what does their job here.
const OTHER_COMMANDS: [(&str, &str); 8] = [
    ("run", "`slabserve chat MODEL` talks to a model, and `slabserve serve MODEL` serves it"),
    ("pull", "`slabserve download MODEL` fetches a model"),
    ("ls", "`slabserve list` lists the downloaded models"),
    ("rm", "`slabserve remove MODEL` deletes a downloaded model"),
    ("show", "`slabserve estimate MODEL` says how much memory a model takes"),
    ("ps", "a running server lists its models at /v1/models"),
    ("stop", "a server stops on Ctrl-C or SIGTERM"),
    ("create", "a model needs no import: give `slabserve serve` its folder or GGUF file"),
];

/// Fails if a second key would be taken for MODEL, whose errors quote it. `words` starts with the
/// command.
pub fn check_keys(words: &[OsString]) -> Result<(), Error> {
    let has = |flag| words.iter().any(|word| word.to_string_lossy().starts_with(flag));
    // With either flag, MODEL may be a bare name.
    let may_be_model = |word: &OsString| {
        has("--models-dir")
            || has("--url")
            || word.to_str().is_some_and(|it| it.contains('/') && !it.contains(['+', '=']))
            || Path::new(word).exists()
    };
    match word_after_key(words) {
        Some(word) if !may_be_model(word) => Err(second_key()),
        _ => Ok(()),
    }
}

/// `words` starts with the command.
pub fn explain(mut error: Error, words: &[OsString]) -> Error {
    let text = |kind| error.get(kind).map(ContextValue::to_string).unwrap_or_default();
    let (flag, value) = (text(ContextKind::InvalidArg), text(ContextKind::InvalidValue));
    let (command, similar) =
        (text(ContextKind::InvalidSubcommand), text(ContextKind::SuggestedArg));
    let tip = match error.kind() {
        ErrorKind::InvalidSubcommand => {
            OTHER_COMMANDS.iter().find(|(name, _)| *name == command).map(|&(_, tip)| tip)
        }
        ErrorKind::UnknownArgument if flag.starts_with('-') => {
            // clap's other tip is to pass the flag as MODEL.
            error.remove(ContextKind::Suggested);
            if !is_typo(&flag, &similar) {
                error.remove(ContextKind::SuggestedArg);
                error.remove(ContextKind::Usage);
            }
            None
        }
        ErrorKind::UnknownArgument if word_after_key(words).is_some() => return second_key(),
        ErrorKind::UnknownArgument => match words.first().and_then(|word| word.to_str()) {
            Some("generate") => Some("give the prompt with -p, in quotes: -p 'Say hi'"),
            Some("chat") => Some("`slabserve generate -p TEXT` answers one prompt"),
            Some("serve") => Some("a flag takes one argument, and several models need --config"),
            _ => None,
        },
        ErrorKind::InvalidValue
            if flag.starts_with("--device ") && value.contains(char::is_numeric) =>
        {
            Some(
                "a process uses one card: pick it with CUDA_VISIBLE_DEVICES, and pass --device gpu",
            )
        }
        _ => number_tip(&error),
    };
    if let Some(tip) = tip {
        error.remove(ContextKind::SuggestedSubcommand);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

/// Rust's own message for `32k` is only "invalid digit found in string".
pub fn number_tip(error: &Error) -> Option<&'static str> {
    let cause = error.source()?.downcast_ref::<ParseIntError>()?;
    (*cause.kind() == IntErrorKind::InvalidDigit)
        .then_some("write a whole number in digits only, such as 32768 for 32k")
}

/// clap suggests any flag that looks alike, even one that does the opposite.
fn is_typo(typed: &str, similar: &str) -> bool {
    typed.starts_with("--no-") == similar.starts_with("--no-")
        && (similar.starts_with(typed) || near_miss(typed, &[similar]).is_some())
}

/// vLLM's `--api-key` takes several arguments.
fn word_after_key(words: &[OsString]) -> Option<&OsString> {
    words.iter().enumerate().find_map(|(at, word)| {
        let length = match word.as_encoded_bytes() {
            b"--api-key" => 2,
            word if word.starts_with(b"--api-key=") => 1,
            _ => return None,
        };
        words.get(at + length).filter(|next| !next.as_encoded_bytes().starts_with(b"-"))
    })
}

fn second_key() -> Error {
    let message = "--api-key takes one argument, and what follows it is not a model. \
                   Separate several keys with commas: --api-key KEY,KEY\n";
    Error::raw(ErrorKind::UnknownArgument, message)
}
