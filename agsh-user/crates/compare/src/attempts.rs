//! Reconstructs the accesses that a run attempted from the run's events.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use agsh_api::proto::event::Kind;
use agsh_api::proto::{CallEnded, Denial, HttpRequest, KernelAllowed, KernelDenied, NameLookup, Process};
use agsh_api::rules::{BUILT_IN, BY_NAME, OWN_SOCKET};
use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_manifest::AccessQuery;
use agsh_policy::network::is_public;
use agsh_policy::{Endpoint, NO_RULE, address, links};
use serde_json::Value;

use crate::history::RunHistory;
use crate::trace::Trace;

/// The directories that are searched for a program given without a path, since the log lacks the run's `PATH`.
const PROGRAM_DIRS: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/usr/sbin"];

/// The outcome of an attempted access.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Allowed,
    /// No event records this access, but a verb call that succeeded must have needed it.
    Inferred,
    Denied,
    /// Denied, and a `quiet` rule marks the denial as harmless.
    Quiet,
}

/// One attempted access, with the sequence number of the event that shows it.
pub struct Attempt {
    pub seq: u64,
    pub query: AccessQuery,
    pub verdict: Verdict,
    /// The process that made it, or zero for a verb.
    pub pid: u32,
}

struct EventReader<'a> {
    history: &'a RunHistory,
    /// Paths inside the run's original workspace are translated to this directory.
    workspace: &'a Path,
    /// For each IP address, the host name that most recently resolved to it.
    names: BTreeMap<String, &'a str>,
    /// For each process id, the source path of a rename whose `rename_to` event has not been read yet.
    pending_renames: BTreeMap<u32, PathBuf>,
    attempts: Vec<Attempt>,
    trace: Trace,
    seq: u64,
    pid: u32,
}

/// Returns the run's attempts in order, and a summary of them for learning. Paths inside the run's workspace are
/// translated to `workspace`.
pub fn read(history: &RunHistory, workspace: &Path) -> (Vec<Attempt>, Trace) {
    let mut reader = EventReader {
        history,
        workspace,
        names: BTreeMap::new(),
        pending_renames: BTreeMap::new(),
        attempts: Vec::new(),
        trace: Trace::default(),
        seq: 0,
        pid: 0,
    };
    if let Some(program) = history.started.command.first() {
        reader.infer_program(program);
    }
    for (seq, kind) in history.kinds() {
        reader.seq = seq;
        reader.pid = process_of(kind).map_or(0, |process| process.pid);
        reader.read_event(kind);
    }
    (reader.attempts, reader.trace)
}

impl<'a> EventReader<'a> {
    fn read_event(&mut self, kind: &'a Kind) {
        match kind {
            Kind::KernelAllowed(allowed) => self.read_allowed(allowed),
            Kind::KernelDenied(KernelDenied { denial: Some(denial), exec: Some(exec), .. })
                if denial.rule.contains(": programs.") && denial.rule.contains(" for ") =>
            {
                self.record(AccessQuery::Command(denial.target.clone(), exec.command.clone()), Verdict::Denied);
            }
            Kind::KernelDenied(denied) => self.read_denial(denied.denial.as_ref(), denied.quiet),
            Kind::CallEnded(call) => self.read_call(call),
            // The broker itself contacts a model or a remote server, so these requests use none of the run's rights.
            Kind::NameLookup(NameLookup { via, .. }) | Kind::HttpRequest(HttpRequest { via, .. })
                if via == "model" || via == "server" => {}
            // A lookup that an HTTP rule allowed is part of its request, so only lookups under `net.connect` count.
            Kind::NameLookup(lookup) if lookup.denial.is_none() && lookup.rule.contains("net.connect") => {
                self.names.extend(lookup.addresses.iter().map(|address| (address.clone(), lookup.name.as_str())));
                self.record(AccessQuery::Lookup(lookup.name.clone()), Verdict::Allowed);
            }
            Kind::NameLookup(lookup) => self.read_denial(lookup.denial.as_ref(), lookup.quiet),
            Kind::HttpRequest(request) if request.denial.is_none() && request.rule.contains("net.http") => {
                let query =
                    AccessQuery::Request(request.method.clone(), restore_query_values(&request.url, &request.rule));
                self.trace.http_rules.insert(query.clone(), request.rule.clone());
                self.record(query, Verdict::Allowed);
            }
            Kind::HttpRequest(request) => self.read_denial(request.denial.as_ref(), request.quiet),
            _ => {}
        }
    }

