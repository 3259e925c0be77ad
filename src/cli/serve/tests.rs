use std::time::Duration;

use clap::FromArgMatches;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use super::*;
use crate::cli::flags;

const FULL: &str = r#"version = 1
[server]
port = 9000
api_key = ["sk-secret"]
parallel = 3
kv_tokens = 64

[models.zebra]
model = "org/zebra"
aliases = ["gpt-4o-mini"]
max_model_len = 4_096
temperature = 0.5
stop = ["-a", "b,c"]
no_prefix_cache = true
chat_template_kwargs = { z = false, a = [1] }
adapters = { sql = "adapters/a,b=c", law = { path = "/law", scale = 0.5 } }

[models."a.1"]
model = "./local"
load = "on-demand"
idle_seconds = 600
kv_memory = "1MiB"
threads = 2

[tenants.nightly]
keys = ["sk-secret2"]
models = ["a.1", "sql", "gpt-4o-mini"]
"#;

fn command_line(dir: &TempDir, text: impl AsRef<[u8]>, more: &str) -> Options {
    let path = dir.path().join("config.toml");
    std::fs::write(&path, text).unwrap();
    let words = ["--config", path.to_str().unwrap()].into_iter().chain(more.split_whitespace());
    let matches = flags::command::<Options>().try_get_matches_from(words).unwrap();
    Options {
        given: flags::given::<Options>(&matches),
        ..Options::from_arg_matches(&matches).unwrap()
    }
}

fn read(text: &str, more: &str) -> Result<Config, String> {
    let config = Config::read(&command_line(&TempDir::new().unwrap(), text, more));
    config.map_err(|error| format!("{error:#}").split_once("config.toml: ").unwrap().1.into())
}

