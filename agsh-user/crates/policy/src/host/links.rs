//! Resolves the symlinks in patterns, because the kernel checks the real path of a file.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};

use agsh_base::text;
use agsh_patterns::glob::Glob;
use agsh_patterns::pattern::{Part, Pattern, Subject, TYPICAL_PATH_BYTES};
use foldhash::HashMap;

use crate::error::Error;
use crate::model::rules::{Kind, List, Rule};
use crate::model::sealed::SealedManifest;

/// The kernel's limit on symlinks in one path lookup.
pub(crate) const MAX_LINKS: usize = 40;
/// The most directory entries that one sealing reads while looking for symlinks that match a wildcard.
const MAX_ENTRIES: usize = 100_000;
/// This symlink has a different target in every process, so it is never followed.
const PROC_SELF: &str = "/proc/self";

/// The sandbox has its own regular files at these paths, even if the host has symlinks there.
const REPLACED_IN_SANDBOX: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];

#[derive(Clone, Debug)]
enum Node {
    /// The path does not exist, or this user cannot see it.
    Missing,
    Plain {
        by_root: bool,
    },
    Link {
        by_root: bool,
        target: PathBuf,
    },
}

enum FollowError {
    Loop,
    Untrusted(PathBuf),
}

/// Resolves the symlinks in the absolute `path`, even if its last components do not exist. `/proc/self` is not
/// resolved.
pub fn real_path(path: &Path) -> Result<PathBuf, Error> {
    let looping = |_| Error::unreadable(path, std::io::Error::from_raw_os_error(libc::ELOOP));
    Links::default().follow(path, false).map_err(looping)
}

/// A symlink resolver. It caches what it reads from the file system, since most rules share their leading directories.
#[derive(Debug, Default)]
pub struct Links {
    nodes: HashMap<OsString, Node>,
    /// For each directory that was listed, the names of its symlinks and subdirectories.
    listings: HashMap<OsString, Vec<OsString>>,
    entries_seen: usize,
    warned_of: BTreeSet<PathBuf>,
    pub warnings: Vec<String>,
}

impl Links {
    /// Rewrites the patterns of `list` to name real files. A grant follows only root-owned symlinks, since an earlier
    /// run could have created any other. A deny, or a carve-out of a grant, is extended to the target of every symlink.
    pub fn resolve(&mut self, list: &mut List, workspace: &Path) {
        let kind = list.kind;
        let carved: Vec<_> = list.carved().cloned().collect();
        if kind.restricts() {
            for rule in &mut list.rules {
                self.add_targets(rule, &[workspace.into()], &carved);
            }
        } else if kind.grants() && kind != Kind::Private {
            for rule in &mut list.rules {
                self.replace_trusted(rule, kind);
            }
            for rule in &mut list.carve_outs {
                self.add_targets(rule, &[workspace.into()], &[]);
            }
        } else if kind != Kind::Private {
            for pattern in list.rules.iter_mut().chain(&mut list.carve_outs).flat_map(|rule| &mut rule.patterns) {
                if !self.is_free_of_links(pattern)
                    && let Some(real) = self.trusted(pattern)
                {
                    *pattern = real;
                }
            }
        }
    }

    /// Resolves the symlinks in the rules of `[[programs]]` and `[[after]]`, all of which are treated as denies.
    pub fn resolve_layers(&mut self, sealed: &mut SealedManifest) {
        let workspace = sealed.workspace.clone();
        for switch in &mut sealed.switches {
            let carved: Vec<_> = switch.read.carved().cloned().collect();
            for rule in &mut switch.read.rules {
                self.add_targets(rule, std::slice::from_ref(&workspace), &carved);
            }
        }
        let losses = sealed.programs.iter_mut().map(|rule| &mut rule.loss);
        for loss in losses.chain(sealed.switches.iter_mut().map(|switch| &mut switch.loss)) {
            for list in &mut loss.lists {
                self.resolve(list, &workspace);
                self.resolve_exceptions(list);
            }
            for rule in &mut loss.exceptions {
                let real = rule.patterns.iter().filter_map(|pattern| self.trusted(pattern)).collect();
                add_new(&mut rule.patterns, real);
            }
        }
    }

    /// Extends the carve-outs of a deny to the targets of root-owned symlinks, since the deny itself covers those
    /// targets.
    pub fn resolve_exceptions(&mut self, list: &mut List) {
        for rule in &mut list.carve_outs {
            let real: Vec<_> = rule.patterns.iter().filter_map(|pattern| self.trusted(pattern)).collect();
            add_new(&mut rule.patterns, real);
        }
    }

