//! The secrets that a run's caller lends to that run and its descendants. They are only ever in memory, and the caller
//! supplies each value when a request needs it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agsh_api::proto::ValueWanted;
use agsh_api::secret::{Secret, Source};
use agsh_api::token::Token;
use agsh_base::sync::lock;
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

#[derive(Default)]
struct State {
    secrets: BTreeMap<String, Secret>,
    /// The secret whose value has been asked for, and where to report the outcome.
    pending: Option<(String, oneshot::Sender<Result<(), String>>)>,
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
    pub(crate) async fn ask(&self, name: &str, is_rejected: bool) -> Result<(), Fault> {
        let (report, outcome) = oneshot::channel();
        lock(&self.state).pending = Some((name.into(), report));
        let lender = self.lender.borrow().clone();
        let asked = async {
            let lender = lender?;
            lender.send(ValueWanted { name: name.into(), rejected: is_rejected }).await.ok()?;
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
        if let Some((_, report)) = state.pending.take_if(|(wanted, _)| wanted == name) {
            let _ = report.send(outcome);
        }
    }
}
