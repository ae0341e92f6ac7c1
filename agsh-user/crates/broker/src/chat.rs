//! Who may chat, and as whom the work is done. A person's token lets them talk, and gives the run nothing.

use std::path::PathBuf;
use std::sync::Arc;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{CapabilityRequest, ChatChanged, Terms};
use agsh_base::atomic_file;
use agsh_base::error::Context as _;
use agsh_ipc::launch::Launch;
use agsh_ipc::run::RunId;
use agsh_ipc::unattended::{CHAT_LABEL, LauncherCommand};
use agsh_manifest::agent::Tier;
use prost::Message as _;
use serde::{Deserialize, Serialize};

use crate::broker::Broker;
use crate::control::{ControlApi, ControlError, event_of, to_the_end};
use crate::fairness::{Holder, Quota, Share};
use crate::people::{Principal, Scope};
use crate::stored_launches::{Deputy, terms};

const FORMAT: u32 = 1;
/// Each is a live run.
const AT_ONCE_FOR_A_USER: usize = 8;
const AT_ONCE: usize = 128;

pub struct Chats {
    open: Quota,
    changing: tokio::sync::Mutex<()>,
}

impl Default for Chats {
    fn default() -> Self {
        Self { open: Quota::new(AT_ONCE_FOR_A_USER, AT_ONCE), changing: tokio::sync::Mutex::default() }
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    warrant: RunId,
    /// [`Terms`] as protobuf, in hex.
    terms: String,
}

/// The run of one turn of a chat, which ends when this is dropped.
pub struct ChatSession {
    pub deputy: Deputy,
    _share: Share,
}

impl Broker {
    fn chat_file(&self, uid: u32) -> PathBuf {
        self.home.state.join(format!("chats/{uid}.json"))
    }

    fn chat_of(&self, uid: u32) -> Result<(RunId, Terms), ControlError> {
        let stored: Option<Stored> = atomic_file::load(&self.chat_file(uid), FORMAT)?;
        let Stored { warrant, terms } = stored.ok_or_else(|| {
            ControlError::NotFound(
                "chat is not set up for this user; on the host, run `agsh chat set --manifest FILE`".into(),
            )
        })?;
        Ok((
            warrant,
            Terms::decode(&*hex::decode(terms).context("cannot read the chat's terms")?)
                .context("cannot read the chat's terms")?,
        ))
    }

    async fn log_chat(&self, uid: u32, terms: &Terms, action: &str, by: &str) -> Result<(), ControlError> {
        let change = ChatChanged { terms: Some(terms.clone()), action: action.into(), by: by.into() };
        Ok(self.log.append(vec![event_of(uid, Kind::ChatChanged(change))]).await?)
    }

    async fn store_chat(&self, person: &Principal, warrant: RunId, launch: &Launch) -> Result<Terms, ControlError> {
        let worker = self.identities.bounding(person.uid, launch.agent.as_ref(), &launch.sealed)?;
        if worker.is_none_or(|worker| Tier::parse(&worker.tier) == Some(Tier::Owner)) {
            return Err(ControlError::Denied(
                "the owner may not back a chat, since whoever can talk would then act as it; name a bounded agent, such as `chat`".into(),
            ));
        }
        let (terms, _turn) = (terms(launch), self.chats.changing.lock().await);
        let old = match self.chat_of(person.uid) {
            Err(ControlError::NotFound(_)) => None,
            found => Some(found?.0),
        };
        self.log_chat(person.uid, &terms, "set", &person.name).await?;
        atomic_file::store(
            &self.chat_file(person.uid),
            FORMAT,
            &Stored { warrant, terms: hex::encode(terms.encode_to_vec()) },
        )?;
        if let Some(old) = old {
            self.drop_warrant(person.uid, old).await;
        }
        Ok(terms)
    }
}

impl ControlApi {
    pub async fn set_chat(&self, person: &Principal, warrant: String) -> Result<Terms, ControlError> {
        let (broker, person) = (Arc::clone(&self.0), person.clone());
        to_the_end(async move {
            let (warrant, launch) = broker.claim(&person, &warrant).await?;
            let stored = broker.store_chat(&person, warrant, &launch).await;
            if stored.is_err() {
                broker.drop_warrant(person.uid, warrant).await;
            }
            stored
        })
        .await
    }

    pub fn chat_terms(&self, person: &Principal, user: &str) -> Result<Terms, ControlError> {
        person.needs(Scope::Chat)?;
        Ok(self.0.chat_of(person.user_named(user)?)?.1)
    }

    pub async fn remove_chat(&self, person: &Principal, user: &str) -> Result<Terms, ControlError> {
        person.needs(Scope::TriggersWrite)?;
        let (broker, uid, by) = (Arc::clone(&self.0), person.user_named(user)?, person.name.clone());
        to_the_end(async move {
            let _turn = broker.chats.changing.lock().await;
            let (warrant, terms) = broker.chat_of(uid)?;
            std::fs::remove_file(broker.chat_file(uid)).context("cannot remove the chat")?;
            broker.drop_warrant(uid, warrant).await;
            broker.log_chat(uid, &terms, "removed", &by).await.map(|()| terms)
        })
        .await
    }

    /// Starts the run of one turn, with `opening` on its standard input. Its events are labelled with who talks.
    pub async fn talk(&self, person: &Principal, opening: String) -> Result<ChatSession, ControlError> {
        person.needs(Scope::Chat)?;
        let (warrant, _) = self.0.chat_of(person.uid)?;
        let share = self.0.chats.open.take(Holder::User(person.uid)).ok_or_else(|| {
            ControlError::Exhausted(format!(
                "a user may have {AT_ONCE_FOR_A_USER} chats under way, and the host {AT_ONCE}"
            ))
        })?;
        let errand = LauncherCommand::Run {
            labels: [(CHAT_LABEL.into(), person.name.clone())].into(),
            input: opening,
            converses: true,
        };
        Ok(ChatSession { deputy: self.0.summon(person.uid, warrant, &errand).await?, _share: share })
    }

    /// As the broker has it, and not as the run tells of it.
    pub fn request_of(&self, run: RunId, id: &str) -> Option<CapabilityRequest> {
        self.0.find(|record| record.id == run)?.requests.all.borrow().iter().find(|request| request.id == id).cloned()
    }
}
