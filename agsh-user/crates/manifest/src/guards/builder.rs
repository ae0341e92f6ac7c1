//! Collects the guard rules that depend on which files exist when a run starts.

use std::path::Path;

use agsh_common::rights::Rights;
use agsh_policy::error::Error;
use agsh_policy::evaluator::hits;
use agsh_policy::groups::group;
use agsh_policy::{
    Author, Effect, Kind, Links, List, PROJECT_TOP, PathVariables, Pattern, Repository, Rule, SealedManifest, Subject,
};

use crate::guards::files::is_device;
use crate::guards::scan::Scan;

/// Adds guard rules to a sealed manifest. New rules are buffered in `lists` until [`Self::apply`] is called.
pub(crate) struct GuardBuilder<'a> {
    pub sealed: &'a mut SealedManifest,
    pub links: &'a mut Links,
    lists: Vec<List>,
}

impl<'a> GuardBuilder<'a> {
    pub(crate) fn new(sealed: &'a mut SealedManifest, links: &'a mut Links) -> Self {
        Self { sealed, links, lists: Vec::new() }
    }

    /// Returns the rights that are granted and not denied on the host's `path`, by the rules that have been applied so
    /// far.
    pub(crate) fn rights_at(&self, path: &Path) -> Rights {
        if self.sealed.private_dir_of(path).is_some() {
            return Rights::NONE;
        }
        hits(self.sealed, &Subject::path(path)).iter().fold(Effect::default(), |sum, hit| sum | hit.effect).declared()
    }

    /// As [`Self::rights_at`], for deciding whether `path` needs a guard. A run that observes is not held by its own rules.
    pub(crate) fn exposed_at(&self, path: &Path) -> Rights {
        if self.sealed.observing.is_none() || self.sealed.private_dir_of(path).is_some() {
            return self.rights_at(path);
        }
        let holding =
            hits(self.sealed, &Subject::path(path)).into_iter().filter(|hit| hit.list.author != Author::Manifest);
        holding.fold(Effect::of(Kind::Write), |sum, hit| sum | hit.effect).declared()
    }

    /// Adds `pattern` to the buffered list of this kind and author, under a rule with the origin and text of
    /// `template`.
    pub(crate) fn add(&mut self, (kind, author): (Kind, Author), template: &Rule, pattern: Pattern) {
        let is_target = |list: &List| list.kind == kind && list.author == author && list.carve_outs.is_empty();
        let index = self.lists.iter().position(is_target).unwrap_or_else(|| {
            self.lists.push(List::new(kind, author, Vec::new()));
            self.lists.len() - 1
        });
        let rules = &mut self.lists[index].rules;
        match rules.iter_mut().find(|rule| (&rule.origin, &rule.text) == (&template.origin, &template.text)) {
            Some(rule) if rule.patterns.contains(&pattern) => {}
            Some(rule) => rule.patterns.push(pattern),
            None => rules.push(Rule { patterns: vec![pattern], ..template.clone() }),
        }
    }

    /// Protects the file that `path` resolves to, and each symbolic link that is followed on the way. Paths that the
    /// run cannot write need no rule, and are skipped.
    pub(crate) fn protect(&mut self, path: &Path, template: &Rule) {
        let Some((real, way)) = self.links.resolve_path(path) else { return };
        for path in way.into_iter().chain([real]) {
            if self.exposed_at(&path).contains(Rights::WRITE) && !is_device(&path) {
                self.protect_exact_path(&path, template);
            }
        }
    }

    /// Keeps the run from changing or removing `path` itself, without following links.
    pub(crate) fn protect_exact_path(&mut self, path: &Path, template: &Rule) {
        for kind in [Kind::RestoreOnly, Kind::NoRemove] {
            self.add((kind, Author::Found), template, Pattern::literal(path));
        }
    }

    /// Grants the rights of `kind` on `path`, unless the run has them already. If `path` is inside a private directory,
    /// it is also mounted back in.
    pub(crate) fn grant(&mut self, kind: Kind, path: &Path, reason: &str) {
        if path.to_str().is_some() && !self.rights_at(path).contains(Effect::of(kind).granted) {
            self.add((kind, Author::Link), &Rule::built_in(path, reason), Pattern::literal(path));
            if self.sealed.private_dir_of(path).is_some_and(|private| private != path) {
                self.sealed.kept.retain(|kept| !kept.starts_with(path));
                self.sealed.kept.push(path.into());
                self.sealed.kept.sort();
            }
        }
    }

    /// Applies the guards for the top of a project to each repository that is nested in the workspace.
    pub(crate) fn guard_nested_work_trees(
        &mut self,
        repositories: &[Repository],
        scan: &mut Scan,
        places: &PathVariables,
    ) -> Result<(), Error> {
        /// Each work tree adds about 130 patterns to the manifest.
        const MAX_WORK_TREES: usize = 8;
        let tops = repositories.iter().map(|repository| repository.work_tree.as_path());
        for top in tops.filter(|top| top.starts_with(places.workspace) && *top != places.workspace).take(MAX_WORK_TREES)
        {
            let lists = group(PROJECT_TOP, &PathVariables { workspace: top, ..*places }, Author::Found)?;
            for rule in lists.iter().flat_map(|list| &list.rules) {
                for pattern in &rule.patterns {
                    self.add((Kind::RestoreOnly, Author::Found), rule, pattern.clone());
                }
                scan.restricted
                    .extend(rule.patterns.iter().filter_map(Pattern::as_literal).filter(|path| path.exists()));
            }
        }
        Ok(())
    }

    /// Forbids removing the guarded files that exist when the run starts. A rule for a file's exact path also keeps its
    /// parent directories from being renamed. Guarded files that appear later stay removable, so that the run can
    /// delete what it has cloned.
    pub(crate) fn forbid_removal(&mut self, scan: &Scan) {
        /// The limit on the total length of the paths, since each byte can cost one state in the kernel's table. Paths
        /// closest to the top of the workspace come first.
        const MAX_BYTES: usize = 1000;
        let mut bytes = 0;
        for path in &scan.restricted {
            let hits = hits(self.sealed, &Subject::path(path));
            let guard =
                hits.iter().find(|hit| hit.list.kind == Kind::RestoreOnly && !hit.effect.is_protected_ancestor());
            let Some((list, rule)) = guard.map(|hit| (hit.list.clone(), hit.rule.clone())) else { continue };
            bytes += path.as_os_str().len() - self.sealed.workspace.as_os_str().len();
            if bytes > MAX_BYTES {
                // The remaining paths do not fit, so removal is forbidden for every name that this guard list matches.
                self.lists.push(List { kind: Kind::NoRemove, author: Author::Found, ..list });
                return;
            }
            self.add((Kind::NoRemove, Author::Found), &rule, Pattern::literal(path));
        }
    }

    /// Moves the buffered rules into the manifest, where [`Self::rights_at`] sees them.
    pub(crate) fn apply(&mut self) {
        for list in std::mem::take(&mut self.lists) {
            if !self.sealed.lists.contains(&list) {
                self.sealed.lists.push(list);
            }
        }
    }
}

/// Returns a guard rule for one path that was found while sealing.
pub(crate) fn guard_rule(path: &Path, reason: &str) -> Rule {
    Rule { origin: "guard".into(), ..Rule::built_in(path, reason) }
}
