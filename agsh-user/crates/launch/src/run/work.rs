//! What a run executes.
//!
//! Stored launches hold a [`Work`] as JSON, so its variants and fields keep their serialized names. The command line
//! for one of agsh's own programs is not stored, and is built only when the run starts.

use std::ffi::OsString;

use agsh_base::text;
use agsh_ipc::launch::MAX_COMMAND_BYTES;
use agsh_policy::{NO_MODEL, SealedManifest};
use anyhow::{Context as _, ensure};
use serde::{Deserialize, Serialize};

use crate::plan::definition::Plan;

#[derive(Serialize, Deserialize)]
pub enum Work {
    /// A program and its arguments. It is empty for a run that only serves verbs.
    Command(Vec<OsString>),
    /// agsh's built-in agent loop. `flags` are passed to `agsh agent`.
    Prompt {
        prompt: String,
        flags: Vec<String>,
    },
    Plan {
        plan: Box<Plan>,
        flags: Vec<String>,
    },
    Chat,
}

impl Work {
    /// Returns the command line that the worker executes.
    pub(crate) fn argv(&self, sealed: &SealedManifest) -> anyhow::Result<Vec<OsString>> {
        let words = match self {
            Self::Command(argv) => return Ok(argv.clone()),
            Self::Prompt { prompt, flags } => [&["agent".into()], &flags[..], &["--".into(), prompt.clone()]].concat(),
            Self::Plan { plan, flags } => {
                [&["internal".into(), "plan".into(), plan.to_argument()?], &flags[..]].concat()
            }
            Self::Chat => vec!["internal".into(), "chat".into()],
        };
        let agsh = sealed.program().context("the run has no agsh to start")?;
        Ok([agsh.into()].into_iter().chain(words.into_iter().map(Into::into)).collect())
    }

    /// Returns the command for the log, as a user would type it. Arguments beyond the log's size limit are replaced
    /// with their count.
    pub(crate) fn for_log(&self) -> Vec<String> {
        const ROOM_FOR_A_NOTE: usize = 64;
        let all: Vec<String> = match self {
            Self::Command(argv) => argv.iter().map(text::from_os).collect(),
            Self::Prompt { prompt, .. } => vec!["agsh".into(), "agent".into(), prompt.clone()],
            Self::Plan { plan, .. } => vec!["agsh".into(), "plan".into(), text::from_os(&plan.path)],
            Self::Chat => vec!["agsh".into(), "chat".into()],
        };
        let count = all.len();
        let mut room = MAX_COMMAND_BYTES - ROOM_FOR_A_NOTE;
        let mut words = Vec::new();
        for word in all {
            let Some(left) = room.checked_sub(word.len() + 1) else { break };
            room = left;
            words.push(word);
        }
        if words.len() < count {
            words.push(format!("[{} more arguments]", count - words.len()));
        }
        words
    }

    /// Whether the manifest's `[engine]` applies to this work. It does not apply to a plan, whose scheduler must be
    /// inside the run whose children it starts.
    pub(super) fn is_engine(&self) -> bool {
        match self {
            Self::Command(argv) => !argv.is_empty(),
            Self::Prompt { .. } | Self::Chat => true,
            Self::Plan { .. } => false,
        }
    }
}

pub(crate) fn require_model(sealed: &SealedManifest) -> anyhow::Result<()> {
    ensure!(sealed.model.is_some(), NO_MODEL);
    Ok(())
}
