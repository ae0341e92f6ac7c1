//! Warrants: launches that a user has left here, for a trigger or for chat. The broker says when one is used. It
//! cannot make or change one, so whom a run is for still comes from the kernel, on that user's own connection.

use std::fs::{self, DirBuilder, File};
use std::os::fd::AsRawFd as _;
use std::os::unix::fs::{DirBuilderExt as _, MetadataExt as _, OpenOptionsExt as _};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::wait::waitpid;
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use super::cage::Account;
use super::deputy::Brief;
use super::messages::{Reply, RunId, Use, Warrant};
use super::{Enforcer, launch, process};
use crate::error::{Doing as _, Error, Result, lock};
use crate::os::peer::Peer;
use crate::store::replace;
use crate::wire;

/// It covers [`Warrant`] and all that is in one, such as a sealed manifest.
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
struct Kept {
    user: String,
    account: Account,
    warrant: Warrant,
}

/// One user's warrants. They lie in the broker's directory, where it could put another in place of theirs, so that
/// is opened, seen to be the enforcer's, and then used by its descriptor.
struct Shelf {
    top: File,
    uid: u32,
}

impl Shelf {
    fn open(enforcer: &Enforcer, uid: u32) -> Result<Self> {
        let path = enforcer.home.state.join("warrants");
        let _ = DirBuilder::new().mode(0o700).create(&path);
        let opened = File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(&path);
        let top = opened.doing(format_args!("open {}", path.display()))?;
        if !top.metadata().is_ok_and(|found| found.uid() == geteuid().as_raw() && found.mode() & 0o777 == 0o700) {
            return Err(Error(format!("{} must belong to the enforcer's user, with mode 700", path.display())));
        }
        Ok(Self { top, uid })
    }

    fn directory(&self) -> PathBuf {
        format!("/proc/self/fd/{}/{}", self.top.as_raw_fd(), self.uid).into()
    }

    fn path(&self, id: RunId, state: &str) -> PathBuf {
        self.directory().join(format!("{id}.{state}"))
    }

    fn read(&self, id: RunId, state: &str) -> Result<Kept> {
        replace::load::<Option<Kept>>(&self.path(id, state), FORMAT)?
            .ok_or_else(|| Error(format!("there is no warrant {id}")))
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

pub fn keep(enforcer: &Enforcer, peer: &Peer, mut warrant: Warrant) -> Result<Reply> {
    // Each use is admitted again, under the floor and ceiling of its day.
    let user = launch::admit(enforcer, peer, &mut warrant.launch)?;
    if serde_json::to_vec(&warrant).doing("encode the warrant")?.len() > MAX_BYTES {
        return Err(Error(format!("the manifest, command and variables to keep are over {MAX_BYTES} bytes")));
    }
    let (shelf, turns) = (Shelf::open(enforcer, peer.uid)?, enforcer.turns(peer.uid));
    let _turn = lock(&turns.sealing);
    if shelf.tidy() >= MAX_OF_A_USER {
        return Err(Error(format!("a user may have {MAX_OF_A_USER} warrants; remove a trigger, or wait five minutes")));
    }
    let id = RunId::random().doing("name the warrant")?;
    replace::store(&shelf.path(id, OFFERED), FORMAT, &Kept { user, account: Account::of(peer), warrant })?;
    Ok(Reply::Kept(id))
}

/// The socket is the line to a deputy.
pub fn serve(enforcer: &Enforcer, peer: &Peer, uid: u32, id: RunId, order: Use) -> Result<(Reply, Option<UnixStream>)> {
    if peer.uid != enforcer.broker.uid {
        return Err(Error("only the broker uses warrants".into()));
    }
    let shelf = Shelf::open(enforcer, uid)?;
    match order {
        Use::Claim => {
            let launch = shelf.read(id, OFFERED)?.warrant.launch;
            fs::rename(shelf.path(id, OFFERED), shelf.path(id, CLAIMED))
                .and_then(|()| File::open(shelf.directory())?.sync_all())
                .doing("claim the warrant")?;
            Ok((Reply::Claimed(Box::new(launch)), None))
        }
        Use::Drop => {
            for state in [OFFERED, CLAIMED] {
                let _ = fs::remove_file(shelf.path(id, state));
            }
            Ok((Reply::Done, None))
        }
        Use::Summon => Ok((Reply::Done, Some(summon(enforcer, uid, shelf.read(id, CLAIMED)?)?))),
    }
}

fn summon(enforcer: &Enforcer, uid: u32, Kept { user, mut account, warrant }: Kept) -> Result<UnixStream> {
    if launch::account(uid, &warrant.launch.sealed)?.0 != user {
        return Err(Error(format!("uid {uid} is no longer the user {user}")));
    }
    let place = Arc::clone(&enforcer.turns(uid).deputies);
    if Arc::strong_count(&place) > MAX_DEPUTIES + 1 {
        return Err(Error(format!("a user's triggers and chats may have {MAX_DEPUTIES} processes at once")));
    }
    account.leave_former_groups()?;
    let helper = process::start("deputy", None)?;
    if let Err(error) = wire::send(&helper.line, &Brief { account, home: enforcer.home.moved_to.clone(), warrant }) {
        helper.discard();
        return Err(error).doing("brief the deputy");
    }
    let pid = helper.pid;
    std::thread::Builder::new().spawn(move || (waitpid(pid, None), place)).doing("start a thread")?;
    Ok(helper.line)
}
