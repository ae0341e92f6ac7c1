//! The control API's methods for chat.

use std::sync::Arc;

use agsh_api::proto::{CapabilityRequest, Terms};
use agsh_base::fairness::QuotaPermit;
use agsh_ipc::run::RunId;
use agsh_ipc::unattended::{CHAT_LABEL, LauncherCommand};

use crate::control::{ControlApi, run_to_completion};
use crate::error::ControlError;
use crate::principal::{Principal, Scope};
use crate::stored_launches::UnattendedLauncher;

/// The run that serves one turn of a chat. Dropping this ends the run.
pub struct ChatSession {
    pub launcher: UnattendedLauncher,
    _share: QuotaPermit,
}

impl ControlApi {
    /// Sets up the principal's chat with the stored launch `launch_id`, replacing any earlier setup.
    pub async fn set_chat(&self, principal: &Principal, launch_id: String) -> Result<Terms, ControlError> {
        let broker = Arc::clone(&self.0);
        let principal = principal.clone();
        run_to_completion(async move {
            let chats = &broker.chats;
            let (launch_id, launch) = chats.launches.claim(&principal, &launch_id).await?;
            let stored = chats.store(&principal, launch_id, &launch).await;
            if stored.is_err() {
                chats.launches.discard(principal.uid, launch_id).await;
            }
            stored
        })
        .await
    }

    pub fn chat_terms(&self, principal: &Principal, user: &str) -> Result<Terms, ControlError> {
        principal.require_scope(Scope::Chat)?;
        Ok(self.0.chats.load(principal.target_uid(user)?)?.1)
    }

    pub async fn remove_chat(&self, principal: &Principal, user: &str) -> Result<Terms, ControlError> {
        principal.require_scope(Scope::TriggersWrite)?;
        let broker = Arc::clone(&self.0);
        let uid = principal.target_uid(user)?;
        let by = principal.name.clone();
        run_to_completion(async move { broker.chats.remove(uid, &by).await }).await
    }

    /// Starts the run for one turn, with `opening` on its standard input. Its events carry the principal's name as a
    /// label.
    pub async fn start_chat(&self, principal: &Principal, opening: String) -> Result<ChatSession, ControlError> {
        principal.require_scope(Scope::Chat)?;
        let (launch_id, _) = self.0.chats.load(principal.uid)?;
        let share = self.0.chats.reserve(principal.uid)?;
        let command = LauncherCommand::Run {
            labels: [(CHAT_LABEL.into(), principal.name.clone())].into(),
            input: opening,
            is_interactive: true,
        };
        let launcher = self.0.chats.launches.start(principal.uid, launch_id, &command).await?;
        Ok(ChatSession { launcher, _share: share })
    }

    /// Returns the broker's own record of a run's request for rights. What the run says about it cannot be trusted.
    pub fn request_of_run(&self, run: RunId, id: &str) -> Option<CapabilityRequest> {
        self.0.runs.get(run)?.request(id)
    }
}
