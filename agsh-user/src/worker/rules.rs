//! A run's manifest, as its worker holds it. Most runs never ask it anything, so it is unpacked on first use.

use std::path::PathBuf;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::error::{Doing as _, Error, Result};
use crate::git::Repository;
use crate::policy::{Judge, Limits, Sealed, StandIn};
use crate::wire;

/// As they were at the start. A grant may have been added since, and no deny lifted.
#[derive(Serialize, Deserialize)]
pub struct Rules {
    pub workspace: PathBuf,
    pub limits: Limits,
    pub has_vetted: bool,
    /// The repository that the workspace is in, and what git should ignore there.
    pub repository: Option<(Repository, String)>,
    pub stand_ins: Vec<StandIn>,
    pub has_private_tmp: bool,
    sealed: ByteBuf,
    #[serde(skip)]
    judge: OnceLock<Result<Judge>>,
}

impl Rules {
    pub fn of(sealed: &Sealed) -> Result<Self> {
        Ok(Self {
            workspace: sealed.workspace.clone(),
            limits: sealed.limits.clone(),
            has_vetted: sealed.has_vetted(),
            repository: sealed.survey.repositories.first().map(|first| (first.clone(), sealed.survey.ignored.clone())),
            stand_ins: sealed.survey.stand_ins.clone(),
            has_private_tmp: sealed.private.iter().any(|directory| directory == "/tmp"),
            sealed: wire::pack(sealed).doing("encode the sealed manifest")?.into(),
            judge: OnceLock::new(),
        })
    }

    /// The size of the manifest, as it is sent.
    pub fn packed_bytes(&self) -> usize {
        self.sealed.len()
    }

    pub fn judge(&self) -> Result<&Judge> {
        const READING: &str = "read the run's manifest";
        let judge = self.judge.get_or_init(|| Judge::new(wire::unpack(&self.sealed).doing(READING)?).doing(READING));
        judge.as_ref().map_err(|Error(message)| Error(message.clone()))
    }
}
