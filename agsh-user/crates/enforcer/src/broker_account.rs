//! The user that the broker runs as.

use agsh_base::error::{Context as _, Error, Result};
use nix::unistd::{User, getegid, geteuid};

#[derive(Clone, Copy)]
pub(crate) struct BrokerAccount {
    pub uid: u32,
    pub gid: u32,
}

impl BrokerAccount {
    /// The uid and gid for a host that has no user named `agsh`. Debian and systemd both leave this number unassigned.
    /// `nobody` would not do, since every other process that runs as `nobody` could then rewrite the log.
    const RESERVED: u32 = 60_917;

    /// Chooses the user `agsh`, or else [`Self::RESERVED`]. Services without root run the broker as their own user.
    pub(crate) fn choose() -> Result<Self> {
        if !geteuid().is_root() {
            return Ok(Self { uid: geteuid().as_raw(), gid: getegid().as_raw() });
        }
        match User::from_name("agsh").context("cannot look up the user agsh")? {
            Some(user) if user.uid.is_root() => Err(Error::new("the user agsh has uid 0, and the broker must not")),
            Some(user) => Ok(Self { uid: user.uid.as_raw(), gid: user.gid.as_raw() }),
            None => match User::from_uid(Self::RESERVED.into()).context("cannot look up the broker's uid")? {
                Some(user) => Err(Error::new(format!(
                    "the broker's uid {} belongs to {}; give it its own with `useradd --system agsh`",
                    user.uid, user.name
                ))),
                None => Ok(Self { uid: Self::RESERVED, gid: Self::RESERVED }),
            },
        }
    }
}
