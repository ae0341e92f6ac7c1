//! The control API's methods for the pins on the tools of outside MCP servers.

use agsh_api::proto::event::Kind;
use agsh_api::proto::{ServerChanged, ToolServer};
use agsh_base::text::quoted;
use agsh_tools::PinFile;

use crate::control::ControlApi;
use crate::error::ControlError;
use crate::log_entry::user_event;
use crate::principal::{Principal, Scope};

impl ControlApi {
    pub fn tool_servers(&self, principal: &Principal, user: &str) -> Result<Vec<ToolServer>, ControlError> {
        principal.require_scope(Scope::RequestsRead)?;
        Ok(self.0.pins.of_user(principal.target_uid(user)?)?.iter().map(PinFile::describe).collect())
    }

    pub async fn accept_tools(
        &self,
        principal: &Principal,
        user: &str,
        change_id: &str,
    ) -> Result<ToolServer, ControlError> {
        principal.require_scope(Scope::RequestsDecide)?;
        let uid = principal.target_uid(user)?;
        let _guard = self.0.pins.lock().await;
        let is_named = |file: &PinFile| !change_id.is_empty() && file.describe().change_id == change_id;
        let mut file = self.0.pins.of_user(uid)?.into_iter().find(is_named).ok_or_else(|| {
            ControlError::NotFound(format!(
                "no server offers the change {}; see `agsh tools` for what they offer now",
                quoted(change_id)
            ))
        })?;
        let ToolServer { name, withheld, .. } = file.describe();
        self.log_pins(principal, uid, name, "accepted", withheld.into_iter().map(|tool| tool.name).collect()).await?;
        file.accept_withheld();
        file.store()?;
        for run in self.0.runs.live() {
            run.context.services.servers.apply_pins(&file);
        }
        Ok(file.describe())
    }

    pub async fn forget_tools(
        &self,
        principal: &Principal,
        user: &str,
        server: &str,
    ) -> Result<Vec<ToolServer>, ControlError> {
        principal.require_scope(Scope::RequestsDecide)?;
        let uid = principal.target_uid(user)?;
        let _guard = self.0.pins.lock().await;
        let mut forgotten = Vec::new();
        for file in self.0.pins.of_user(uid)?.into_iter().filter(|file| file.describe().name == server) {
            self.log_pins(principal, uid, server.into(), "forgotten", file.describe().trusted).await?;
            file.remove()?;
            forgotten.push(file.describe());
        }
        if forgotten.is_empty() {
            return Err(ControlError::NotFound(format!("no server {} has pins", quoted(server))));
        }
        Ok(forgotten)
    }

    async fn log_pins(
        &self,
        principal: &Principal,
        uid: u32,
        server: String,
        action: &str,
        tools: Vec<String>,
    ) -> Result<(), ControlError> {
        let change =
            ServerChanged { server, action: action.into(), tools, by: principal.name.clone(), error: String::new() };
        Ok(self.0.log.append(vec![user_event(uid, Kind::ServerChanged(change))]).await?)
    }
}
