//! The help, and the pages in docs/ that must follow the code.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::{Process, assert_mentions, slabserve};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const COMMANDS: [&str; 11] = [
    "",
    "serve",
    "generate",
    "chat",
    "download",
    "list",
    "remove",
    "estimate",
    "bench",
    "check",
    "completions",
];

async fn help(command: &str, flag: &str) -> String {
    Process::run(slabserve(command).arg(flag).env("COLUMNS", "200")).await.stdout
}

#[tokio::test]
async fn short_help_starts_with_examples_and_fits_two_screens() {
    for command in COMMANDS {
        let text = help(command, "-h").await;
        assert_eq!(text.lines().nth(2), Some("Examples:"), "{text}");
        assert!(text.lines().count() <= 60, "{text}");
    }
}

#[tokio::test]
async fn all_help_is_wrapped() {
    for command in COMMANDS {
        for line in (help(command, "-h").await + &help(command, "--help").await).lines() {
            assert!(line.chars().count() <= 100, "{line}");
        }
    }
}

#[tokio::test]
async fn long_help_has_every_flag_that_applies_with_sampling_after_the_rest() {
    let serve = help("serve", "--help").await;
    let place = |flag| serve.find(&format!("{flag} <")).unwrap();
    for flag in ["--api-key", "--device", "--ctx-size"] {
        assert!(place(flag) < place("--mirostat"), "{flag}");
    }
    assert_mentions(&serve, &["[env: LLAMA_ARG_PORT]", "[env: SLABSERVE_API_KEY]"]);
    assert!(!help("serve", "-h").await.contains("--mirostat"));
    let estimate = help("estimate", "--help").await;
    assert!(estimate.contains("--state-slots") && !estimate.contains("--mirostat"));
}

#[tokio::test]
async fn the_page_of_flags_is_current() {
    let generated = Process::run(&mut slabserve("reference")).await.stdout;
    let committed = fs::read_to_string(Path::new(ROOT).join("docs/flags.md")).unwrap();
    assert!(generated == committed, "run: cargo run -- reference > docs/flags.md");
}

#[test]
fn every_link_in_the_manual_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages() {
        let text = prose(&page);
        for link in text.split("](").skip(1).filter_map(|rest| rest.split(')').next()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_good = link.contains("://")
                || (target.exists() && (anchor.is_empty() || has_anchor(&target, anchor)));
            broken.extend((!is_good).then(|| format!("{}: {link}", page.display())));
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

fn pages() -> Vec<PathBuf> {
    let folders = ["", "docs", "docs/guides"].map(|folder| Path::new(ROOT).join(folder));
    let files = folders.iter().flat_map(|it| it.read_dir().unwrap()).map(|it| it.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|it| it == "md")).collect()
}

/// A page without its blocks of code.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("\n```").step_by(2).collect()
}

/// Makes anchors of headings as GitHub does.
fn has_anchor(page: &Path, anchor: &str) -> bool {
    let text = prose(page).to_lowercase();
    let mut headings =
        text.lines().filter_map(|line| Some(line.strip_prefix('#')?.split_once(' ')?.1));
    let is_dropped = |letter: char| !letter.is_alphanumeric() && !" -_".contains(letter);
    headings.any(|heading| heading.replace(is_dropped, "").replace(' ', "-") == anchor)
}
