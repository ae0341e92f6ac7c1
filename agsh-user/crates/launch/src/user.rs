//! Looks up the user that a run belongs to.

use std::ffi::CString;

use agsh_base::text;
use anyhow::{Context as _, bail};
use nix::unistd::{Gid, Uid, User};

pub(crate) fn find_user(name: &str) -> anyhow::Result<User> {
    if let Some(user) = User::from_name(name).context("cannot look up the user")? {
        return Ok(user);
    }
    match name.parse() {
        // The system calls take the highest number to mean "leave the user as it is".
        Ok(number) if number != u32::MAX => user_by_id(Uid::from_raw(number)),
        _ => bail!("there is no user `{}`", text::printable(name)),
    }
}

/// A number with no account, as containers often have, gets a group of the same number and no home.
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
