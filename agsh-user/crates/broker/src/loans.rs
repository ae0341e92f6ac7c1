//! The control API's methods by which a run's caller lends it secrets.

use std::collections::BTreeMap;
use std::sync::Arc;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{LendRequest, SecretChanged, SupplyRequest, SupplyResponse, ValueWanted};
use agsh_api::secret::Secret;
use agsh_base::text::quoted;
use agsh_egress::MAX_LOANS;
use agsh_ipc::run::RunId;
use tokio::sync::mpsc;

use crate::control::{ControlApi, run_to_completion};
use crate::error::ControlError;
use crate::principal::Principal;
use crate::run::Run;

pub(crate) fn refuse_token(principal: &Principal) -> Result<(), ControlError> {
    if principal.token.is_some() {
        return Err(ControlError::Denied("this is for the command that started a run, and takes no token".into()));
    }
    Ok(())
}

impl ControlApi {
    /// Lends secrets to a run. The receiver gets a message whenever the run needs a value.
    pub async fn lend(
        &self,
        principal: &Principal,
        request: LendRequest,
    ) -> Result<mpsc::Receiver<ValueWanted>, ControlError> {
        let run = self.started_by(principal, &request.run_id).await?;
        if request.secrets.len() > MAX_LOANS {
            return Err(ControlError::Invalid(format!("a run can be lent {MAX_LOANS} secrets")));
        }
        let mut secrets = BTreeMap::new();
        let mut events = Vec::new();
        for requested in request.secrets {
            let invalid =
                |problem| ControlError::Invalid(format!("in the secret {}, {problem}", quoted(&requested.name)));
            let secret = Secret::lent(&requested).map_err(invalid)?;
            let origins = secret.describe(&requested.name).origins;
            let lent = SecretChanged {
                name: requested.name.clone(),
                action: "lent".into(),
                origins,
                by: principal.name.clone(),
            };
            events.push(run.event(Kind::SecretChanged(lent)));
            secrets.insert(requested.name, secret);
        }
        self.0.log.append(events).await?;
        Ok(run.context.services.run_egress.loans().offer(secrets))
    }

    pub async fn supply(&self, principal: &Principal, request: SupplyRequest) -> Result<SupplyResponse, ControlError> {
        let run = self.started_by(principal, &request.run_id).await?;
        run_to_completion(async move {
            let refreshed = run.context.services.run_egress.supply(request).await.map_err(ControlError::NotFound)?;
            Ok(SupplyResponse { refreshed })
        })
        .await
    }

    /// Returns the run `run_id`, if `principal` is its user and has come through the Unix socket.
    pub(crate) async fn started_by(&self, principal: &Principal, run_id: &str) -> Result<Arc<Run>, ControlError> {
        refuse_token(principal)?;
        let _ = self.0.runs_restored.subscribe().wait_for(|&restored| restored).await;
        let run = RunId::parse(run_id).and_then(|id| self.0.runs.get(id));
        run.filter(|run| run.record().uid == principal.uid && run.record().parent.is_none())
            .ok_or_else(|| ControlError::NotFound(format!("you have no live run {} without a parent", quoted(run_id))))
    }
}
