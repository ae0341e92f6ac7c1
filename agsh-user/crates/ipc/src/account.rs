//! The user that a run belongs to, and how a process becomes that user.

use std::ffi::CString;

use agsh_base::error::{Context as _, Error, Result};
use agsh_sys::namespace::OwnIds;
use agsh_sys::peer::Peer;
use agsh_sys::process;
use nix::sys::prctl;
use nix::unistd::{Gid, Uid, User, geteuid, getgrouplist, setfsuid, setgroups, setresgid, setresuid};
use serde::{Deserialize, Serialize};

/// The ids of a run's user, as the kernel reported them for the caller's connection.
#[derive(Serialize, Deserialize)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    groups: Vec<u32>,
}

impl Account {
    pub fn of(peer: &Peer) -> Self {
        Self { uid: peer.uid, gid: peer.gid, groups: peer.groups.clone() }
    }

    /// Returns the uid, the gid and the groups as command-line arguments. A helper gets its account this way, so that
    /// it can drop root before it reads any message.
    pub fn to_arguments(&self) -> Vec<String> {
        [self.uid, self.gid].iter().chain(&self.groups).map(u32::to_string).collect()
    }

    /// Reverses [`Self::to_arguments`], once the arguments have been parsed as numbers.
    pub fn from_arguments(ids: &[u32]) -> Result<Self> {
        match ids {
            [uid, gid, groups @ ..] => Ok(Self { uid: *uid, gid: *gid, groups: groups.to_vec() }),
            _ => Err(Error::new("an account needs a uid and a gid")),
        }
    }

    pub fn groups(&self) -> Vec<Gid> {
        self.groups.iter().copied().map(Gid::from_raw).collect()
    }

    /// Removes the groups that the user has left since this account was stored. If the primary group is one of them,
    /// the user's current primary group replaces it. An account whose uid has no entry in the user database is
    /// unchanged.
    pub fn leave_former_groups(&mut self) -> Result<()> {
        let Some(user) = User::from_uid(self.uid.into()).context("cannot look up the user")? else { return Ok(()) };
        let current_groups = getgrouplist(&CString::new(user.name).context("cannot name the user")?, user.gid)
            .context("cannot look up the user's groups")?;
        self.groups.retain(|&group| current_groups.contains(&group.into()));
        if !current_groups.contains(&self.gid.into()) {
            self.gid = user.gid.as_raw();
        }
        Ok(())
    }

    /// Switches permanently to this account's uid, gid and groups, and drops all capabilities. A process that is not
    /// root keeps its ids. Either way the process becomes undumpable.
    pub fn assume(&self) -> Result<()> {
        if geteuid().is_root() {
            self.leave_root(self.uid.into())?;
        }
        make_undumpable()
    }

    /// Works like [`Self::assume`], but also enters a new user and mount namespace, with every capability in it.
    ///
    /// If this host allows no user namespace, the inner error says why, and the process is left without capabilities.
    pub fn assume_in_namespaces(&self) -> Result<nix::Result<()>> {
        let was_root = geteuid().is_root();
        if was_root {
            // A process that has changed its uid is not dumpable, so its `uid_map` and `gid_map` belong to root. Making
            // it dumpable would let the user trace it. Instead it keeps root as its saved and file-system uid until the
            // maps are written.
            self.leave_root(Uid::from_raw(0))?;
            make_undumpable()?;
            setfsuid(Uid::from_raw(0));
        }
        let ids = OwnIds::now();
        let namespace = ids.probe();
        if namespace.is_ok() {
            ids.enter().context("cannot enter a user namespace")?;
        }
        if was_root {
            let uid = self.uid.into();
            setresuid(uid, uid, uid).context("cannot set the run's user")?;
        }
        make_undumpable()?;
        Ok(namespace)
    }

    fn leave_root(&self, saved_uid: Uid) -> Result<()> {
        let uid = self.uid.into();
        let gid = self.gid.into();
        // The next three calls need capabilities, so they come before the change of uid, which clears those.
        process::drop_bounding_capabilities().context("cannot empty the capability bounding set")?;
        setgroups(&self.groups()).context("cannot set the run's groups")?;
        setresgid(gid, gid, gid).context("cannot set the run's group")?;
        setresuid(uid, uid, saved_uid).context("cannot set the run's user")
    }
}

/// Keeps the run's processes, which have the same uid, from reading this process's memory and descriptors.
fn make_undumpable() -> Result<()> {
    prctl::set_dumpable(false).context("cannot make the process undumpable")
}
