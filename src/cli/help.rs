//! What `-h` and `--help` show beyond each flag's own comment.

use clap::builder::Styles;
use clap::{Arg, Command};

use super::llama;

const MAX_COLUMNS: usize = 100;

/// clap's template, with the examples moved below the summary.
const TEMPLATE: &str =
    "{about-with-newline}\n{before-help}{usage-heading} {usage}\n\n{all-args}{after-help}";

pub struct Page {
    pub command: &'static str,
    pub examples: &'static [&'static str],
    /// The flags that `-h` shows. If there are none, it shows all.
    pub common_flags: &'static str,
    /// Groups of flags that the command accepts, so that it takes `serve`'s lines, but does not use.
    unused_groups: &'static [&'static str],
}

const EXAMPLES: &[&str] = &[
    "slabserve serve                    # serves a small model on port 8080",
    "slabserve chat Qwen/Qwen3-4B       # downloads a model and talks to it",
    "slabserve estimate Qwen/Qwen3-8B   # says whether a model fits",
];

const PLAIN: Page = Page { command: "", examples: &[], common_flags: "", unused_groups: &[] };

pub const PAGES: &[Page] = &[
    Page {
        command: "serve",
        examples: &[
            "slabserve serve Qwen/Qwen3-8B --ctx-size 32768",
            "slabserve serve model.gguf --host 0.0.0.0 --api-key-file keys.txt",
            "slabserve serve --config team.toml",
        ],
        common_flags: "config alias host port api-key tenants device quantize parallel ctx-size \
                       kv-memory kv-cache-type draft-model lora",
        ..PLAIN
    },
    Page {
        command: "generate",
        examples: &[
            "slabserve generate -p 'Name three rivers'",
            "slabserve generate Qwen/Qwen3-4B -p 'Is 91 prime?' --choice yes --choice no",
            "slabserve generate HuggingFaceTB/SmolVLM-256M-Instruct --image cat.jpg -p 'What is this?'",
        ],
        common_flags: "prompt system raw image device quantize ctx-size n-predict stop json-schema \
                       choice temperature seed",
        ..PLAIN
    },
    Page {
        command: "chat",
        examples: &[
            "slabserve chat Qwen/Qwen3-4B --system 'Be brief'",
            "slabserve chat --url http://localhost:8080",
        ],
        common_flags: "system url api-key image device quantize ctx-size n-predict temperature seed",
        ..PLAIN
    },
    Page {
        command: "download",
        examples: &[
            "slabserve download Qwen/Qwen3-4B",
            "slabserve download Qwen/Qwen3-4B-GGUF:Q4_K_M",
        ],
        ..PLAIN
    },
    Page { command: "list", examples: &["slabserve list"], ..PLAIN },
    Page { command: "remove", examples: &["slabserve remove Qwen/Qwen3-4B"], ..PLAIN },
    Page {
        command: "estimate",
        examples: &[
            "slabserve estimate Qwen/Qwen3-8B --quantize q4",
            "slabserve estimate Qwen/Qwen3-32B --device gpu --memory 80GiB",
        ],
        common_flags: "memory mac device quantize parallel ctx-size kv-tokens kv-memory kv-cache-type",
        unused_groups: &["Replies", "Sampling", "Images and video"],
    },
    Page {
        command: "bench",
        examples: &[
            "slabserve bench --clients 32",
            "slabserve bench --rate 5 --requests 500 --json",
        ],
        ..PLAIN
    },
    Page {
        command: "check",
        examples: &["slabserve check", "slabserve check --device gpu --dtype bf16"],
        ..PLAIN
    },
    Page {
        command: "completions",
        examples: &[
            "slabserve completions bash > ~/.local/share/bash-completion/completions/slabserve",
        ],
        ..PLAIN
    },
];

pub fn add_to(program: Command) -> Command {
    let program = with_examples(program, EXAMPLES).max_term_width(MAX_COLUMNS);
    program.mut_subcommands(|command| {
        match PAGES.iter().find(|page| page.command == command.get_name()) {
            Some(page) => page.add_to(command),
            None => command,
        }
    })
}

impl Page {
    fn add_to(&self, command: Command) -> Command {
        let command = with_examples(command, self.examples).mut_args(|arg| self.describe(arg));
        if self.common_flags.is_empty() {
            return command;
        }
        let pointer =
            format!("These are the common flags. `slabserve {} --help` has all.", self.command);
        command.after_help(pointer).after_long_help("docs/flags.md has the same in tables.")
    }

    fn describe(&self, mut arg: Arg) -> Arg {
        let Some(name) = arg.get_long().map(String::from) else { return arg };
        let variables = llama::variables_of(&format!("--{name}"));
        if self.command == "serve" && !variables.is_empty() {
            let help = arg.get_help().cloned().unwrap_or_default();
            arg = arg.long_help(format!("{help} [env: {}]", variables.join(", ")));
        }
        let is_unused = arg.get_help_heading().is_some_and(|it| self.unused_groups.contains(&it));
        let is_common = self.common_flags.is_empty()
            || self.common_flags.split_whitespace().any(|common| common == name);
        arg.hide(is_unused).hide_short_help(!is_common)
    }
}

fn with_examples(command: Command, examples: &[&str]) -> Command {
    let header = *Styles::default().get_header();
    let text = format!("{header}Examples:{header:#}\n  {}", examples.join("\n  "));
    command.help_template(TEMPLATE).before_help(text)
}
