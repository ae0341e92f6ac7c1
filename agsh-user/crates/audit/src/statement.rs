//! Sums up the events of a run and of its descendants as an in-toto statement.

use std::collections::{BTreeMap, BTreeSet};

use agsh_api::device::DEVICE;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{self, CallEnded, Event, KernelAllowed};
use agsh_api::rules::{BY_NAME, OWN_SOCKET};
use agsh_base::text;
use agsh_ipc::run::{OBSERVING, Tier};
use serde_json::{Value, json};

const PREDICATE_TYPE: &str = "urn:agsh:run:v1";
/// The most bytes of each list's items, as JSON.
const MAX_LIST_BYTES: usize = 1 << 20;
const LISTS: [&str; 6] = ["read", "executed", "changed", "reached", "denied", "wouldDeny"];

#[derive(Default)]
struct List {
    items: BTreeSet<String>,
    bytes: usize,
}

pub struct Statement<'a> {
    start: &'a Event,
    end: &'a Event,
    /// By id, the start of each descendant.
    descendants: BTreeMap<String, Value>,
    lists: BTreeMap<&'static str, List>,
    approvals: BTreeMap<String, Value>,
    /// The commits that the caller has named, each with whether the run wrote its object.
    commits: BTreeMap<String, bool>,
    /// Why the lists may lack something.
    gaps: BTreeSet<String>,
}

impl<'a> Statement<'a> {
    pub fn new(start: &'a Event, end: &'a Event, commits: Vec<String>) -> Self {
        Self {
            start,
            end,
            descendants: BTreeMap::new(),
            lists: LISTS.into_iter().map(|name| (name, List::default())).collect(),
            approvals: BTreeMap::new(),
            commits: commits.into_iter().map(|id| (id, false)).collect(),
            gaps: BTreeSet::new(),
        }
    }

    fn has_kernel_events(&self) -> bool {
        Tier::of_enforcement(&self.start.enforcement) == Some(Tier::Bpf)
    }

    pub fn add_if_descendant(&mut self, event: &Event) {
        if let Some(Kind::RunStarted(child)) = &event.kind
            && (child.parent_run_id == self.start.run_id || self.descendants.contains_key(&child.parent_run_id))
        {
            let described =
                json!({ "id": event.run_id, "parent": child.parent_run_id, "manifestSha256": child.manifest_sha256 });
            self.descendants.insert(event.run_id.clone(), described);
        }
    }

    pub fn runs(&self) -> Vec<String> {
        [&self.start.run_id].into_iter().chain(self.descendants.keys()).cloned().collect()
    }

    fn list(&mut self, name: &'static str, item: &str) {
        let list = self.lists.entry(name).or_default();
        if item.is_empty() || list.items.contains(item) {
            return;
        }
        let bytes = json!(item).to_string().len();
        if list.bytes + bytes > MAX_LIST_BYTES {
            self.gaps.insert(format!("`{name}` is cut at {} MiB", MAX_LIST_BYTES >> 20));
            return;
        }
        list.bytes += bytes;
        list.items.insert(item.into());
    }

    pub fn add(&mut self, event: &Event) {
        let Some(kind) = &event.kind else { return };
        for (name, denial) in [("denied", event.denial()), ("wouldDeny", kind.would_deny())] {
            if let Some(denial) = denial {
                self.list(name, &format!("{} {}", denial.operation, denial.target));
            }
        }
        match kind {
            Kind::KernelAllowed(allowed) => self.add_allowed(allowed),
            Kind::CallEnded(call) if call.outcome == "ok" => self.add_call(call),
            Kind::NameLookup(lookup) if !lookup.addresses.is_empty() => self.list("reached", &lookup.name),
            Kind::HttpRequest(request) if request.denial.is_none() && request.error.is_empty() => {
                self.list("reached", &format!("{} {}", request.method, request.url));
            }
            Kind::RequestChanged(proto::RequestChanged { request: Some(request) }) if request.status == "approved" => {
                let approval = json!({
                    "id": request.id, "rights": request.rights, "reason": request.reason, "by": request.decided_by,
                    "time": proto::rfc3339(event.time_unix_nano, 3), "until": request.until(),
                });
                self.approvals.entry(request.id.clone()).or_insert(approval);
            }
            Kind::EventsLost(_) => {
                self.gaps.insert("some of the run's events were lost".into());
            }
            _ => {}
        }
    }

