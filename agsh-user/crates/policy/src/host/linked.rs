//! Extends `exec.allow` to the targets of root-owned symlinks in the directories that it covers.
//!
//! Rules apply to real files, and distributions keep many programs elsewhere: Ubuntu's `/usr/bin/ls` is a symlink into
//! `/usr/lib/cargo/bin/coreutils`. Each target gets a pattern of its own, so nothing else in its directory is granted.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};

use agsh_common::rights::Rights;
use agsh_patterns::pattern::{Pattern, Subject};
use foldhash::HashMap;

use crate::evaluate::hits::{Hit, granting_hit, hits, missing};
use crate::host::links::{Links, MAX_LINKS};
use crate::model::effect::{CHANGE, Effect};
use crate::model::rules::{Author, Kind, List, Rule};
use crate::model::sealed::SealedManifest;
use crate::model::validate;

/// Directories that are scanned whenever a grant starts at or above them. Scanning whole trees would slow every start.
const SYSTEM_DIRECTORIES: [&str; 4] = ["/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin"];
/// The most entries that are read from one directory.
const MAX_ENTRIES: usize = 20_000;
/// The total length of all targets, with shared prefixes counted once. Each byte can take one state of the kernel's
/// table, and this limit leaves most states to the manifest.
const MAX_BYTES: usize = 3000;

/// Adds a list that grants the symlinks' targets. If they do not all fit, the shortest paths are preferred.
pub fn add(sealed: &mut SealedManifest, links: &mut Links) {
    let mut searched = directories(sealed);
    searched.retain(|directory| links.is_root_owned(directory) && !is_controlled_by_run(sealed, directory));
    let mut search =
        Search { sealed, links, searched: &searched, directories: HashMap::default(), targets: BTreeMap::new() };
    for directory in &searched {
        search.scan(directory);
    }
    let targets = search.targets;
    let mut rules: Vec<Rule> = Vec::new();
    for target in within_limit(targets.keys()) {
        let source = targets[target];
        let is_same = |rule: &Rule| rule.origin == source.origin && rule.text == source.text;
        let index = rules.iter().position(is_same).unwrap_or_else(|| {
            rules.push(Rule { patterns: Vec::new(), ..source.clone() });
            rules.len() - 1
        });
        rules[index].patterns.push(Pattern::literal(target));
    }
    if rules.is_empty() {
        return;
    }
    sealed.lists.push(List::new(Kind::Exec, Author::Link, rules));
    // These generated rules must not push a manifest over the size limit and get it refused.
    if validate::check_size(&sealed.lists).is_err() {
        sealed.lists.pop();
    }
}

/// Drops the generated grants whose rights are not `allowed`. A ceiling or a parent thus narrows the run, instead of
/// refusing it for a path that its manifest never named.
pub fn keep_within(sealed: &mut SealedManifest, allowed: impl Fn(&Subject, Rights) -> bool) {
    let stays = |kind: Kind, pattern: &Pattern| {
        pattern.as_literal().is_some_and(|path| allowed(&Subject::path(&path), Effect::of(kind).granted))
    };
    let is_linked = |list: &List| list.author == Author::Link;
    // Check first without mutating, because mutable access to the lists discards their cached data.
    if sealed.lists.iter().filter(|list| is_linked(list)).all(|list| list.patterns().all(|it| stays(list.kind, it))) {
        return;
    }
    for list in sealed.lists.iter_mut().filter(|list| is_linked(list)) {
        let kind = list.kind;
        for rule in &mut list.rules {
            rule.patterns.retain(|pattern| stays(kind, pattern));
        }
        list.rules.retain(|rule| !rule.patterns.is_empty());
    }
}

/// Returns the directories to scan: the literal prefix of each exec grant, its `bin`, and the system directories
/// beneath it.
fn directories(sealed: &SealedManifest) -> BTreeSet<PathBuf> {
    let mut directories = BTreeSet::new();
    for start in sealed.exec_prefixes() {
        directories.extend(SYSTEM_DIRECTORIES.map(PathBuf::from).into_iter().filter(|it| it.starts_with(&start)));
        directories.insert(start.join("bin"));
        directories.insert(start);
    }
    directories
}

/// The state of a scan. Each start sees hundreds of symlinks, and nearly all lead to files that are already granted. So
/// each is first followed with as few system calls as possible, and only the remainder are followed again with all
/// checks.
struct Search<'a, 'b> {
    sealed: &'a SealedManifest,
    links: &'b mut Links,
    searched: &'b BTreeSet<PathBuf>,
    /// Caches the directories that symlinks point into, by their unresolved path. The value is `None` if the path goes
    /// through a symlink that is not root's.
    directories: HashMap<OsString, Option<Directory>>,
    /// The targets found so far, each with the rule that grants its symlink.
    targets: BTreeMap<PathBuf, &'a Rule>,
}

struct Directory {
    real: PathBuf,
    is_granted: bool,
    is_searched: bool,
}

