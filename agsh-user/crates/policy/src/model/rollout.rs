//! How a host introduces agsh, and how it requires it: the tables `[rollout]` and `[require]` of `host.toml`.

use std::collections::BTreeMap;

use agsh_common::outside::{MAX_PROGRAM_NAME_BYTES, Outside};

/// The mode that a host sets for all runs. If it sets none, each run chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Observe,
    Enforce,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Requirements {
    /// Whether every run must be of the bpf tier.
    pub bpf_tier: bool,
    /// The names of programs, each with what happens when it is started outside a run.
    pub programs: BTreeMap<String, Outside>,
}

pub(crate) fn check_program_name(name: &str) -> Result<(), String> {
    if name.is_empty() || name.len() > MAX_PROGRAM_NAME_BYTES || name.contains(['/', '*', '\0']) {
        return Err(format!(
            "`{name}` is not a program's name; write a name such as \"claude\", without a directory or a wildcard, \
             of up to {MAX_PROGRAM_NAME_BYTES} bytes"
        ));
    }
    if ["agsh", "agshd", "agsh-broker", "agsh-worker"].contains(&name) {
        return Err(format!("no run could start without `{name}`; name the agent's program"));
    }
    Ok(())
}
