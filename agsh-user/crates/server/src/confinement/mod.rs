//! The broker confines itself, because it holds every secret and parses what runs, clients and servers send.
//!
//! Both Landlock and seccomp bind one thread and the threads that it starts, so confinement comes before any other
//! thread exists. Neither limits where the broker connects to: that is its job.

mod files;
mod system_calls;
#[cfg(test)]
mod tests;

use agsh_base::error::{Context as _, Result};
use agsh_base::home::Home;
use agsh_ipc::settings::Settings;
use nix::sys::prctl;

/// Confines the calling thread to what the broker needs under these settings.
pub(crate) fn confine_broker(home: &Home, settings: &Settings) -> Result<()> {
    prctl::set_no_new_privs().context("cannot set no_new_privs")?;
    if !files::restrict_to(&files::of_broker(home, settings)?)? {
        tracing::warn!("this kernel has no Landlock, so only seccomp and file permissions confine the broker");
    }
    system_calls::restrict()
}

/// Takes every file from a process that runs a jq filter. It has inherited the broker's confinement.
pub(crate) fn confine_jq() -> Result<()> {
    files::restrict_to(&[])?;
    Ok(())
}
