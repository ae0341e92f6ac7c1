//! The control API's methods for triggers.

use std::sync::Arc;

use agsh_api::proto::{AddTriggerRequest, AddTriggerResponse, Trigger};

use crate::control::{ControlApi, to_the_end};
use crate::error::ControlError;
use crate::principal::{Principal, Scope};
use crate::triggers::service::Cause;

impl ControlApi {
    pub async fn add_trigger(
        &self,
        person: &Principal,
        order: AddTriggerRequest,
    ) -> Result<AddTriggerResponse, ControlError> {
        let triggers = Arc::clone(&self.0.triggers);
        let person = person.clone();
        to_the_end(async move {
            let (warrant, launch) = triggers.launches.claim(&person, &order.warrant).await?;
            let added = triggers.add_trigger(&person, order, warrant, &launch).await;
            if added.is_err() {
                triggers.launches.drop_warrant(person.uid, warrant).await;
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
        let triggers = Arc::clone(&self.0.triggers);
        let uid = person.user_named(user)?;
        let by = person.name.clone();
        to_the_end(async move { triggers.remove_trigger(uid, name, &by).await }).await
    }

    pub async fn fire_trigger(&self, person: &Principal, user: &str, name: &str) -> Result<Trigger, ControlError> {
        person.needs(Scope::TriggersWrite)?;
        let armed = self.0.triggers.get(person.user_named(user)?, name)?;
        self.0.triggers.queue(&armed, Cause::new(format!("{}'s order", person.name), String::new())).await?;
        Ok(Trigger { last: None, ..armed.describe() })
    }
}
