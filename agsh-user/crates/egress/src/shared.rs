//! What the egress of all runs shares.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_ipc::run::RunId;
use tokio::sync::Semaphore;

use crate::secrets::Secrets;
use crate::trust::TrustCache;

/// Lookups that wait for the host's resolver, for all runs together and for those of one user. Each holds a thread.
const MAX_LOOKUPS: usize = 256;

const MAX_LOOKUPS_PER_USER: usize = 64;

pub(crate) const USER_AGENT: &str = concat!("agsh/", env!("CARGO_PKG_VERSION"));

/// What all runs share.
pub struct Egress {
    pub home: Home,
    pub secrets: Secrets,
    pub trust: TrustCache,
    pub lookups: Arc<Semaphore>,
    lookups_by_user: Mutex<BTreeMap<u32, Arc<Semaphore>>>,
}

impl Egress {
    /// Clears away what belonged to runs that are not `live`.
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

/// Holds the key of each live run's CA, so that a later broker can go on with it.
pub(crate) fn ca_key_directory(home: &Home) -> PathBuf {
    home.state.join("authorities")
}
