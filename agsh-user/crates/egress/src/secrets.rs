//! Stores each user's secrets in one file, which only the broker can read and which is replaced atomically.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use agsh_api::proto;
use agsh_api::secret::{MIN_BYTES, Scheme, Secret, Source, check_value};
use agsh_base::atomic_file;
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::sync::lock;
use agsh_policy::Origin;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{HeaderName, HeaderValue};

use crate::scrub::{Scrubber, is_distinctive};

/// The format version of a user's file.
const FORMAT: u32 = 1;

const MAX_SECRETS: usize = 256;
/// The most bytes in all of a user's secret values together. A scrubber needs several hundred times as much memory.
const MAX_TOTAL_BYTES: usize = 32 << 10;

/// The most scrubbers cached for a user. Each distinct set of secrets that their runs use needs one.
const MAX_SCRUBBERS: usize = 4;

/// An immutable snapshot of one user's secrets.
pub struct Vault {
    secrets: BTreeMap<String, Secret>,
    credentials: Arc<BTreeMap<String, String>>,
    scrubbers: tokio::sync::Mutex<BTreeMap<Vec<String>, Arc<Scrubber>>>,
    for_log: OnceLock<Option<Arc<Scrubber>>>,
}

impl Vault {
    pub fn get(&self, name: &str) -> Option<&Secret> {
        self.secrets.get(name)
    }

    pub fn list(&self) -> Vec<proto::Secret> {
        self.secrets.iter().map(|(name, secret)| secret.describe(name)).collect()
    }

    pub fn origins(&self, name: &str) -> Vec<Origin> {
        self.get(name).map(|secret| secret.origins.clone()).unwrap_or_default()
    }

    pub(super) fn has_secret_for(&self, origin: &Origin) -> bool {
        self.secrets.values().any(|secret| secret.origins.contains(origin))
    }

    /// Checks that `secret` has a usable value, and that storing it as `name` would stay within the user's limits.
    pub fn check(&self, name: &str, secret: &Secret) -> Result<(), String> {
        if self.secrets.len() >= MAX_SECRETS && self.get(name).is_none() {
            return Err(format!("a user may have {MAX_SECRETS} secrets; remove one first"));
        }
        let others = self
            .secrets
            .iter()
            .filter(|(other, _)| *other != name)
            .flat_map(|(_, other)| self.value(other))
            .map(str::len);
        if others.sum::<usize>() + self.value(secret).map_err(|error| error.to_string())?.len() > MAX_TOTAL_BYTES {
            return Err(format!("a user's secrets may have {MAX_TOTAL_BYTES} bytes together; remove one first"));
        }
        Ok(())
    }

    fn value<'a>(&'a self, secret: &'a Secret) -> Result<&'a str> {
        match &secret.source {
            Source::Value(value) => Ok(value),
            Source::Credential(name) => {
                let missing =
                    || Error::new(format!("agsh's services were not started with the systemd credential {name}"));
                check_value(self.credentials.get(name).ok_or_else(missing)?.as_bytes())
                    .map_err(|problem| Error::new(format!("in the credential {name}, {problem}")))
            }
        }
    }

    /// Returns each secret's name and value. For a value with a prefix, such as `token abc`, it also returns the part
    /// after the space, since a text may quote only that.
    pub fn values(&self) -> impl Iterator<Item = (&str, &str)> {
        let whole = self.secrets.iter().filter_map(|(name, secret)| Some((name.as_str(), self.value(secret).ok()?)));
        let parts =
            whole.flat_map(|(name, value)| [(name, value), (name, value.split_once(' ').map_or("", |(_, rest)| rest))]);
        parts.filter(|(_, value)| value.len() >= MIN_BYTES)
    }

    /// Returns the scrubber for log events. It covers every secret that is too long to be guessed or to occur by
    /// chance.
    pub fn scrubber_for_log(&self) -> Option<Arc<Scrubber>> {
        let build = || {
            let mut values = self.values().map(|(_, value)| value).filter(|value| is_distinctive(value)).peekable();
            values.peek()?;
            Scrubber::new(values).inspect_err(|error| tracing::error!("{error}")).ok().map(Arc::new)
        };
        self.for_log.get_or_init(build).clone()
    }

    pub(super) fn header(&self, secret: &Secret) -> Result<(HeaderName, HeaderValue)> {
        let value = self.value(secret)?;
        let text = match &secret.scheme {
            Scheme::Bearer => format!("Bearer {value}"),
            Scheme::Basic(username) => format!("Basic {}", STANDARD.encode(format!("{username}:{value}"))),
            Scheme::Raw => value.into(),
        };
        let mut value = HeaderValue::from_bytes(text.as_bytes()).context("cannot put the secret in a header")?;
        value.set_sensitive(true);
        Ok((HeaderName::try_from(&secret.header).context("cannot name the secret's header")?, value))
    }

    /// Returns a scrubber for the secrets that a run uses and for any others that are bound to `origin`. The user's
    /// remaining secrets are left out, because masking lets a run test guesses at a secret.
    pub(super) async fn scrubber(&self, of_run: &BTreeSet<&str>, origin: &Origin) -> Result<Option<Arc<Scrubber>>> {
        let is_wanted =
            |(name, secret): &(&String, &Secret)| of_run.contains(name.as_str()) || secret.origins.contains(origin);
        let names: Vec<_> = self.secrets.iter().filter(is_wanted).map(|(name, _)| name.clone()).collect();
        // Building a scrubber can be slow. The lock is per user, so only this user's requests wait for it.
        let mut scrubbers = self.scrubbers.lock().await;
        if let Some(scrubber) = scrubbers.get(&names) {
            return Ok(Some(Arc::clone(scrubber)));
        }
        let wanted = self.values().filter(|(name, _)| names.iter().any(|wanted| wanted == name));
        let values: Vec<_> = wanted.map(|(_, value)| value).collect();
        if values.is_empty() {
            return Ok(None);
        }
        if scrubbers.len() >= MAX_SCRUBBERS {
            scrubbers.clear();
        }
        let scrubber = Arc::new(tokio::task::block_in_place(|| Scrubber::new(values))?);
        scrubbers.insert(names, Arc::clone(&scrubber));
        Ok(Some(scrubber))
    }
}

pub struct Secrets {
    directory: PathBuf,
    credentials: Arc<BTreeMap<String, String>>,
    vaults: Mutex<BTreeMap<u32, Arc<Vault>>>,
    /// Serializes changes, so that none is lost. It is separate from `vaults`, so that readers do not wait for the
    /// disk.
    changing: Mutex<()>,
}

impl Secrets {
    pub(super) fn new(directory: PathBuf, credentials: BTreeMap<String, String>) -> Self {
        Self { directory, credentials: Arc::new(credentials), vaults: Mutex::default(), changing: Mutex::default() }
    }

    fn path(&self, uid: u32) -> PathBuf {
        self.directory.join(format!("{uid}.json"))
    }

    fn vault(&self, secrets: BTreeMap<String, Secret>) -> Arc<Vault> {
        Arc::new(Vault {
            secrets,
            credentials: Arc::clone(&self.credentials),
            scrubbers: tokio::sync::Mutex::default(),
            for_log: OnceLock::new(),
        })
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
        let vault = self.vault(secrets);
        // Build the log's scrubber now, so that no event has to wait for it.
        vault.scrubber_for_log();
        lock(&self.vaults).insert(uid, vault);
        Ok(())
    }
}
