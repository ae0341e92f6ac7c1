//! The control API's methods for triggers.

use std::sync::Arc;

use agsh_api::proto::{AddTriggerRequest, AddTriggerResponse, Trigger};

use crate::control::{ControlApi, run_to_completion};
use crate::error::ControlError;
use crate::principal::{Principal, Scope};
use crate::triggers::service::Cause;

impl ControlApi {
    pub async fn add_trigger(
        &self,
        principal: &Principal,
        request: AddTriggerRequest,
    ) -> Result<AddTriggerResponse, ControlError> {
        let triggers = Arc::clone(&self.0.triggers);
        let principal = principal.clone();
        run_to_completion(async move {
            let (launch_id, launch) = triggers.launches.claim(&principal, &request.warrant).await?;
            let added = triggers.add_trigger(&principal, request, launch_id, &launch).await;
            if added.is_err() {
                triggers.launches.discard(principal.uid, launch_id).await;
            }
            added
        })
        .await
    }

    pub fn triggers(&self, principal: &Principal, user: &str) -> Result<Vec<Trigger>, ControlError> {
        principal.require_scope(Scope::TriggersRead)?;
        Ok(self.0.triggers.of(principal.target_uid(user)?).iter().map(|armed| armed.describe()).collect())
    }

    pub async fn remove_trigger(
        &self,
        principal: &Principal,
        user: &str,
        name: String,
    ) -> Result<Trigger, ControlError> {
        principal.require_scope(Scope::TriggersWrite)?;
        let triggers = Arc::clone(&self.0.triggers);
        let uid = principal.target_uid(user)?;
        let by = principal.name.clone();
        run_to_completion(async move { triggers.remove_trigger(uid, name, &by).await }).await
    }

    pub async fn fire_trigger(&self, principal: &Principal, user: &str, name: &str) -> Result<Trigger, ControlError> {
        principal.require_scope(Scope::TriggersWrite)?;
        let armed = self.0.triggers.get(principal.target_uid(user)?, name)?;
        self.0.triggers.queue(&armed, Cause::new(format!("{}'s order", principal.name), String::new())).await?;
        Ok(Trigger { last: None, ..armed.describe() })
    }
}
