//! `agsh mcp`: serves the verbs of a new run, or of the run that it is in, over MCP.

use std::io::Write as _;
use std::net::{SocketAddr, TcpListener};
use std::process::ExitCode;

use agsh_api::result_limit::ResultLimit;
use agsh_api::tls;
use agsh_base::exit_code::EXIT_FAILED;
use agsh_base::home::{Home, RUN_VARIABLE};
use agsh_base::output;
use agsh_launch::{Launched, RunFlags, Work, start_run};
use agsh_mcp::http::{self, Settings};
use agsh_mcp::server::serve_stdio;
use agsh_mcp::{Bridge, bridge};
use agsh_settings::listen::{TlsFlags, parse_address};
use anyhow::{Context as _, anyhow, ensure};
use tokio::signal::unix::{SignalKind, signal};

use crate::connection;
use crate::grpc_broker::GrpcBroker;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    flags: RunFlags,
    /// Serve Streamable HTTP at this address instead of stdio, and print the URL and a token for this run as JSON. Port
    /// 0 picks a free port. An address other than loopback needs TLS.
    #[arg(long, value_name = "ADDR", value_parser = parse_address, group = "listeners")]
    pub http: Option<SocketAddr>,
    /// The origin of a web page that may call the server. Can be repeated.
    #[arg(long, value_name = "URL", requires = "http", value_parser = parse_origin)]
    allow_origin: Vec<String>,
    /// Truncate results to this size, from 8192 to 49152, for a client that would otherwise truncate them itself. The
    /// default depends on the client.
    #[arg(long, value_name = "BYTES")]
    max_result_bytes: Option<ResultLimit>,
    #[command(flatten)]
    pub tls: TlsFlags,
}

fn parse_origin(text: &str) -> Result<String, String> {
    let origin = url::Url::parse(text).ok().map(|url| url.origin()).filter(url::Origin::is_tuple);
    origin.map(|origin| origin.ascii_serialization()).ok_or_else(|| "write one such as https://app.example.org".into())
}

pub(crate) fn run(args: &Args) -> ExitCode {
    match serve(args) {
        Ok(exit_code) => exit_code.into(),
        Err(error) => {
            output::report(&error);
            ExitCode::from(EXIT_FAILED)
        }
    }
}

fn serve(args: &Args) -> anyhow::Result<u8> {
    let home = Home::from_env();
    // Listen before starting the run. That fails early, and it happens before root is dropped, which the TLS key or the
    // port may need.
    let listening = args.http.map(|address| listen(args, address)).transpose()?;
    let joined = if args.flags.is_empty() { own_run(&home)? } else { None };
    let mut verdict = None;
    let (run_id, launched) = if let Some(run_id) = joined {
        (run_id, None)
    } else {
        let work = Work::Command(Vec::new());
        let launched = start_run(&args.flags, &work, &home, false, &GrpcBroker)?;
        verdict = args.flags.verdict.prepare()?;
        launched.begin(&work, &[], [false; 3])?;
        output::print_error(&format!(
            "serving run {}. The verbs are sandboxed; the client and any tools of its own are not. \
                 To sandbox those too, use `agsh run -- CLIENT`.",
            launched.run()
        ));
        (launched.run().to_string(), Some(launched))
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let bridge = Bridge::open(home.agent_socket()).await.map_err(|reason| anyhow!(reason))?;
        match listening {
            Some(listening) => serve_http(bridge, listening, &run_id, launched.as_ref()).await,
            None => Ok(serve_stdio(bridge, args.max_result_bytes).await?),
        }
    });
    runtime.shutdown_background();
    let run = launched.as_ref().map(Launched::run);
    if let Some(launched) = launched {
        launched.finish(None);
    }
    served?;
    verdict.zip(run).map_or(Ok(0), |(verdict, run)| verdict.give(&home, run, 0, &GrpcBroker))
}

/// Returns the id of the run that this process appears to be in, which is empty if the id is unknown. This is only a
/// hint: the broker asks the kernel which run a caller is in.
fn own_run(home: &Home) -> anyhow::Result<Option<String>> {
    if let Ok(run_id) = std::env::var(RUN_VARIABLE) {
        return Ok(Some(run_id));
    }
    // Some MCP clients clear the environment of their servers, so ask the agent door too.
    let is_in_a_run = connection::block_on(bridge::is_in_a_run(&home.agent_socket()))?.map_err(|why| anyhow!(why))?;
    Ok(is_in_a_run.then(String::new))
}

fn listen(args: &Args, address: SocketAddr) -> anyhow::Result<(TcpListener, Settings)> {
    let tls = args.tls.read()?.map(|pem| tls::acceptor(&pem.certificates, &pem.key, "http/1.1")).transpose()?;
    ensure!(
        tls.is_some() || address.ip().to_canonical().is_loopback(),
        "{address} is beyond loopback, where the token would travel in the clear; add --tls-cert and --tls-key"
    );
    let listener = TcpListener::bind(address).with_context(|| format!("cannot listen at {address}"))?;
    listener.set_nonblocking(true)?;
    let mut token = [0; 32];
    getrandom::fill(&mut token).context("cannot make a token")?;
    let address = listener.local_addr()?;
    let origins = args.allow_origin.clone();
    Ok((listener, Settings { address, token: hex::encode(token), origins, tls, result_limit: args.max_result_bytes }))
}

/// Serves MCP over HTTP until the run ends or a signal arrives. The token is held only by this process, so it expires
/// then too.
async fn serve_http(
    bridge: Bridge,
    (listener, settings): (TcpListener, Settings),
    run_id: &str,
    launched: Option<&Launched>,
) -> anyhow::Result<()> {
    let mut interrupted = signal(SignalKind::interrupt())?;
    let mut terminated = signal(SignalKind::terminate())?;
    let run_ended = async {
        let Some(launched) = launched else { return std::future::pending().await };
        // The worker of a run without a command sends nothing until the run ends.
        let control = launched.sandbox.control.try_clone()?;
        control.set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(control)?.readable().await
    };
    let url = format!("{}://{}{}", settings.scheme(), settings.address, http::PATH);
    let announcement = serde_json::json!({ "url": url, "token": settings.token, "run_id": run_id });
    writeln!(std::io::stdout(), "{announcement}").context("cannot print the token")?;
    tokio::select! {
        never = http::serve(bridge, tokio::net::TcpListener::from_std(listener)?, settings) => match never {},
        ended = run_ended => ended.map(|()| output::print_error("the run has ended"))?,
        _ = interrupted.recv() => {}
        _ = terminated.recv() => {}
    }
    Ok(())
}
