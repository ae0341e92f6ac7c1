//! Keeps a child run within the rights of its parent.

use std::path::Path;

use agsh_common::rights::Rights;
use agsh_patterns::pattern::Subject;

use crate::error::Error;
use crate::evaluate::hits::{hits, missing};
use crate::model::grant::{Grant, RequestedRights};
use crate::model::rules::{Author, Kind, List};
use crate::model::sealed::SealedManifest;
use crate::model::survey::Survey;
use crate::subset::manifest::find_counterexample;
use crate::subset::search::Counterexample;

/// Returns the time until which `child` can hold `requested` in addition to `child_grants`, and still allow no more
/// than `parent` with `parent_grants`. All of those grants must be in force now. Fails if the child cannot hold it at
/// all.
pub fn grant_expiry(
    child: &SealedManifest,
    child_grants: &[&Grant],
    requested: &RequestedRights,
    parent: &SealedManifest,
    parent_grants: &[&Grant],
) -> Result<u64, Error> {
    let mut ends: Vec<u64> = parent_grants.iter().map(|grant| grant.until_nanos).chain([u64::MAX]).collect();
    ends.sort_unstable();
    ends.dedup();
    let mut start = 0;
    let mut expiry = None;
    for end in ends {
        // The parent's rights are constant from `start` to `end`, and the child's are widest at `start`.
        let child_grants = child_grants.iter().filter(|grant| grant.until_nanos > start).map(|grant| &grant.requested);
        let held =
            parent.widened(parent_grants.iter().filter(|grant| grant.until_nanos >= end).map(|grant| &grant.requested));
        match find_counterexample(&without_trust_grant(&child.widened(child_grants.chain([requested]))), &held)? {
            None => {
                start = end;
                expiry = Some(end);
            }
            Some(excess) => return expiry.ok_or_else(|| above_parent_error(excess)),
        }
    }
    Ok(u64::MAX)
}

pub fn above_parent_error(Counterexample { rule, example, .. }: Counterexample) -> Error {
    Error::AboveParent { rule, example }
}

pub fn is_built_in_grant(list: &List) -> bool {
    list.author == Author::BuiltIn && list.kind.grants()
}

/// Returns `child` without the built-in grant to read the proxy's certificates, which a parent with no proxy lacks.
pub fn without_trust_grant(child: &SealedManifest) -> SealedManifest {
    let mut child = child.clone();
    child.lists.retain(|list| !(is_built_in_grant(list) && list.kind == Kind::Read));
    child
}

impl Survey {
    /// Adds the parent's stand-ins and restricted paths, which enforce the denies that a child inherits. Drops the
    /// child's own stand-in for any file that the parent cannot read.
    pub fn inherit(&mut self, parent: &SealedManifest) {
        let is_readable = |path: &Path| missing(&hits(parent, &Subject::path(path)), Rights::READ) == Rights::NONE;
        self.stand_ins.retain(|stand_in| is_readable(&stand_in.path));
        self.stand_ins.extend(parent.survey.stand_ins.iter().cloned());
        self.restricted.extend(parent.survey.restricted.iter().cloned());
        self.restricted.sort();
        self.restricted.dedup();
    }
}
