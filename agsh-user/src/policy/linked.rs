//! Lets a run start the programs that root has linked from where the run may start programs.
//!
//! Rules are about real files, and distributions keep many programs elsewhere: Ubuntu's `/usr/bin/ls` is a link into
//! `/usr/lib/cargo/bin/coreutils`. Each such file gets a rule of its own, so nothing beside it is granted.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};

use agsh_common::rights::Rights;

use super::effect::Effect;
use super::judge::{grant, hits, missing};
use super::links::Links;
use super::pattern::{Pattern, Subject};
use super::rules::{Author, Kind, List, Rule};
use super::sealed::Sealed;
use super::validate;

/// These are searched whenever a grant starts at or above them. Searching whole trees would make every start slow.
const SYSTEM_DIRECTORIES: [&str; 4] = ["/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin"];
/// Entries of one directory that are looked at.
const MAX_ENTRIES: usize = 20_000;
/// The bytes of all targets, less the start that each shares with another. Each can take one state of the kernel's
/// table, and this leaves most states to the manifest.
const MAX_BYTES: usize = 3000;

/// Adds a list with the targets. The shortest paths come first, as long as there is room.
pub fn add(sealed: &mut Sealed, links: &mut Links) {
    let mut targets = BTreeMap::new();
    for directory in directories(sealed) {
        if sealed.private_dir_of(&directory).is_none() && links.is_roots(&directory) {
            find_in(&directory, sealed, links, &mut targets);
        }
    }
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
    // A manifest that is at its own limit must not be refused for what it did not say.
    if validate::check_size(&sealed.lists).is_err() {
        sealed.lists.pop();
    }
}

/// Drops the targets that are not `allowed` the rights to run. A ceiling or a parent then narrows the run, and does not
/// refuse it for a link that its manifest never named.
pub fn keep_within(sealed: &mut Sealed, allowed: impl Fn(&Subject, Rights) -> bool) {
    let rights = Effect::of(Kind::Exec).granted;
    let stays = |pattern: &Pattern| pattern.as_literal().is_some_and(|path| allowed(&Subject::path(&path), rights));
    let is_linked = |list: &List| list.author == Author::Link;
    // Changing the lists drops what has been worked out from them.
    if sealed.lists.iter().filter(|list| is_linked(list)).flat_map(List::patterns).all(stays) {
        return;
    }
    for list in sealed.lists.iter_mut().filter(|list| is_linked(list)) {
        list.rules.iter_mut().for_each(|rule| rule.patterns.retain(stays));
        list.rules.retain(|rule| !rule.patterns.is_empty());
    }
}

/// Where each grant starts, the `bin` there, and the system's directories beneath it.
fn directories(sealed: &Sealed) -> BTreeSet<PathBuf> {
    let mut directories = BTreeSet::new();
    for start in sealed.programs() {
        directories.extend(SYSTEM_DIRECTORIES.map(PathBuf::from).into_iter().filter(|it| it.starts_with(&start)));
        directories.insert(start.join("bin"));
        directories.insert(start);
    }
    directories
}

/// Adds each target that needs a rule, with the rule that grants its link.
fn find_in<'a>(directory: &Path, sealed: &'a Sealed, links: &mut Links, targets: &mut BTreeMap<PathBuf, &'a Rule>) {
    let granting = |path: &Path| {
        let hits = hits(sealed, &Subject::path(path));
        grant(&hits, Rights::EXEC).filter(|_| missing(&hits, Rights::EXEC) == Rights::NONE)
    };
    let is_wholly_granted = granting(directory).is_some();
    for entry in std::fs::read_dir(directory).into_iter().flatten().flatten().take(MAX_ENTRIES) {
        if !entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
            continue;
        }
        let link = entry.path();
        // Most links name a neighbour, which has its own answer.
        if is_wholly_granted && link.read_link().is_ok_and(|text| !text.as_os_str().as_bytes().contains(&b'/')) {
            continue;
        }
        let Some(target) = links.trusted_path(&link) else { continue };
        if targets.contains_key(&target) || granting(&target).is_some() {
            continue;
        }
        let Some(hit) = granting(&link) else { continue };
        if !hit.list.carves_out(&Subject::path(&target))
            && sealed.private_dir_of(&target).is_none()
            && is_program(&target)
        {
            targets.insert(target, hit.rule);
        }
    }
}

/// A shared object is none. `/usr/bin/ld.so` links to the loader, which would start any file that may only be mapped.
fn is_program(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_shared_object = name.split('.').skip(1).any(|extension| extension == "so");
    !is_shared_object && path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
}

fn within_limit<'a>(targets: impl Iterator<Item = &'a PathBuf>) -> Vec<&'a PathBuf> {
    let mut targets: Vec<_> = targets.collect();
    targets.sort_by_key(|target| target.as_os_str().len());
    let mut chosen: BTreeSet<&[u8]> = BTreeSet::new();
    let mut room = MAX_BYTES;
    targets.retain(|target| {
        let path = target.as_os_str().as_bytes();
        let shared = |other: &&[u8]| other.iter().zip(path).take_while(|(a, b)| a == b).count();
        let neighbours = chosen.range(..path).next_back().into_iter().chain(chosen.range(path..).next());
        let Some(left) = room.checked_sub(path.len() - neighbours.map(shared).max().unwrap_or(0)) else { return false };
        room = left;
        chosen.insert(path)
    });
    targets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_that_share_a_directory_cost_only_their_names_and_the_longest_go_first() {
        let close: Vec<_> = (0..500).map(|number| PathBuf::from(format!("/usr/lib/cargo/bin/{number}"))).collect();
        assert_eq!(within_limit(close.iter()).len(), close.len());
        let long = |bytes: usize| [PathBuf::from(format!("/{}", "x".repeat(bytes - 1))), PathBuf::from("/a")];
        assert_eq!(within_limit(long(MAX_BYTES - 1).iter()).len(), 2);
        assert_eq!(within_limit(long(MAX_BYTES).iter()), [Path::new("/a")]);
    }
}
