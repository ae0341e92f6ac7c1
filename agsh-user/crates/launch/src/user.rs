//! Looks up the user that a run belongs to, and switches from root to that user.

use std::ffi::CString;
use std::os::unix::fs::MetadataExt as _;
use std::path::PathBuf;

use agsh_base::home::USER_CONFIG;
use agsh_base::text;
use anyhow::{Context as _, bail};
use nix::unistd::{Gid, Uid, User, initgroups, setresgid, setresuid};

/// Looks a user up by name, or failing that by number.
pub(crate) fn find_user(name: &str) -> anyhow::Result<User> {
    if let Some(user) = User::from_name(name).context("cannot look up the user")? {
        return Ok(user);
    }
    match name.parse() {
        // `setresuid` treats `u32::MAX` (-1) as "leave the id unchanged".
        Ok(number) if number != u32::MAX => user_by_id(Uid::from_raw(number)),
        _ => bail!("there is no user `{}`", text::printable(name)),
    }
}

/// Looks a user up by uid. A uid that has no account, as is common in containers, gets a gid of the same number and no
/// home directory.
pub(crate) fn user_by_id(uid: Uid) -> anyhow::Result<User> {
    Ok(User::from_uid(uid).context("cannot look up the user")?.unwrap_or_else(|| User {
        name: uid.to_string(),
        passwd: CString::default(),
        uid,
        gid: Gid::from_raw(uid.as_raw()),
        gecos: CString::default(),
        dir: "/nonexistent".into(),
        shell: "/bin/sh".into(),
    }))
}

/// Where a user's own files are.
pub struct UserDirectories {
    /// The directory that `~` expands to.
    pub home: PathBuf,
    /// agsh's configuration directory.
    pub config: PathBuf,
}

impl UserDirectories {
    /// The environment counts only if the process was started by `user`, since under sudo it may be root's.
    pub(crate) fn of(user: &User, caller: Uid) -> Self {
        let variable =
            |name| std::env::var_os(name).map(PathBuf::from).filter(|dir| caller == user.uid && dir.is_absolute());
        let is_own = |dir: &PathBuf| dir.metadata().is_ok_and(|status| status.uid() == user.uid.as_raw());
        let home = variable("HOME").filter(is_own).unwrap_or_else(|| user.dir.clone());
        let config = variable("XDG_CONFIG_HOME").map_or_else(|| home.join(USER_CONFIG), |dir| dir.join("agsh"));
        Self { home, config }
    }
}

/// Switches permanently from root to `user`: the supplementary groups, and the real, effective and saved gid and uid.
/// The kernel clears the capabilities once no uid is 0.
pub(crate) fn drop_root(user: &User) -> anyhow::Result<()> {
    // The uid goes last, because the other two calls need root's capabilities.
    initgroups(&CString::new(user.name.as_str())?, user.gid)
        .and_then(|()| setresgid(user.gid, user.gid, user.gid))
        .and_then(|()| setresuid(user.uid, user.uid, user.uid))
        .with_context(|| format!("cannot act as {}", user.name))
}
