//! `agsh chat`: sets, shows and removes the manifest that a user's chats run under.

use std::io::stdout;
use std::process::ExitCode;

use agsh_api::proto::chat_client::ChatClient;
use agsh_api::proto::{self, GetChatRequest, RemoveChatRequest, SetChatRequest};
use agsh_base::home::Home;
use agsh_base::output;
use agsh_launch::{RunFlags, Work, store_launch};

use crate::connection::{self, into_result};
use crate::grpc_broker::GrpcBroker;
use crate::owner::Owner;

/// The agent identity that `agsh identity genesis` creates for chat.
const DEFAULT_IDENTITY: &str = "chat";

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    /// Print JSON.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Seal the manifest that your chats run under. They run as the agent `chat`, unless --identity names another.
    Set(Box<RunFlags>),
    /// Show the identity, tier, workspace and manifest of your chats.
    Show(Owner),
    /// Turn chat off.
    Remove(Owner),
}

fn store_chat_launch(flags: &RunFlags, home: &Home) -> anyhow::Result<String> {
    let mut flags = flags.clone();
    flags.identity.get_or_insert_with(|| DEFAULT_IDENTITY.into());
    let sealed_launch = flags.seal_for_later(&Work::Chat, home, &GrpcBroker)?;
    store_launch(sealed_launch, Work::Chat, Vec::new(), home)
}

pub(crate) fn run(Args { action, json }: Args) -> ExitCode {
    let home = Home::from_env();
    let launch_id = if let Action::Set(flags) = &action { store_chat_launch(flags, &home) } else { Ok(String::new()) };
    connection::execute(async {
        let launch_id = launch_id?;
        let mut service = ChatClient::new(connection::connect(&home).await?);
        let terms = into_result(match action {
            Action::Set(_) => service.set(SetChatRequest { warrant: launch_id }).await,
            Action::Show(owner) => service.get(GetChatRequest { user: owner.user() }).await,
            Action::Remove(owner) => service.remove(RemoveChatRequest { user: owner.user() }).await,
        })?;
        let proto::Terms { identity, enforcement, workspace, manifest_sha256, .. } = terms.clone();
        let table = output::table(
            ["IDENTITY", "ENFORCEMENT", "WORKSPACE", "MANIFEST"],
            [[identity, enforcement, workspace, manifest_sha256]],
        );
        output::print(&mut stdout(), &if json { output::json(&terms)? } else { table })?;
        Ok(ExitCode::SUCCESS)
    })
}
