//! The key for the digests in the log. Without it, nobody can test a guess at the text behind a digest.

use std::path::Path;

use agsh_base::atomic_file;
use agsh_base::error::{Context as _, Result};
use ring::hmac;

const FORMAT: u32 = 1;

#[derive(Clone)]
pub struct DigestKey(hmac::Key);

impl DigestKey {
    /// Loads the host's key, or creates it on the first start.
    pub fn open(state: &Path) -> Result<Self> {
        let path = state.join("digest-key.json");
        let mut key = [0; 32];
        if let Some(stored) = atomic_file::load::<Option<String>>(&path, FORMAT)? {
            hex::decode_to_slice(stored, &mut key).context(format_args!("cannot read {}", path.display()))?;
        } else {
            getrandom::fill(&mut key).context("cannot make the key of the log's digests")?;
            // The broker must start even on a full disk. Its digests then match those of no later broker.
            if let Err(error) = atomic_file::store(&path, FORMAT, &hex::encode(key)) {
                tracing::error!("{error}");
            }
        }
        Ok(Self::new(&key))
    }

    pub(crate) fn new(key: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, key))
    }

    /// Derives a user's own key. With a shared key, an auditor could test guesses by having their own runs log them.
    pub(crate) fn of_user(&self, uid: u32) -> Self {
        Self::new(hmac::sign(&self.0, &uid.to_le_bytes()).as_ref())
    }

    pub fn digest(&self, text: &str) -> String {
        agsh_base::hash::to_hex(hmac::sign(&self.0, text.as_bytes()).as_ref())
    }
}
