//! Lists the rules of a run that the kernel does not fully enforce in the Landlock tier.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use agsh_base::text;
use agsh_common::net::flag::{LISTEN, TCP};
use agsh_common::rights::Rights;
use agsh_ipc::run::NO_NAMESPACE;
use agsh_policy::{Kind, PathRule, SealedManifest};
use landlock::ABI;

use crate::mounts::{MountRestriction, RestrictingMounts};
use crate::paths::{Granted, SHARED_MEMORY, Tree, rights_of};
use crate::ports::Ports;

/// If a message cites more rules than this from one file, it gives their keys and line numbers instead of their full
/// text.
const MAX_QUOTED: usize = 3;

/// A rule's origin (`file:line`) and its text.
type Citation = (String, String);

/// The mounts that were made for a run.
pub struct Mounted {
    pub covers: RestrictingMounts,
    pub has_shared_memory: bool,
}

#[derive(Default)]
struct Gaps(Vec<String>);

/// Returns one message for each gap in enforcement. If `mounted` is an error, it is the reason why the run has no
/// mounts.
pub fn list(
    abi: ABI,
    sealed: &SealedManifest,
    rules: &[PathRule],
    granted: &Granted,
    ports: &Ports,
    mounted: &nix::Result<Mounted>,
) -> Vec<String> {
    let rules: Vec<_> = rules.iter().filter(|rule| !rule.is_carve_out).collect();
    let mut gaps = Gaps::default();
    if let Err(errno) = mounted {
        gaps.add(&format!("{NO_NAMESPACE} ({}), so no mount holds a deny or a guard", errno.desc()));
    }
    let mounted = mounted.as_ref().ok();
    gaps.check_denies(&rules, granted, mounted);
    gaps.check_grants(granted);
    gaps.check_layers(sealed);
    gaps.check_addresses(abi, sealed, ports);
    gaps.check_unix_sockets(abi, &rules, mounted.is_some());
    gaps.check_host_isolation(abi, sealed, granted, mounted);
    gaps.0.iter().map(|gap| text::printable(gap)).collect()
}

impl Gaps {
    fn check_denies(&mut self, rules: &[&PathRule], granted: &Granted, mounted: Option<&Mounted>) {
        let mut unenforced = Vec::new();
        let mut partly_enforced = Vec::new();
        let mut has_mounts_in_grants = false;
        for rule in rules.iter().filter(|rule| is_overridden(rule, &granted.trees)) {
            let Some(mounted) = mounted else {
                unenforced.push(cite(rule));
                continue;
            };
            if MountRestriction::of(rule.kind).is_none() {
                unenforced.push(cite(rule));
                continue;
            }
            has_mounts_in_grants = true;
            if !rule.is_literal || !mounted.covers.denies(&rule.prefix, denied_right(rule.kind)) {
                partly_enforced.push(cite(rule));
            }
        }
        self.add_per_file(unenforced, "inside a grant, so only the verbs hold it");
        self.add_per_file(
            partly_enforced,
            "inside a grant, so the kernel holds it only for files that were found at the start",
        );
        if has_mounts_in_grants {
            self.add(
                "denies inside a grant: not held for a file's other hard links, or once it is replaced from outside",
            );
        }
        if mounted.is_none() {
            self.add("file metadata: modes, times and attributes can be changed wherever the user could change them");
        }
    }

    fn check_layers(&mut self, sealed: &SealedManifest) {
        let programs = sealed.programs.iter().filter(|rule| !rule.loss.is_empty());
        self.add_combined(
            programs.map(|rule| (rule.origin.clone(), "programs".into())),
            "a program keeps the run's rights, and loses only the variables that hold secrets",
        );
        self.add_combined(
            sealed.switches.iter().map(|switch| (switch.origin.clone(), "after".into())),
            "what a program reads or reaches directly throws no switch, and one that is running loses only the proxy",
        );
    }

