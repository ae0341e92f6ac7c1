//! The control API's methods for chat.

use std::sync::Arc;

use agsh_api::proto::{CapabilityRequest, Terms};
use agsh_ipc::run::RunId;
use agsh_ipc::unattended::{CHAT_LABEL, LauncherCommand};

use crate::control::{ControlApi, to_the_end};
use crate::error::ControlError;
use crate::fairness::Share;
use crate::principal::{Principal, Scope};
use crate::stored_launches::Deputy;

/// The run of one turn of a chat, which ends when this is dropped.
pub struct ChatSession {
    pub deputy: Deputy,
    _share: Share,
}

impl ControlApi {
    pub async fn set_chat(&self, person: &Principal, warrant: String) -> Result<Terms, ControlError> {
        let (broker, person) = (Arc::clone(&self.0), person.clone());
        to_the_end(async move {
            let chats = &broker.chats;
            let (warrant, launch) = chats.launches.claim(&person, &warrant).await?;
            let stored = chats.store_chat(&person, warrant, &launch).await;
            if stored.is_err() {
                chats.launches.drop_warrant(person.uid, warrant).await;
            }
            stored
        })
        .await
    }

    pub fn chat_terms(&self, person: &Principal, user: &str) -> Result<Terms, ControlError> {
        person.needs(Scope::Chat)?;
        Ok(self.0.chats.chat_of(person.user_named(user)?)?.1)
    }

    pub async fn remove_chat(&self, person: &Principal, user: &str) -> Result<Terms, ControlError> {
        person.needs(Scope::TriggersWrite)?;
        let broker = Arc::clone(&self.0);
        let uid = person.user_named(user)?;
        let by = person.name.clone();
        to_the_end(async move { broker.chats.remove(uid, &by).await }).await
    }

    /// Starts the run of one turn, with `opening` on its standard input. Its events are labelled with who talks.
    pub async fn talk(&self, person: &Principal, opening: String) -> Result<ChatSession, ControlError> {
        person.needs(Scope::Chat)?;
        let (warrant, _) = self.0.chats.chat_of(person.uid)?;
        let share = self.0.chats.reserve(person.uid)?;
        let errand = LauncherCommand::Run {
            labels: [(CHAT_LABEL.into(), person.name.clone())].into(),
            input: opening,
            converses: true,
        };
        let launcher = self.0.chats.launches.summon(person.uid, warrant, &errand).await?;
        Ok(ChatSession { deputy: launcher, _share: share })
    }

    /// As the broker has it, and not as the run tells of it.
    pub fn request_of(&self, run: RunId, id: &str) -> Option<CapabilityRequest> {
        self.0.runs.get(run)?.request(id)
    }
}