    fn record(&mut self, query: AccessQuery, verdict: Verdict) {
        match verdict {
            Verdict::Allowed => {
                self.trace.allowed.insert(query.clone());
            }
            Verdict::Quiet => {
                self.trace.quiet.insert(query.clone());
            }
            Verdict::Inferred | Verdict::Denied => {}
        }
        self.attempts.push(Attempt { seq: self.seq, query, verdict, pid: self.pid });
    }

    fn path(&self, target: &str) -> PathBuf {
        let path = text::to_path(target);
        match path.strip_prefix(&self.history.started.workspace) {
            Ok(rest) => self.workspace.join(rest).components().collect(),
            Err(_) => path,
        }
    }

    /// Converts the fields of an event to a query. `write` is the right that a write stands for.
    ///
    /// An event does not say whether a file or a directory was written, and some names may only be directories. So
    /// callers pass `WRITE_DIR` for an allowed write and `WRITE` for a denied one.
    fn to_query(&self, operation: &str, action: &str, target: &str, write: Rights) -> Option<AccessQuery> {
        let need = match (operation, action) {
            ("connect", _) if !target.contains(':') => return Some(AccessQuery::Lookup(target.into())),
            ("connect", _) => return Some(AccessQuery::Connect(target.into())),
            ("listen", _) => return Some(AccessQuery::Listen(target.into())),
            ("http", _) => {
                return target.split_once(' ').map(|(method, url)| AccessQuery::Request(method.into(), url.into()));
            }
            ("unix", _) if target.starts_with('@') => return Some(AccessQuery::Abstract(target[1..].into())),
            ("unix", _) => Rights::UNIX,
            ("read", _) => Rights::READ,
            ("exec", "map_executable") => Rights::MAP,
            ("exec", _) => Rights::EXEC,
            ("write", "remove" | "rename") => Rights::REMOVE,
            ("write", _) => write,
            _ => return None,
        };
        // A path without a leading slash was too long for its event and is truncated.
        target.starts_with('/').then(|| AccessQuery::Path(self.path(target), need))
    }

    fn read_allowed(
        &mut self,
        KernelAllowed { process, operation, action, target, rule, would_deny, exec, .. }: &KernelAllowed,
    ) {
        if rule == OWN_SOCKET {
            return;
        }
        if let Some(exec) = exec {
            let query = AccessQuery::Command(target.clone(), exec.command.clone());
            self.attempts.push(Attempt { seq: self.seq, query, verdict: Verdict::Allowed, pid: self.pid });
        }
        let Some(query) = self.to_query(operation, action, target, Rights::WRITE_DIR) else { return };
        match &query {
            AccessQuery::Path(path, _) if operation == "write" => {
                self.record_change(process.as_ref().map_or(0, |process| process.pid), action, path.clone());
            }
            AccessQuery::Connect(_) => {
                if let Ok((_, Endpoint::Address(address), port)) = address::parse_destination(target)
                    && let Some(name) = self.names.get(&address.to_string())
                {
                    let scheme = if target.starts_with("udp://") { "udp://" } else { "" };
                    self.record(AccessQuery::Connect(format!("{scheme}{name}:{port}")), Verdict::Allowed);
                    // With that rule, the lookup would have admitted the address.
                    if would_deny.is_some() && is_public(address) {
                        return;
                    }
                }
            }
            _ => {}
        }
        if rule != BY_NAME {
            self.record(query, Verdict::Allowed);
        }
    }

    fn record_change(&mut self, pid: u32, action: &str, path: PathBuf) {
        match action {
            "create" | "link" => {
                self.trace.created.insert(path);
            }
            "remove" => {
                self.trace.removed.insert(path);
            }
            "rename" => {
                self.trace.removed.insert(path.clone());
                self.pending_renames.insert(pid, path);
            }
            "rename_to" => {
                self.trace.created.insert(path.clone());
                if let Some(from) = self.pending_renames.remove(&pid) {
                    self.trace.moves.push((from, path));
                }
            }
            _ => {}
        }
    }