    fn check_grants(&mut self, granted: &Granted) {
        self.add_combined(granted.widened.iter().map(cite), "widened to all of /proc");
        self.add_combined(
            granted.split.iter().map(cite),
            "a directory with an exception in it grants only its present entries, and all names in it can be listed",
        );
        self.add_combined(granted.listed.iter().map(cite), "the directories beneath it can be listed too");
        let matters = |rule: &&PathRule| {
            let within = |rights| {
                granted.trees.iter().any(|tree| tree.rights.contains(rights) && rule.prefix.starts_with(&tree.path))
            };
            let can_appear = matches!(rule.kind, Kind::Write | Kind::Unix) || within(Rights::WRITE);
            can_appear && !within(rights_of(rule.kind))
        };
        self.add_combined(
            granted.existing_only.iter().filter(matters).map(cite),
            "grants only the files that exist now",
        );
        self.add("exec.allow and exec.libraries: code that the run can read, it can map, or start through the loader");
    }

    fn check_addresses(&mut self, abi: ABI, sealed: &SealedManifest, ports: &Ports) {
        let rules: Vec<_> = sealed.net_rules().filter(|(_, _, rule)| ports.allows_any(rule, abi)).collect();
        let cited = |wanted: &dyn Fn(u32, bool) -> bool| -> Vec<Citation> {
            let rules = rules.iter().filter(|(_, _, rule)| wanted(rule.flags, rule.denies()));
            rules.map(|(origin, display, _)| (origin.clone(), display.clone())).collect()
        };
        let by_port = |flags| abi >= if flags & TCP == 0 { ABI::V10 } else { ABI::V4 };
        self.add_combined(cited(&|flags, deny| !deny && by_port(flags)), "the port is held, but not the address");
        self.add_combined(
            cited(&|flags, deny| !deny && !by_port(flags)),
            "opens its protocol for every address and port, to connect and to listen",
        );
        self.add_combined(
            cited(&|flags, deny| !deny && by_port(flags) && flags & LISTEN != 0),
            "the run can also connect to these ports at any address (for port 0 or UDP, to every free port)",
        );
        self.add_combined(cited(&|_, deny| deny), "addresses cannot be denied");
        // Name resolution needs UDP, and Landlock restricts UDP ports only from ABI 10 on.
        let opened = if abi >= ABI::V10 {
            "the port is"
        } else if abi >= ABI::V4 {
            "the port and all of UDP are"
        } else {
            "every port is"
        };
        self.add_combined(
            sealed.granted_names().map(|(origin, display, _)| (origin, display)),
            &format!("names are not held: {opened} open at any address, and any name can be looked up"),
        );
        if !sealed.http.is_empty() {
            let opened = if abi >= ABI::V4 { "the proxy's port is" } else { "every TCP port is" };
            self.add(&format!(
                "net.http: {opened} open at any address, and only programs that obey HTTPS_PROXY use the proxy"
            ));
        }
        if ports.has_tcp() && abi >= ABI::V4 {
            self.add("net.listen: a TCP socket that was never bound can listen on a free port");
        }
        if ports.has_udp() && abi >= ABI::V10 {
            self.add("net.listen: a UDP socket can receive from anyone on a free port");
        }
    }

    fn check_unix_sockets(&mut self, abi: ABI, rules: &[&PathRule], has_mounts: bool) {
        if abi < ABI::V9 {
            let which = if abi < ABI::V6 { "by path or abstract name" } else { "by path" };
            let denied = if has_mounts {
                "but for denied files that exist now"
            } else {
                "even a bus or container engine that the floor denies"
            };
            self.add(&format!("net.unix: the run can reach any Unix socket {which}, {denied}"));
        }
        if abi >= ABI::V6 {
            let named = rules.iter().copied().filter(|rule| rule.kind == Kind::Unix && rule.is_abstract());
            self.add_combined(named.map(cite), "not granted, since one abstract socket cannot be told from another");
        }
    }

