//! SHA-256. It uses ring, whose implementation is the fastest on CPUs without SHA instructions.

use ring::digest::{Context, SHA256};

#[derive(Clone)]
pub struct Sha256(Context);

impl Default for Sha256 {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Sha256 {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> [u8; 32] {
        let mut hash = [0; 32];
        hash.copy_from_slice(self.0.finish().as_ref());
        hash
    }
}

/// Returns the hash of the concatenation of `parts`.
pub fn sha256(parts: &[&[u8]]) -> [u8; 32] {
    let mut hash = Sha256::default();
    for part in parts {
        hash.update(part);
    }
    hash.finish()
}

pub fn sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    to_hex(&sha256(&[bytes.as_ref()]))
}

/// Like `hex::encode`, which is several times slower since it pushes one character at a time.
pub fn to_hex(bytes: &[u8]) -> String {
    let mut digits = vec![0; 2 * bytes.len()];
    hex::encode_to_slice(bytes, &mut digits).ok().and_then(|()| String::from_utf8(digits).ok()).unwrap_or_default()
}
