//! Lists the fields of each event that can hold a credential, and how each is searched.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use agsh_api::constants::MAX_EVENT_BYTES;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{
    CallEnded, CapabilityRequest, Denial, Event, Exec, HttpRequest, NameLookup, Process, RunStarted, Terms,
    TriggerChanged,
};
use agsh_base::hash;
use agsh_credentials::find::{self, Source};
use agsh_credentials::{REDACTED, names};
use agsh_egress::Scrubber;
use prost::Message as _;
use serde_json::Value;

use crate::values::HiddenValues;

/// Redacts the events of one run, or those of one user that belong to no run.
pub(crate) struct FieldRedactor {
    /// Finds the user's stored secrets that are too distinctive to occur in a text by chance.
    pub secrets: Option<Arc<Scrubber>>,
    pub values: Option<Arc<HiddenValues>>,
}

impl FieldRedactor {
    /// Redacts one event. The match lists every kind, so that adding a kind is a compile error until it is handled
    /// here.
    pub(crate) fn event(&self, event: &mut Event) {
        self.labels(&mut event.scope);
        let Some(kind) = &mut event.kind else { return };
        match kind {
            Kind::RunStarted(started) => self.run(started),
            Kind::CallStarted(call) => {
                self.json(&mut call.arguments, Source::Data);
                self.target(&mut call.target);
                self.text(&mut call.client, Source::Data);
            }
            Kind::CallEnded(call) => self.call_end(call),
            Kind::KernelAllowed(allowed) => {
                self.path(&mut allowed.target);
                self.path(&mut allowed.rule);
                self.process(allowed.process.as_mut());
                self.exec(allowed.exec.as_deref_mut());
                self.would_deny(allowed.would_deny.as_deref_mut());
            }
            Kind::KernelDenied(denied) => {
                self.failure(&mut denied.denial, &mut String::new());
                self.process(denied.process.as_mut());
                self.exec(denied.exec.as_deref_mut());
            }
            Kind::ExecOutside(outside) => {
                self.path(&mut outside.target);
                self.process(outside.process.as_mut());
                self.exec(outside.exec.as_deref_mut());
            }
            Kind::RunRefused(refused) => {
                self.command(&mut refused.command);
                self.path(&mut refused.workspace);
                self.text(&mut refused.reason, Source::Typed);
            }
            Kind::PolicyChanged(change) => self.text(&mut change.error, Source::Typed),
            Kind::NameLookup(lookup) => self.name_lookup(lookup),
            Kind::HttpRequest(request) => self.http_request(request),
            Kind::HttpResponse(response) => {
                self.text(&mut response.url, Source::Name);
                self.text(&mut response.error, Source::Message);
            }
            Kind::ModelCall(call) => {
                self.text(&mut call.url, Source::Name);
                self.failure(&mut call.denial, &mut call.error);
            }
            Kind::RequestChanged(change) => {
                if let Some(request) = &mut change.request {
                    self.request(request);
                }
            }
            Kind::TriggerChanged(change) => self.trigger_change(change),
            Kind::TriggerFired(fired) => {
                self.text(&mut fired.cause, Source::Message);
                self.text(&mut fired.reason, Source::Message);
            }
            Kind::ChatChanged(change) => {
                if let Some(terms) = &mut change.terms {
                    self.terms(terms);
                }
            }
            Kind::SwitchThrown(thrown) => {
                self.target(&mut thrown.target);
                self.process(thrown.process.as_mut());
            }
            Kind::ServerChanged(change) => self.text(&mut change.error, Source::Message),
            Kind::ExportRejected(rejected) => self.text(&mut rejected.error, Source::Message),
            // These kinds hold only numbers, validated names and text that agsh wrote.
            Kind::ServiceStarted(_)
            | Kind::ServiceStopped(_)
            | Kind::FloorTightened(_)
            | Kind::HeadSigned(_)
            | Kind::RunEnded(_)
            | Kind::LimitHit(_)
            | Kind::EventsLost(_)
            | Kind::SecretChanged(_)
            | Kind::HooksUnreliable(_)
            | Kind::IdentityAdded(_)
            | Kind::IdentityRemoved(_)
            | Kind::TokenIssued(_)
            | Kind::TokenRevoked(_)
            | Kind::TokenRefused(_)
            | Kind::LoggedIn(_)
            | Kind::LoggedOut(_)
            | Kind::RunPaused(_)
            | Kind::RunResumed(_)
            | Kind::RunKilled(_)
            | Kind::MessageSent(_)
            | Kind::MessageRead(_)
            | Kind::InboxChanged(_)
            | Kind::UncleanStop(_)
            | Kind::DiskLow(_)
            | Kind::EventsMissed(_)
            | Kind::LogPruned(_) => {}
        }
    }