impl Search<'_, '_> {
    fn scan(&mut self, directory: &Path) {
        for entry in std::fs::read_dir(directory).into_iter().flatten().flatten().take(MAX_ENTRIES) {
            if entry.file_type().is_ok_and(|kind| kind.is_symlink()) && self.leads_outside_grants(entry.path()) {
                self.add_target(&entry.path());
            }
        }
    }

    fn leads_outside_grants(&mut self, mut path: PathBuf) -> bool {
        let mut is_granted = true;
        for _ in 0..MAX_LINKS {
            let Ok(text) = path.read_link() else { return !is_granted };
            path.pop();
            path.push(text);
            let Some(directory) = path.parent() else { return false };
            let Some(name) = path.file_name() else { return false };
            let Some(parent) = self.directory_at(directory) else { return false };
            // That entry is granted, and the scan of its own directory follows it if it is another symlink.
            if parent.is_granted && parent.is_searched {
                return false;
            }
            is_granted = parent.is_granted;
            path = parent.real.join(name);
        }
        false
    }

    fn directory_at(&mut self, directory: &Path) -> Option<&Directory> {
        if !self.directories.contains_key(directory.as_os_str()) {
            let parent = self.links.trusted_path(directory).map(|real| Directory {
                is_granted: granting(self.sealed, &real).is_some(),
                is_searched: self.searched.contains(&real),
                real,
            });
            self.directories.insert(directory.into(), parent);
        }
        self.directories[directory.as_os_str()].as_ref()
    }

    fn add_target(&mut self, link: &Path) {
        let Some((target, followed)) = self.links.trusted_trace(link) else { return };
        if self.targets.contains_key(&target) || granting(self.sealed, &target).is_some() {
            return;
        }
        let Some(hit) = granting(self.sealed, link) else { return };
        let is_excluded = hit.list.carves_out(&Subject::path(&target))
            || followed
                .iter()
                .chain([&target])
                .any(|path| is_controlled_by_run(self.sealed, path) || is_in_world_writable_dir(path));
        if !is_excluded && is_program(&target) {
            self.targets.insert(target, hit.rule);
        }
    }
}

/// Returns the rule that allows executing `path`, if it may be executed.
fn granting<'a>(sealed: &'a SealedManifest, path: &Path) -> Option<Hit<'a>> {
    let hits = hits(sealed, &Subject::path(path));
    if missing(&hits, Rights::EXEC) == Rights::NONE { granting_hit(&hits, Rights::EXEC) } else { None }
}

/// Whether a run or a repository can control what is at `path`. Ownership does not show that: root may have made the
/// checkout, and some mounts report every file as root's.
fn is_controlled_by_run(sealed: &SealedManifest, path: &Path) -> bool {
    path.starts_with(&sealed.workspace)
        || sealed.private_dir_of(path).is_some()
        || hits(sealed, &Subject::path(path)).iter().any(|hit| hit.effect.granted.intersects(CHANGE))
}

fn is_in_world_writable_dir(path: &Path) -> bool {
    let directory = path.parent().and_then(|directory| directory.metadata().ok());
    directory.is_none_or(|directory| directory.mode() & libc::S_IWOTH != 0)
}

/// Whether `path` is an executable file other than a shared object. `/usr/bin/ld.so` links to the dynamic loader, which
/// could execute any file that the run may only map.
fn is_program(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_shared_object = name.split('.').skip(1).any(|extension| extension == "so");
    !is_shared_object && path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
}

/// Returns the shortest targets that fit in [`MAX_BYTES`].
fn within_limit<'a>(targets: impl Iterator<Item = &'a PathBuf>) -> Vec<&'a PathBuf> {
    let mut targets: Vec<_> = targets.collect();
    targets.sort_by_key(|target| target.as_os_str().len());
    let mut chosen: BTreeSet<&[u8]> = BTreeSet::new();
    let mut remaining = MAX_BYTES;
    targets.retain(|target| {
        let path = target.as_os_str().as_bytes();
        let shared = |other: &&[u8]| other.iter().zip(path).take_while(|(a, b)| a == b).count();
        let neighbours = chosen.range(..path).next_back().into_iter().chain(chosen.range(path..).next());
        let Some(left) = remaining.checked_sub(path.len() - neighbours.map(shared).max().unwrap_or(0)) else {
            return false;
        };
        remaining = left;
        chosen.insert(path)
    });
    targets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_prefixes_count_once_and_the_longest_targets_are_dropped_first() {
        let close: Vec<_> = (0..500).map(|number| PathBuf::from(format!("/usr/lib/cargo/bin/{number}"))).collect();
        assert_eq!(within_limit(close.iter()).len(), close.len());
        let long = |bytes: usize| [PathBuf::from(format!("/{}", "x".repeat(bytes - 1))), PathBuf::from("/a")];
        assert_eq!(within_limit(long(MAX_BYTES - 1).iter()).len(), 2);
        assert_eq!(within_limit(long(MAX_BYTES).iter()), [Path::new("/a")]);
    }
}
