//! Stores each user's chat setup, and limits how many chats are open.

use std::path::PathBuf;
use std::sync::Arc;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{ChatChanged, Terms};
use agsh_audit::Log;
use agsh_base::atomic_file;
use agsh_base::error::Context as _;
use agsh_base::fairness::{Holder, Quota, QuotaPermit};
use agsh_base::home::Home;
use agsh_ipc::launch::Launch;
use agsh_ipc::run::RunId;
use agsh_manifest::agent::Tier;
use prost::Message as _;
use serde::{Deserialize, Serialize};

use crate::error::ControlError;
use crate::identities::service::Identities;
use crate::log_entry::user_event;
use crate::principal::Principal;
use crate::stored_launches::{LaunchClient, terms};

const FORMAT: u32 = 1;
/// Open chats are limited because each is a live run.
const MAX_CHATS_PER_USER: usize = 8;
const MAX_CHATS: usize = 128;

pub(crate) struct Chats {
    directory: PathBuf,
    log: Log,
    identities: Arc<Identities>,
    pub launches: LaunchClient,
    open: Quota,
    /// Held while a user's setup is replaced or removed.
    write_lock: tokio::sync::Mutex<()>,
}

#[derive(Serialize, Deserialize)]
struct StoredChat {
    #[serde(rename = "warrant")]
    launch_id: RunId,
    /// [`Terms`], encoded as protobuf and then as hex.
    terms: String,
}

impl Chats {
    pub(crate) fn new(home: &Home, log: &Log, identities: &Arc<Identities>) -> Self {
        Self {
            directory: home.state.join("chats"),
            log: log.clone(),
            identities: Arc::clone(identities),
            launches: LaunchClient::new(home),
            open: Quota::new(MAX_CHATS_PER_USER, MAX_CHATS),
            write_lock: tokio::sync::Mutex::default(),
        }
    }

    fn chat_file(&self, uid: u32) -> PathBuf {
        self.directory.join(format!("{uid}.json"))
    }

    pub(crate) fn load(&self, uid: u32) -> Result<(RunId, Terms), ControlError> {
        let stored: Option<StoredChat> = atomic_file::load(&self.chat_file(uid), FORMAT)?;
        let StoredChat { launch_id, terms } = stored.ok_or_else(|| {
            ControlError::NotFound(
                "chat is not set up for this user; on the host, run `agsh chat set --manifest FILE`".into(),
            )
        })?;
        let encoded = hex::decode(terms).context("cannot read the chat's terms")?;
        let terms = Terms::decode(&*encoded).context("cannot read the chat's terms")?;
        Ok((launch_id, terms))
    }

    async fn log_chat(&self, uid: u32, terms: &Terms, action: &str, by: &str) -> Result<(), ControlError> {
        let change = ChatChanged { terms: Some(terms.clone()), action: action.into(), by: by.into() };
        Ok(self.log.append(vec![user_event(uid, Kind::ChatChanged(change))]).await?)
    }

    pub(crate) async fn store(
        &self,
        principal: &Principal,
        launch_id: RunId,
        launch: &Launch,
    ) -> Result<Terms, ControlError> {
        let agent = self.identities.matching_agent(principal.uid, launch.agent.as_ref(), &launch.sealed)?;
        if agent.is_none_or(|agent| Tier::parse(&agent.tier) == Some(Tier::Owner)) {
            return Err(ControlError::Denied(
                "the owner may not back a chat, since whoever can talk would then act as it; name a bounded agent, such as `chat`".into(),
            ));
        }
        let terms = terms(launch);
        let _guard = self.write_lock.lock().await;
        let old = match self.load(principal.uid) {
            Err(ControlError::NotFound(_)) => None,
            found => Some(found?.0),
        };
        self.log_chat(principal.uid, &terms, "set", &principal.name).await?;
        atomic_file::store(
            &self.chat_file(principal.uid),
            FORMAT,
            &StoredChat { launch_id, terms: hex::encode(terms.encode_to_vec()) },
        )?;
        if let Some(old) = old {
            self.launches.discard(principal.uid, old).await;
        }
        Ok(terms)
    }

    pub(crate) async fn remove(&self, uid: u32, by: &str) -> Result<Terms, ControlError> {
        let _guard = self.write_lock.lock().await;
        let (launch_id, terms) = self.load(uid)?;
        std::fs::remove_file(self.chat_file(uid)).context("cannot remove the chat")?;
        self.launches.discard(uid, launch_id).await;
        self.log_chat(uid, &terms, "removed", by).await?;
        Ok(terms)
    }

    /// Counts one more open chat of `uid`, until the result is dropped.
    pub(crate) fn reserve(&self, uid: u32) -> Result<QuotaPermit, ControlError> {
        self.open.take(Holder::User(uid)).ok_or_else(|| {
            ControlError::Exhausted(format!(
                "a user may have {MAX_CHATS_PER_USER} chats under way, and the host {MAX_CHATS}"
            ))
        })
    }
}