    fn call_end(&self, call: &mut CallEnded) {
        self.json(&mut call.result, Source::Data);
        self.text(&mut call.client, Source::Data);
        // An error message quotes the target, so it is searched as strictly if the target held a credential.
        let source = if self.target(&mut call.target) { Source::Typed } else { Source::Message };
        self.text(&mut call.error, source);
        if let Some(denial) = &mut call.denial {
            self.denial(denial, source);
        }
    }

    fn trigger_change(&self, change: &mut TriggerChanged) {
        if let Some(trigger) = &mut change.trigger {
            if let Some(terms) = &mut trigger.terms {
                self.terms(terms);
            }
            if let Some(when) = &mut trigger.when {
                self.labels(&mut when.matches);
            }
            self.text(&mut trigger.problem, Source::Message);
        }
    }

    fn name_lookup(&self, lookup: &mut NameLookup) {
        self.text(&mut lookup.name, Source::Name);
        self.text(&mut lookup.rule, Source::Name);
        self.failure(&mut lookup.denial, &mut lookup.error);
        self.process(lookup.process.as_mut());
        self.would_deny(lookup.would_deny.as_deref_mut());
    }

    fn http_request(&self, request: &mut HttpRequest) {
        self.text(&mut request.url, Source::Name);
        self.text(&mut request.rule, Source::Name);
        self.failure(&mut request.denial, &mut request.error);
        self.process(request.process.as_mut());
        self.would_deny(request.would_deny.as_deref_mut());
    }

    fn run(&self, started: &mut RunStarted) {
        /// The space that is reserved for the rest of the event, such as its labels.
        const ROOM: usize = 64 << 10;
        self.command(&mut started.command);
        self.path(&mut started.workspace);
        for line in &mut started.not_enforced {
            self.text(line, Source::Name);
        }
        let mut is_changed = self.path(&mut started.manifest);
        // A redaction mark can be longer than the text that it hides, and a run's start must fit one event.
        if started.encoded_len() + ROOM > MAX_EVENT_BYTES {
            started.command = vec![format!("[{} more arguments]", started.command.len())];
            started.manifest = started.manifest.replace(REDACTED, "*");
            is_changed = true;
        }
        if is_changed {
            started.manifest_sha256 = hash::sha256_hex(&started.manifest);
        }
    }

    fn process(&self, process: Option<&mut Process>) {
        if let Some(process) = process {
            self.path(&mut process.name);
        }
    }

    fn exec(&self, exec: Option<&mut Exec>) {
        let Some(exec) = exec else { return };
        self.command(&mut exec.command);
        self.path(&mut exec.cwd);
        for ancestor in &mut exec.ancestry {
            self.path(&mut ancestor.name);
            self.path(&mut ancestor.path);
        }
    }

    fn would_deny(&self, denial: Option<&mut Denial>) {
        if let Some(denial) = denial {
            self.denial(denial, Source::Message);
        }
    }

    fn terms(&self, terms: &mut Terms) {
        self.command(&mut terms.command);
        self.path(&mut terms.workspace);
    }

    fn request(&self, request: &mut CapabilityRequest) {
        self.text(&mut request.reason, Source::Typed);
        self.text(&mut request.note, Source::Typed);
        self.command(&mut request.command);
        self.json(&mut request.manifest, Source::Name);
        for line in &mut request.rights {
            // A command can hold a credential in any form.
            let source = if line.starts_with("command = ") { Source::Typed } else { Source::Name };
            self.text(line, source);
        }
        for denial in &mut request.denials {
            self.denial(denial, Source::Message);
        }
    }

    fn failure(&self, denial: &mut Option<Denial>, error: &mut String) {
        if let Some(denial) = denial {
            self.denial(denial, Source::Message);
        }
        self.text(error, Source::Message);
    }

    fn denial(&self, denial: &mut Denial, source: Source) {
        // A program's name may be a whole command line that was passed by mistake.
        let names = if source == Source::Typed { Source::Typed } else { Source::Name };
        if names == Source::Name && denial.target.starts_with('/') {
            self.path(&mut denial.target);
        } else {
            self.text(&mut denial.target, names);
        }
        self.text(&mut denial.rule, Source::Name);
        self.text(&mut denial.suggestion, names);
        self.text(&mut denial.message, source);
    }

