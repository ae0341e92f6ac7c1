//! The key of the log's digests. Without it, nobody can test a guess at what a digest stands for.

use std::path::Path;

use agsh_base::error::{Context as _, Result};
use agsh_base::{atomic_file, hash};
use ring::hmac;

const FORMAT: u32 = 1;

#[derive(Clone)]
pub struct DigestKey(hmac::Key);

impl DigestKey {
    /// The host's key, which the first broker makes.
    pub fn open(state: &Path) -> Result<Self> {
        let (path, mut key) = (state.join("digest-key.json"), [0; 32]);
        if let Some(stored) = atomic_file::load::<Option<String>>(&path, FORMAT)? {
            hex::decode_to_slice(stored, &mut key).context(format_args!("cannot read {}", path.display()))?;
        } else {
            getrandom::fill(&mut key).context("cannot make the key of the log's digests")?;
            // On a full disk the broker must still start. Its digests then match no later broker's.
            if let Err(error) = atomic_file::store(&path, FORMAT, &hex::encode(key)) {
                tracing::error!("{error}");
            }
        }
        Ok(Self::new(&key))
    }

    pub(crate) fn new(key: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, key))
    }

    /// Each user has a key of their own, or an auditor could test guesses by having runs log them.
    pub(crate) fn of_user(&self, uid: u32) -> Self {
        Self::new(hmac::sign(&self.0, &uid.to_le_bytes()).as_ref())
    }

    pub fn digest(&self, text: &str) -> String {
        hash::to_hex(hmac::sign(&self.0, text.as_bytes()).as_ref())
    }
}
