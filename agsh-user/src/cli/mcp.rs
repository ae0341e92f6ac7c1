//! `agsh mcp`

use std::process::ExitCode;

use anyhow::{anyhow, bail};

use super::client;
use super::run::launch::{Launched, RunFlags};
use crate::doors::bridge::Bridge;
use crate::doors::mcp::serve_stdio;
use crate::home::{Home, RUN_VARIABLE};
use crate::worker::messages::EXIT_FAILED;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: RunFlags,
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
    // The variable only chooses what to try. The broker asks the kernel which run this process is in.
    let launched = match (std::env::var_os(RUN_VARIABLE), args.flags.policy.is_empty() && args.flags.identity.is_none())
    {
        (Some(_), true) => None,
        (Some(_), false) => bail!("this is inside a run already; `agsh mcp` with no flags joins it"),
        (None, _) => {
            let launched = Launched::start(&args.flags, &home, &[], false)?;
            launched.begin(Vec::new(), &[], [false; 3])?;
            client::complain(&format!(
                "serving run {}. The verbs are caged; the client and any tools of its own are not. \
                 To cage those too, use `agsh run -- CLIENT`.",
                launched.run
            ));
            Some(launched)
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let bridge = Bridge::open(home.agent_socket()).await.map_err(|reason| anyhow!(reason))?;
        anyhow::Ok(serve_stdio(bridge).await?)
    });
    // A read of standard input may still be blocking one of its threads.
    runtime.shutdown_background();
    if let Some(launched) = launched {
        launched.finish();
    }
    served
}
