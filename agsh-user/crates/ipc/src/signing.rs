//! What the enforcer signs. It holds the key, so that a broker that is taken over cannot sign a log that it has rewritten.

use agsh_base::hash::sha256_hex;
use serde::{Deserialize, Serialize};

/// The DER form of an Ed25519 public key is these bytes and then the key.
pub const PUBLIC_KEY_PREFIX: [u8; 12] = [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];
/// The argument with which `agsh-broker` verifies a copy of a log.
pub const VERIFY_ARGUMENT: &str = "verify";
pub const STATEMENT_TYPE: &str = "application/vnd.in-toto+json";

/// An event's sequence number, and its hash in hex.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub seq: u64,
    pub hash: String,
}

/// Each signature names the highest head that was signed before it. So whoever rewrites the log cannot drop the old signatures
/// and get new ones: the first new one would name a head that the log no longer has.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SignedHead {
    pub head: Link,
    pub previous: Link,
    pub unix_nano: i64,
    /// Whether root has ever set a retention for this log. If not, a pruning in it is forged.
    pub may_be_pruned: bool,
    pub key_id: String,
    /// In hex.
    pub signature: String,
}

impl SignedHead {
    /// Returns the text that is signed.
    pub fn message(&self) -> String {
        let Self { head, previous, unix_nano, may_be_pruned, .. } = self;
        format!(
            "agsh log head 1\n{} {}\n{} {}\n{unix_nano} {may_be_pruned}\n",
            head.seq, head.hash, previous.seq, previous.hash
        )
    }
}

pub fn key_id(der: &[u8]) -> String {
    sha256_hex(der)
}
