//! Holds the refused runs that the broker has not logged yet. Any user can cause them, so they are limited.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use agsh_ipc::batch::Refused;
use agsh_ipc::launch::Attempt;
use agsh_ipc::run::RunId;
use agsh_policy::error::in_one_line;
use agsh_sys::clock;

const MAX_PER_MINUTE: u32 = 60;
/// The most that wait for the broker.
const MAX_WAITING: usize = 256;

pub(crate) fn describe(uid: u32, parent: Option<RunId>, attempt: Attempt, reason: &str, is_reported: bool) -> Refused {
    let reason = in_one_line(reason);
    Refused { uid, parent, attempt, reason, is_reported, unix_nano: clock::now_unix_nano(), skipped: 0 }
}

struct Allowance {
    since: Instant,
    used: u32,
    skipped: u64,
}

#[derive(Default)]
pub(crate) struct Refusals {
    pub waiting: Vec<Refused>,
    users: BTreeMap<u32, Allowance>,
}

impl Refusals {
    pub(crate) fn add(&mut self, refused: Refused) {
        let now = Instant::now();
        let user = self.users.entry(refused.uid).or_insert(Allowance { since: now, used: 0, skipped: 0 });
        if now - user.since >= Duration::from_mins(1) {
            user.since = now;
            user.used = 0;
        }
        if user.used == MAX_PER_MINUTE || self.waiting.len() >= MAX_WAITING {
            user.skipped += 1;
            return;
        }
        user.used += 1;
        self.waiting.push(Refused { skipped: std::mem::take(&mut user.skipped), ..refused });
    }
}