    /// Resolves the root-owned symlinks in the pattern's literal prefix. Returns `None` if the prefix has any other
    /// symlink.
    pub fn trusted(&mut self, pattern: &Pattern) -> Option<Pattern> {
        let (prefix, rest) = pattern.split()?;
        Some(pattern_at(&self.trusted_path(&prefix)?, rest))
    }

    /// Like [`Self::trusted`], for a path.
    pub(crate) fn trusted_path(&mut self, path: &Path) -> Option<PathBuf> {
        self.trusted_trace(path).map(|(real, _)| real)
    }

    /// Like [`Self::trusted_path`], and also returns the symlinks that were followed.
    pub(crate) fn trusted_trace(&mut self, path: &Path) -> Option<(PathBuf, Vec<PathBuf>)> {
        self.trace(path, true).ok().filter(|(real, _)| real.to_str().is_some())
    }

    /// Whether `path` is owned by root and contains no symlink.
    pub fn is_root_owned(&mut self, path: &Path) -> bool {
        matches!(self.node(path), Node::Plain { by_root: true }) && self.is_real(path)
    }

    /// Whether `path` exists and contains no symlink.
    pub fn is_real(&mut self, path: &Path) -> bool {
        path.ancestors().all(|path| matches!(self.node(path), Node::Plain { .. }))
    }

    /// Returns false if nothing is at the absolute `path`. Beneath a directory that is missing it makes no system call.
    pub fn may_exist(&mut self, path: &Path) -> bool {
        let path = path.as_os_str().as_bytes();
        let ends = (1..path.len()).filter(|&end| path[end] == b'/').chain([path.len()]);
        path.starts_with(b"/proc/")
            || ends
                .into_iter()
                .all(|end| !matches!(self.node(Path::new(OsStr::from_bytes(&path[..end]))), Node::Missing))
    }

    /// Fast path: whether the pattern's literal prefix has nothing to resolve, which is true of nearly all patterns.
    fn is_free_of_links(&mut self, pattern: &Pattern) -> bool {
        let Pattern::Path(parts) = pattern else { return false };
        let mut path = Vec::with_capacity(TYPICAL_PATH_BYTES);
        for part in parts {
            let Part::Literal(name) = part else { break };
            path.push(b'/');
            path.extend_from_slice(name.as_bytes());
            match self.node(Path::new(OsStr::from_bytes(&path))) {
                // `/proc` looks different to the run, and `.` and `..` need resolving, so both take the slow path.
                _ if path == b"/proc" || part.is_dot_or_empty() => return false,
                Node::Link { .. } => return false,
                Node::Missing => return !parts.iter().any(Part::is_dot_or_empty),
                Node::Plain { .. } => {}
            }
        }
        true
    }

    fn replace_trusted(&mut self, rule: &mut Rule, kind: Kind) {
        for index in 0..rule.patterns.len() {
            if self.is_free_of_links(&rule.patterns[index]) {
                continue;
            }
            if let Some(real) = self.trusted(&rule.patterns[index]) {
                let named = std::mem::replace(&mut rule.patterns[index], real);
                if named.as_literal().is_some_and(|path| REPLACED_IN_SANDBOX.iter().any(|own| path == Path::new(own))) {
                    add_new(&mut rule.patterns, vec![named]);
                }
            } else if let Some((prefix, _)) = rule.patterns[index].split()
                && let Err(FollowError::Untrusted(link)) = self.follow(&prefix, true)
                && self.warned_of.insert(link.clone())
            {
                let target = self.follow(&prefix, false).unwrap_or(prefix);
                self.warnings.push(format!(
                    "{} does not follow the link {}, because a user other than root could have made it. \
                     If the run needs its target, grant {}",
                    rule.cite(kind),
                    text::from_os(link),
                    text::from_os(target)
                ));
            }
        }
    }

    pub fn add_targets(&mut self, rule: &mut Rule, starts: &[PathBuf], carved: &[Pattern]) {
        let targets = self.targets(rule, starts, carved);
        add_new(&mut rule.patterns, targets);
    }

    /// Returns the patterns that `rule` leads to through the symlinks that it matches now. Walking whole trees would
    /// slow every start, so `**` is tried only as zero components and as the path to each of `starts`.
    pub fn targets(&mut self, rule: &Rule, starts: &[PathBuf], carved: &[Pattern]) -> Vec<Pattern> {
        let mut targets = Vec::new();
        for pattern in &rule.patterns {
            if let Pattern::Path(parts) = pattern
                && !(parts.iter().all(|part| matches!(part, Part::Literal(_))) && self.is_free_of_links(pattern))
            {
                self.find_targets(parts, starts, carved, &mut targets);
            }
        }
        targets
    }

