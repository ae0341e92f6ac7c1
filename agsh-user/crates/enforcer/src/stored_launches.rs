//! Warrants: launches that a user has left here, for a trigger or for chat. The broker says when one is used. It
//! cannot make or change one, so whom a run is for still comes from the kernel, on that user's own connection.

use std::fs::{self, DirBuilder, File};
use std::os::fd::AsRawFd as _;
use std::os::unix::fs::{DirBuilderExt as _, MetadataExt as _, OpenOptionsExt as _};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use agsh_base::atomic_file;
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::sync::lock;
use agsh_ipc::account::Account;
use agsh_ipc::launch::{Reply, StoredLaunch, StoredLaunchAction};
use agsh_ipc::run::RunId;
use agsh_ipc::unattended::LauncherInit;
use agsh_sys::peer::Peer;
use agsh_sys::wire;
use nix::sys::wait::waitpid;
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use crate::launch;
use crate::state::Enforcer;

/// It covers [`StoredLaunch`] and all that is in one, such as a sealed manifest.
const FORMAT: u32 = 1;
/// Twice the triggers that a user may have. Each can take a few MiB of root's disk.
const MAX_OF_A_USER: usize = 128;
/// As JSON, in which a byte of a message can take six.
const MAX_BYTES: usize = 4 << 20;
/// One that the broker has not claimed by then was left by a command that died.
const UNCLAIMED_FOR: Duration = Duration::from_mins(5);
/// One to watch and one to run for each trigger of a user's, and some for chats.
const MAX_DEPUTIES: usize = 160;
const OFFERED: &str = "offered";
const CLAIMED: &str = "json";

#[derive(Serialize, Deserialize)]
struct StoredEntry {
    user: String,
    account: Account,
    warrant: StoredLaunch,
}

/// One user's warrants. They lie in the broker's directory, where it could put another in place of theirs, so that
/// is opened, seen to be the enforcer's, and then used by its descriptor.
struct LaunchStore {
    top: File,
    uid: u32,
}

impl LaunchStore {
    fn open(enforcer: &Enforcer, uid: u32) -> Result<Self> {
        let path = enforcer.home.state.join("warrants");
        let _ = DirBuilder::new().mode(0o700).create(&path);
        let opened = File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(&path);
        let top = opened.context(format_args!("cannot open {}", path.display()))?;
        if !top.metadata().is_ok_and(|found| found.uid() == geteuid().as_raw() && found.mode() & 0o777 == 0o700) {
            return Err(Error::new(format!("{} must belong to the enforcer's user, with mode 700", path.display())));
        }
        Ok(Self { top, uid })
    }

    fn directory(&self) -> PathBuf {
        format!("/proc/self/fd/{}/{}", self.top.as_raw_fd(), self.uid).into()
    }

    fn path(&self, id: RunId, state: &str) -> PathBuf {
        self.directory().join(format!("{id}.{state}"))
    }

    fn read(&self, id: RunId, state: &str) -> Result<StoredEntry> {
        atomic_file::load::<Option<StoredEntry>>(&self.path(id, state), FORMAT)?
            .ok_or_else(|| Error::new(format!("there is no warrant {id}")))
    }

    /// Clears away what was never claimed, and counts the rest.
    fn tidy(&self) -> usize {
        let is_stale = |path: &PathBuf| {
            let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
            path.extension().is_some_and(|state| state != CLAIMED) && age() > Some(UNCLAIMED_FOR)
        };
        let paths = fs::read_dir(self.directory()).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(|path| !(is_stale(path) && fs::remove_file(path).is_ok())).count()
    }
}

pub(crate) fn keep(enforcer: &Enforcer, peer: &Peer, mut warrant: StoredLaunch) -> Result<Reply> {
    // Each use is admitted again, under the floor and ceiling of its day.
    let user = launch::admit(enforcer, peer, &mut warrant.launch)?;
    if serde_json::to_vec(&warrant).context("cannot encode the warrant")?.len() > MAX_BYTES {
        return Err(Error::new(format!("the manifest, command and variables to keep are over {MAX_BYTES} bytes")));
    }
    let (shelf, turns) = (LaunchStore::open(enforcer, peer.uid)?, enforcer.turns(peer.uid));
    let _turn = lock(&turns.sealing);
    if shelf.tidy() >= MAX_OF_A_USER {
        return Err(Error::new(format!(
            "a user may have {MAX_OF_A_USER} warrants; remove a trigger, or wait five minutes"
        )));
    }
    let id = RunId::random().context("cannot name the warrant")?;
    atomic_file::store(&shelf.path(id, OFFERED), FORMAT, &StoredEntry { user, account: Account::of(peer), warrant })?;
    Ok(Reply::Stored(id))
}

/// The socket is the line to a deputy.
pub(crate) fn serve(
    enforcer: &Enforcer,
    peer: &Peer,
    uid: u32,
    id: RunId,
    order: StoredLaunchAction,
) -> Result<(Reply, Option<UnixStream>)> {
    if peer.uid != enforcer.broker.uid {
        return Err(Error::new("only the broker uses warrants"));
    }
    let shelf = LaunchStore::open(enforcer, uid)?;
    match order {
        StoredLaunchAction::Claim => {
            let launch = shelf.read(id, OFFERED)?.warrant.launch;
            fs::rename(shelf.path(id, OFFERED), shelf.path(id, CLAIMED))
                .and_then(|()| File::open(shelf.directory())?.sync_all())
                .context("cannot claim the warrant")?;
            Ok((Reply::Claimed(Box::new(launch)), None))
        }
        StoredLaunchAction::Drop => {
            for state in [OFFERED, CLAIMED] {
                let _ = fs::remove_file(shelf.path(id, state));
            }
            Ok((Reply::Done, None))
        }
        StoredLaunchAction::Start => Ok((Reply::Done, Some(summon(enforcer, uid, shelf.read(id, CLAIMED)?)?))),
    }
}

fn summon(
    enforcer: &Enforcer,
    uid: u32,
    StoredEntry { user, mut account, warrant }: StoredEntry,
) -> Result<UnixStream> {
    if launch::account(uid, &warrant.launch.sealed)?.0 != user {
        return Err(Error::new(format!("uid {uid} is no longer the user {user}")));
    }
    let place = Arc::clone(&enforcer.turns(uid).deputies);
    if Arc::strong_count(&place) > MAX_DEPUTIES + 1 {
        return Err(Error::new(format!("a user's triggers and chats may have {MAX_DEPUTIES} processes at once")));
    }
    account.leave_former_groups()?;
    let helper = enforcer.start_user_helper("unattended", &account)?;
    if let Err(error) = wire::send(&helper.socket, &LauncherInit { home: enforcer.home.moved_to.clone(), warrant }) {
        helper.discard();
        return Err(error).context("cannot brief the deputy");
    }
    let pid = helper.pid;
    std::thread::Builder::new().spawn(move || (waitpid(pid, None), place)).context("cannot start a thread")?;
    Ok(helper.socket)
}
