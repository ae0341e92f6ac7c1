//! Triggers: what each user has, and how they add and remove them. Each has a task that waits for its occasions,
//! and one that fires it.

pub(crate) mod clock;
pub(crate) mod firing;
pub(crate) mod schedule;
pub(crate) mod sources;
pub(crate) mod store;
pub(crate) mod webhook;
pub(crate) mod when;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{AddTriggerRequest, AddTriggerResponse, Trigger, TriggerChanged};
use agsh_base::sync::lock;
use agsh_ipc::launch::Launch;
use agsh_ipc::run::RunId;
use agsh_policy::http::check_secret_name;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio_util::sync::CancellationToken;

use crate::broker::Broker;
use crate::control::{ControlApi, ControlError, event_of, quoted, random_hex, to_the_end};
use crate::fairness::Throttle;
use crate::people::{Principal, Scope};
use crate::stored_launches::terms;
use crate::triggers::firing::{Cause, Ended, MAX_WAITING};
use crate::triggers::store::Stored;
use crate::triggers::when::Source;

/// Each that watches files has a process.
const MAX_OF_A_USER: usize = 64;

#[derive(Default)]
pub struct Triggers {
    armed: Mutex<BTreeMap<(u32, String), Arc<Armed>>>,
    changing: tokio::sync::Mutex<()>,
    /// Triggered runs that have just ended, whose changes to files may yet be heard of.
    ended: Mutex<Vec<Ended>>,
    /// For each user, the bytes of input that firings may yet hold while they wait.
    room: Mutex<BTreeMap<u32, Arc<Semaphore>>>,
}

struct Armed {
    uid: u32,
    name: String,
    stored: Mutex<Stored>,
    causes: mpsc::Sender<(Cause, OwnedSemaphorePermit)>,
    /// Firings that wait or run.
    pending: watch::Sender<usize>,
    /// When it was queued in the last hour.
    lately: Mutex<VecDeque<Instant>>,
    /// The hashes of the signed bodies that it has lately taken.
    signed: Mutex<VecDeque<(Instant, [u8; 32])>>,
    skips: Throttle<String>,
    removed: CancellationToken,
}

impl Triggers {
    pub(super) fn is_empty(&self) -> bool {
        lock(&self.armed).is_empty()
    }

    fn get(&self, uid: u32, name: &str) -> Result<Arc<Armed>, ControlError> {
        let found = lock(&self.armed).get(&(uid, name.into())).cloned();
        found.ok_or_else(|| ControlError::NotFound(format!("there is no trigger {}", quoted(name))))
    }

    fn of(&self, uid: u32) -> Vec<Arc<Armed>> {
        lock(&self.armed).values().filter(|armed| armed.uid == uid).cloned().collect()
    }
}

impl Armed {
    fn describe(&self) -> Trigger {
        lock(&self.stored).trigger.clone()
    }
}

impl Broker {
    /// Once the live runs are known.
    pub(super) fn arm_triggers(self: &Arc<Self>) {
        for stored in store::load_all(&self.home) {
            // One whose time zone has gone is still listed, and can be removed.
            let source = Source::of(&stored.trigger.when.clone().unwrap_or_default());
            self.arm(stored, source);
        }
    }

    fn arm(self: &Arc<Self>, mut stored: Stored, source: Result<Source, String>) -> Arc<Armed> {
        stored.trigger.problem = source.as_ref().err().cloned().unwrap_or_default();
        let (causes, queue) = mpsc::channel(MAX_WAITING);
        let armed = Arc::new(Armed {
            uid: stored.trigger.uid,
            name: stored.trigger.name.clone(),
            stored: Mutex::new(stored),
            causes,
            pending: watch::Sender::new(0),
            lately: Mutex::default(),
            signed: Mutex::default(),
            skips: Throttle::new(1),
            removed: CancellationToken::new(),
        });
        lock(&self.triggers.armed).insert((armed.uid, armed.name.clone()), Arc::clone(&armed));
        let (broker, own) = (Arc::clone(self), Arc::clone(&armed));
        tokio::spawn(armed.removed.clone().run_until_cancelled_owned(async move {
            let wait = async {
                if let Ok(source) = source {
                    broker.wait_for(&own, source).await;
                }
            };
            tokio::join!(wait, broker.fire_each(&own, queue));
        }));
        armed
    }

