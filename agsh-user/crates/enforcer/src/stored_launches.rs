//! Keeps the launches that users store for a trigger or for chat.
//!
//! The broker decides when a stored launch is used, but cannot create or change one. So the user of every run still
//! comes from the kernel, for that user's own connection.

use std::fs::{self, DirBuilder, File};
use std::os::fd::AsRawFd as _;
use std::os::unix::fs::{DirBuilderExt as _, MetadataExt as _, OpenOptionsExt as _};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use agsh_base::atomic_file;
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::sync::lock;
use agsh_ipc::account::Account;
use agsh_ipc::launch::{Reply, StoredLaunch, StoredLaunchAction};
use agsh_ipc::run::RunId;
use agsh_ipc::unattended::LauncherInit;
use agsh_sys::peer::Peer;
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use crate::replies::Response;
use crate::state::Enforcer;
use crate::{admission, user_helpers};

/// The format version of the files. It covers [`StoredLaunch`] and everything inside one, such as the sealed manifest.
const FORMAT: u32 = 1;
/// How many launches one user may store, which is twice the limit on triggers. Each can take a few MiB of root's disk.
const MAX_PER_USER: usize = 128;
/// The size limit of a launch as JSON, in which one byte of the request can take six.
const MAX_BYTES: usize = 4 << 20;
/// A launch that the broker has not claimed within this time was left by a command that died.
const CLAIM_TIMEOUT: Duration = Duration::from_mins(5);
/// The file extensions of a stored launch before and after the broker claims it.
const OFFERED: &str = "offered";
const CLAIMED: &str = "json";

#[derive(Serialize, Deserialize)]
struct StoredEntry {
    user: String,
    account: Account,
    #[serde(rename = "warrant")]
    stored: StoredLaunch,
}

/// One user's stored launches. Their directory is inside the broker's, so the broker could replace it with another. It
/// is therefore opened once, checked to belong to the enforcer, and then used only through that descriptor.
struct LaunchStore {
    root: File,
    uid: u32,
}

impl LaunchStore {
    fn open(enforcer: &Enforcer, uid: u32) -> Result<Self> {
        let path = enforcer.home.state.join("warrants");
        let _ = DirBuilder::new().mode(0o700).create(&path);
        let opened = File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(&path);
        let root = opened.context(format_args!("cannot open {}", path.display()))?;
        if !root.metadata().is_ok_and(|found| found.uid() == geteuid().as_raw() && found.mode() & 0o777 == 0o700) {
            return Err(Error::new(format!("{} must belong to the enforcer's user, with mode 700", path.display())));
        }
        Ok(Self { root, uid })
    }

    fn directory(&self) -> PathBuf {
        format!("/proc/self/fd/{}/{}", self.root.as_raw_fd(), self.uid).into()
    }

    fn path(&self, id: RunId, state: &str) -> PathBuf {
        self.directory().join(format!("{id}.{state}"))
    }

    fn read(&self, id: RunId, state: &str) -> Result<StoredEntry> {
        atomic_file::load::<Option<StoredEntry>>(&self.path(id, state), FORMAT)?
            .ok_or_else(|| Error::new(format!("there is no stored launch {id}")))
    }

    /// Removes the launches that were not claimed in time, and returns how many files are left.
    fn remove_unclaimed(&self) -> usize {
        let is_stale = |path: &PathBuf| {
            let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
            path.extension().is_some_and(|state| state != CLAIMED) && age() > Some(CLAIM_TIMEOUT)
        };
        let Ok(entries) = fs::read_dir(self.directory()) else { return 0 };
        let mut remaining = 0;
        for entry in entries.flatten() {
            let path = entry.path();
            if is_stale(&path) && fs::remove_file(&path).is_ok() {
                continue;
            }
            remaining += 1;
        }
        remaining
    }
}

/// Stores a launch for the user of `peer`, and returns the id by which the broker can claim it.
pub(crate) fn store(enforcer: &Enforcer, peer: &Peer, mut stored: StoredLaunch) -> Result<RunId> {
    // The launch is also checked each time that it is used, against the floor and the ceiling of that time.
    let user = admission::check_launch(enforcer, peer, &mut stored.launch, None)?;
    if serde_json::to_vec(&stored).context("cannot encode the stored launch")?.len() > MAX_BYTES {
        return Err(Error::new(format!("the manifest, command and variables to keep are over {MAX_BYTES} bytes")));
    }
    let launches = LaunchStore::open(enforcer, peer.uid)?;
    // The lock makes counting the files and adding one a single step.
    let user_state = enforcer.user_state(peer.uid);
    let _guard = lock(&user_state.recent_seals);
    if launches.remove_unclaimed() >= MAX_PER_USER {
        return Err(Error::new(format!(
            "a user may have {MAX_PER_USER} stored launches; remove a trigger, or wait five minutes"
        )));
    }
    let id = RunId::random().context("cannot name the stored launch")?;
    let entry = StoredEntry { user: user.name, account: Account::of(peer), stored };
    atomic_file::store(&launches.path(id, OFFERED), FORMAT, &entry)?;
    Ok(id)
}

/// Carries out the broker's request about a stored launch of the user `uid`.
pub(crate) fn serve(
    enforcer: &Enforcer,
    peer: &Peer,
    uid: u32,
    id: RunId,
    action: StoredLaunchAction,
) -> Result<Response> {
    if peer.uid != enforcer.broker.uid {
        return Err(Error::new("only the broker uses stored launches"));
    }
    let launches = LaunchStore::open(enforcer, uid)?;
    match action {
        StoredLaunchAction::Claim => {
            let launch = launches.read(id, OFFERED)?.stored.launch;
            fs::rename(launches.path(id, OFFERED), launches.path(id, CLAIMED))
                .and_then(|()| File::open(launches.directory())?.sync_all())
                .context("cannot claim the stored launch")?;
            Ok(Response::new(Reply::Claimed(Box::new(launch))))
        }
        StoredLaunchAction::Drop => {
            for state in [OFFERED, CLAIMED] {
                let _ = fs::remove_file(launches.path(id, state));
            }
            Ok(Response::new(Reply::Done))
        }
        StoredLaunchAction::Start => {
            let socket = start_launcher(enforcer, uid, launches.read(id, CLAIMED)?)?;
            Ok(Response::with_socket(Reply::Done, socket))
        }
    }
}

/// Starts an unattended launcher as the user who stored `entry`, and returns the socket to it.
fn start_launcher(enforcer: &Enforcer, uid: u32, entry: StoredEntry) -> Result<UnixStream> {
    let StoredEntry { user, mut account, stored } = entry;
    // The uid may have been given to another user since the launch was stored.
    if admission::look_up_user(uid, &stored.launch.sealed)?.name != user {
        return Err(Error::new(format!("uid {uid} is no longer the user {user}")));
    }
    account.leave_former_groups()?;
    user_helpers::start(
        enforcer,
        "unattended",
        &account,
        &LauncherInit { home: enforcer.home.moved_to.clone(), stored },
    )
}
