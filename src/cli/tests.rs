use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use prost_types::FileDescriptorSet;

use super::help::PAGES;
use super::{Arguments, flags};
use slabserve_frontend::grpc::proto::DESCRIPTORS;
use slabserve_frontend::request::SamplingOptions;

/// HTTP deserialises the same struct, so its schema lists HTTP's fields.
fn sampling_options() -> BTreeSet<String> {
    let schema = schemars::schema_for!(SamplingOptions);
    let names = BTreeSet::from_iter(schema.as_value()["properties"].as_object().unwrap().keys());
    assert!(names.contains(&"dry_sequence_breakers".to_owned()), "{names:?}");
    names.into_iter().cloned().collect()
}

#[test]
fn every_sampling_option_is_a_flag_of_every_command_that_samples() {
    let program = Arguments::built();
    for name in ["serve", "generate", "chat"] {
        let command = program.find_subcommand(name).unwrap();
        let mut missing = sampling_options();
        missing.retain(|option| flags::find(command, &option.replace('_', "-")).is_none());
        assert!(missing.is_empty(), "{name} lacks {missing:?}");
    }
}

#[test]
fn the_sampling_message_has_exactly_the_sampling_options() {
    let files = FileDescriptorSet::decode(DESCRIPTORS).unwrap().file;
    let sampling = files[0].message_type.iter().find(|it| it.name() == "Sampling").unwrap();
    let fields: BTreeSet<_> = sampling.field.iter().map(|it| it.name().to_owned()).collect();
    assert_eq!(fields, sampling_options());
}

/// What the command line prints in place of running, or nothing if it would run.
fn complaint(line: &str) -> String {
    let words = line.split_whitespace().map(Into::into).collect();
    Arguments::try_read(words, &BTreeMap::new()).err().map(|it| it.to_string()).unwrap_or_default()
}

#[test]
fn every_command_has_examples_that_use_only_its_own_flags() {
    let program = Arguments::built();
    let commands =
        program.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help");
    for command in commands {
        let page = PAGES.iter().find(|page| page.command == command.get_name()).unwrap();
        assert!(!page.examples.is_empty());
        let words = page.examples.iter().flat_map(|example| example.split(' '));
        for flag in words.filter_map(|word| word.strip_prefix("--")) {
            assert!(flags::find(command, flag).is_some(), "{} lacks --{flag}", page.command);
        }
    }
}

#[test]
fn a_mistake_gets_advice_and_no_misleading_tip() {
    let cases = [
        ("run a/b", "slabserve chat MODEL", "similar"),
        ("pull a/b", "slabserve download MODEL", "similar"),
        ("generate a/b hi", "-p 'Say hi'", "similar"),
        ("serve a/b --served-model-name x y", "one argument", "similar"),
        ("serve --ctx-size 32k", "32768", "similar"),
        ("serve --parallel 1.5", "whole number", "similar"),
        ("serve -dev CUDA1", "CUDA_VISIBLE_DEVICES", "not supported"),
        ("serve --samplers top_k", "penalties, dry, top_n_sigma", "similar"),
        ("serve --tensor-parallel-size 2", "one device", "--parallel"),
        ("serve --quantization awq", "needs no flag", "similar"),
        ("serve --paralel 2", "'--parallel'", "as a value"),
        ("serve --max-seq-len 2", "--help", "--max-kv-size"),
        ("serve --prefix-cache", "--help", "--no-prefix-cache"),
    ];
    for (line, wanted, misleading) in cases {
        let complaint = complaint(line);
        assert!(
            complaint.contains(wanted) && !complaint.contains(misleading),
            "{line}: {complaint}"
        );
    }
}

#[test]
fn a_second_key_is_never_printed() {
    for line in [
        "serve --api-key a secret",
        "serve --api-key a secret/base64+key=",
        "serve a/b --api-key=a secret",
        "serve a/b --api-key a secret/secret",
        "serve --api-key a secret secret a/b",
        "chat --api-key a secret",
        "bench --url http://localhost --api-key a secret",
    ] {
        let complaint = complaint(line);
        assert!(
            complaint.contains("commas") && !complaint.contains("secret"),
            "{line}: {complaint}"
        );
    }
    for line in [
        "serve --api-key a org/name",
        "serve --api-key a .",
        "chat --url http://localhost --api-key a name",
    ] {
        assert_eq!(complaint(line), "");
    }
}
