//! The `[egress]` table of `host.toml`, which configures the broker's outgoing connections.

use std::path::PathBuf;

/// The upper limit on how long a resolved address stays reachable, whatever the host's settings are.
pub const MAX_ADMIT_SECONDS: u64 = 86_400;

#[derive(Clone, Debug)]
pub struct EgressSettings {
    /// The site's upstream HTTP proxy.
    pub proxy: Option<String>,
    /// The hosts that are reached without the upstream proxy.
    pub no_proxy: Option<Vec<String>>,
    /// Whether to resolve a name locally even if it goes to the upstream proxy, so that its addresses can be checked.
    pub check_proxied_names: bool,
    /// Certificates to trust besides the system's.
    pub ca_file: Option<PathBuf>,
    /// How long a resolved address stays reachable by the run that looked it up. Clients cache one for about a minute.
    pub admit_seconds: u64,
    /// How long the proxy waits for data from a server. A model can take minutes to send its first byte.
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
