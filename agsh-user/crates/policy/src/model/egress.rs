//! The `[egress]` table of `host.toml`: how the broker reaches the world.

use std::path::PathBuf;

/// However a host is set up, an address that a name once had does not stay open for longer.
pub const MAX_ADMIT_SECONDS: u64 = 86_400;

#[derive(Clone, Debug)]
pub struct EgressSettings {
    /// The site's own proxy, and the hosts that are reached without it.
    pub proxy: Option<String>,
    pub no_proxy: Option<Vec<String>>,
    /// Whether a name that goes to the site's proxy is looked up here too, so that its addresses can be checked.
    pub check_proxied_names: bool,
    /// Certificates to trust besides the system's.
    pub ca_file: Option<PathBuf>,
    /// How long an answer stays open to the run that looked it up. Clients keep one for a minute or so.
    pub admit_seconds: u64,
    /// How long the proxy waits for a server that says nothing. Models can think for minutes.
    pub idle_seconds: u64,
}

impl Default for EgressSettings {
    fn default() -> Self {
        Self {
            proxy: None,
            no_proxy: None,
            check_proxied_names: true,
            ca_file: None,
            admit_seconds: 600,
            idle_seconds: 600,
        }
    }
}
