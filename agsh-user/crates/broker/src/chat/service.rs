//! Stores each user's chat setup, and limits how many chats are open.

use std::path::PathBuf;
use std::sync::Arc;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{ChatChanged, Terms};
use agsh_audit::Log;
use agsh_base::atomic_file;
use agsh_base::error::Context as _;
use agsh_base::home::Home;
use agsh_ipc::launch::Launch;
use agsh_ipc::run::RunId;
use agsh_manifest::agent::Tier;
use prost::Message as _;
use serde::{Deserialize, Serialize};

use crate::error::ControlError;
use crate::fairness::{Holder, Quota, Share};
use crate::identities::service::Identities;
use crate::log_entry::event_of;
use crate::principal::Principal;
use crate::stored_launches::{LaunchClient, terms};

const FORMAT: u32 = 1;
/// Each is a live run.
const AT_ONCE_FOR_A_USER: usize = 8;
const AT_ONCE: usize = 128;

pub(crate) struct Chats {
    directory: PathBuf,
    log: Log,
    identities: Arc<Identities>,
    pub launches: LaunchClient,
    open: Quota,
    /// Held while a user's setup is replaced or removed.
    changing: tokio::sync::Mutex<()>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    warrant: RunId,
    /// [`Terms`] as protobuf, in hex.
    terms: String,
}

impl Chats {
    pub(crate) fn new(home: &Home, log: &Log, identities: &Arc<Identities>) -> Self {
        Self {
            directory: home.state.join("chats"),
            log: log.clone(),
            identities: Arc::clone(identities),
            launches: LaunchClient::new(home),
            open: Quota::new(AT_ONCE_FOR_A_USER, AT_ONCE),
            changing: tokio::sync::Mutex::default(),
        }
    }

    fn chat_file(&self, uid: u32) -> PathBuf {
        self.directory.join(format!("{uid}.json"))
    }

    pub(crate) fn chat_of(&self, uid: u32) -> Result<(RunId, Terms), ControlError> {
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

    pub(crate) async fn store_chat(
        &self,
        person: &Principal,
        warrant: RunId,
        launch: &Launch,
    ) -> Result<Terms, ControlError> {
        let worker = self.identities.bounding(person.uid, launch.agent.as_ref(), &launch.sealed)?;
        if worker.is_none_or(|worker| Tier::parse(&worker.tier) == Some(Tier::Owner)) {
            return Err(ControlError::Denied(
                "the owner may not back a chat, since whoever can talk would then act as it; name a bounded agent, such as `chat`".into(),
            ));
        }
        let terms = terms(launch);
        let _turn = self.changing.lock().await;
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
            self.launches.drop_warrant(person.uid, old).await;
        }
        Ok(terms)
    }

    pub(crate) async fn remove(&self, uid: u32, by: &str) -> Result<Terms, ControlError> {
        let _turn = self.changing.lock().await;
        let (warrant, terms) = self.chat_of(uid)?;
        std::fs::remove_file(self.chat_file(uid)).context("cannot remove the chat")?;
        self.launches.drop_warrant(uid, warrant).await;
        self.log_chat(uid, &terms, "removed", by).await?;
        Ok(terms)
    }

    /// Counts one more open chat of `uid`, until the result is dropped.
    pub(crate) fn reserve(&self, uid: u32) -> Result<Share, ControlError> {
        self.open.take(Holder::User(uid)).ok_or_else(|| {
            ControlError::Exhausted(format!(
                "a user may have {AT_ONCE_FOR_A_USER} chats under way, and the host {AT_ONCE}"
            ))
        })
    }
}