    fn add_allowed(&mut self, KernelAllowed { operation, action, target, rule, .. }: &KernelAllowed) {
        match operation.as_str() {
            "exec" if action == "exec" => self.list("executed", target),
            "read" | "exec" => self.list("read", target),
            "write" if action == "link_from" => {}
            "write" if action == "summary" => {
                self.list("changed", target);
                self.gaps
                    .insert("without --record, `changed` lacks some files in directories that the run made".into());
            }

            "write" => match git_object(target) {
                // git touches an object that it already has.
                Some(id) => {
                    self.commits
                        .entry(id)
                        .and_modify(|is_written| *is_written |= ["link", "rename_to"].contains(&action.as_str()));
                }
                None => self.list("changed", target),
            },
            "connect" | "unix" if ![OWN_SOCKET, BY_NAME].contains(&rule.as_str()) => self.list("reached", target),
            _ => {}
        }
    }

    fn add_call(&mut self, call: &CallEnded) {
        let name = match call.verb.as_str() {
            "read_file" | "list_dir" | "find_files" | "search_text" => "read",
            _ if self.has_kernel_events() => return,
            "write_file" | "edit_file" | "make_dir" | "remove_path" | "move_path" => "changed",
            "exec_command" | "start_job" => "executed",
            "open_socket" => "reached",
            _ => return,
        };
        self.list(name, &call.target);
    }

    /// `pruned` is the last event that retention has dropped.
    pub fn finish(mut self, pruned: u64) -> Value {
        let Self { start, end, .. } = self;
        let (Some(Kind::RunStarted(started)), Some(Kind::RunEnded(ended))) = (&start.kind, &end.kind) else {
            return Value::Null;
        };
        let has_kernel_events = self.has_kernel_events();
        let gaps = [
            (start.seq <= pruned, "retention has dropped some of the run's events"),
            (
                !has_kernel_events,
                "the landlock tier logs nothing of what programs do, and the commits are the caller's word",
            ),
            (has_kernel_events && started.recording.is_empty(), "without --record, only what verbs read is known"),
            (start.enforcement == OBSERVING, "the manifest was observed, and not enforced"),
        ];
        self.gaps.extend(gaps.into_iter().filter(|(applies, _)| *applies).map(|(_, gap)| gap.into()));
        let commits: Vec<_> = self
            .commits
            .iter()
            .filter(|(_, is_written)| **is_written || !has_kernel_events)
            .map(|(id, _)| id)
            .collect();
        let run = json!({ "name": format!("agsh-run-{}", start.run_id), "digest": { "sha256": end.hash } });
        let subjects =
            [run].into_iter().chain(commits.iter().map(|id| json!({ "name": id, "digest": { "gitCommit": id } })));
        let mut predicate = json!({
            "run": {
                "id": start.run_id, "user": started.user, "uid": start.uid, "identity": started.identity,
                "host": DEVICE.hostname, "command": started.command.iter().map(|word| text::clip(word)).collect::<Vec<_>>(),
                "workspace": started.workspace, "labels": start.scope, "enforcement": start.enforcement,
                "notEnforced": started.not_enforced, "started": proto::rfc3339(start.time_unix_nano, 3),
                "ended": proto::rfc3339(end.time_unix_nano, 3), "reason": ended.reason, "exitCode": ended.exit_code,
            },
            "manifest": {
                "sha256": started.manifest_sha256,
                "sealed": serde_json::from_str::<Value>(&started.manifest).unwrap_or_default(),
            },
            "descendants": self.descendants.values().collect::<Vec<_>>(),
            "approvals": self.approvals.values().collect::<Vec<_>>(),
            "commits": commits,
            "log": { "host": DEVICE.uid, "firstSeq": start.seq, "lastSeq": end.seq },
            "gaps": self.gaps,
        });
        for (name, list) in &self.lists {
            predicate[name] = json!(list.items);
        }
        json!({
            "_type": "https://in-toto.io/Statement/v1", "subject": subjects.collect::<Vec<_>>(),
            "predicateType": PREDICATE_TYPE, "predicate": predicate,
        })
    }
}

/// If `path` is a loose object of git's, returns its id. For the directory or the temporary file of one, that is only
/// its first two digits.
fn git_object(path: &str) -> Option<String> {
    let (git_dir, inside) = path.rsplit_once("/objects/")?;
    let (first, name) = inside.split_once('/').unwrap_or((inside, ""));
    let is_temporary = name.strip_prefix("tmp_obj_").is_some_and(|rest| rest.len() == "XXXXXX".len());
    let id = [first, if is_temporary { "" } else { name }].concat();
    let is_in_git = git_dir.ends_with("/.git") || git_dir.contains("/.git/modules/");
    (is_in_git
        && first.len() == 2
        && [2, 40, 64].contains(&id.len())
        && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
    .then_some(id)
}