    /// Redacts a call's target, which is a path, a URL, a program or a report. Returns whether it held a credential.
    fn target(&self, target: &mut String) -> bool {
        let is_one_word = !target.contains(char::is_whitespace);
        if is_one_word && target.starts_with('/') {
            return self.path(target);
        }
        let source = if is_one_word && target.starts_with("http") { Source::Name } else { Source::Typed };
        let found = self.find(target, source);
        apply(target, found)
    }

    pub(crate) fn command(&self, words: &mut Vec<String>) {
        *words = find::redact_command(words, |line| self.known(line));
    }

    pub(crate) fn labels(&self, labels: &mut BTreeMap<String, String>) {
        for (name, value) in labels {
            if names::is_credential_name(name) {
                *value = REDACTED.into();
            } else {
                self.text(value, Source::Data);
            }
        }
    }

    fn json(&self, text: &mut String, source: Source) {
        let Ok(mut value) = serde_json::from_str(text) else { return self.text(text, source) };
        self.value("", &mut value, source);
        *text = value.to_string();
    }

    fn value(&self, key: &str, value: &mut Value, source: Source) {
        // A key does not mark a credential in a manifest, where `secret` holds only the name of a secret.
        let is_credential = source > Source::Name && names::is_credential_name(key);
        match value {
            Value::String(text) if is_credential && find::is_placeholder(text) => {}
            Value::String(_) | Value::Number(_) if is_credential => *value = REDACTED.into(),
            Value::String(text) if ["cwd", "path", "to", "workspace"].contains(&key) => {
                self.path(text);
            }
            Value::String(text) => self.text(text, source),
            Value::Array(items) if key == "argv" && items.iter().all(Value::is_string) => {
                let mut words = items.iter().filter_map(Value::as_str).map(String::from).collect();
                self.command(&mut words);
                *value = words.into();
            }
            Value::Array(items) => {
                for item in items {
                    self.value(key, item, source);
                }
            }
            Value::Object(fields) => {
                for (mut key, mut field) in std::mem::take(fields) {
                    self.value(&key, &mut field, source);
                    self.text(&mut key, source);
                    fields.insert(key, field);
                }
            }
            _ => {}
        }
    }

    /// Redacts a path, and returns whether it held a secret. Only the user's stored secrets are removed. A run chooses
    /// its child's variables, and must not be able to use them to hide which files the child touches.
    pub(crate) fn path(&self, path: &mut String) -> bool {
        let found = self.stored(path);
        apply(path, found)
    }

    fn text(&self, text: &mut String, source: Source) {
        let found = self.find(text, source);
        apply(text, found);
    }

    fn find(&self, text: &str, source: Source) -> Vec<Range<usize>> {
        let mut found = find::find(text, source);
        if source > Source::Name {
            found.extend(self.known(text));
            return found;
        }
        found.extend(self.stored(text));
        // As in a path, a run's own values must not hide a host, so they are removed only after a URL's host.
        let path = text.find("://").and_then(|at| Some(at + 3 + text[at + 3..].find('/')?));
        if let Some((values, path)) = self.values.as_ref().zip(path) {
            found.extend(values.find_distinctive(text).filter(|range| range.start >= path));
        }
        found
    }

    fn known(&self, text: &str) -> Vec<Range<usize>> {
        let mut found = self.stored(text);
        if let Some(values) = &self.values {
            found.extend(values.find(text));
        }
        found
    }

    fn stored(&self, text: &str) -> Vec<Range<usize>> {
        self.secrets.as_ref().map(|secrets| secrets.find(text.as_bytes())).unwrap_or_default()
    }
}

fn apply(text: &mut String, found: Vec<Range<usize>>) -> bool {
    let has_any = found.iter().any(|range| !range.is_empty());
    if has_any {
        *text = find::replace(text, found);
    }
    has_any
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_never_make_a_runs_start_too_large_to_log() {
        let field_redactor = FieldRedactor { secrets: None, values: None };
        for (manifest_bytes, is_whole) in [(1 << 20, true), (5 << 19, false)] {
            let command = vec![format!("https://a.test/?{}", "a=1&".repeat(60 << 10))];
            let mut started = RunStarted { command, manifest: " ".repeat(manifest_bytes), ..RunStarted::default() };
            field_redactor.run(&mut started);
            assert!(started.encoded_len() < MAX_EVENT_BYTES);
            assert_eq!(started.command[0].starts_with("https"), is_whole);
        }
    }
}