    /// Resolves `path` through symlinks of any owner. Returns the real path and the symlinks that were followed.
    pub fn resolve_path(&mut self, path: &Path) -> Option<(PathBuf, Vec<PathBuf>)> {
        self.trace(path, false).ok()
    }

    fn find_targets(&mut self, parts: &[Part], starts: &[PathBuf], carved: &[Pattern], targets: &mut Vec<Pattern>) {
        let mut pending = vec![(PathBuf::from("/"), parts)];
        while let Some((mut path, rest)) = pending.pop() {
            match self.node(&path) {
                Node::Missing => continue,
                Node::Plain { .. } => {}
                Node::Link { .. } => {
                    if carved.iter().any(|pattern| pattern.compare(&Subject::path(&path)).covered) {
                        continue;
                    }
                    // People disable a history or settings file by linking it to /dev/null, which must not become
                    // denied.
                    let Some(real) = self.follow(&path, false).ok().filter(|real| real != "/dev/null") else {
                        continue;
                    };
                    targets.push(pattern_at(&real, rest));
                    path = real;
                }
            }
            match rest {
                [Part::Literal(name), rest @ ..] => pending.push((path.join(name), rest)),
                // The run mounts its own /proc, so listing this one is useless.
                [_, ..] if path.starts_with("/proc") => {}
                [Part::Glob(glob), rest @ ..] => {
                    pending.extend(self.matching(&path, glob).into_iter().map(|entry| (entry, rest)));
                }
                [Part::AnyDepth, rest @ ..] => {
                    let beneath = starts.iter().filter(|start| start.starts_with(&path) && **start != path);
                    pending.extend(beneath.map(|start| (start.clone(), rest)));
                    pending.push((path, rest));
                }
                [] => {}
            }
        }
    }

    fn matching(&mut self, dir: &Path, glob: &Glob) -> Vec<PathBuf> {
        if !self.listings.contains_key(dir.as_os_str()) {
            let names = self.list(dir);
            self.listings.insert(dir.into(), names);
        }
        let names = self.listings[dir.as_os_str()].iter();
        names.filter(|name| glob.matches(name.as_bytes())).map(|name| dir.join(name)).collect()
    }

    fn list(&mut self, dir: &Path) -> Vec<OsString> {
        let mut names = Vec::new();
        for entry in std::fs::read_dir(dir).into_iter().flatten().flatten() {
            self.entries_seen += 1;
            if self.entries_seen == MAX_ENTRIES {
                let dir = text::from_os(dir);
                self.warnings.push(format!("stopped looking for denied links after {MAX_ENTRIES} files, in {dir}"));
            }
            if self.entries_seen >= MAX_ENTRIES {
                break;
            }
            if entry.file_type().is_ok_and(|kind| kind.is_dir() || kind.is_symlink()) {
                names.push(entry.file_name());
            }
        }
        names.sort();
        names
    }

    fn follow(&mut self, path: &Path, only_root_owned: bool) -> Result<PathBuf, FollowError> {
        self.trace(path, only_root_owned).map(|(real, _)| real)
    }

    fn trace(&mut self, path: &Path, only_root_owned: bool) -> Result<(PathBuf, Vec<PathBuf>), FollowError> {
        let mut real = PathBuf::from("/");
        let mut pending: Vec<OsString> = path.iter().rev().map(Into::into).collect();
        let mut followed = Vec::new();
        while let Some(name) = pending.pop() {
            match name.as_bytes() {
                b"." => continue,
                b".." => {
                    real.pop();
                }
                // Pushing the component `/` restarts at the root.
                _ => real.push(name),
            }
            if is_in_proc(&real) && real == Path::new("/proc/thread-self") {
                real = PROC_SELF.into();
            }
            if is_in_proc(&real) && real.starts_with(PROC_SELF) {
                continue;
            }
            let Node::Link { by_root, target } = self.node(&real) else { continue };
            let link = real.clone();
            real.pop();
            if only_root_owned && !(by_root && matches!(self.node(&real), Node::Plain { by_root: true })) {
                return Err(FollowError::Untrusted(link));
            }
            followed.push(link);
            if followed.len() > MAX_LINKS {
                return Err(FollowError::Loop);
            }
            pending.extend(target.iter().rev().map(Into::into));
        }
        Ok((real, followed))
    }

