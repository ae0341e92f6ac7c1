//! Collects a run's side effects, such as file changes, connections and denials. Programs run concurrently, so the
//! effects are compared as a set and not as a sequence.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use agsh_api::proto::Denial;
use agsh_api::proto::event::Kind;
use agsh_api::rules::OWN_SOCKET;
use agsh_policy::SealedManifest;

use crate::history::RunHistory;
use crate::temp_names::temp_name_glob;

/// How the description of a summary's effect starts.
const SUMMED: &str = "change ";

/// Which kinds of events the log has for both of the compared runs.
#[derive(Clone, Copy)]
pub(crate) struct Coverage {
    pub kernel: bool,
    pub reads: bool,
}

/// Maps the description of each effect to the sequence number of the first event that had it.
pub(crate) fn all(history: &RunHistory, sealed: &SealedManifest, coverage: Coverage) -> BTreeMap<String, u64> {
    let named = |actions: [&str; 2]| -> BTreeSet<&str> {
        let events = history
            .kinds()
            .filter_map(|(_, kind)| if let Kind::KernelAllowed(allowed) = kind { Some(allowed) } else { None });
        events
            .filter(|allowed| actions.contains(&allowed.action.as_str()))
            .map(|allowed| allowed.target.as_str())
            .collect()
    };
    let temporary = &named(["create", "rename_to"]) & &named(["remove", "rename"]);
    let place = |target: &str| normalize_target(target, sealed, &temporary);
    let denied = |denial: &Denial| format!("denied {} {}", denial.operation, place(&denial.target));
    let mut effects = BTreeMap::new();
    for (seq, kind) in history.kinds() {
        let effect = match kind {
            Kind::KernelAllowed(allowed) if coverage.kernel && allowed.rule != OWN_SOCKET => {
                let path = Path::new(&allowed.target);
                let is_exec = allowed.action == "exec";
                let is_ephemeral =
                    sealed.private_dir_of(path).is_some() || path.starts_with("/proc") || path.starts_with("/dev");
                match (allowed.operation.as_str(), allowed.action.as_str()) {
                    _ if is_ephemeral && !is_exec => continue,
                    ("read", _) | (_, "map_executable") | ("unix", "send") if !coverage.reads => continue,
                    (_, "map_executable") => format!("map {}", place(&allowed.target)),
                    (_, "summary") => format!("{SUMMED}{}/**", place(&allowed.target)),
                    (_, "remove" | "rename") => format!("remove {}", place(&allowed.target)),
                    (operation, _) => format!("{operation} {}", place(&allowed.target)),
                }
            }
            Kind::KernelDenied(it) if coverage.kernel && !it.quiet => {
                it.denial.as_ref().map(denied).unwrap_or_default()
            }
            Kind::NameLookup(lookup) if !lookup.quiet => {
                lookup.denial.as_ref().map_or_else(|| format!("look up {}", lookup.name), denied)
            }
            Kind::HttpRequest(request) if !request.quiet => request.denial.as_ref().map(denied).unwrap_or_default(),
            Kind::HttpResponse(reply) => format!("{} {}: status {}", reply.method, reply.url, reply.status),
            Kind::LimitHit(hit) => format!("hit limits.{}", hit.limit),
            _ => continue,
        };
        if !effect.is_empty() {
            effects.entry(history.portable(&effect)).or_insert(seq);
        }
    }
    effects
}

/// Makes one effect of all changes in a directory for which either run has a summary. Which of those changes have an
/// event of their own depends on timing.
pub(crate) fn merge_summed(runs: [BTreeMap<String, u64>; 2]) -> [BTreeMap<String, u64>; 2] {
    let directory = |effect: &String| Some(effect.strip_prefix(SUMMED)?.strip_suffix("**")?.to_owned());
    let summed: BTreeSet<String> = runs.iter().flat_map(BTreeMap::keys).filter_map(directory).collect();
    let as_summary = |effect: &str| {
        let path = ["write ", "remove ", SUMMED].iter().find_map(|verb| effect.strip_prefix(verb))?;
        let above = path.match_indices('/').map(|(at, _)| &path[..=at]).find(|above| summed.contains(*above))?;
        Some(format!("{SUMMED}{above}**"))
    };
    runs.map(|effects| {
        let mut merged = BTreeMap::new();
        for (effect, seq) in effects {
            let first = merged.entry(as_summary(&effect).unwrap_or(effect)).or_insert(seq);
            *first = seq.min(*first);
        }
        merged
    })
}

/// Replaces the parts of a target that differ from run to run, process ids and temporary names, with wildcards.
fn normalize_target(target: &str, sealed: &SealedManifest, temporary: &BTreeSet<&str>) -> String {
    if let Some(dir) = sealed.private_dir_of(Path::new(target)) {
        return format!("{}/**", dir.display());
    }
    let has_pids = target.starts_with("/proc/") || target.starts_with("process ");
    let mut end = 0;
    let separator = if target.starts_with('/') { "/" } else { " " };
    let names = target.split(separator).map(|name| {
        end += name.len() + 1;
        match name {
            _ if has_pids && name.parse::<u32>().is_ok() => "*".into(),
            _ if temporary.contains(&target[..end - 1]) => temp_name_glob(name),
            _ => name.into(),
        }
    });
    names.collect::<Vec<String>>().join(separator)
}
