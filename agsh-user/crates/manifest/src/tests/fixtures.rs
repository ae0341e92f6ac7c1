//! Manifests and proptest settings that the tests share.

use std::collections::BTreeMap;
use std::path::Path;

use agsh_policy::{Author, Limits, List, PathVariables, SealedManifest, Source, Survey};
use proptest::test_runner::{Config, RngSeed};

/// Builds a sealed manifest with only the rules in `files`. It has no floor, and the file system is not consulted.
pub(crate) fn bare(files: &[impl AsRef<str>]) -> SealedManifest {
    let workspace = Path::new("/ws");
    let home = Path::new("/home/u");
    let places = PathVariables { workspace, home, git_dir: Some(Path::new("/ws/.git")) };
    let lists = files.iter().flat_map(|text| {
        let source = Source::new("test.toml".into(), &format!("version = 1\n{}", text.as_ref()));
        List::all_in(&source, &source.manifest().unwrap(), Author::Manifest, &places).unwrap()
    });
    SealedManifest {
        model: None,
        engine: None,
        messages_send: Vec::new(),
        messages_receive: Vec::new(),
        workspace: workspace.into(),
        home: home.into(),
        verbs: Vec::new(),
        env_pass: Vec::new(),
        env_set: BTreeMap::new(),
        limits: Limits::default(),
        private: Vec::new(),
        kept: Vec::new(),
        http: Vec::new(),
        lists: lists.collect::<Vec<_>>().into(),
        ceiling: None,
        recording: None,
        observing: None,
        repositories: Vec::new(),
        survey: Survey::default(),
    }
}

pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
