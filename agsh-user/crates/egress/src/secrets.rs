//! Stores each user's secrets in one file, which only the broker can read and which is replaced atomically.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use agsh_api::secret::{Secret, Source};
use agsh_api::token::Token;
use agsh_base::atomic_file;
use agsh_base::error::{Error, Result};
use agsh_base::sync::lock;

use crate::single_flight::SingleFlight;
use crate::vault::Vault;

/// The format version of a user's file.
const FORMAT: u32 = 1;

pub struct Secrets {
    directory: PathBuf,
    credentials: Arc<BTreeMap<String, String>>,
    vaults: Mutex<BTreeMap<u32, Arc<Vault>>>,
    /// Serializes changes, so that none is lost. It is separate from `vaults`, so that readers do not wait for the
    /// disk.
    changing: Mutex<()>,
    renewals: Mutex<BTreeMap<u32, Arc<SingleFlight>>>,
}

impl Secrets {
    pub(super) fn new(directory: PathBuf, credentials: BTreeMap<String, String>) -> Self {
        Self {
            directory,
            credentials: Arc::new(credentials),
            vaults: Mutex::default(),
            changing: Mutex::default(),
            renewals: Mutex::default(),
        }
    }

    fn path(&self, uid: u32) -> PathBuf {
        self.directory.join(format!("{uid}.json"))
    }

    fn vault(&self, secrets: BTreeMap<String, Secret>) -> Arc<Vault> {
        Arc::new(Vault::new(secrets, Arc::clone(&self.credentials)))
    }

    pub fn of(&self, uid: u32) -> Result<Arc<Vault>> {
        let mut vaults = lock(&self.vaults);
        if let Some(vault) = vaults.get(&uid) {
            return Ok(Arc::clone(vault));
        }
        let secrets = atomic_file::load(&self.path(uid), FORMAT)?;
        Ok(Arc::clone(vaults.entry(uid).or_insert(self.vault(secrets))))
    }

    /// Stores a secret, or removes it if `secret` is `None`. Blocks until the change is on disk.
    pub fn put(&self, uid: u32, name: &str, secret: Option<Secret>) -> Result<()> {
        let _changing = lock(&self.changing);
        let vault = self.of(uid)?;
        let mut secrets = vault.secrets.clone();
        if let Some(secret) = secret {
            vault.check(name, &secret).map_err(Error::new)?;
            secrets.insert(name.into(), secret);
        } else {
            secrets.remove(name);
        }
        atomic_file::store(&self.path(uid), FORMAT, &secrets)?;
        self.publish(uid, secrets);
        Ok(())
    }

    fn publish(&self, uid: u32, secrets: BTreeMap<String, Secret>) {
        let vault = self.vault(secrets);
        // Build the log's scrubber now, so that no event has to wait for it.
        vault.scrubber_for_log();
        lock(&self.vaults).insert(uid, vault);
    }

    pub(crate) fn renewals_of(&self, uid: u32) -> Arc<SingleFlight> {
        Arc::clone(lock(&self.renewals).entry(uid).or_default())
    }

    /// Stores a refreshed token, unless the user has set or removed the secret since it was `old`. The old refresh
    /// token may no longer be valid, so the new one stays in memory even if it cannot be written.
    pub(crate) fn replace_token(&self, uid: u32, name: &str, old: &Token, new: Token) -> Result<()> {
        let _changing = lock(&self.changing);
        let vault = self.of(uid)?;
        let mut secrets = vault.secrets.clone();
        let is_unchanged = |secret: &&mut Secret| matches!(&secret.source, Source::Token(token) if **token == *old);
        let Some(secret) = secrets.get_mut(name).filter(is_unchanged) else { return Ok(()) };
        secret.source = Source::Token(Box::new(new.clone()));
        let fits = vault.check_size(name, secret).map_err(Error::new);
        if fits.is_err() {
            secret.source = Source::Token(Box::new(Token { value: String::new(), ..new }));
        }
        if let Err(error) = atomic_file::store(&self.path(uid), FORMAT, &secrets) {
            tracing::error!("a refreshed token will be lost when the broker stops: {error}");
        }
        self.publish(uid, secrets);
        fits
    }
}
