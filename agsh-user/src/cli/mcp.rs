//! `agsh mcp`

use std::io::Write as _;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs as _};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, anyhow, bail, ensure};
use tokio::signal::unix::{SignalKind, signal};

use super::client;
use super::run::launch::{Launched, RunFlags};
use crate::doors::bridge::Bridge;
use crate::doors::mcp::http::{self, Settings};
use crate::doors::mcp::serve_stdio;
use crate::doors::tls;
use crate::home::{Home, RUN_VARIABLE};
use crate::worker::messages::EXIT_FAILED;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: RunFlags,
    /// Serve Streamable HTTP there instead of stdio, and print the URL and a token for this run as JSON. Port 0
    /// takes any free one. Beyond loopback it needs TLS.
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    http: Option<SocketAddr>,
    /// The origin of a web page that may call. Repeat it for more.
    #[arg(long, value_name = "URL", requires = "http", value_parser = parse_origin)]
    allow_origin: Vec<String>,
    /// The server's certificate and its chain, in PEM.
    #[arg(long, value_name = "FILE", requires_all = ["http", "tls_key"])]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM.
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let found = match text.strip_prefix(':').unwrap_or(text).parse::<u16>() {
        Ok(port) => ("127.0.0.1", port).to_socket_addrs(),
        Err(_) => text.to_socket_addrs(),
    };
    let first = found.ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    first.ok_or_else(|| "write an address and a port, such as 127.0.0.1:8765".into())
}

fn parse_origin(text: &str) -> Result<String, String> {
    let origin = url::Url::parse(text).ok().map(|url| url.origin()).filter(url::Origin::is_tuple);
    origin.map(|origin| origin.ascii_serialization()).ok_or_else(|| "write one such as https://app.example.org".into())
}

pub fn run(args: &Args) -> ExitCode {
    serve(args).map_or_else(
        |error| {
            client::report(&error);
            ExitCode::from(EXIT_FAILED)
        },
        |()| ExitCode::SUCCESS,
    )
}

fn serve(args: &Args) -> anyhow::Result<()> {
    let home = Home::from_env();
    // Before the run starts, both to fail early and because root may be needed for the key or the port.
    let listening = args.http.map(|address| listen(args, address)).transpose()?;
    // The variable only chooses what to try. The broker asks the kernel which run this process is in.
    let (run_id, launched) = match (std::env::var(RUN_VARIABLE), args.flags.policy.is_empty()) {
        (Ok(run_id), true) => (run_id, None),
        (Ok(_), false) => bail!("this is inside a run already; `agsh mcp` with no flags joins it"),
        (Err(_), _) => {
            let launched = Launched::start(&args.flags, &home, &[], false)?;
            launched.begin(Vec::new(), &[], [false; 3])?;
            client::complain(&format!(
                "serving run {}. The verbs are caged; the client and any tools of its own are not. \
                 To cage those too, use `agsh run -- CLIENT`.",
                launched.run
            ));
            (launched.run.to_string(), Some(launched))
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let bridge = Bridge::open(home.agent_socket()).await.map_err(|reason| anyhow!(reason))?;
        match listening {
            Some(listening) => serve_http(bridge, listening, &run_id, launched.as_ref()).await,
            None => Ok(serve_stdio(bridge).await?),
        }
    });
    // A read of standard input may still be blocking one of its threads.
    runtime.shutdown_background();
    if let Some(launched) = launched {
        launched.finish();
    }
    served
}

fn listen(args: &Args, address: SocketAddr) -> anyhow::Result<(TcpListener, Settings)> {
    let read = |path: &Path| std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
    let tls = match (&args.tls_cert, &args.tls_key) {
        (Some(certificates), Some(key)) => Some(tls::acceptor(&read(certificates)?, &read(key)?, "http/1.1")?),
        _ => None,
    };
    ensure!(
        tls.is_some() || address.ip().to_canonical().is_loopback(),
        "{address} is beyond loopback, where the token would travel in the clear; add --tls-cert and --tls-key"
    );
    let listener = TcpListener::bind(address).with_context(|| format!("cannot listen at {address}"))?;
    listener.set_nonblocking(true)?;
    let mut token = [0; 32];
    getrandom::fill(&mut token).map_err(|error| anyhow!("cannot make a token: {error}"))?;
    let (address, origins) = (listener.local_addr()?, args.allow_origin.clone());
    Ok((listener, Settings { address, token: hex::encode(token), origins, tls }))
}

/// The token exists only in this process, which ends with the run or on a signal.
async fn serve_http(
    bridge: Bridge,
    (listener, settings): (TcpListener, Settings),
    run_id: &str,
    launched: Option<&Launched>,
) -> anyhow::Result<()> {
    let (mut interrupted, mut terminated) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let run_ended = async {
        let Some(launched) = launched else { return std::future::pending().await };
        // The worker of a run with no command says nothing until the end.
        let control = launched.control.try_clone()?;
        control.set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(control)?.readable().await
    };
    let url = format!("{}://{}{}", settings.scheme(), settings.address, http::PATH);
    let greeting = serde_json::json!({ "url": url, "token": settings.token, "run_id": run_id });
    writeln!(std::io::stdout(), "{greeting}").context("cannot print the token")?;
    tokio::select! {
        never = http::serve(bridge, tokio::net::TcpListener::from_std(listener)?, settings) => match never {},
        ended = run_ended => ended.map(|()| client::complain("the run has ended"))?,
        _ = interrupted.recv() => {}
        _ = terminated.recv() => {}
    }
    Ok(())
}
