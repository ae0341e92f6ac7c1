//! Collects the denials and limits that affected a command, for its result.

use agsh_api::verb_spec::Object;
use schemars::JsonSchema;
use serde::Serialize;

use crate::context::Context;
use crate::json::is_default;
use crate::observation::{JobOrigin, Observation};
use crate::refusal::Refusal;

/// A model acts only on the first few denials. The log has all of them.
const MAX_DENIALS: usize = 20;

/// The denials, limits and scrubbed responses that affected a command.
#[derive(Default, Serialize, JsonSchema)]
pub(crate) struct Restrictions {
    /// The schema describes these only as objects, because the full schema of a refusal is too long to repeat for each
    /// verb.
    #[schemars(with = "Vec<Object>")]
    denials: Vec<Refusal>,
    #[serde(skip_serializing_if = "is_default")]
    more_denials: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    limits_hit: Vec<String>,
    /// Notices of HTTP responses that were altered or withheld because they contained a secret.
    #[serde(skip_serializing_if = "is_default")]
    scrubbed: Vec<String>,
}

impl Restrictions {
    pub(crate) async fn gather(
        context: &Context,
        job_origin: JobOrigin,
        exit_code: Option<i32>,
        limit_hit: Option<String>,
    ) -> Self {
        let mut restrictions = Self { limits_hit: limit_hit.into_iter().collect(), ..Self::default() };
        for observation in context.observed(job_origin).await {
            match observation {
                Observation::Denied { recoverable: true, .. } if exit_code.unwrap_or(0) == 0 => {}
                Observation::Denied { refusal, .. } => restrictions.add(refusal.with_advice(context)),
                Observation::DenialsLost(count) => restrictions.more_denials += count,
                Observation::LimitHit(message) if restrictions.limits_hit.contains(&message) => {}
                Observation::LimitHit(message) => restrictions.limits_hit.push(message),
                Observation::Scrubbed(notice) => {
                    if restrictions.scrubbed.len() < MAX_DENIALS && !restrictions.scrubbed.contains(&notice) {
                        restrictions.scrubbed.push(notice);
                    }
                }
            }
        }
        restrictions
    }

    fn add(&mut self, refusal: Refusal) {
        if self.denials.iter().any(|seen| (&seen.operation, &seen.target) == (&refusal.operation, &refusal.target)) {
            return;
        }
        if self.denials.len() < MAX_DENIALS {
            self.denials.push(refusal);
        } else {
            self.more_denials += 1;
        }
    }
}
