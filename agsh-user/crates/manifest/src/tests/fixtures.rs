//! Manifests and proptest settings that the tests share.

use std::path::Path;

use agsh_policy::{Author, List, PathVariables, SealedManifest, Source, resolve_layers};
use proptest::test_runner::{Config, RngSeed};

/// Builds a sealed manifest with only the rules in `files`. It has no floor, and the file system is not consulted.
pub(crate) fn bare(files: &[impl AsRef<str>]) -> SealedManifest {
    let workspace = Path::new("/ws");
    let home = Path::new("/home/u");
    let places = PathVariables { workspace, home, git_dir: Some(Path::new("/ws/.git")) };
    let parse = |text: &str| {
        let source = Source::new("test.toml".into(), &format!("version = 1\n{text}"));
        let body = source.manifest().unwrap();
        (source, body)
    };
    let files: Vec<_> = files.iter().map(|text| parse(text.as_ref())).collect();
    let lists = files.iter().flat_map(|(source, body)| List::all_in(source, body, Author::Manifest, &places).unwrap());
    let (programs, switches) = resolve_layers(&files, &places).unwrap();
    SealedManifest {
        workspace: workspace.into(),
        home: home.into(),
        lists: lists.collect::<Vec<_>>().into(),
        programs,
        switches,
        servers: crate::servers::merge(&files, workspace, home).unwrap(),
        ..SealedManifest::default()
    }
}

pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
