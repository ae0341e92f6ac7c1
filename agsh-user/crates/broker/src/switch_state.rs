//! The state of the switches of `[[after]]`. A run shares each with the descendants that have inherited it.

use std::sync::{Arc, Mutex};

use agsh_base::sync::lock;
use agsh_ipc::run::{RunId, RunRecord};
use agsh_policy::Causes;

pub(crate) struct SwitchState {
    /// The topmost run that has the switch.
    pub owner: RunId,
    /// Set once the switch is thrown.
    pub cause: Mutex<Option<String>>,
    /// Whether the kernel and the log have been told of a switch that the broker has thrown.
    pub is_settled: tokio::sync::Mutex<bool>,
}

pub(crate) struct RunSwitches(pub Vec<Arc<SwitchState>>);

impl RunSwitches {
    pub(crate) fn new(record: &RunRecord, parent: Option<&Self>) -> Self {
        let state = |index| {
            let inherited = parent.and_then(|parent| parent.0.get(index)).cloned();
            inherited.unwrap_or_else(|| {
                Arc::new(SwitchState { owner: record.id, cause: Mutex::default(), is_settled: false.into() })
            })
        };
        Self((0..record.sealed.switches.len()).map(state).collect())
    }

    /// The switches in `spared` count as not thrown.
    pub(crate) fn causes(&self, spared: u8) -> Causes {
        let cause = |(index, state): (usize, &Arc<SwitchState>)| {
            lock(&state.cause).clone().filter(|_| spared >> index & 1 == 0)
        };
        self.0.iter().enumerate().map(cause).collect()
    }

    /// Returns a bit for each switch that is thrown.
    pub(crate) fn thrown(&self) -> u8 {
        self.0.iter().rev().fold(0, |bits, state| bits << 1 | u8::from(lock(&state.cause).is_some()))
    }
}

/// Adds the sequence number of the event that has thrown a switch to its cause.
pub(crate) fn with_number(cause: &str, seq: u64) -> String {
    format!("{cause}, event {seq}")
}