    fn node(&mut self, path: &Path) -> Node {
        if let Some(node) = self.nodes.get(path.as_os_str()) {
            return node.clone();
        }
        // Treat /proc/PID as missing. The run will not have these processes, and its manifest must not reveal their
        // open files.
        let within_proc = path.as_os_str().as_bytes().strip_prefix(b"/proc/");
        let first_name = within_proc.and_then(|rest| rest.split(|&byte| byte == b'/').next());
        let node = match path.symlink_metadata() {
            _ if first_name.is_some_and(|name| name.iter().all(u8::is_ascii_digit)) => Node::Missing,
            Ok(status) if status.is_symlink() => {
                path.read_link().map_or(Node::Missing, |target| Node::Link { by_root: status.uid() == 0, target })
            }
            Ok(status) => Node::Plain { by_root: status.uid() == 0 },
            Err(_) => Node::Missing,
        };
        self.nodes.insert(path.into(), node.clone());
        node
    }
}

/// Whether a resolved path is beneath `/proc`. This byte comparison avoids most of the slower comparisons by component.
fn is_in_proc(real: &Path) -> bool {
    real.as_os_str().as_bytes().starts_with(b"/proc/")
}

/// Returns the pattern for `rest` beneath `real`. `/proc/self` becomes a glob for any PID, because the kernel sees the
/// number, and the run's `/proc` lists only its own processes.
fn pattern_at(real: &Path, rest: &[Part]) -> Pattern {
    let mut pattern = Pattern::beneath(real, rest);
    if is_in_proc(real)
        && real.starts_with(PROC_SELF)
        && let (Pattern::Path(parts), Ok(number)) = (&mut pattern, Glob::parse("[0-9]*"))
    {
        parts[1] = Part::Glob(number.into());
    }
    pattern
}

fn add_new(patterns: &mut Vec<Pattern>, more: Vec<Pattern>) {
    if more.is_empty() {
        return;
    }
    let more: BTreeSet<Pattern> = more.into_iter().collect();
    let known: BTreeSet<&Pattern> = patterns.iter().collect();
    let new: Vec<Pattern> = more.into_iter().filter(|pattern| !known.contains(pattern)).collect();
    patterns.extend(new);
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_fast_path_is_taken_only_where_following_links_would_change_nothing() {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        std::fs::create_dir_all(top.join("dir/dir")).unwrap();
        for (link, target) in [("link", "dir"), ("dir/link", "../absent"), ("dir/dir/link", "link")] {
            symlink(target, top.join(link)).unwrap();
        }
        let names = ["dir", "link", "absent", "..", "*"];
        let mut taken = [0, 0];
        for start in [&top, Path::new("/proc"), Path::new("/proc/self"), Path::new("/proc/thread-self")] {
            for number in 0..names.len().pow(3) {
                let rest = [1, 5, 25].map(|place| Part::parse(names[number / place % 5]).unwrap());
                let pattern = Pattern::beneath(start, &rest);
                let mut links = Links::default();
                let is_free = links.is_free_of_links(&pattern);
                taken[usize::from(is_free)] += 1;
                if is_free {
                    assert_eq!(links.trusted(&pattern).as_ref(), Some(&pattern));
                    let Pattern::Path(literal) = Pattern::literal(&pattern.split().unwrap().0) else { panic!() };
                    let mut targets = Vec::new();
                    links.find_targets(&literal, std::slice::from_ref(&top), &[], &mut targets);
                    assert_eq!(targets, [], "{pattern}");
                }
            }
        }
        assert!(taken.iter().all(|&count| count > 20), "{taken:?}");
    }

    #[test]
    fn a_directory_counts_once_against_the_limit_however_many_patterns_look_in_it() {
        const FILES: usize = 500;
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        for number in 0..FILES {
            std::fs::write(top.join(number.to_string()), "").unwrap();
        }
        symlink("7", top.join("a.key")).unwrap();
        let patterns = vec![Pattern::beneath(&top, &[Part::parse("*.key").unwrap()]); 2 * MAX_ENTRIES / FILES];
        let rule = Rule { patterns, ..Rule::default() };
        let mut links = Links::default();
        assert_eq!(links.targets(&rule, &[], &[]), vec![Pattern::literal(&top.join("7")); rule.patterns.len()]);
        assert_eq!(links.warnings, [""; 0]);
    }
}
