//! `agsh board`: prints a link that logs in to the board, and first turns the board on if it may.

use std::io::stdout;
use std::net::TcpListener;
use std::process::ExitCode;

use agsh_api::proto::identities_client::IdentitiesClient;
use agsh_api::proto::runs_client::RunsClient;
use agsh_api::proto::{IssueTokenRequest, ListRunsRequest};
use agsh_base::home::Home;
use agsh_base::output;
use agsh_launch::daemon::Daemon;
use agsh_launch::services;
use anyhow::{Context as _, ensure};
use nix::unistd::geteuid;

use crate::connection::{self, into_result};

const USUAL_ADDRESS: &str = "127.0.0.1:7878";
const ANY_PORT: &str = "127.0.0.1:0";
/// As long as a login lasts.
const TOKEN_SECONDS: u64 = 12 * 3600;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Log in as this user. Only root may name another.
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

pub(crate) fn run(args: &Args) -> ExitCode {
    connection::execute(async {
        let home = Home::from_env();
        let url = board_url(&home).await?;
        let mut identities = IdentitiesClient::new(connection::connect_if_running(&home).await?);
        let request = IssueTokenRequest {
            user: args.user.clone().unwrap_or_default(),
            seconds: TOKEN_SECONDS,
            ..Default::default()
        };
        let issued = into_result(identities.issue_token(request).await)?;
        // A browser does not send the fragment, so the token stays out of any proxy's log.
        output::print(&mut stdout(), &format!("{url}/#token={}", issued.secret))?;
        Ok(ExitCode::SUCCESS)
    })
}

async fn board_url(home: &Home) -> anyhow::Result<String> {
    let read_url = || std::fs::read_to_string(home.board_url()).ok().filter(|url| !url.is_empty());
    // Services that systemd starts on demand write the file only once they are asked something.
    into_result(RunsClient::new(connection::connect(home).await?).list(ListRunsRequest::default()).await)?;
    if let Some(url) = read_url() {
        return Ok(url);
    }
    let daemon = Daemon::find(home)?.context("agsh's services have stopped")?;
    let settings = home.settings();
    ensure!(
        daemon.is_in_background(),
        "the board is off; put `listen.http = \"{USUAL_ADDRESS}\"` in {}, and restart agsh's services",
        settings.display()
    );
    ensure!(geteuid().is_root() || home.moved_to.is_some(), "the board is off; turn it on with `sudo agsh board`");
    daemon.stop()?;
    let address = if TcpListener::bind(USUAL_ADDRESS).is_ok() { USUAL_ADDRESS } else { ANY_PORT };
    services::ensure_with(home, &["--http", address])?;
    read_url().context("another command has just started the services without the board; try again")
}
