//! The state that all of the worker's threads for jobs share.

use std::sync::Arc;

use agsh_ipc::rules::Rules;
use agsh_jobs::unfinished::StepAnnouncer;
use agsh_policy::Limits;

use crate::children::Children;
use crate::commands::Commands;
use crate::sockets::Sockets;

pub(crate) struct Worker {
    pub children: Children,
    pub commands: Arc<Commands>,
    pub sockets: Sockets,
    pub steps: StepAnnouncer,
    pub rules: Arc<Rules>,
}

impl Worker {
    pub(crate) fn limits(&self) -> &Limits {
        &self.rules.limits
    }
}
