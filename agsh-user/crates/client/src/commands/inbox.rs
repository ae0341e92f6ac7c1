//! `agsh inbox`: messages from runs to this user, and from this user to runs.

use std::process::ExitCode;

use agsh_api::proto::inbox_client::InboxClient;
use agsh_api::proto::{
    self, AcknowledgeRequest, ChangeSendersRequest, InboxMessage, ListSendersRequest, ReadInboxRequest, Receipt,
    SendRequest,
};
use agsh_api::render;
use agsh_base::home::Home;
use agsh_base::{output, text};
use agsh_mcp::hangup;
use tonic::Status;
use tonic::transport::Channel;

use crate::connection::{self, into_result};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Wait for new messages, and continue after a restart of the services.
    #[arg(long)]
    follow: bool,
    /// Leave the messages unread.
    #[arg(long)]
    keep: bool,
    /// Print JSON, with a line for each message.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Accept messages from these users' runs. You must allow yourself to get messages from your own runs.
    Allow {
        #[arg(required = true, value_name = "USER")]
        users: Vec<String>,
    },
    /// Stop accepting messages from these users' runs.
    Block {
        #[arg(required = true, value_name = "USER")]
        users: Vec<String>,
    },
    /// List the users whose runs may write to you.
    Senders,
    /// Send a message to a live run whose `messages.receive` lists you.
    Send { run: String, text: String },
}

pub(crate) fn run(mut args: Args) -> ExitCode {
    let home = Home::from_env();
    connection::execute(async {
        let channel = connection::connect(&home).await?;
        if let Some(action) = args.action.take() {
            output::print(&mut std::io::stdout(), &act(InboxClient::new(channel), action, args.json).await?)?;
            return Ok(ExitCode::SUCCESS);
        }
        if into_result(InboxClient::new(channel.clone()).list_senders(ListSendersRequest {}).await)?.users.is_empty() {
            output::print_error("no run can write to your inbox until you run `agsh inbox allow USER`");
        }
        let read =
            connection::read_stream(&home, channel, args.follow, async |channel| print_messages(channel, &args).await);
        tokio::select! {
            result = read => result?,
            () = hangup::stdout_closed() => {}
        }
        Ok(ExitCode::SUCCESS)
    })
}

async fn act(mut inbox: InboxClient<Channel>, action: Action, json: bool) -> anyhow::Result<String> {
    let senders = into_result(match action {
        Action::Allow { users } => inbox.change_senders(ChangeSendersRequest { allow: users, block: Vec::new() }).await,
        Action::Block { users } => inbox.change_senders(ChangeSendersRequest { allow: Vec::new(), block: users }).await,
        Action::Senders => inbox.list_senders(ListSendersRequest {}).await,
        Action::Send { run, text } => {
            let receipt = into_result(inbox.send(SendRequest { run_id: run, text }).await)?;
            return Ok(if json { output::json(&receipt)? } else { receipt.id });
        }
    })?;
    Ok(match &senders.users[..] {
        _ if json => output::json(&senders)?,
        [] => "Your inbox is open to nobody.".into(),
        users => text::printable(&format!("Your inbox is open to the runs of {}.", users.join(", "))),
    })
}

/// Prints one stream of messages. A message is marked as read only after it has been printed. A failure of the stream
/// is the inner error.
async fn print_messages(channel: Channel, args: &Args) -> anyhow::Result<Result<(), Status>> {
    let mut inbox = InboxClient::new(channel);
    let mut messages = match inbox.read(ReadInboxRequest { follow: args.follow }).await {
        Ok(messages) => messages.into_inner(),
        Err(status) => return Ok(Err(status)),
    };
    loop {
        let message = match connection::next(&mut messages, args.follow).await {
            Ok(Some(message)) => message,
            Ok(None) => return Ok(Ok(())),
            Err(status) => return Ok(Err(status)),
        };
        let text = if args.json { output::json(&message)? } else { format_message(&message) };
        if !output::print(&mut std::io::stdout(), &text)? {
            return Ok(Ok(()));
        }
        let ids = message.receipt.into_iter().map(|receipt| receipt.id).collect();
        if !args.keep
            && let Err(status) = inbox.acknowledge(AcknowledgeRequest { ids }).await
        {
            return Ok(Err(status));
        }
    }
}

/// Formats a message. Each of the sender's lines gets a prefix, so that none can imitate the heading of another
/// message.
fn format_message(message: &InboxMessage) -> String {
    let Receipt { from_user, from_run_id, to_run_id, sent_unix_nano, .. } = message.receipt.clone().unwrap_or_default();
    let left = if to_run_id.is_empty() { String::new() } else { format!(", left unread by your run {to_run_id}") };
    let heading =
        format!("{} from {}{left}", proto::rfc3339(sent_unix_nano, 0), render::party(&from_user, &from_run_id));
    let lines = [heading].into_iter().chain(message.text.lines().map(|line| format!("  | {line}")));
    lines.map(|line| text::printable(&line)).collect::<Vec<_>>().join("\n")
}
