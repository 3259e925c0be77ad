use std::collections::BTreeSet;

use prost::Message;
use prost_types::FileDescriptorSet;

use super::Arguments;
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
        let flags = program.find_subcommand(name).unwrap().get_arguments();
        let flags = flags.filter_map(|flag| Some(flag.get_long()?.replace('-', "_"))).collect();
        let missing = &sampling_options() - &flags;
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
