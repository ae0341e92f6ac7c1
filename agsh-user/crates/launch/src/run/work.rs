//! What a run is started for. Warrants store this, so agsh's own programs get their arguments only at the start.

use std::ffi::OsString;

use agsh_base::text;
use agsh_ipc::launch::MAX_COMMAND_BYTES;
use agsh_policy::{NO_MODEL, SealedManifest};
use anyhow::{Context as _, ensure};
use serde::{Deserialize, Serialize};

use crate::plan::definition::Plan;

#[derive(Serialize, Deserialize)]
pub enum Work {
    /// Empty for a run that only serves verbs.
    Command(Vec<OsString>),
    /// The owned loop. `flags` are those of `agsh agent`.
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
    pub fn argv(&self, sealed: &SealedManifest) -> anyhow::Result<Vec<OsString>> {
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

    /// As a person would have typed it, in as many words as the log keeps.
    pub fn for_log(&self) -> Vec<String> {
        const ROOM_FOR_A_NOTE: usize = 64;
        let all: Vec<String> = match self {
            Self::Command(argv) => argv.iter().map(text::from_os).collect(),
            Self::Prompt { prompt, .. } => vec!["agsh".into(), "agent".into(), prompt.clone()],
            Self::Plan { plan, .. } => vec!["agsh".into(), "plan".into(), text::from_os(&plan.path)],
            Self::Chat => vec!["agsh".into(), "chat".into()],
        };
        let (count, mut room) = (all.len(), MAX_COMMAND_BYTES - ROOM_FOR_A_NOTE);
        let fits = |word: &String| room.checked_sub(word.len() + 1).map(|left| room = left).is_some();
        let mut words: Vec<_> = all.into_iter().take_while(fits).collect();
        if words.len() < count {
            words.push(format!("[{} more arguments]", count - words.len()));
        }
        words
    }

    /// Whether `[engine]` applies to it. A plan's own program must be in the run whose children it starts.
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
