//! Collects the guard rules that depend on which files exist when a run starts.

use std::path::Path;

use agsh_common::rights::Rights;
use agsh_policy::error::Error;
use agsh_policy::evaluator::hits;
use agsh_policy::groups::group;
use agsh_policy::{
    Author, Effect, Kind, Links, List, PROJECT_TOP, Pattern, Places, Repository, Rule, SealedManifest, Subject,
};

use crate::guards::files::is_device;
use crate::guards::scan::Scan;

/// Collects the rules that the files at the start call for.
pub(crate) struct GuardBuilder<'a> {
    pub sealed: &'a mut SealedManifest,
    pub links: &'a mut Links,
    lists: Vec<List>,
}

impl<'a> GuardBuilder<'a> {
    pub(crate) fn new(sealed: &'a mut SealedManifest, links: &'a mut Links) -> Self {
        Self { sealed, links, lists: Vec::new() }
    }

    /// What is granted at `path` and not denied, by the rules that have been applied so far.
    pub(crate) fn rights_at(&self, path: &Path) -> Rights {
        if self.sealed.private_dir_of(path).is_some() {
            return Rights::NONE;
        }
        hits(self.sealed, &Subject::path(path)).iter().fold(Effect::default(), |sum, hit| sum | hit.effect).declared()
    }

    /// Adds `pattern` to a rule that is cited as `template` is.
    pub(crate) fn add(&mut self, (kind, author): (Kind, Author), template: &Rule, pattern: Pattern) {
        let index = self
            .lists
            .iter()
            .position(|list| (list.kind, list.author) == (kind, author) && list.carve_outs.is_empty())
            .unwrap_or_else(|| {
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

    /// Guards the file that `path` leads to, and each link on the way there, as far as the run could change them.
    pub(crate) fn protect(&mut self, path: &Path, template: &Rule) {
        let Some((real, way)) = self.links.way(path) else { return };
        for path in way.into_iter().chain([real]) {
            if self.rights_at(&path).contains(Rights::WRITE) && !is_device(&path) {
                self.protect_exact_path(&path, template);
            }
        }
    }

    pub(crate) fn protect_exact_path(&mut self, path: &Path, template: &Rule) {
        for kind in [Kind::RestoreOnly, Kind::NoRemove] {
            self.add((kind, Author::Found), template, Pattern::literal(path));
        }
    }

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

    /// Applies the group for the workspace's top to each repository beneath it.
    pub(crate) fn guard_nested_work_trees(
        &mut self,
        repositories: &[Repository],
        scan: &mut Scan,
        places: &Places,
    ) -> Result<(), Error> {
        /// Each takes about 130 patterns.
        const MAX_WORK_TREES: usize = 8;
        let tops = repositories.iter().map(|repository| repository.work_tree.as_path());
        for top in tops.filter(|top| top.starts_with(places.workspace) && *top != places.workspace).take(MAX_WORK_TREES)
        {
            for rule in group(PROJECT_TOP, &Places { workspace: top, ..*places }, Author::Found)?
                .iter()
                .flat_map(|list| &list.rules)
            {
                rule.patterns
                    .iter()
                    .for_each(|pattern| self.add((Kind::RestoreOnly, Author::Found), rule, pattern.clone()));
                scan.restricted
                    .extend(rule.patterns.iter().filter_map(Pattern::as_literal).filter(|path| path.exists()));
            }
        }
        Ok(())
    }

    /// A guarded name can be removed, so that the run can clear away what it has cloned. A file that is there at the
    /// start cannot, and a rule for its very path also keeps the directories above it in their places.
    pub(crate) fn forbid_removal(&mut self, scan: &Scan) {
        /// Each byte can take one state of the kernel's table. The paths nearest the top come first.
        const MAX_BYTES: usize = 1000;
        let mut bytes = 0;
        for path in &scan.restricted {
            let hits = hits(self.sealed, &Subject::path(path));
            let guard = hits.iter().find(|hit| hit.list.kind == Kind::RestoreOnly && !hit.effect.is_on_the_way());
            let Some((list, rule)) = guard.map(|hit| (hit.list.clone(), hit.rule.clone())) else { continue };
            bytes += path.as_os_str().len() - self.sealed.workspace.as_os_str().len();
            if bytes > MAX_BYTES {
                // There is no room to name the rest, so no guarded name can be removed.
                return self.lists.push(List { kind: Kind::NoRemove, author: Author::Found, ..list });
            }
            self.add((Kind::NoRemove, Author::Found), &rule, Pattern::literal(path));
        }
    }

    /// Makes what has been added count for [`Self::rights_at`].
    pub(crate) fn apply(&mut self) {
        for list in std::mem::take(&mut self.lists) {
            if !self.sealed.lists.contains(&list) {
                self.sealed.lists.push(list);
            }
        }
    }
}

/// A guard for one path that the start has found.
pub fn guard_rule(path: &Path, reason: &str) -> Rule {
    Rule { origin: "guard".into(), ..Rule::built_in(path, reason) }
}
