//! Starts the helpers that act with a user's rights when the broker asks for one.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use agsh_base::error::{Context as _, Error, Result};
use agsh_ipc::account::Account;
use agsh_ipc::launch::Reply;
use agsh_sys::peer::Peer;
use agsh_sys::wire;
use nix::sys::wait::waitpid;
use nix::unistd::User;
use serde::Serialize;

use crate::replies::Response;
use crate::state::Enforcer;

/// How many helpers one user may have: one that watches and one that runs for each trigger, and some for chats and for
/// the board.
const MAX_PER_USER: usize = 160;

/// Starts `agsh internal JOB` as `account`, sends it `init`, and returns the socket to it.
pub(crate) fn start(enforcer: &Enforcer, job: &str, account: &Account, init: &impl Serialize) -> Result<UnixStream> {
    let slot = Arc::clone(&enforcer.user_state(account.uid).launchers);
    if Arc::strong_count(&slot) > MAX_PER_USER + 1 {
        return Err(Error::new(format!("a user's triggers and chats may have {MAX_PER_USER} processes at once")));
    }
    let helper = enforcer.start_user_helper(job, account)?;
    if let Err(error) = wire::send(&helper.socket, init) {
        helper.discard();
        return Err(error).context("cannot instruct the user's helper");
    }
    let pid = helper.pid;
    let reap = move || {
        let _ = waitpid(pid, None);
        drop(slot);
    };
    if let Err(error) = std::thread::Builder::new().spawn(reap) {
        helper.discard();
        return Err(error).context("cannot start a thread");
    }
    Ok(helper.socket)
}

/// The store is the user's own, so its reader gets none of their supplementary groups.
pub(crate) fn start_changes_reader(enforcer: &Enforcer, peer: &Peer, uid: u32) -> Result<Response> {
    if peer.uid != enforcer.broker.uid || uid == 0 || uid == u32::MAX {
        return Err(Error::new("only the broker reads a run's changes this way, and a run is never root's"));
    }
    let gid = User::from_uid(uid.into()).context("cannot look up the user")?.map_or(uid, |user| user.gid.as_raw());
    let socket = start(enforcer, "changes", &Account::from_arguments(&[uid, gid])?, &enforcer.home.moved_to)?;
    Ok(Response::with_socket(Reply::Done, socket))
}
