//! Checks what each trust zone links.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context as _, Result};

use crate::checkout::{BINARIES, CRATES, Checkout};
use crate::graph::Graph;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Zone {
    /// Any zone may use it.
    Shared,
    Root,
    Run,
    Broker,
    Caller,
}

/// Every crate of `agsh-user/crates` that a binary links, without the prefix `agsh-`.
const ZONES: [(Zone, &str); 5] = [
    (
        Zone::Shared,
        "api base common compare credentials git host ipc jobs landlock manifest patterns policy settings sys",
    ),
    (Zone::Root, "bpf enforcer sandbox"),
    (Zone::Run, "worker"),
    (Zone::Broker, "audit broker egress redact server stores summaries tools triggers verbs"),
    (Zone::Caller, "agents changes client launch mcp project"),
];
/// The crate that each of [`BINARIES`] calls.
const ENTRY_CRATES: [&str; 4] = ["agsh-client", "agsh-enforcer", "agsh-server", "agsh-worker"];
const ASYNC_RUNTIMES: [&str; 4] = ["async-executor", "async-std", "futures-executor", "tokio"];
/// The worker's binary builds the sandbox that the worker then runs in.
const ALLOWED_CROSSING: (&str, &str) = ("agsh-worker", "agsh-sandbox");
/// These run as root. Each has a file that lists all that it links, so that a new dependency shows in a review.
const LISTED: [&str; 2] = ["enforcer", "sandbox"];
const LIST_FILE: &str = "linked-crates.txt";
/// No list may hold a crate with one of these words in its name: async runtimes, HTTP, TLS, gRPC, SQL, MCP, jq and
/// JSON Schema, and the code that resolves a user's files.
const NEVER_FOR_ROOT: &str = "tokio mio http httparse hyper h2 axum tower rustls openssl webpki rcgen tonic prost \
    rusqlite libsqlite3 rmcp jaq schemars manifest git";

pub fn problems(checkout: &Checkout, graph: &Graph) -> Result<Vec<String>> {
    let mut problems = crossings(graph);
    for name in LISTED {
        let path = format!("{CRATES}/{name}/{LIST_FILE}");
        let list = fs::read_to_string(checkout.root.join(&path)).with_context(|| format!("cannot read {path}"))?;
        problems.extend(differences_from_list(graph, &format!("agsh-{name}"), &list, &path));
    }
    for runtime in graph.beneath("agsh-launch").intersection(&ASYNC_RUNTIMES.into()) {
        problems.push(format!("agsh-launch links {runtime}, and must have no async runtime"));
    }
    for (binary, entry) in BINARIES.into_iter().zip(ENTRY_CRATES) {
        let path = format!("agsh-user/src/bin/{binary}.rs");
        let source = fs::read_to_string(checkout.root.join(&path)).with_context(|| format!("cannot read {path}"))?;
        problems.extend(other_crates(graph, &source, entry).map(|name| format!("{path} must not use {name}")));
    }
    Ok(problems)
}

/// The crates that a binary's `source` names, apart from its `entry` and `agsh-sys`. The binaries share one list of
/// dependencies, so only their source says which of them each links.
fn other_crates<'a>(graph: &'a Graph, source: &'a str, entry: &'a str) -> impl Iterator<Item = &'a str> {
    let code = source.lines().filter(|line| !line.starts_with("//"));
    let words: BTreeSet<_> = code.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_')).collect();
    let others = graph.crates().filter(move |name| ![entry, "agsh-sys"].contains(name));
    others.filter(move |name| words.contains(name.replace('-', "_").as_str()))
}

fn zone_of(name: &str) -> Option<Zone> {
    let name = name.strip_prefix("agsh-")?;
    ZONES.iter().find(|(_, names)| names.split(' ').any(|known| known == name)).map(|&(zone, _)| zone)
}

fn crossings(graph: &Graph) -> Vec<String> {
    let mut problems = Vec::new();
    for name in graph.crates().filter(|name| name.starts_with("agsh-")) {
        let Some(zone) = zone_of(name) else {
            problems.push(format!("{name} is in no zone; add it to xtask/src/structure/zones.rs"));
            continue;
        };
        for dependency in graph.beneath(name) {
            let Some(other) = zone_of(dependency) else { continue };
            if other != Zone::Shared && other != zone && (name, dependency) != ALLOWED_CROSSING {
                problems.push(format!("{name}, of the zone {zone:?}, depends on {dependency}, of the zone {other:?}"));
            }
        }
    }
    problems
}

fn differences_from_list(graph: &Graph, name: &str, list: &str, path: &str) -> Vec<String> {
    let listed: BTreeSet<&str> = list.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    let linked = graph.beneath(name);
    let mut problems = Vec::new();
    for &dependency in &linked {
        if dependency.split(['-', '_']).any(|word| NEVER_FOR_ROOT.split_whitespace().any(|never| never == word)) {
            problems.push(format!("{name} runs as root, and must not link {dependency}"));
        } else if !listed.contains(dependency) {
            problems.push(format!("{name} links {dependency}; if root needs it, add it to {path}"));
        }
    }
    for stale in listed.difference(&linked) {
        problems.push(format!("{name} does not link {stale}; remove it from {path}"));
    }
    problems
}

#[cfg(test)]
mod tests {
    use super::*;

    fn differences(tree: &str, list: &str) -> Vec<String> {
        differences_from_list(&Graph::parse(tree).unwrap(), "agsh-enforcer", list, "LIST")
    }

    #[test]
    fn the_list_must_name_exactly_what_root_links() {
        let tree = "0agsh-enforcer\n1nix\n2libc";
        assert!(differences(tree, "# A comment\nlibc\nnix\n").is_empty());
        assert_eq!(differences(tree, "nix"), ["agsh-enforcer links libc; if root needs it, add it to LIST"]);
        assert_eq!(differences(tree, "libc\nnix\nurl"), ["agsh-enforcer does not link url; remove it from LIST"]);
    }

    #[test]
    fn listing_a_forbidden_crate_does_not_allow_it() {
        for name in ["hyper-util", "rustls", "libsqlite3-sys", "rmcp", "jaq-core", "agsh-manifest"] {
            let problems = differences(&format!("0agsh-enforcer\n1{name}"), name);
            assert_eq!(problems, [format!("agsh-enforcer runs as root, and must not link {name}")]);
        }
    }

    #[test]
    fn a_binary_may_name_only_its_own_crate() {
        let graph = Graph::parse("0agsh\n1agsh-enforcer\n1agsh-server\n1agsh-sys").unwrap();
        let others = |source| other_crates(&graph, source, "agsh-enforcer").collect::<Vec<_>>();
        assert!(others("//! agsh_server\nagsh_sys::a!(); fn main() { agsh_enforcer::main() }").is_empty());
        assert_eq!(others("use agsh_server as other;"), ["agsh-server"]);
    }

    #[test]
    fn a_zone_may_use_shared_crates_and_no_other_zone() {
        let problems = |tree| crossings(&Graph::parse(tree).unwrap());
        assert!(problems("0agsh\n1agsh-worker\n2agsh-sandbox\n3agsh-ipc").is_empty());
        assert_eq!(problems("0agsh-client\n1agsh-broker").len(), 1);
        assert_eq!(problems("0agsh-ipc\n1agsh-bpf").len(), 1);
        assert!(problems("0agsh-new")[0].contains("is in no zone"));
    }
}