#[test]
fn every_kind_of_value_is_read_however_the_file_was_saved() {
    let untidy = format!("\u{feff}{FULL}").replace('\n', " \r\n").replace("kv_tokens", "KV-Tokens");
    let untidy =
        untidy.replace("version = 1", "version = '1'").replace("port", "device = 'CPU'\nport");
    let utf16 = Vec::from_iter(untidy.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [FULL.as_bytes(), untidy.as_bytes(), &utf16] {
        let dir = TempDir::new().unwrap();
        let Config { options, models, .. } = Config::read(&command_line(&dir, bytes, "")).unwrap();
        let [zebra, local] = &models[..] else { panic!("{} models", models.len()) };
        assert_eq!(
            (options.listen.port, &options.tenants.api_key[..]),
            (9000, &["sk-secret".to_owned()][..])
        );
        let (settings, engine) = (&zebra.settings, &zebra.options.engine);
        assert_eq!(
            [&settings.model_name, &zebra.aliases[0], zebra.options.name()],
            ["zebra", "gpt-4o-mini", "org/zebra"]
        );
        assert_eq!(
            (engine.ctx_size, engine.no_prefix_cache, settings.sampling.temperature),
            (4096, true, Some(0.5))
        );
        assert_eq!([&settings.stop[..], &settings.adapters].concat(), ["-a", "b,c", "sql", "law"]);
        assert_eq!(
            serde_json::to_string(&settings.template_variables).unwrap(),
            r#"{"z":false,"a":[1]}"#
        );
        assert_eq!(
            Vec::from_iter(engine.adapters.dirs()),
            [dir.path().join("adapters/a,b=c"), "/law".into()]
        );
        assert_eq!(local.options.name(), dir.path().join("./local").to_str().unwrap());
        assert_eq!([zebra.idle_timeout, local.idle_timeout], [None, Some(Duration::from_mins(10))]);
    }
}

#[test]
fn a_flag_overrides_the_server_and_a_models_table_overrides_both() {
    let Config { options, models, .. } = read(FULL, "--port 1 --parallel 5 --ctx-size 7").unwrap();
    let of = |model: &ModelConfig| {
        let engine = &model.options.engine;
        (
            engine.parallel,
            engine.ctx_size,
            engine.kv_tokens.map(usize::from),
            engine.hardware.threads(),
        )
    };
    assert_eq!(options.listen.port, 1);
    assert_eq!(
        [of(&models[0]), of(&models[1])],
        [(Some(5), 4096, Some(64), 2), (Some(5), 7, None, 2)]
    );
    assert_eq!(read(FULL, "--threads 3").unwrap().models[1].options.engine.hardware.threads(), 3);
}

#[test]
fn without_tables_the_flags_describe_one_model() {
    let config = read("[server]\nalias = 'a'\nparallel = 2", "org/name").unwrap();
    let ModelConfig { settings, aliases, options, .. } = &config.models[0];
    assert_eq!([&settings.model_name, &aliases[0]], ["a", "org/name"]);
    assert_eq!((config.has_model_tables(), options.engine.parallel), (false, Some(2)));
    assert_eq!(
        read(FULL, "org/name").err().unwrap(),
        "line 8: a MODEL argument cannot be used beside [models.*]"
    );
}

#[test]
fn a_mistake_is_reported_with_its_line() {
    for (old, new, start) in [
        ("version = 1", "version = 2", "line 1: this slabserve reads only version 1"),
        ("version = 1", "port = 1", "line 1: port belongs in a table"),
        ("[server]", "[servers]", "line 2: unknown key \"servers\": did you mean server?"),
        ("9000", "90000", "line 3: invalid value '90000' for '--port"),
        ("9000", "[9000]", "line 3: port must be a string or a number"),
        ("9000", "", "line 3: "),
        ("port = 9000", "tls_cert = 'a'", "line 2: the following required arguments"),
        ("port = 9000", "check_config = true", "line 3: check_config is only for the command line"),
        ("parallel = 3", "paralel = 3", "line 5: unknown key \"paralel\": did you mean parallel?"),
        ("parallel = 3", "model = 'a/b'", "line 5: a MODEL argument"),
        ("parallel = 3", "threads = 1", "line 23: all models share one threads"),
        ("model = \"org/zebra\"", "", "line 8: a model needs model"),
        ("aliases", "alias", "line 10: unknown key \"alias\""),
        ("[\"gpt-4o-mini\"]", "['a.1']", "line 18: the name \"a.1\" is used twice"),
        ("[\"gpt-4o-mini\"]", "['']", "line 10: a name must be"),
        ("temperature = 0.5", "ctx_size = 1", "line 12: ctx_size is set twice"),
        ("temperature = 0.5", "top_p = 7", "line 12: bad sampling flag: top_p"),
        ("temperature = 0.5", "port = 1", "line 12: port belongs in [server]"),
        ("temperature = 0.5", "default_lora = 'x'", "line 12: --default-lora is x"),
        ("temperature = 0.5", "grammar_file = 'absent'", "line 12: invalid value"),
        ("cache = true", "cache = 'yes'", "line 14: no_prefix_cache must be true or false"),
        ("scale = 0.5", "scale = nan", "line 16: law must be a folder"),
        ("sql =", "zebra =", "line 16: the name \"zebra\" is used twice"),
        ("\"a.1\"]\nmodel", "a.1]\nmodel", "line 18: unknown table \"1\". A name that has a dot"),
        ("\"on-demand\"", "'lazy'", "line 20: load must be"),
        ("\"on-demand\"", "'start'", "line 21: idle_seconds needs load"),
        ("600", "-1", "line 21: idle_seconds must be"),
        ("threads = 2", "kv_tokens = 1", "line 23: the argument"),
        ("threads = 2", "device = 'tpu'", "line 23: invalid value 'tpu' for '--device"),
        ("\"sql\",", "\n'sq',", "line 28: there is no model or adapter named \"sq\""),
    ] {
        let error = read(&FULL.replacen(old, new, 1), "--port 1").err().expect(new);
        assert!(error.starts_with(start) && !error.contains('\n'), "{new}: {error}");
    }
}

#[test]
fn a_reload_keeps_what_needs_a_restart_and_never_falls_back_on_the_default_model() {
    let dir = TempDir::new().unwrap();
    let at_start = Config::read(&command_line(&dir, FULL, "")).unwrap();
    let again = |text: &str| at_start.read_again(&command_line(&dir, text, ""));
    let changed =
        FULL.replace("9000", "1").replace("threads = 2", "threads = 1").replace("= 3", "= 4");
    let Config { options, models, .. } =
        again(&changed.replace("\"a.1\"]\nmodel", "b]\nmodel")).unwrap();
    let engine = &models[1].options.engine;
    assert_eq!(
        (options.listen.port, engine.hardware.threads(), engine.parallel),
        (9000, 2, Some(4))
    );
    for refused in [again("[server]"), Config::read(&command_line(&dir, "", ""))] {
        assert!(refused.is_err_and(|error| error.to_string().ends_with("it has no [models.NAME]")));
    }
}

#[test]
fn no_damage_to_the_file_panics_or_shows_a_key() {
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..300 {
        let (mut text, at) = (FULL.to_owned(), rng.random_range(0..FULL.len()));
        let scraps = ["", "\"", "\n", "[", "]", "=", ".", "é", "#", "-", "1e400", "nan", "{}"];
        let end = FULL.len().min(at + rng.random_range(0..4));
        text.replace_range(at..end, scraps[rng.random_range(0..scraps.len())]);
        if let Err(error) = read(&text, "") {
            assert!(error.starts_with("line ") && !error.contains("secret"), "{error}");
        }
    }
}

#[test]
fn the_manual_lists_every_key_of_a_model_that_is_no_flag() {
    let manual = include_str!("../../../docs/config-file.md");
    let (_, table) = manual.split_once("| Key of a model |").unwrap();
    let listed = table.lines().skip(2).map_while(|row| row.split('`').nth(1));
    let keys = ["model"].into_iter().chain(super::model_table::MODEL_KEYS);
    assert_eq!(Vec::from_iter(listed), Vec::from_iter(keys.map(|key| key.replace('-', "_"))));
}
