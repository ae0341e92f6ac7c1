//! The control API's methods by which the person at a run's terminal sees and answers its requests.

use std::sync::Arc;
use std::time::Duration;

use agsh_api::constants::{ANSWER_FOR_RUN, ANSWER_NO, ANSWER_ONCE, PENDING};
use agsh_api::proto::{AnswerRequest, CapabilityRequest};
use agsh_base::error::Context as _;
use agsh_host::Host;
use tokio::sync::mpsc;

use crate::control::{ControlApi, run_to_completion};
use crate::error::ControlError;
use crate::loans::refuse_token;
use crate::principal::Principal;
use crate::requests::decide::{Approval, duration, require_status};
use crate::requests::hold::ONCE_NOTE;
use crate::run::Run;

impl ControlApi {
    /// The receiver gets the pending requests of the run and its descendants, oldest first, whenever they change.
    pub async fn attend(
        &self,
        principal: &Principal,
        run_id: &str,
    ) -> Result<mpsc::Receiver<Vec<CapabilityRequest>>, ControlError> {
        let top = self.started_by(principal, run_id).await?;
        self.require_may_answer(principal)?;
        let mut changes = top.requests.terminal.subscribe();
        let runs = Arc::clone(&self.0.runs);
        let (sender, receiver) = mpsc::channel(1);
        tokio::spawn(async move {
            let mut ended = top.ended.subscribe();
            loop {
                let mut pending = Vec::new();
                for run in runs.live().iter().filter(|run| Arc::ptr_eq(&run.requests.terminal, &top.requests.terminal))
                {
                    pending.extend(run.requests.all.borrow().iter().filter(|it| it.status == PENDING).cloned());
                }
                pending.sort_by_key(|request| request.requested_unix_nano);
                let _ = sender.send(pending).await;
                tokio::select! {
                    _ = changes.changed() => {}
                    () = sender.closed() => break,
                    _ = ended.wait_for(|&ended| ended) => break,
                }
            }
        });
        Ok(receiver)
    }

    pub async fn answer(&self, principal: &Principal, input: AnswerRequest) -> Result<CapabilityRequest, ControlError> {
        refuse_token(principal)?;
        let is_attended = |run: &Run| run.record().uid == principal.uid && run.requests.terminal.receiver_count() > 0;
        let requests = Arc::clone(&self.0.requests);
        let run = requests.requesting_run(&input.id, is_attended)?;
        self.require_may_answer(principal)?;
        let by = principal.name.clone();
        run_to_completion(async move {
            let (duration, note) = match input.answer.as_str() {
                ANSWER_NO => return requests.refuse(&run, &input.id, by, String::new()).await,
                ANSWER_ONCE => (duration(0)?, ONCE_NOTE.into()),
                ANSWER_FOR_RUN => (Duration::from_nanos(u64::MAX), String::new()),
                _ => return Err(ControlError::Invalid("the answer must be once, run or no".into())),
            };
            let approval = Approval { by, note, duration, standing_until_unix_nano: 0, from_parent: false };
            let _guard = run.requests.write_lock.lock().await;
            requests.grant(&run, require_status(&run, &input.id, &[PENDING])?, approval).await
        })
        .await
    }

    fn require_may_answer(&self, principal: &Principal) -> Result<(), ControlError> {
        if !principal.approves && Host::load(&self.0.home).context("the host's settings are unusable")?.approvers_only {
            return Err(ControlError::Denied(
                "this host reserves approvals for root and the group agsh-approvers".into(),
            ));
        }
        Ok(())
    }
}
