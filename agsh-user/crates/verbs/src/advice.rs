//! Adds advice to a refusal: the call with which the agent can ask for the missing right.

use agsh_base::output;

use crate::context::Context;
use crate::failure::Failure;
use crate::refusal::{REQUEST_VERB, Refusal};

impl Refusal {
    /// Adds the `request_capability` call to the message, if the run holds that verb and an approval could grant the
    /// right. Many clients show the model only the message.
    #[must_use]
    pub(crate) fn with_advice(mut self, context: &Context) -> Self {
        let (Some(finding), Some(request)) = (self.finding.take(), &self.request) else { return self };
        let arguments = &request["args"];
        if context.authorize(REQUEST_VERB).is_ok()
            && context.services.authority.could_grant(&context.record, &arguments["manifest"])
            && let Ok(arguments) = output::json(arguments)
        {
            self.message = format!("{finding} To ask for it, call {REQUEST_VERB} with {arguments}.");
            if let Some(line) = &self.suggestion {
                self.message = format!("{} In the manifest, {line} would allow it without asking.", self.message);
            }
        }
        self
    }
}

impl Failure {
    /// Adds advice to the message, if the failure is a refusal.
    #[must_use]
    pub fn with_advice(self, context: &Context) -> Self {
        match self {
            Self::Denied(refusal) => refusal.with_advice(context).into(),
            other => other,
        }
    }
}
