//! Finds the existing files on which the Landlock tier enforces a deny or a guard by mounting over them.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::os::unix::fs::FileTypeExt as _;
use std::path::{Path, PathBuf};

use agsh_base::error::{Error, Result};
use agsh_common::rights::Rights;
use agsh_policy::links::Links;
use agsh_policy::{Evaluator, Kind, PathRule};

use crate::paths::MAX_ENTRIES;

/// A placeholder for any new entry in a directory. Only a pattern that matches every name matches it.
const ANY_NAME: &str = "\u{1}";

/// The restriction that a mount puts on a file or a directory tree. Mounts are made in the order of these variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MountRestriction {
    NoExec,
    ReadOnly,
    /// The path is replaced by an empty file or directory that nobody may open.
    Hidden,
}

impl MountRestriction {
    /// Returns the mount that enforces a rule of this kind, if any can.
    pub fn of(kind: Kind) -> Option<Self> {
        match kind {
            Kind::Deny | Kind::NetDeny => Some(Self::Hidden),
            Kind::DenyWrite | Kind::Vetted | Kind::RestoreOnly => Some(Self::ReadOnly),
            Kind::ExecDeny => Some(Self::NoExec),
            _ => None,
        }
    }

    fn removed_rights(self) -> Rights {
        match self {
            Self::NoExec => Rights::EXEC | Rights::MAP,
            Self::ReadOnly => Rights::WRITE | Rights::WRITE_DIR | Rights::REMOVE,
            Self::Hidden => Rights::ALL,
        }
    }
}

/// The mounts that a run needs, with their paths.
#[derive(Default)]
pub struct RestrictingMounts(BTreeSet<(MountRestriction, PathBuf)>);

impl RestrictingMounts {
    /// Finds the mounts for a manifest. It reads the files that the manifest names, so it must be called as the run's
    /// user.
    pub fn find(evaluator: &Evaluator, rules: &[PathRule]) -> Result<Self> {
        let rules: Vec<_> = rules.iter().filter(|rule| !rule.is_abstract()).collect();
        let mut finder = Finder {
            evaluator,
            rules: &rules,
            entries_left: MAX_ENTRIES,
            links: Links::default(),
            covers: Self::default(),
        };
        // Sorted order puts each directory before its contents, so that one mount can cover them all.
        let mut pending = finder.candidates()?;
        while let Some(path) = pending.pop_first() {
            pending.extend(finder.add_mounts(&path)?);
        }
        Ok(finder.covers)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(MountRestriction, PathBuf)> {
        self.0.iter()
    }

    /// Whether a mount at or above `path` removes any of the rights in `need`.
    pub fn denies(&self, path: &Path, need: Rights) -> bool {
        let is_on_the_way = |cover| path.ancestors().any(|above| self.0.contains(&(cover, above.into())));
        [MountRestriction::Hidden, MountRestriction::ReadOnly, MountRestriction::NoExec]
            .into_iter()
            .any(|cover| cover.removed_rights().intersects(need) && is_on_the_way(cover))
    }
}

struct Finder<'a> {
    evaluator: &'a Evaluator,
    rules: &'a [&'a PathRule],
    entries_left: usize,
    links: Links,
    covers: RestrictingMounts,
}

