//! Checks runs against their agent identities. Whoever starts a run caps its manifest to the identity's bounds, and the
//! broker verifies that they did.

use agsh_api::proto::{Identity, Token};
use agsh_ipc::run::{Agent, RunRecord};
use agsh_manifest::agent::{self, Tier};
use agsh_policy::SealedManifest;

use crate::error::ControlError;
use crate::identities::service::{AGENT, Identities};
use crate::identities::tokens::{hash, require_valid};

impl Identities {
    /// Returns the agent identity that `run` names, if its user may use that identity and the run is within its bounds.
    fn agent_of(&self, run: &RunRecord) -> Result<Option<Identity>, ControlError> {
        self.matching_agent(run.uid, run.agent.as_ref(), &run.sealed)
    }

    /// Returns the identity that `agent` names, if `uid` may use it and `sealed` is within its tier and autonomy.
    pub(crate) fn matching_agent(
        &self,
        uid: u32,
        agent: Option<&Agent>,
        sealed: &SealedManifest,
    ) -> Result<Option<Identity>, ControlError> {
        let is_its_agent = |identity: &Identity| {
            agent.is_some_and(|agent| (agent.uid, &agent.name) == (identity.uid, &identity.name))
                && Tier::parse(&identity.tier).is_some_and(|tier| agent::is_within(sealed, tier, identity.autonomy))
        };
        Ok(self.visible_to(uid)?.into_iter().find(is_its_agent))
    }

    /// Whether `run` names an agent identity that its user may not use, or whose bounds it exceeds. If the store cannot
    /// be read, the answer is yes.
    pub(crate) fn has_invalid_agent(&self, run: &RunRecord) -> bool {
        run.agent.is_some() && !matches!(self.agent_of(run), Ok(Some(_)))
    }

    fn check_agent(&self, run: &RunRecord, token: Option<&Token>) -> Result<(), ControlError> {
        let token = require_valid(token)?;
        if token.kind != AGENT {
            return Err(ControlError::Denied("this door is for agents, and that is a person's token".into()));
        }
        match self.agent_of(run)? {
            Some(agent) if (agent.uid, &agent.name) == (token.uid, &token.identity) => Ok(()),
            _ => Err(ControlError::Denied("this run was not started as that token's agent".into())),
        }
    }

    /// Checks that `secret` is a token of the agent that `run` was started as, which gives access to the run's MCP
    /// server.
    pub(crate) async fn authenticate_agent(&self, run: &RunRecord, secret: &str) -> Result<(), ControlError> {
        let token = self.store.token_with(&hash(secret))?;
        let verdict = self.check_agent(run, token.as_ref());
        if let Err(why) = &verdict {
            self.log_refusal(token, why, "the MCP door".into()).await;
        }
        verdict
    }
}