    async fn log_trigger(&self, trigger: &Trigger, action: &str, by: &str) -> Result<(), ControlError> {
        // Its last run's output is not for the log.
        let change = TriggerChanged {
            trigger: Some(Box::new(Trigger { last: None, ..trigger.clone() })),
            action: action.into(),
            by: by.into(),
        };
        Ok(self.log.append(vec![event_of(trigger.uid, Kind::TriggerChanged(change))]).await?)
    }

    async fn add_trigger(
        self: &Arc<Self>,
        person: &Principal,
        order: AddTriggerRequest,
        warrant: RunId,
        launch: &Launch,
    ) -> Result<AddTriggerResponse, ControlError> {
        let (uid, name, when) = (person.uid, order.name, when::with_defaults(order.when.unwrap_or_default()));
        check_secret_name(&name).map_err(|problem| ControlError::Invalid(problem.replace("secret", "trigger")))?;
        let source = Source::of(&when).map_err(ControlError::Invalid)?;
        let _turn = self.triggers.changing.lock().await;
        if store::exists(&self.home, uid, &name) {
            return Err(ControlError::Conflict(format!(
                "there is a trigger {} already; remove it first",
                quoted(&name)
            )));
        }
        if self.triggers.of(uid).len() >= MAX_OF_A_USER {
            return Err(ControlError::Exhausted(format!("a user may have {MAX_OF_A_USER} triggers")));
        }
        let (now, is_webhook) = (agsh_sys::clock::now_unix_nano(), matches!(source, Source::Webhook));
        let trigger = Trigger {
            webhook_path: if is_webhook { format!("/hooks/{uid}/{name}") } else { String::new() },
            next_unix_nano: if let Source::Cron(schedule) = &source { schedule.after(now).unwrap_or(0) } else { 0 },
            name,
            uid,
            user: person.name.clone(),
            when: Some(when),
            terms: Some(terms(launch)),
            added_unix_nano: now,
            ..Trigger::default()
        };
        let secret = if is_webhook { format!("agsh_hook_{}", random_hex::<32>()?) } else { String::new() };
        self.log_trigger(&trigger, "added", &person.name).await?;
        let stored = Stored { trigger, warrant, secret: secret.clone(), seq: *self.log.committed().borrow() };
        stored.save(&self.home)?;
        Ok(AddTriggerResponse { trigger: Some(self.arm(stored, Ok(source)).describe()), secret })
    }
}

impl ControlApi {
    pub async fn add_trigger(
        &self,
        person: &Principal,
        order: AddTriggerRequest,
    ) -> Result<AddTriggerResponse, ControlError> {
        let (broker, person) = (Arc::clone(&self.0), person.clone());
        to_the_end(async move {
            let (warrant, launch) = broker.claim(&person, &order.warrant).await?;
            let added = broker.add_trigger(&person, order, warrant, &launch).await;
            if added.is_err() {
                broker.drop_warrant(person.uid, warrant).await;
            }
            added
        })
        .await
    }

    pub fn triggers(&self, person: &Principal, user: &str) -> Result<Vec<Trigger>, ControlError> {
        person.needs(Scope::TriggersRead)?;
        Ok(self.0.triggers.of(person.user_named(user)?).iter().map(|armed| armed.describe()).collect())
    }

    pub async fn remove_trigger(&self, person: &Principal, user: &str, name: String) -> Result<Trigger, ControlError> {
        person.needs(Scope::TriggersWrite)?;
        let (broker, uid, by) = (Arc::clone(&self.0), person.user_named(user)?, person.name.clone());
        to_the_end(async move {
            let _turn = broker.triggers.changing.lock().await;
            let armed = broker.triggers.get(uid, &name)?;
            let (trigger, warrant) = {
                // Under the lock, so that no firing saves it again.
                let stored = lock(&armed.stored);
                stored.delete(&broker.home)?;
                armed.removed.cancel();
                (Trigger { last: None, ..stored.trigger.clone() }, stored.warrant)
            };
            lock(&broker.triggers.armed).remove(&(uid, name));
            broker.drop_warrant(uid, warrant).await;
            broker.log_trigger(&trigger, "removed", &by).await.map(|()| trigger)
        })
        .await
    }

    pub async fn fire_trigger(&self, person: &Principal, user: &str, name: &str) -> Result<Trigger, ControlError> {
        person.needs(Scope::TriggersWrite)?;
        let armed = self.0.triggers.get(person.user_named(user)?, name)?;
        self.0.queue(&armed, Cause::new(format!("{}'s order", person.name), String::new())).await?;
        Ok(Trigger { last: None, ..armed.describe() })
    }
}
