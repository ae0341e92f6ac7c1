//! `agsh tools`: shows which tools of outside MCP servers are trusted, and accepts those that have changed.

use std::process::ExitCode;

use agsh_api::proto::tools_client::ToolsClient;
use agsh_api::proto::{AcceptToolsRequest, ForgetToolsRequest, ListToolsRequest, ToolServer, WithheldTool};
use agsh_base::home::Home;
use agsh_base::{output, text};
use serde_json::{Map, Value};

use crate::connection::{self, MAX_LIST_BYTES, into_result};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Whose pins. Only root may name another user.
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,
    /// Print JSON.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Trust a server's withheld tools, as the list shows them.
    Accept {
        /// The id that the list gives for the change.
        id: String,
    },
    /// Remove a server's pins, so that the next run trusts whatever it offers.
    Forget { server: String },
}

pub(crate) fn run(Args { action, user, json }: Args) -> ExitCode {
    connection::execute(async {
        let mut tools =
            ToolsClient::new(connection::connect(&Home::from_env()).await?).max_decoding_message_size(MAX_LIST_BYTES);
        let user = user.unwrap_or_default();
        let (servers, done) = match action {
            None => (into_result(tools.list(ListToolsRequest { user }).await)?.servers, None),
            Some(Action::Accept { id }) => {
                (vec![into_result(tools.accept(AcceptToolsRequest { user, change_id: id }).await)?], None)
            }
            Some(Action::Forget { server }) => {
                let done = text::printable(&format!("The next run trusts whatever the server {server} offers."));
                (into_result(tools.forget(ForgetToolsRequest { user, server }).await)?.servers, Some(done))
            }
        };
        let text = match done {
            _ if json => output::json(&servers)?,
            Some(done) => done,
            None if servers.is_empty() => "no server has listed its tools yet".into(),
            None => servers.iter().map(show).collect::<Vec<_>>().join("\n\n"),
        };
        output::print(&mut std::io::stdout(), &text)?;
        Ok(ExitCode::SUCCESS)
    })
}

fn show(ToolServer { name, source, workspace, trusted, withheld, change_id }: &ToolServer) -> String {
    let place = if workspace.is_empty() { String::new() } else { format!(" (in {workspace})") };
    let mut lines = vec![format!("{name}: {source}{place}"), format!("  trusted: {}", trusted.join(", "))];
    lines.extend(withheld.iter().flat_map(differences));
    if !withheld.is_empty() {
        lines.push(format!("  To trust these: agsh tools accept {change_id}"));
    }
    lines.iter().map(|line| text::printable(line)).collect::<Vec<_>>().join("\n")
}

/// Shows each part that differs, whole and on one line, so that a server's text cannot imitate agsh's own.
fn differences(WithheldTool { name, trusted, offered }: &WithheldTool) -> Vec<String> {
    let mut lines = vec![format!("  withheld: {name} ({})", if trusted.is_empty() { "new" } else { "changed" })];
    let [old, new] =
        [trusted, offered].map(|json| serde_json::from_str::<Map<String, Value>>(json).unwrap_or_default());
    for (mark, own, other) in [('-', &old, &new), ('+', &new, &old)] {
        let differing = own.iter().filter(|(key, value)| other.get(*key) != Some(value));
        lines.extend(differing.map(|(key, value)| format!("    {mark} {key}: {value}")));
    }
    lines
}
