//! A run's ways to the world that pass through the broker: its resolver, its proxy, its model, and the secrets that they add.

mod authority;
mod dial;
mod dns;
mod eager;
mod exchange;
mod fetch;
mod gateway;
mod lookup;
mod model;
mod outlet;
mod proxy;
mod reply;
mod scrub;
pub mod secrets;
pub mod trust;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

pub use self::fetch::{Fetch, Fetched};
pub use self::model::{BUDGET_SPENT, passes_in_call, passes_in_message};
pub use self::outlet::{Fault, Outlet, Owner};
pub use self::reply::scrubbing_notice;
pub use self::scrub::Scrubber;
use self::secrets::Secrets;
use self::trust::TrustCache;
use crate::enforcer::messages::RunId;
use crate::error::lock;
use crate::home::Home;

/// Lookups that wait for the host's resolver, for all runs together and for those of one user. Each holds a thread.
const MAX_LOOKUPS: usize = 256;
const MAX_LOOKUPS_OF_A_USER: usize = 64;

const USER_AGENT: &str = concat!("agsh/", env!("CARGO_PKG_VERSION"));

/// What all runs share.
pub struct Egress {
    home: Home,
    pub secrets: Secrets,
    trust: TrustCache,
    lookups: Arc<Semaphore>,
    lookups_by_user: Mutex<BTreeMap<u32, Arc<Semaphore>>>,
}

impl Egress {
    /// Clears away what belonged to runs that are not `live`.
    pub fn new(home: &Home, credentials: BTreeMap<String, String>, live: &[RunId]) -> Self {
        let files = [authorities(home), home.trust()].into_iter().flat_map(std::fs::read_dir).flatten().flatten();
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

    fn lookups_of(&self, uid: u32) -> Arc<Semaphore> {
        Arc::clone(
            lock(&self.lookups_by_user).entry(uid).or_insert_with(|| Arc::new(Semaphore::new(MAX_LOOKUPS_OF_A_USER))),
        )
    }
}

/// Holds the key of each live run's CA, so that a later broker can go on with it.
fn authorities(home: &Home) -> PathBuf {
    home.state.join("authorities")
}
