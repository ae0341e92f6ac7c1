//! Keeps a child run within the rights of its parent.

use std::path::Path;

use agsh_common::rights::Rights;

use crate::error::Error;
use crate::evaluate::hits::{hits, missing};
use crate::model::grant::{Grant, RequestedRights};
use crate::model::pattern::Subject;
use crate::model::rules::{Author, Kind, List};
use crate::model::sealed::SealedManifest;
use crate::model::survey::Survey;
use crate::subset::manifest::find_counterexample;
use crate::subset::search::Counterexample;

/// Until when `child` can have `requested` beside what it has been `child_grants` already, and still lie inside what `parent`
/// holds with `parent_grants`. All of those hold now.
pub fn lasts(
    child: &SealedManifest,
    child_grants: &[&Grant],
    requested: &RequestedRights,
    parent: &SealedManifest,
    parent_grants: &[&Grant],
) -> Result<u64, Error> {
    let mut ends: Vec<u64> = parent_grants.iter().map(|grant| grant.until_nanos).chain([u64::MAX]).collect();
    ends.sort_unstable();
    ends.dedup();
    let (mut start, mut lasts) = (0, None);
    for end in ends {
        // From `start` to `end` the parent holds the same, and the child the most at the start.
        let child_grants = child_grants.iter().filter(|grant| grant.until_nanos > start).map(|grant| &grant.wish);
        let held =
            parent.widened(parent_grants.iter().filter(|grant| grant.until_nanos >= end).map(|grant| &grant.wish));
        match find_counterexample(&declared(&child.widened(child_grants.chain([requested]))), &held)? {
            None => (start, lasts) = (end, Some(end)),
            Some(excess) => return lasts.ok_or_else(|| refusal(excess)),
        }
    }
    Ok(u64::MAX)
}

pub fn refusal(Counterexample { rule, example, .. }: Counterexample) -> Error {
    Error::AboveParent { rule, example }
}

pub fn is_agshs_own_grant(list: &List) -> bool {
    list.author == Author::BuiltIn && list.kind.grants()
}

/// Without the right to read its own certificates, which a parent with no proxy has no use for.
pub fn declared(child: &SealedManifest) -> SealedManifest {
    let mut child = child.clone();
    child.lists.retain(|list| !(is_agshs_own_grant(list) && list.kind == Kind::Read));
    child
}

impl Survey {
    /// A child has its parent's denies, and so needs what holds them. It sees no copy of a file that its parent cannot.
    pub fn inherit(&mut self, parent: &SealedManifest) {
        let is_readable = |path: &Path| missing(&hits(parent, &Subject::path(path)), Rights::READ) == Rights::NONE;
        self.stand_ins.retain(|stand_in| is_readable(&stand_in.path));
        self.stand_ins.extend(parent.survey.stand_ins.iter().cloned());
        self.restricted.extend(parent.survey.restricted.iter().cloned());
        self.restricted.sort();
        self.restricted.dedup();
    }
}
