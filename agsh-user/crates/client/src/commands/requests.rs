//! `agsh requests`, `approve`, `refuse` and `revoke`: list the capability requests of runs, and decide on them.

use std::io::stdout;
use std::process::ExitCode;

use agsh_api::proto::requests_client::RequestsClient;
use agsh_api::proto::{ApproveRequest, CapabilityRequest, ListRequestsRequest, RefuseRequest, RevokeRequest, rfc3339};
use agsh_base::home::Home;
use agsh_base::{output, text};
use agsh_policy::limits::parse_seconds;

use crate::connection::{self, MAX_LIST_BYTES};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List the rights that runs have requested, with each reason and the denials that led to the request.
    Requests {
        /// Also list requests that are not pending, in force or standing.
        #[arg(long)]
        all: bool,
        #[arg(long)]
        json: bool,
    },
    /// Grant a live run what it requested, for a limited time.
    Approve {
        id: String,
        /// How long the grant lasts.
        #[arg(long = "for", value_name = "TIME", value_parser = parse_seconds, default_value = "10m")]
        seconds: u64,
        /// For this long, also approve the same request from any of this user's runs that has the same sealed manifest.
        #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
        standing: Option<u64>,
        /// A message for the agent.
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
        /// Give the rights to one start of this command and to all that it starts, and not to the whole run.
        #[arg(last = true)]
        command: Vec<String>,
    },
    /// Refuse a request.
    Refuse {
        id: String,
        /// A message for the agent.
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
    /// End a grant early, along with any standing approval that it came from.
    Revoke {
        id: String,
        /// Also end the run, which could otherwise keep using what it has already opened.
        #[arg(long)]
        kill: bool,
    },
}

pub(crate) fn run(command: Command) -> ExitCode {
    connection::execute(act(&Home::from_env(), command))
}

async fn act(home: &Home, command: Command) -> anyhow::Result<ExitCode> {
    let mut service = RequestsClient::new(connection::connect(home).await?).max_decoding_message_size(MAX_LIST_BYTES);
    let changed = |reply| connection::into_result(reply).map(|request| show(&request));
    let text = match command {
        Command::Requests { all, json } => {
            match connection::into_result(service.list(ListRequestsRequest { all }).await)?.requests {
                requests if json => output::json(&requests)?,
                requests if requests.is_empty() => "no requests".into(),
                requests => requests.iter().map(show).collect::<Vec<_>>().join("\n\n"),
            }
        }
        Command::Approve { id, seconds, standing, note, command } => changed(
            service
                .approve(ApproveRequest {
                    id,
                    seconds,
                    standing_seconds: standing.unwrap_or(0),
                    command,
                    note: note.unwrap_or_default(),
                })
                .await,
        )?,
        Command::Refuse { id, note } => {
            changed(service.refuse(RefuseRequest { id, note: note.unwrap_or_default() }).await)?
        }
        Command::Revoke { id, kill } => {
            changed(service.revoke(RevokeRequest { id, kill, only_runs: Vec::new() }).await)?
        }
    };
    output::print(&mut stdout(), &text)?;
    Ok(ExitCode::SUCCESS)
}

/// Formats a request. The reason, which the agent wrote, comes last and on one line, so that it cannot imitate agsh's
/// own output.
fn show(request: &CapabilityRequest) -> String {
    let CapabilityRequest { id, status, user, run_id, decided_by, .. } = request;
    let by = if decided_by.is_empty() { String::new() } else { format!(" (decided by {decided_by})") };
    let again =
        if request.repeats == 0 { String::new() } else { format!(", {} times", u64::from(request.repeats) + 1) };
    let mut lines = vec![format!(
        "{id} {status}{by}: asked by run {run_id} of {user} at {}{again}",
        rfc3339(request.requested_unix_nano, 0)
    )];
    let mut add = |label: &str, value: &str| {
        if !value.is_empty() {
            lines.push(format!("  {label:<9}{value}"));
        }
    };
    let time = |nanos| if nanos == 0 { String::new() } else { rfc3339(nanos, 0) };
    add("child of", &request.parent_run_id);
    for right in &request.rights {
        add("right", right);
    }
    for denial in &request.denials {
        add("denied", &format!("{} {}: {}", denial.operation, denial.target, denial.rule));
    }
    add("until", &request.until());
    add("standing", &time(request.standing_until_unix_nano));
    add("note", &request.note);
    add("reason", &request.reason);
    lines.iter().map(|line| text::printable(line)).collect::<Vec<_>>().join("\n")
}
