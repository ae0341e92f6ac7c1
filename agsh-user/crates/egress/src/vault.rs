//! A snapshot of the secrets that a user or a run has, with the scrubbers that mask them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, OnceLock};

use agsh_api::proto;
use agsh_api::secret::{Secret, Source};
use agsh_api::token::{MIN_BYTES, Token, check_value};
use agsh_base::error::{Error, Result};
use agsh_base::sync::lock;
use agsh_policy::Origin;

use crate::scrub::{Scrubber, is_distinctive};
use crate::single_flight::Cause;

const MAX_SECRETS: usize = 256;
/// The most bytes in all of a user's secret values together. A scrubber needs several hundred times as much memory.
const MAX_TOTAL_BYTES: usize = 32 << 10;

/// The most scrubbers cached for a user. Each distinct set of secrets that their runs use needs one.
const MAX_SCRUBBERS: usize = 4;

pub struct Vault {
    pub(crate) secrets: BTreeMap<String, Secret>,
    credentials: Arc<BTreeMap<String, String>>,
    scrubbers: tokio::sync::Mutex<BTreeMap<Vec<String>, Arc<Scrubber>>>,
    for_log: OnceLock<Option<Arc<Scrubber>>>,
    /// The secrets to which a server has answered 401 since they were last renewed.
    rejected: Mutex<BTreeSet<String>>,
}

impl Vault {
    pub(crate) fn new(secrets: BTreeMap<String, Secret>, credentials: Arc<BTreeMap<String, String>>) -> Self {
        Self {
            secrets,
            credentials,
            scrubbers: tokio::sync::Mutex::default(),
            for_log: OnceLock::new(),
            rejected: Mutex::default(),
        }
    }

    /// Returns a copy that also has `more`, which replace any secrets of the same name.
    pub(crate) fn with(&self, more: BTreeMap<String, Secret>) -> Self {
        Self::new(self.secrets.clone().into_iter().chain(more).collect(), Arc::clone(&self.credentials))
    }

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
        self.check_size(name, secret)
    }

    pub(crate) fn check_size(&self, name: &str, secret: &Secret) -> Result<(), String> {
        let others = self.secrets.iter().filter(|(other, _)| *other != name).flat_map(|(_, other)| self.parts(other));
        let own = self.parts(secret).map_err(|error| error.to_string())?;
        if others.flatten().chain(own).map(str::len).sum::<usize>() > MAX_TOTAL_BYTES {
            return Err(format!("a user's secrets may have {MAX_TOTAL_BYTES} bytes together; remove one first"));
        }
        Ok(())
    }

    /// Returns the parts of a secret that must stay secret, with its value first.
    fn parts<'a>(&'a self, secret: &'a Secret) -> Result<Vec<&'a str>> {
        match &secret.source {
            Source::Value(value) => Ok(vec![value]),
            Source::Token(token) | Source::Lent(token) => Ok(token.secret_parts().into()),
            Source::Credential(name) => {
                let missing =
                    || Error::new(format!("agsh's services were not started with the systemd credential {name}"));
                let value = check_value(self.credentials.get(name).ok_or_else(missing)?.as_bytes());
                Ok(vec![value.map_err(|problem| Error::new(format!("in the credential {name}, {problem}")))?])
            }
        }
    }

    pub(crate) fn token(&self, secret: &Secret) -> Result<Token> {
        match &secret.source {
            Source::Token(token) | Source::Lent(token) => Ok(Token::clone(token)),
            Source::Value(_) | Source::Credential(_) => Ok(Token::of(self.parts(secret)?[0])),
        }
    }

    pub(crate) fn note_rejection(&self, name: &str) {
        lock(&self.rejected).insert(name.into());
    }

    /// Returns why the secret must be renewed before it is used, if it must. A rejection is reported only once.
    pub(crate) fn cause_to_renew(&self, name: &str, secret: &Secret) -> Option<Cause> {
        let token = match &secret.source {
            Source::Lent(token) => token,
            Source::Token(token) if secret.oauth.is_some() => token,
            _ => return None,
        };
        if lock(&self.rejected).remove(name) && !token.is_due() {
            Some(Cause::Rejected)
        } else {
            token.is_due().then_some(Cause::Due)
        }
    }

    /// Returns each secret's name and value. For a value with a prefix, such as `token abc`, it also returns the part
    /// after the space, since a text may quote only that.
    pub fn values(&self) -> impl Iterator<Item = (&str, &str)> {
        let whole = self
            .secrets
            .iter()
            .flat_map(|(name, secret)| self.parts(secret).into_iter().flatten().map(|part| (name.as_str(), part)));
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
