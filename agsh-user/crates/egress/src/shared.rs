//! The egress state that all runs share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_ipc::run::RunId;
use tokio::sync::Semaphore;

use crate::secrets::Secrets;
use crate::trust::TrustCache;

/// The most concurrent queries to the host's resolver, over all runs. Each query blocks a thread.
const MAX_LOOKUPS: usize = 256;

/// The most concurrent queries to the host's resolver, over the runs of one user.
const MAX_LOOKUPS_PER_USER: usize = 64;

pub(crate) const USER_AGENT: &str = concat!("agsh/", env!("CARGO_PKG_VERSION"));

/// The secrets, trusted certificates and lookup limits of the whole broker.
pub struct Egress {
    pub home: Home,
    pub secrets: Secrets,
    pub trust: TrustCache,
    pub lookups: Arc<Semaphore>,
    lookups_by_user: Mutex<BTreeMap<u32, Arc<Semaphore>>>,
}

impl Egress {
    /// Creates the shared state, and deletes the CA keys and trust files of runs that are not in `live`.
    pub fn new(home: &Home, credentials: BTreeMap<String, String>, live: &[RunId]) -> Self {
        let files = [ca_key_directory(home), home.trust()].into_iter().flat_map(std::fs::read_dir).flatten().flatten();
        for path in files.map(|entry| entry.path()) {
            if path.file_stem().and_then(|stem| RunId::parse(stem.to_str()?)).is_none_or(|run| !live.contains(&run)) {
                let _ = std::fs::remove_file(path);
            }
        }
        Self {
            home: home.clone(),
            secrets: Secrets::new(home.state.join("secrets"), credentials),
            trust: TrustCache::default(),
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)),
            lookups_by_user: Mutex::default(),
        }
    }

    pub(crate) fn lookups_of(&self, uid: u32) -> Arc<Semaphore> {
        Arc::clone(
            lock(&self.lookups_by_user).entry(uid).or_insert_with(|| Arc::new(Semaphore::new(MAX_LOOKUPS_PER_USER))),
        )
    }
}

/// Returns the directory that holds the CA key of each live run, so that a restarted broker can keep using the CA.
pub(crate) fn ca_key_directory(home: &Home) -> PathBuf {
    home.state.join("authorities")
}
