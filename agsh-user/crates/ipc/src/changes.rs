//! The message to a helper that reads a user's record of changes for the board, with that user's rights.
//!
//! The enforcer first sends the helper the services' `AGSH_HOME`, and then passes the socket to the broker. The helper
//! answers the broker's one query with JSON or an error, and exits.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::run::RunId;

#[derive(Serialize, Deserialize)]
pub struct ChangesQuery {
    pub run: RunId,
    /// The home directory in the run's manifest, which has the store.
    pub user_home: PathBuf,
    /// The file whose diff is wanted. Without one, the answer is the list of changes.
    pub path: Option<String>,
}
