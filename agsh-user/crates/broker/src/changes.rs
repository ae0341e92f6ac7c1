//! The control API's method by which the board sees a run's changes. A helper with the rights of the run's user reads
//! them, and the broker only passes its answer on.

use std::path::PathBuf;

use agsh_api::async_wire;
use agsh_base::error::Context as _;
use agsh_ipc::changes::ChangesQuery;
use agsh_ipc::launch::Request;
use agsh_ipc::run::RunId;
use serde::Deserialize;
use serde_json::Value;

use crate::control::ControlApi;
use crate::error::ControlError;
use crate::principal::{Principal, Scope};
use crate::stored_launches::LaunchClient;
use crate::watch::{RunDetails, run_not_found};

#[derive(Deserialize)]
struct Manifest {
    home: PathBuf,
}

impl ControlApi {
    /// Returns the list of changes, or the diff of the file `path`. A diff has a user's content, which no event does, so
    /// an auditor may not see it.
    pub async fn changes(
        &self,
        principal: &Principal,
        run_id: &str,
        path: Option<String>,
    ) -> Result<Value, ControlError> {
        principal.require_scope(Scope::ChangesRead)?;
        let RunDetails { run, manifest, .. } = self.run_details(principal, run_id).await?;
        let id = RunId::parse(run_id).ok_or_else(|| run_not_found(run_id))?;
        if principal.uid != run.uid && principal.uid != 0 {
            return Err(ControlError::NotFound("only a run's own user and root may see its changes".into()));
        }
        let Manifest { home } = serde_json::from_str(&manifest).context("cannot read the run's manifest")?;
        let _share = self.0.readers.reserve_stream(principal.uid)?;
        let mut helper = LaunchClient::new(&self.0.home).start_helper(&Request::ReadChanges { uid: run.uid }).await?;
        let ask = async {
            async_wire::send_async(&mut helper, &ChangesQuery { run: id, user_home: home, path }).await?;
            async_wire::receive_async::<Result<String, String>>(&mut helper).await
        };
        let json =
            ask.await.context("the helper that reads the changes did not answer")?.map_err(ControlError::NotFound)?;
        Ok(serde_json::from_str(&json).context("cannot read the helper's answer")?)
    }
}