    fn check_host_isolation(
        &mut self,
        abi: ABI,
        sealed: &SealedManifest,
        granted: &Granted,
        mounted: Option<&Mounted>,
    ) {
        let reaches = |path: &Path| granted.trees.iter().any(|tree| path.starts_with(&tree.path));
        let is_own =
            |directory: &Path| directory == Path::new(SHARED_MEMORY) && mounted.is_some_and(|it| it.has_shared_memory);
        let private = sealed.private.iter().filter(|directory| !is_own(directory)).map(|directory| {
            let state = match directory.to_str() {
                _ if reaches(directory) => "is the host's",
                Some("/tmp") => "is closed, and $TMPDIR takes its place",
                _ => "is closed",
            };
            format!("{} {state}", directory.display())
        });
        let private: Vec<_> = private.collect();
        if !private.is_empty() {
            self.add(&format!("fs.private: {}", private.join("; ")));
        }
        let terminals = if mounted.is_none() && reaches(Path::new("/dev/pts")) {
            ", and open the user's other terminals"
        } else {
            ""
        };
        self.add(&format!(
            "other processes: the run can see and reschedule the user's, share their System V IPC{terminals}"
        ));
        if abi < ABI::V6 {
            self.add("signals: the run can signal the user's other processes, and outlive its worker by killing it");
        }
        // The memory and process limits have defaults, so they are reported even if the manifest does not set them.
        let mut unenforced = vec!["limits.memory"];
        if mounted.is_none() {
            unenforced.push("limits.processes");
        }
        if sealed.limits.millicpus.is_some() {
            unenforced.push("limits.cpus");
        }
        self.add(&format!("{}: the run has no cgroup", unenforced.join(", ")));
        self.add("denial events: what the kernel refuses or allows a program is not explained or logged");
    }

    fn add(&mut self, gap: &str) {
        self.0.push(gap.into());
    }

    /// Adds one message for each manifest file that has some of `rules`.
    fn add_per_file(&mut self, rules: impl IntoIterator<Item = Citation>, gap: &str) {
        self.0.extend(citations(rules).into_iter().map(|rules| format!("{rules}: {gap}")));
    }

    /// Adds a single message that cites all of `rules`, if there are any.
    fn add_combined(&mut self, rules: impl IntoIterator<Item = Citation>, gap: &str) {
        let citations = citations(rules);
        if !citations.is_empty() {
            self.0.push(format!("{}: {gap}", citations.join("; ")));
        }
    }
}

/// Returns the right to test in order to tell whether a restriction of this kind is enforced.
fn denied_right(kind: Kind) -> Rights {
    match kind {
        Kind::Deny => Rights::READ,
        _ if kind.restricts_only_changes() => Rights::WRITE,
        Kind::ExecDeny => Rights::EXEC,
        Kind::NetDeny => Rights::UNIX,
        _ => Rights::NONE,
    }
}

/// Whether `rule` denies, somewhere beneath one of `trees`, a right that Landlock grants on that whole tree.
fn is_overridden(rule: &PathRule, trees: &[Tree]) -> bool {
    let taken = if rule.kind == Kind::Deny { Rights::ALL } else { denied_right(rule.kind) };
    trees.iter().filter(|tree| tree.rights.intersects(taken)).any(|tree| {
        // Two cases do not count. The floor's `**` rules protect files that outlast the run, which scratch files do
        // not, and users do not choose the names in /dev/pts.
        let is_exempt =
            || tree.is_scratch && rule.is_from_host && rule.has_any_depth() || tree.path == Path::new("/dev/pts");
        (rule.reaches_beneath(&tree.path) || tree.is_scratch && rule.covers(&tree.path)) && !is_exempt()
    })
}

fn cite(rule: &PathRule) -> Citation {
    (rule.origin.to_string(), rule.display.to_string())
}

/// Formats `rules` as one citation for each manifest file.
fn citations(rules: impl IntoIterator<Item = Citation>) -> Vec<String> {
    let mut files: BTreeMap<String, BTreeSet<(Option<u32>, String)>> = BTreeMap::new();
    for (origin, display) in rules {
        let place = origin.rsplit_once(':').and_then(|(file, line)| Some((file, Some(line.parse().ok()?))));
        let (file, line) = place.unwrap_or((&origin, None));
        files.entry(file.into()).or_default().insert((line, display));
    }
    let describe = |(file, rules): (String, BTreeSet<(Option<u32>, String)>)| {
        let mut lines: Vec<_> = rules.iter().filter_map(|(line, _)| line.map(|line| line.to_string())).collect();
        lines.dedup();
        let quoted = rules.len() <= MAX_QUOTED || lines.is_empty();
        let names = rules
            .iter()
            .filter_map(|(_, display)| if quoted { Some(display.as_str()) } else { display.split(' ').next() });
        let names: Vec<_> = names.collect::<BTreeSet<_>>().into_iter().collect();
        let colon = if lines.is_empty() { "" } else { ":" };
        format!("{file}{colon}{} {}", lines.join(","), names.join(", "))
    };
    files.into_iter().map(describe).collect()
}
