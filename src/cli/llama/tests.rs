use clap::Parser;

use super::*;
use crate::cli::Arguments;

/// Variables come first, as in a shell. Whatever comes out must parse.
fn translated(line: &str) -> Result<(String, String)> {
    let mut words: VecDeque<_> = line.split_whitespace().collect();
    let mut variables = BTreeMap::new();
    while let Some(word) = words.pop_front_if(|word| word.starts_with(char::is_uppercase)) {
        let (name, value) = word.split_once('=').unwrap();
        variables.insert(name.to_owned(), value.into());
    }
    let words = words.into_iter().map(OsString::from).collect();
    let Translation { words, ignored, .. } = translate(&Arguments::built(), words, &variables)?;
    Arguments::try_parse_from([&["slabserve".into()], &words[..]].concat())?;
    Ok((words.join(OsStr::new(" ")).into_string().unwrap(), ignored.join(" ")))
}

#[track_caller]
fn check(cases: &[(&str, &str, &str)]) {
    for &(line, words, ignored) in cases {
        assert_eq!(translated(line).unwrap(), (words.into(), ignored.into()), "{line}");
    }
}

#[test]
fn flags_become_ours_or_are_ignored() {
    check(&[
        ("", "serve", ""),
        ("org/name --port 1", "serve org/name --port=1", ""),
        ("-m a/b -c 512 -np 4", "serve --model=a/b --ctx-size=512 --parallel=4", ""),
        ("-b 64 -t 2 -a x", "serve --batch-size=64 --threads=2 --alias=x", ""),
        ("-hf a/b:Q4_K_M --n-parallel=2", "serve --model=a/b:Q4_K_M --parallel=2", ""),
        ("-hf a/b -hff c.gguf", "serve --model=a/b --hf-file=c.gguf", ""),
        ("-t -1 -np -1 -c 0 -b 0 --predict -2", "serve --n-predict=-1", ""),
        ("-n 0 --top_k -1 --min_tokens 2", "serve --n-predict=0 --top-k=-1 --min-tokens 2", ""),
        ("-dev none --no-cache-prompt", "serve --device=cpu --no-prefix-cache", ""),
        ("-rea off", r#"serve --chat-template-kwargs={"enable_thinking":false}"#, ""),
        ("-ngl 99 -fa -cram 8 --jinja", "serve", "-ngl -fa -cram --jinja"),
        ("-ctk q8_0 -ctv q4_0", "serve --kv-cache-type=q8 --kv-cache-type=q4", ""),
        ("--cache-type-v f16", "serve --kv-cache-type=auto", ""),
        ("LLAMA_ARG_CACHE_TYPE_K=q4_1", "serve --kv-cache-type=q4", ""),
        ("-fa on a/b", "serve a/b", "-fa"),
        ("-fa a/b", "serve a/b", "-fa"),
        ("--draft 4 -md y --draft-min 1", "serve --draft-max=4 --draft-model=y", "--draft-min"),
        ("-hfd a/b:Q8_0 --spec-draft-n-max 2", "serve --draft-model=a/b:Q8_0 --draft-max=2", ""),
        ("--spec-type draft-simple,ngram-mod", "serve --spec-type=ngram", ""),
        ("--spec-type draft-mtp", "serve --spec-type=none", ""),
        ("chat --spec-default", "chat --spec-type=ngram", ""),
        ("--dynatemp-range 0.0", "serve", "--dynatemp-range"),
        ("download -hf a/b", "download --model=a/b", ""),
    ]);
}

#[test]
fn vllms_flags_become_ours_or_are_ignored() {
    check(&[
        (
            "a/b --kv-cache-dtype fp8 --device cuda",
            "serve a/b --kv-cache-type=fp8 --device=gpu",
            "",
        ),
        ("--enable-prefix-caching a/b -tp 1", "serve a/b", "--enable-prefix-caching -tp"),
        ("--tool-call-parser hermes --dtype auto", "serve", "--tool-call-parser --dtype"),
    ]);
}

#[test]
fn every_row_that_is_passed_on_names_a_flag_of_ours() {
    let program = Arguments::built();
    for row in Row::all() {
        if let Outcome::Ours(flag, _) = row.apply(Some("1".as_ref())) {
            assert!(program.get_subcommands().any(|it| find_flag(it, flag).is_some()), "{flag}");
        }
    }
}

#[test]
fn values_that_look_like_flags_stay_values() {
    check(&[
        ("generate -p -np --stop --lora", "generate -p -np --stop --lora", ""),
        ("generate --prompt=--top_k -r -fa", "generate --prompt=--top_k --stop=-fa", ""),
        ("--dry-sequence-breaker -t -a -c", "serve --dry-sequence-breaker -t --alias=-c", ""),
        ("serve -- -np", "serve -- -np", ""),
    ]);
}

#[test]
fn variables_apply_to_serve_unless_a_flag_says_otherwise() {
    check(&[
        ("LLAMA_ARG_MODEL=a/b LLAMA_ARG_PORT=1", "serve --model=a/b --port=1", ""),
        ("LLAMA_ARG_PORT=1 --port 2", "serve --port=2", ""),
        ("LLAMA_ARG_THREADS=4 -t -1", "serve", ""),
        ("LLAMA_ARG_HF_REPO=a/b serve c/d", "serve c/d", ""),
        ("LLAMA_ARG_CACHE_PROMPT=false", "serve --no-prefix-cache", ""),
        ("LLAMA_ARG_NO_CACHE_PROMPT=1", "serve --no-prefix-cache", ""),
        ("LLAMA_ARG_CACHE_PROMPT=0 --cache-prompt", "serve", "--cache-prompt"),
        ("LLAMA_ARG_CACHE_PROMPT=1 LLAMA_ARG_EMBEDDINGS=0 LLAMA_ARG_PORT=", "serve", ""),
        ("LLAMA_ARG_N_GPU_LAYERS=99 PORT=1", "serve", "LLAMA_ARG_N_GPU_LAYERS"),
        ("LLAMA_API_KEY=x LLAMA_ARG_PORT=1 generate -p a", "generate -p a", ""),
    ]);
}

#[test]
fn what_would_change_answers_or_security_is_refused_without_its_value() {
    let cases = ["--control-vector", "--rope-scale", "--samplers"];
    let lines = cases.map(|flag| (format!("{flag} secret"), flag));
    for (line, name) in
        lines.into_iter().chain([("LLAMA_ARG_MODEL_URL=secret".into(), "LLAMA_ARG_MODEL_URL")])
    {
        let error = translated(&line).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{name} is not supported: ")), "{error}");
        assert!(!error.contains("secret"), "{error}");
    }
}

#[test]
fn keys_and_certificates_are_never_dropped() {
    for (line, ours) in
        [("LLAMA_API_KEY=k", "--api-key=k"), ("--ssl-cert-file c --ssl-key-file k", "--tls-key=k")]
    {
        assert!(format!("{:?}", translated(line).unwrap()).contains(ours), "{line}");
    }
}

#[test]
fn vllms_key_is_read_unless_there_is_one_of_ours() {
    check(&[
        ("VLLM_API_KEY=k", "serve --api-key=k", ""),
        ("VLLM_API_KEY=k LLAMA_API_KEY=", "serve --api-key=k", ""),
        ("VLLM_API_KEY=k --api-key ours", "serve --api-key=ours", ""),
        ("VLLM_API_KEY=k SLABSERVE_API_KEY=ours", "serve", ""),
    ]);
    assert!(translated("VLLM_API_KEY=a,b").unwrap_err().to_string().contains("has a comma"));
}

#[test]
fn an_empty_key_variable_never_leaves_the_server_open() {
    for name in ["LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE", "VLLM_API_KEY"] {
        let error = translated(&format!("{name}=")).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{name} is empty")), "{error}");
        for flag in ["--api-key=k", "--api-key-file=f", "--tenants=f", "--no-auth"] {
            check(&[(&format!("{name}= {flag}"), &format!("serve {flag}"), "")]);
        }
    }
}

#[test]
fn mistakes_are_still_errors() {
    let cases = [
        ("-np", "-np needs a value"),
        ("-np x", "--parallel"),
        ("--spec-type ngrm", "--spec-type"),
        ("--paralel 2", "--parallel"),
        ("-ctk q3", "--kv-cache-type"),
        ("genrate", "generate"),
        ("--chat-template chatml", "--chat-template-file"),
    ];
    for (line, mention) in cases {
        let error = translated(line).unwrap_err().to_string();
        assert!(error.contains(mention), "{line}: {error}");
    }
}

#[test]
fn no_row_is_hidden_by_an_earlier_one() {
    for row in Row::all() {
        for spelling in row.spellings().filter(|it| !it.ends_with('*')) {
            assert_eq!(Row::of_flag(spelling).unwrap().long_name(), row.long_name(), "{spelling}");
        }
    }
}
