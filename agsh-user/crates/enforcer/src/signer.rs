//! Holds the key that signs the log and the statements about runs.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt as _;
use std::path::PathBuf;

use agsh_base::atomic_file;
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::home::Home;
use agsh_ipc::settings::Retention;
use agsh_ipc::signing::{self, Link, PUBLIC_KEY_PREFIX, STATEMENT_TYPE, SignedHead};
use agsh_sys::clock;
use ring::signature::{Ed25519KeyPair, KeyPair as _};

const FORMAT: u32 = 1;
const HASH_DIGITS: usize = 64;

pub(crate) struct Signer {
    home: Home,
    /// `None` until the key could be read or made, which takes room on the disk.
    key: Option<Key>,
    has_retention: bool,
    /// The signature on the highest head.
    pub last: Option<SignedHead>,
}

struct Key {
    pair: Ed25519KeyPair,
    id: String,
}

fn last_file(home: &Home) -> PathBuf {
    home.keys().join("last-signature.json")
}

impl Signer {
    /// Call this before the broker starts, and so before it can create a log.
    pub(crate) fn open(home: &Home, retention: Retention) -> Self {
        if !home.log().exists() || !home.private_key().exists() {
            let _ = fs::remove_file(last_file(home));
        }
        let last = atomic_file::load(&last_file(home), FORMAT).unwrap_or_else(|error| {
            tracing::warn!("the next signature will not name the one before it: {error}");
            None
        });
        let key = Key::open(home).inspect_err(|error| tracing::error!("cannot sign the log: {error}")).ok();
        let has_retention = retention.max_age_seconds.or(retention.max_bytes).is_some();
        Self { home: home.clone(), key, has_retention, last }
    }

    fn key(&mut self) -> Result<&Key> {
        let key = self.key.take().map_or_else(|| Key::open(&self.home), Ok)?;
        Ok(self.key.insert(key))
    }

    pub(crate) fn sign_head(&mut self, head: Link, is_pruned: bool) -> Result<SignedHead> {
        if head.seq == 0 || head.hash.len() != HASH_DIGITS || hex::decode(&head.hash).is_err() {
            return Err(Error::new("the head is malformed"));
        }
        let previous = self.last.as_ref().map(|last| last.head.clone()).unwrap_or_default();
        let may_be_pruned = self.has_retention || self.last.as_ref().map_or(is_pruned, |last| last.may_be_pruned);
        let key = self.key()?;
        let mut signed = SignedHead {
            head,
            previous,
            unix_nano: clock::now_unix_nano(),
            may_be_pruned,
            key_id: key.id.clone(),
            signature: String::new(),
        };
        signed.signature = hex::encode(key.pair.sign(signed.message().as_bytes()));
        // The broker could otherwise go back to an old head, and go on from there with another log.
        if signed.head.seq <= signed.previous.seq {
            return Ok(signed);
        }
        // If a power cut loses this, the next signature names an earlier one, which is as good.
        atomic_file::store_without_sync(&last_file(&self.home), FORMAT, &signed)?;
        Ok(self.last.insert(signed).clone())
    }

    /// Returns the key's id and the signature. What DSSE signs starts with its own name, and so is never a head.
    pub(crate) fn sign_statement(&mut self, statement: &str) -> Result<String> {
        let message = format!("DSSEv1 {} {STATEMENT_TYPE} {} {statement}", STATEMENT_TYPE.len(), statement.len());
        let key = self.key()?;
        Ok(format!("{} {}", key.id, hex::encode(key.pair.sign(message.as_bytes()))))
    }
}

impl Key {
    /// Makes the key if there is none, and publishes its public half.
    fn open(home: &Home) -> Result<Self> {
        let directory = home.keys();
        let made = DirBuilder::new().recursive(true).mode(0o755).create(&directory);
        made.context(format_args!("cannot create {}", directory.display()))?;
        let path = home.private_key();
        let mut seed = [0; 32];
        if let Some(stored) = atomic_file::load::<Option<String>>(&path, FORMAT)? {
            hex::decode_to_slice(stored, &mut seed)
                .map_err(|_| Error::new(format!("{} is damaged", path.display())))?;
        } else {
            getrandom::fill(&mut seed).context("cannot make a key")?;
            atomic_file::store(&path, FORMAT, &hex::encode(seed))?;
        }
        let pair = Ed25519KeyPair::from_seed_unchecked(&seed).map_err(|_| Error::new("cannot make a key"))?;
        let der = [&PUBLIC_KEY_PREFIX, pair.public_key().as_ref()].concat();
        let id = signing::key_id(&der);
        let public = pem::encode(&pem::Pem::new("PUBLIC KEY", der)).replace('\r', "");
        if !fs::read(home.public_key()).is_ok_and(|published| published == public.as_bytes()) {
            atomic_file::store_unsynced(&home.public_key(), public.as_bytes(), 0o644)?;
        }
        Ok(Self { pair, id })
    }
}
