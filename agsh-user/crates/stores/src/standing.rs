//! Standing approvals, which also answer later requests for the same rights, by the same user, under the same sealed
//! manifest.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use agsh_api::proto::CapabilityRequest;
use agsh_base::atomic_file;
use agsh_base::error::{Error, Result};
use agsh_base::sync::lock;
use agsh_sys::clock;
use serde::{Deserialize, Serialize};

use crate::request_status::EXPIRED;
use crate::validity::{self, Validity};

/// The version of the file's format.
const FORMAT: u32 = 1;
/// The number is limited because each request is compared with every standing approval.
const MAX_STANDING: usize = 4096;

#[derive(Clone, Serialize, Deserialize)]
pub struct StandingApproval {
    /// The id of the request that a person approved.
    pub id: String,
    run_id: String,
    pub uid: u32,
    user: String,
    /// The manifest's hash, followed for a child run by the hashes of its ancestors' manifests.
    manifest_sha256: String,
    rights: Vec<String>,
    reason: String,
    by: String,
    pub note: String,
    requested_unix_nano: i64,
    /// How long each grant lasts.
    seconds: u64,
    pub until_unix_nano: i64,
    /// The id of the boot in which the approval was given, and its deadline on that boot's clock.
    #[serde(default)]
    boot: Option<(i64, i64)>,
}

impl StandingApproval {
    pub fn of(request: &CapabilityRequest, manifest_sha256: &str, duration: Duration) -> Self {
        let CapabilityRequest {
            id,
            run_id,
            uid,
            user,
            rights,
            reason,
            decided_by: by,
            note,
            requested_unix_nano,
            standing_until_unix_nano,
            ..
        } = request.clone();
        let manifest_sha256 = manifest_sha256.into();
        let seconds = duration.as_secs();
        Self {
            id,
            run_id,
            uid,
            user,
            manifest_sha256,
            rights,
            reason,
            by,
            note,
            requested_unix_nano,
            seconds,
            until_unix_nano: standing_until_unix_nano,
            boot: Some((clock::boot_id(), validity::to_since_boot(standing_until_unix_nano))),
        }
    }

    fn is_for(&self, uid: u32, manifest_sha256: &str, rights: &[String]) -> bool {
        self.uid == uid && self.manifest_sha256 == manifest_sha256 && self.rights == rights
    }

    fn validity(&self) -> Validity {
        Validity {
            from_unix_nano: self.requested_unix_nano,
            until_unix_nano: self.until_unix_nano,
            until_since_boot: self.boot.filter(|&(boot, _)| boot == clock::boot_id()).map(|(_, until)| until),
        }
    }

    /// Returns how long a grant that is made under this approval would last, or `None` if the approval has expired.
    pub fn duration(&self) -> Option<Duration> {
        Some(self.validity().remaining()?.min(Duration::from_secs(self.seconds)))
    }

    /// Returns the `decided_by` of a request that this approval answers.
    pub fn label(&self) -> String {
        format!("standing approval {}", self.id)
    }

    /// Rebuilds the original request, for listings after that request's run has ended.
    pub fn describe(&self) -> CapabilityRequest {
        let Self {
            id,
            run_id,
            uid,
            user,
            rights,
            reason,
            by: decided_by,
            note,
            requested_unix_nano,
            until_unix_nano,
            ..
        } = self.clone();
        let status = EXPIRED.into();
        CapabilityRequest {
            id,
            run_id,
            uid,
            user,
            status,
            reason,
            rights,
            requested_unix_nano,
            decided_by,
            note,
            standing_until_unix_nano: until_unix_nano,
            ..CapabilityRequest::default()
        }
    }
}

pub struct StandingApprovals {
    path: PathBuf,
    /// Held from reading the file until it is written.
    write_lock: Mutex<()>,
}

impl StandingApprovals {
    pub fn at(state: &Path) -> Self {
        Self { path: state.join("standing.json"), write_lock: Mutex::default() }
    }

    /// Loads the approvals, including those that have expired only by the wall clock, which may be wrong.
    fn kept(&self) -> Result<Vec<StandingApproval>> {
        let mut all: Vec<StandingApproval> = atomic_file::load(&self.path, FORMAT)?;
        all.retain(|approved| approved.validity().until_since_boot.is_none_or(|until| until > validity::since_boot()));
        Ok(all)
    }

    /// Lists the approvals that have not expired.
    pub fn list(&self) -> Result<Vec<StandingApproval>> {
        let mut all = self.kept()?;
        all.retain(|approved| approved.validity().remaining().is_some());
        Ok(all)
    }

    pub fn find(&self, uid: u32, manifest_sha256: &str, rights: &[String]) -> Result<Option<StandingApproval>> {
        Ok(self.list()?.into_iter().rfind(|approval| approval.is_for(uid, manifest_sha256, rights)))
    }

    pub fn check_room(&self) -> Result<()> {
        if self.list()?.len() >= MAX_STANDING {
            return Err(Error::new(format!("a host may have {MAX_STANDING} standing approvals; revoke one first")));
        }
        Ok(())
    }

    pub fn add(&self, new: StandingApproval) -> Result<()> {
        let _changing = lock(&self.write_lock);
        let mut all = self.kept()?;
        if all.len() >= MAX_STANDING
            && let Some(oldest) = all.iter().position(|approved| approved.validity().remaining().is_none())
        {
            all.remove(oldest);
        }
        all.push(new);
        atomic_file::store(&self.path, FORMAT, &all)
    }

    /// Removes the first approval that is `wanted`, and any other for the same user, manifest and rights, which would
    /// otherwise go on answering in its place.
    pub fn remove(&self, wanted: impl Fn(&StandingApproval) -> bool) -> Result<Vec<StandingApproval>> {
        let _changing = lock(&self.write_lock);
        let all = self.kept()?;
        let Some(first) = all.iter().find(|approval| wanted(approval)).cloned() else { return Ok(Vec::new()) };
        let (removed, kept): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|approval| approval.is_for(first.uid, &first.manifest_sha256, &first.rights));
        atomic_file::store(&self.path, FORMAT, &kept)?;
        Ok(removed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_grant_outlasts_the_approval_that_it_is_made_under() {
        let lasts = |seconds_left: i64| {
            let standing_until_unix_nano = clock::now_unix_nano() + seconds_left * 1_000_000_000;
            let request = CapabilityRequest { standing_until_unix_nano, ..CapabilityRequest::default() };
            StandingApproval::of(&request, "", Duration::from_hours(10)).duration().map(|time| time.as_secs() / 3600)
        };
        assert_eq!([100 * 3600, 3 * 3600 + 1800, 0, -5].map(lasts), [Some(10), Some(3), None, None]);
    }
}
