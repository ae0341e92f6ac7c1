//! The user that a run belongs to, and how a process becomes that user.

use std::ffi::CString;

use agsh_base::error::{Context as _, Error, Result};
use agsh_sys::namespace::OwnIds;
use agsh_sys::peer::Peer;
use agsh_sys::process;
use nix::sys::prctl;
use nix::unistd::{Gid, Uid, User, geteuid, getgrouplist, setfsuid, setgroups, setresgid, setresuid};
use serde::{Deserialize, Serialize};

/// Whom a run is for, as the kernel gave it for the caller's connection.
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

    /// The arguments from which a helper learns whom to become, before it reads anything.
    pub fn to_arguments(&self) -> Vec<String> {
        [self.uid, self.gid].iter().chain(&self.groups).map(u32::to_string).collect()
    }

    /// From the numbers of [`Self::to_arguments`].
    pub fn from_arguments(ids: &[u32]) -> Result<Self> {
        match ids {
            [uid, gid, groups @ ..] => Ok(Self { uid: *uid, gid: *gid, groups: groups.to_vec() }),
            _ => Err(Error::new("an account needs a uid and a gid")),
        }
    }

    pub fn groups(&self) -> Vec<Gid> {
        self.groups.iter().copied().map(Gid::from_raw).collect()
    }

    /// For an account that was stored: it keeps only the groups that its user is still in.
    pub fn leave_former_groups(&mut self) -> Result<()> {
        let Some(user) = User::from_uid(self.uid.into()).context("cannot look up the user")? else { return Ok(()) };
        let present = getgrouplist(&CString::new(user.name).context("cannot name the user")?, user.gid)
            .context("cannot look up the user's groups")?;
        self.groups.retain(|&group| present.contains(&group.into()));
        if !present.contains(&self.gid.into()) {
            self.gid = user.gid.as_raw();
        }
        Ok(())
    }

    /// Switches permanently to this account's uid, gid and groups, and drops all capabilities.
    pub fn assume(&self) -> Result<()> {
        if geteuid().is_root() {
            self.leave_root(self.uid.into())?;
        }
        make_undumpable()
    }

    /// As [`Self::assume`], but ends in a new user and mount namespace, with every capability in it. The inner error
    /// is why this host allows none, and the process then has no capability.
    pub fn assume_in_namespaces(&self) -> Result<nix::Result<()>> {
        let was_root = geteuid().is_root();
        if was_root {
            // A process that has changed its uid is not dumpable, so its id maps belong to root. Making it dumpable
            // would let the user trace it. It keeps root as its uid for files instead, until the maps are written.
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
        let (uid, gid) = (self.uid.into(), self.gid.into());
        // These three need capabilities, which the change of uid then clears.
        process::drop_bounding_capabilities().context("cannot empty the capability bounding set")?;
        setgroups(&self.groups()).context("cannot set the run's groups")?;
        setresgid(gid, gid, gid).context("cannot set the run's group")?;
        setresuid(uid, uid, saved_uid).context("cannot set the run's user")
    }
}

/// The run has the same uid. This keeps it out of this process's memory and descriptors.
fn make_undumpable() -> Result<()> {
    prctl::set_dumpable(false).context("cannot make the process undumpable")
}
