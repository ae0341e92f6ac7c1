//! What the human door asks of the broker.

use std::os::fd::BorrowedFd;

use crate::proto;

/// Someone at the human door.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Person {
    pub uid: u32,
    /// Whether they may read other users' events.
    pub reads_all: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    /// Also for another user's run, so that the answer does not show that it exists.
    #[error("no such run")]
    NotFound,
    #[error("{0}")]
    Unavailable(String),
}

#[tonic::async_trait]
pub trait Control: Send + Sync {
    /// Who is at the other end of the connected socket `peer`, or why they may not use this door.
    fn person(&self, peer: BorrowedFd<'_>) -> Result<Person, String>;

    /// The live runs that `person` may see.
    fn list(&self, person: &Person) -> Vec<proto::Run>;

    /// Returns once all that the kernel has reported so far is in the log.
    async fn catch_up(&self);

    /// Ends a run, and returns once the end is in the log.
    async fn kill(&self, person: &Person, run_id: &str) -> Result<(), ControlError>;
}
