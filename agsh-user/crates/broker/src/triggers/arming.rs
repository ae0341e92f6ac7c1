//! Adds and removes triggers, and starts their tasks.

use std::sync::{Arc, Mutex};

use agsh_api::proto::event::Kind;
use agsh_api::proto::{AddTriggerRequest, AddTriggerResponse, Trigger, TriggerChanged};
use agsh_base::fairness::Throttle;
use agsh_base::sync::lock;
use agsh_base::text::quoted;
use agsh_ipc::launch::Launch;
use agsh_ipc::run::RunId;
use agsh_policy::http::check_secret_name;
use agsh_sys::clock;
use agsh_triggers::store::{self, StoredTrigger};
use agsh_triggers::when::{self, Source};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use crate::error::ControlError;
use crate::log_entry::user_event;
use crate::principal::Principal;
use crate::random::random_hex;
use crate::stored_launches::terms;
use crate::triggers::firing::MAX_WAITING;
use crate::triggers::service::{ArmedTrigger, Triggers};

/// Triggers are limited because each one that watches files has a process of its own.
const MAX_TRIGGERS_PER_USER: usize = 64;

impl Triggers {
    /// Starts the stored triggers. Call this only once all live runs are known.
    pub(crate) fn arm_triggers(self: &Arc<Self>) {
        for stored in store::load_all(&self.home) {
            // A trigger that has become invalid, as when its time zone is gone, is still listed and can be removed.
            let source = Source::of(&stored.trigger.when.clone().unwrap_or_default());
            self.arm(stored, source);
        }
    }

    fn arm(self: &Arc<Self>, mut stored: StoredTrigger, source: Result<Source, String>) -> Arc<ArmedTrigger> {
        stored.trigger.problem = source.as_ref().err().cloned().unwrap_or_default();
        let (causes, queue) = mpsc::channel(MAX_WAITING);
        let armed = Arc::new(ArmedTrigger {
            uid: stored.trigger.uid,
            name: stored.trigger.name.clone(),
            stored: Mutex::new(stored),
            causes,
            pending: watch::Sender::new(0),
            recent_firings: Mutex::default(),
            signed: Mutex::default(),
            skips: Throttle::new(1),
            removed: CancellationToken::new(),
        });
        lock(&self.armed).insert((armed.uid, armed.name.clone()), Arc::clone(&armed));
        let triggers = Arc::clone(self);
        let own = Arc::clone(&armed);
        tokio::spawn(armed.removed.clone().run_until_cancelled_owned(async move {
            let wait = async {
                if let Ok(source) = source {
                    triggers.wait_for(&own, source).await;
                }
            };
            tokio::join!(wait, triggers.fire_each(&own, queue));
        }));
        armed
    }

    async fn log_trigger(&self, trigger: &Trigger, action: &str, by: &str) -> Result<(), ControlError> {
        // The last run's output must stay out of the log.
        let change = TriggerChanged {
            trigger: Some(Box::new(Trigger { last: None, ..trigger.clone() })),
            action: action.into(),
            by: by.into(),
        };
        Ok(self.log.append(vec![user_event(trigger.uid, Kind::TriggerChanged(change))]).await?)
    }

    pub(crate) async fn add_trigger(
        self: &Arc<Self>,
        principal: &Principal,
        request: AddTriggerRequest,
        launch_id: RunId,
        launch: &Launch,
    ) -> Result<AddTriggerResponse, ControlError> {
        let uid = principal.uid;
        let name = request.name;
        let when = when::with_defaults(request.when.unwrap_or_default());
        check_secret_name(&name).map_err(|problem| ControlError::Invalid(problem.replace("secret", "trigger")))?;
        let source = Source::of(&when).map_err(ControlError::Invalid)?;
        let _guard = self.write_lock.lock().await;
        if store::exists(&self.home, uid, &name) {
            return Err(ControlError::Conflict(format!(
                "there is a trigger {} already; remove it first",
                quoted(&name)
            )));
        }
        if self.of(uid).len() >= MAX_TRIGGERS_PER_USER {
            return Err(ControlError::Exhausted(format!("a user may have {MAX_TRIGGERS_PER_USER} triggers")));
        }
        let now = clock::now_unix_nano();
        let is_webhook = matches!(source, Source::Webhook);
        let trigger = Trigger {
            webhook_path: if is_webhook { format!("/hooks/{uid}/{name}") } else { String::new() },
            next_unix_nano: if let Source::Cron(schedule) = &source { schedule.after(now).unwrap_or(0) } else { 0 },
            name,
            uid,
            user: principal.name.clone(),
            when: Some(when),
            terms: Some(terms(launch)),
            added_unix_nano: now,
            ..Trigger::default()
        };
        let secret = if is_webhook { format!("agsh_hook_{}", random_hex::<32>()?) } else { String::new() };
        self.log_trigger(&trigger, "added", &principal.name).await?;
        let stored = StoredTrigger { trigger, launch_id, secret: secret.clone(), seq: *self.log.committed().borrow() };
        stored.save(&self.home)?;
        Ok(AddTriggerResponse { trigger: Some(self.arm(stored, Ok(source)).describe()), secret })
    }

    pub(crate) async fn remove_trigger(&self, uid: u32, name: String, by: &str) -> Result<Trigger, ControlError> {
        let _guard = self.write_lock.lock().await;
        let armed = self.get(uid, &name)?;
        let (trigger, launch_id) = {
            // The file is deleted under the lock, so that a concurrent firing cannot save it again.
            let stored = lock(&armed.stored);
            stored.delete(&self.home)?;
            armed.removed.cancel();
            (Trigger { last: None, ..stored.trigger.clone() }, stored.launch_id)
        };
        lock(&self.armed).remove(&(uid, name));
        self.launches.discard(uid, launch_id).await;
        self.log_trigger(&trigger, "removed", by).await?;
        Ok(trigger)
    }
}
