//! The state behind requests for rights. Other files of this directory extend [`Requests`] with its operations.

use std::sync::Arc;

use agsh_audit::Log;
use agsh_base::fairness::Throttle;
use agsh_base::home::Home;
use agsh_stores::standing::StandingApprovals;

use crate::enforcer_client::EnforcerClient;
use crate::identities::service::Identities;
use crate::run_table::RunTable;

/// The rate limit for all of one user's runs together, repeats included, since a person has to read the requests.
pub(crate) const MAX_REQUESTS_PER_MINUTE: u32 = 30;

pub(crate) struct Requests {
    pub home: Home,
    pub log: Log,
    pub runs: Arc<RunTable>,
    pub enforcer: Arc<EnforcerClient>,
    pub identities: Arc<Identities>,
    pub standing: StandingApprovals,
    /// Limits the rate of requests, by uid.
    pub throttle: Throttle<u32>,
}

impl Requests {
    pub(crate) fn new(
        home: &Home,
        log: &Log,
        runs: &Arc<RunTable>,
        enforcer: &Arc<EnforcerClient>,
        identities: &Arc<Identities>,
    ) -> Self {
        Self {
            home: home.clone(),
            log: log.clone(),
            runs: Arc::clone(runs),
            enforcer: Arc::clone(enforcer),
            identities: Arc::clone(identities),
            standing: StandingApprovals::at(&home.state),
            throttle: Throttle::new(MAX_REQUESTS_PER_MINUTE),
        }
    }
}