    fn read_denial(&mut self, denial: Option<&Denial>, quiet: bool) {
        let Some(Denial { operation, action, target, .. }) = denial.filter(|denial| denial.rule != BUILT_IN) else {
            return;
        };
        if let Some(query) = self.to_query(operation, action, target, Rights::WRITE) {
            self.record(query, if quiet { Verdict::Quiet } else { Verdict::Denied });
        }
    }

    fn read_call(&mut self, call: &CallEnded) {
        let is_refused = call.denial.as_ref().is_some_and(|it| {
            it.operation == "call" && it.target == call.verb && (it.rule == NO_RULE || it.rule.contains(": after."))
        });
        self.record(AccessQuery::Verb(call.verb.clone()), if is_refused { Verdict::Denied } else { Verdict::Allowed });
        if !self.history.has_kernel_events() {
            self.read_denial(call.denial.as_ref().filter(|denial| denial.operation != "http"), false);
        }
        if call.outcome != "ok" || self.history.has_reads() {
            return;
        }
        let lacks_kernel_events = !self.history.has_kernel_events();
        match call.verb.as_str() {
            "read_file" | "list_dir" | "find_files" | "search_text" | "set_cwd" => {
                self.infer(&call.target, Rights::READ, true);
            }
            "file_info" => self.infer(&call.target, Rights::READ, false),
            "write_file" | "edit_file" | "make_dir" if lacks_kernel_events => {
                self.infer(&call.target, Rights::WRITE_DIR, true);
            }
            "remove_path" if lacks_kernel_events => self.infer(&call.target, Rights::REMOVE, false),
            "move_path" if lacks_kernel_events => {
                self.infer(&call.target, Rights::REMOVE, false);
                let result: Value = serde_json::from_str(&call.result).unwrap_or_default();
                self.infer(result["path"].as_str().unwrap_or_default(), Rights::WRITE_DIR, false);
            }
            "exec_command" | "start_job" => self.infer_program(&call.target),
            "open_socket" if lacks_kernel_events => {
                let operation = if call.target.starts_with(['/', '@']) { "unix" } else { "connect" };
                let query = self.to_query(operation, "", &call.target, Rights::NONE);
                if let Some(query) = query {
                    self.record(query, Verdict::Inferred);
                }
            }
            _ => {}
        }
    }

    /// Records an inferred access. Rules apply to resolved paths, so this follows symbolic links as they currently are.
    fn infer(&mut self, target: &str, need: Rights, follow_last_link: bool) {
        let path = self.path(target);
        if !path.is_absolute() {
            return;
        }
        let real = match (path.parent(), path.file_name()) {
            (Some(dir), Some(name)) if !follow_last_link => links::real_path(dir).map(|dir| dir.join(name)),
            _ => links::real_path(&path),
        };
        if let Ok(real) = real {
            self.record(AccessQuery::Path(real, need), Verdict::Inferred);
        }
    }

    fn infer_program(&mut self, name: &str) {
        if self.history.has_kernel_events() {
            return;
        }
        let places =
            if name.contains('/') { vec![self.history.started.workspace.as_str()] } else { PROGRAM_DIRS.into() };
        let mut found = places.into_iter().map(|dir| text::from_os(Path::new(dir).join(name)));
        if let Some(program) = found.find(|program| self.path(program).is_file()) {
            self.infer(&program, Rights::EXEC, true);
        }
    }
}

fn process_of(kind: &Kind) -> Option<&Process> {
    match kind {
        Kind::KernelAllowed(KernelAllowed { process, .. })
        | Kind::KernelDenied(KernelDenied { process, .. })
        | Kind::HttpRequest(HttpRequest { process, .. })
        | Kind::NameLookup(NameLookup { process, .. }) => process.as_ref(),
        _ => None,
    }
}

/// Restores the query values of a logged URL, which the log redacts. Only the values that `rule` requires are known,
/// since the request could not have matched the rule without them.
fn restore_query_values(url: &str, rule: &str) -> String {
    let demanded = rule.split_once("net.http \"").and_then(|(_, rule)| rule.trim_end_matches('"').split_once('?'));
    let Some(((start, query), (_, demanded))) = url.split_once('?').zip(demanded) else { return url.into() };
    let restore = |pair: &'_ str| {
        demanded
            .split('&')
            .find(|own| own.starts_with(pair.trim_end_matches('*')) && pair != "*")
            .unwrap_or(pair)
            .to_owned()
    };
    format!("{start}?{}", query.split('&').map(restore).collect::<Vec<_>>().join("&"))
}
