//! Knows which values to hide for each user and each live run.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use agsh_api::proto::Event;
use agsh_audit::Redact;
use agsh_base::error::Result;
use agsh_base::sync::lock;
use agsh_egress::Egress;
use agsh_ipc::run::RunRecord;

use crate::fields::FieldRedactor;
use crate::key::DigestKey;
use crate::values::HiddenValues;

pub struct Redactor {
    egress: Arc<Egress>,
    key: DigestKey,
    /// The values to hide, by run id. Each entry lives as long as the run's [`RunRedaction`].
    values: Mutex<BTreeMap<String, Weak<HiddenValues>>>,
}

/// A run's redaction state. The run must hold it for as long as it can have events.
pub struct RunRedaction {
    pub key: DigestKey,
    /// The redacted command. No run can read a command back, so all of the user's short secrets are removed from it
    /// too.
    pub command: Vec<String>,
    pub scope: BTreeMap<String, String>,
    _values: Option<Arc<HiddenValues>>,
}

impl Redactor {
    pub fn new(egress: Arc<Egress>, key: DigestKey) -> Self {
        Self { egress, key, values: Mutex::default() }
    }

    /// Collects the values to hide for a run. Call this before the run's first event is logged.
    pub fn register_run(&self, record: &RunRecord) -> Result<RunRedaction> {
        let vault = self.egress.secrets.of(record.uid).ok();
        let values = HiddenValues::of(record, vault.as_deref())?.map(Arc::new);
        if let Some(values) = &values {
            let mut all = lock(&self.values);
            all.retain(|_, values| values.strong_count() > 0);
            all.insert(record.id.to_string(), Arc::downgrade(values));
        }
        let field_redactor = self.field_redactor(record.uid, &record.id.to_string());
        let mut command = record.command.clone();
        let mut scope = record.scope.clone();
        field_redactor.command(&mut command);
        self.field_redactor(record.uid, "").command(&mut command);
        field_redactor.labels(&mut scope);
        Ok(RunRedaction { key: self.key.of_user(record.uid), command, scope, _values: values })
    }

    /// Returns a test of whether the log would leave out a part of a path, in an event of this run.
    pub fn path_test(&self, record: &RunRecord) -> impl Fn(String) -> bool + use<> {
        let field_redactor = self.field_redactor(record.uid, &record.id.to_string());
        move |mut path| field_redactor.path(&mut path)
    }

    /// Returns the redactor for a run's events or, if `run_id` is empty, one that knows all of the user's secrets. If
    /// those cannot be read, the events are logged anyway, since no request can use the secrets either.
    fn field_redactor(&self, uid: u32, run_id: &str) -> FieldRedactor {
        let vault = self.egress.secrets.of(uid).ok();
        let values = if run_id.is_empty() {
            vault.as_deref().and_then(|vault| HiddenValues::short_secrets(vault).ok()?).map(Arc::new)
        } else {
            lock(&self.values).get(run_id).and_then(Weak::upgrade)
        };
        FieldRedactor { secrets: vault.and_then(|vault| vault.scrubber_for_log()), values }
    }
}

impl Redact for Redactor {
    fn redact(&self, events: &mut [Event]) {
        for events in events.chunk_by_mut(|a, b| a.uid == b.uid && a.run_id == b.run_id) {
            let field_redactor = self.field_redactor(events[0].uid, &events[0].run_id);
            for event in events {
                field_redactor.event(event);
            }
        }
    }
}
