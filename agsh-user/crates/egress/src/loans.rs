//! The secrets that a run's caller lends to that run and its descendants. They are only ever in memory, and the caller
//! supplies each value when a request needs it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agsh_api::proto::ValueWanted;
use agsh_api::secret::{OAuthClient, Secret, Source};
use agsh_api::token::Token;
use agsh_base::sync::lock;
use agsh_policy::Target;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;

use crate::request::Fault;
use crate::single_flight::SingleFlight;
use crate::vault::Vault;

/// The most secrets that are lent to one run.
pub const MAX_LOANS: usize = 64;
/// How long a request waits for a value. It covers the caller's own limit on a command, and a refresh.
const SUPPLY_TIMEOUT: Duration = Duration::from_secs(90);
/// How long after a restart of the broker a live run's caller has to lend its secrets again.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// How an agent named itself in its request for a refresh.
#[derive(Clone)]
pub(crate) struct AgentClient {
    pub client_id: String,
    pub client_secret: String,
    pub takes_json: bool,
}

/// What an agent is told of its login after a refresh.
#[derive(Clone, Default)]
pub(crate) struct Terms {
    pub renew_at: Option<i64>,
    pub scope: Option<String>,
}

/// A value that has been asked for.
struct Pending {
    name: String,
    refresh: Option<AgentClient>,
    report: oneshot::Sender<Result<(), String>>,
}

#[derive(Default)]
struct State {
    secrets: BTreeMap<String, Secret>,
    pending: Option<Pending>,
    terms: BTreeMap<String, Terms>,
    /// The user's own vault, and its union with `secrets`.
    merged: Option<(Arc<Vault>, Arc<Vault>)>,
}

pub struct Loans {
    pub(crate) renewals: SingleFlight,
    state: Mutex<State>,
    lender: watch::Sender<Option<mpsc::Sender<ValueWanted>>>,
    /// Until this time, a secret that is missing may be about to be lent again.
    reconnect_deadline: Instant,
}

impl Loans {
    /// `is_restored` says that the run was started under an earlier broker.
    pub fn new(is_restored: bool) -> Arc<Self> {
        Arc::new(Self {
            renewals: SingleFlight::default(),
            state: Mutex::default(),
            lender: watch::Sender::default(),
            reconnect_deadline: Instant::now() + if is_restored { RECONNECT_TIMEOUT } else { Duration::ZERO },
        })
    }

    /// Replaces the lent secrets. Returns the stream on which the caller is asked for their values.
    pub fn offer(&self, secrets: BTreeMap<String, Secret>) -> mpsc::Receiver<ValueWanted> {
        let (lender, wanted) = mpsc::channel(1);
        *lock(&self.state) = State { secrets, ..State::default() };
        self.lender.send_replace(Some(lender));
        wanted
    }

    pub(crate) fn may_be_lent_again(&self) -> bool {
        Instant::now() < self.reconnect_deadline && self.lender.borrow().is_none()
    }

    pub(crate) async fn wait_until_lent_again(&self) {
        let _ =
            tokio::time::timeout_at(self.reconnect_deadline, self.lender.subscribe().wait_for(Option::is_some)).await;
    }

    pub(crate) fn get(&self, name: &str) -> Option<Secret> {
        lock(&self.state).secrets.get(name).cloned()
    }

    /// Returns the names of the lent logins that are refreshed at `target`.
    pub(crate) fn refreshed_at(&self, target: &Target) -> Vec<String> {
        let is_target = |client: &OAuthClient| {
            Target::parse(&client.token_url)
                .is_ok_and(|url| url.origin == target.origin && url.readings == target.readings)
        };
        let state = lock(&self.state);
        let logins = state.secrets.iter().filter(|(_, secret)| secret.oauth.as_ref().is_some_and(is_target));
        logins.map(|(name, _)| name.clone()).collect()
    }

    /// Returns the client whose request to refresh `name` is waiting.
    pub(crate) fn refreshing_client(&self, name: &str) -> Option<AgentClient> {
        lock(&self.state).pending.as_ref().filter(|pending| pending.name == name)?.refresh.clone()
    }

    pub(crate) fn terms(&self, name: &str) -> Terms {
        lock(&self.state).terms.get(name).cloned().unwrap_or_default()
    }

    pub(crate) fn set_terms(&self, name: &str, terms: Terms) {
        lock(&self.state).terms.insert(name.into(), terms);
    }

    /// Returns `own` with the lent secrets added. They replace any of the same name.
    pub(crate) fn add_to(&self, own: Arc<Vault>) -> Arc<Vault> {
        let mut state = lock(&self.state);
        match &state.merged {
            _ if state.secrets.is_empty() => own,
            Some((known, merged)) if Arc::ptr_eq(known, &own) => Arc::clone(merged),
            _ => {
                let merged = Arc::new(own.with(state.secrets.clone()));
                state.merged = Some((own, Arc::clone(&merged)));
                merged
            }
        }
    }

    /// Asks the caller for the value of `name`, and waits until it has been supplied.
    pub(crate) async fn ask(&self, name: &str, refresh: Option<AgentClient>) -> Result<(), Fault> {
        let (report, outcome) = oneshot::channel();
        let wanted = ValueWanted { name: name.into(), refresh: refresh.is_some() };
        lock(&self.state).pending = Some(Pending { name: name.into(), refresh, report });
        let lender = self.lender.borrow().clone();
        let asked = async {
            let lender = lender?;
            lender.send(wanted).await.ok()?;
            tokio::select! {
                outcome = outcome => outcome.ok(),
                () = lender.closed() => None,
            }
        };
        let outcome = tokio::time::timeout(SUPPLY_TIMEOUT, asked).await.ok().flatten();
        let outcome = outcome.unwrap_or_else(|| Err("the agsh that started the run did not answer".into()));
        outcome.map_err(|problem| Fault::Failed(format!("cannot get the secret `{name}`: {problem}")))
    }

    /// Records what the caller supplied for `name`, and wakes the request that waits for it.
    pub(crate) fn settle(&self, name: &str, supplied: Result<Token, String>) {
        let mut state = lock(&self.state);
        let outcome = supplied.map(|token| {
            if let Some(secret) = state.secrets.get_mut(name) {
                secret.source = Source::Lent(Box::new(token));
            }
            state.merged = None;
        });
        if let Some(pending) = state.pending.take_if(|pending| pending.name == name) {
            let _ = pending.report.send(outcome);
        }
    }
}
