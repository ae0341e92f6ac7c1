//! Why the log could not be read or written.

use agsh_api::constants::MAX_EVENT_BYTES;

use crate::sqlite;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Open(#[from] sqlite::Error),
    #[error("cannot write the log: {0}")]
    Write(String),
    #[error("the log's disk has not answered in {seconds} s")]
    Slow { seconds: u64 },
    #[error("cannot read the log: {0}")]
    Read(rusqlite::Error),
    #[error("event {seq} in the log is damaged; `agsh audit verify` says more")]
    Damaged { seq: u64 },
    #[error("retention has cut the log since event {seq}, which cannot vouch for that; give one from {earliest} on")]
    Pruned { seq: u64, earliest: u64 },
    #[error("cannot log an event that has no kind")]
    NoKind,
    #[error("cannot log a {kind} event of {bytes} bytes: the limit is {MAX_EVENT_BYTES}")]
    TooLarge { kind: &'static str, bytes: usize },
}

impl Error {
    /// Whether the stored data is corrupt, in which case retrying will not help.
    pub fn is_damage(&self) -> bool {
        match self {
            Self::Read(cause) => cause.sqlite_error_code() == Some(rusqlite::ErrorCode::DatabaseCorrupt),
            other => matches!(other, Self::Damaged { .. }),
        }
    }
}

// Not `#[from]`, which would also make the cause the error's source, and have it printed twice.
impl From<rusqlite::Error> for Error {
    fn from(cause: rusqlite::Error) -> Self {
        Self::Read(cause)
    }
}
