//! A run's manifest, as its worker holds it. Most workers never evaluate it, so it is unpacked on first use.

use std::path::PathBuf;
use std::sync::OnceLock;

use agsh_base::error::{Context as _, Error, Result};
use agsh_policy::{Evaluator, Limits, ProgramRule, Repository, SealedManifest, StandIn};
use agsh_sys::wire;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The run's rules as they were at its start. Later grants, and the denies that they lift, are not in them.
#[derive(Serialize, Deserialize)]
pub struct Rules {
    pub workspace: PathBuf,
    pub limits: Limits,
    /// Whether the manifest has a `vetted` rule.
    pub has_vetted: bool,
    /// The repository that contains the workspace, and the patterns that git should ignore there.
    pub repository: Option<(Repository, String)>,
    pub stand_ins: Vec<StandIn>,
    pub has_private_tmp: bool,
    pub programs: Vec<ProgramRule>,
    sealed: ByteBuf,
    #[serde(skip)]
    evaluator: OnceLock<Result<Evaluator>>,
}

impl Rules {
    pub fn of(sealed: &SealedManifest) -> Result<Self> {
        let sealed = if sealed.observing.is_some() { &sealed.in_force() } else { sealed };
        Ok(Self {
            workspace: sealed.workspace.clone(),
            limits: sealed.limits.clone(),
            has_vetted: sealed.has_vetted(),
            repository: sealed.survey.repositories.first().map(|first| (first.clone(), sealed.survey.ignored.clone())),
            stand_ins: sealed.survey.stand_ins.clone(),
            has_private_tmp: sealed.private.iter().any(|directory| directory == "/tmp"),
            programs: sealed.programs.clone(),
            sealed: wire::pack(sealed).context("cannot encode the sealed manifest")?.into(),
            evaluator: OnceLock::new(),
        })
    }

    /// Returns the size of the sealed manifest in its wire encoding.
    pub fn packed_bytes(&self) -> usize {
        self.sealed.len()
    }

    pub fn evaluator(&self) -> Result<&Evaluator> {
        const FAILURE: &str = "cannot read the run's manifest";
        let evaluator = self
            .evaluator
            .get_or_init(|| Evaluator::new(wire::unpack(&self.sealed).context(FAILURE)?).context(FAILURE));
        evaluator.as_ref().map_err(Error::clone)
    }
}