impl Finder<'_> {
    /// Returns the paths that some rule may restrict. The evaluator decides later whether each really is restricted.
    fn candidates(&mut self) -> Result<BTreeSet<PathBuf>> {
        let mut found = Vec::new();
        let restricts = |rule: &&PathRule| {
            if rule.is_carve_out { rule.kind == Kind::Write } else { MountRestriction::of(rule.kind).is_some() }
        };
        // `refs/agsh` gets no mount, because git locks these refs whenever it packs refs or expires reflogs.
        let is_lockable = |rule: &&PathRule| rule.prefix.ends_with("refs/agsh");
        // Rules with `**` are skipped, since they would need a walk of the whole tree. Sealing has already walked the
        // workspace, and its findings are added below.
        for rule in
            self.rules.iter().copied().filter(restricts).filter(|rule| !rule.has_any_depth() && !is_lockable(rule))
        {
            let mut pending = vec![rule.prefix.clone()];
            while let Some(path) = pending.pop() {
                if rule.covers(&path) {
                    found.push(path);
                } else if rule.reaches_beneath(&path) {
                    pending.extend(self.list(&path)?);
                    if rule.covers(&path.join(ANY_NAME)) {
                        found.push(path);
                    }
                }
            }
        }
        for path in &self.evaluator.sealed().survey.restricted {
            // The parent is a candidate too, since the rule may cover every name in it.
            found.extend(path.ancestors().take(2).map(PathBuf::from));
        }
        // Most of the guarded paths do not exist, and comparing paths is slow.
        Ok(found.into_iter().filter(|path| self.links.may_exist(path)).collect())
    }

    /// Adds the mounts that `path` needs. If it is a directory with an exception inside, returns its entries, which
    /// must then be handled one by one.
    fn add_mounts(&mut self, path: &Path) -> Result<Vec<PathBuf>> {
        let Ok(found) = path.symlink_metadata() else { return Ok(Vec::new()) };
        let mut has_exception = false;
        for (cover, need) in [
            (MountRestriction::Hidden, Rights::READ),
            (MountRestriction::ReadOnly, Rights::WRITE),
            (MountRestriction::NoExec, Rights::EXEC),
        ] {
            if self.covers.denies(path, need) || !self.needs_mount(cover, path, &found) {
                continue;
            }
            if found.is_dir() && self.has_exception_beneath(path, need) {
                has_exception = true;
            } else {
                self.covers.0.insert((cover, path.into()));
            }
        }
        if has_exception { self.list(path) } else { Ok(Vec::new()) }
    }

    fn needs_mount(&self, cover: MountRestriction, path: &Path, found: &Metadata) -> bool {
        let is_granted =
            |kind| self.rules.iter().any(|rule| rule.kind == kind && !rule.is_carve_out && rule.covers(path));
        let refuses = |path: &Path, need| !self.evaluator.decide_on_host(path, need).allowed;
        match cover {
            // A rule on a symlink applies only to its name. Sealing has added a separate rule for its target.
            MountRestriction::Hidden | MountRestriction::NoExec if found.is_symlink() => false,
            MountRestriction::Hidden if found.file_type().is_socket() => self.is_denied(path, Rights::UNIX),
            MountRestriction::Hidden => self.is_denied(path, Rights::READ),
            MountRestriction::NoExec => is_granted(Kind::Exec) && self.is_denied(path, Rights::EXEC),
            MountRestriction::ReadOnly if !is_granted(Kind::Write) => false,
            // A directory such as `.git/hooks` is not restricted itself, but no entry may be created in it.
            MountRestriction::ReadOnly if found.is_dir() => {
                let entry = path.join(ANY_NAME);
                let takes_directories =
                    !refuses(&entry, Rights::WRITE_DIR) && !self.evaluator.is_under(Kind::RestoreOnly, &entry);
                refuses(&entry, Rights::WRITE) && !takes_directories
            }
            MountRestriction::ReadOnly => refuses(path, Rights::WRITE),
        }
    }

    fn is_denied(&self, path: &Path, need: Rights) -> bool {
        self.evaluator.decide_on_host(path, need).by_deny
    }

    /// Whether a carve-out or `unguard` names a path beneath `directory` that keeps `need`. Carve-outs with wildcards
    /// are ignored: one could match any new name, and so would leave the whole directory open.
    fn has_exception_beneath(&self, directory: &Path, need: Rights) -> bool {
        let carve_outs = self.rules.iter().filter(|rule| rule.is_carve_out && rule.is_literal && rule.kind.restricts());
        let mut exceptions =
            carve_outs.map(|rule| rule.prefix.clone()).chain(self.evaluator.sealed().unguarded_prefixes());
        exceptions.any(|path| path.starts_with(directory) && path != directory && !self.is_denied(&path, need))
    }

    fn list(&mut self, directory: &Path) -> Result<Vec<PathBuf>> {
        if !directory.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            return Ok(Vec::new());
        }
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        let paths: Vec<_> = entries.take(self.entries_left + 1).map(|entry| entry.path()).collect();
        self.entries_left = self.entries_left.checked_sub(paths.len()).ok_or_else(|| {
            Error::new(format!(
                "the denies in {} make the landlock tier look at over {MAX_ENTRIES} files; name directories instead",
                directory.display()
            ))
        })?;
        Ok(paths)
    }
}
