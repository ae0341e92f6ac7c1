//! Parsers for `--enforcement` and `--record`. The types of their values are in crates that do not depend on clap.

use agsh_ipc::run::Tier;
use agsh_policy::Recording;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

pub(crate) fn tier() -> impl TypedValueParser<Value = Tier> {
    PossibleValuesParser::new([
        PossibleValue::new(Tier::Bpf.name()).help("BPF-LSM programs, which enforce the whole manifest"),
        PossibleValue::new(Tier::Landlock.name()).help("Landlock, which needs no root but enforces less"),
    ])
    .try_map(|name| Tier::parse(&name).ok_or("there is no such tier"))
}

pub(crate) fn recording() -> impl TypedValueParser<Value = Recording> {
    PossibleValuesParser::new([
        PossibleValue::new(Recording::Reads.name()).help("The first read of each file"),
        PossibleValue::new(Recording::Arguments.name())
            .help("Also each call's arguments as they are, with the contents of files in them"),
    ])
    .try_map(|name| Recording::parse(&name).ok_or("there is no such recording"))
}
