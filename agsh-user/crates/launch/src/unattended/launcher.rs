//! `agsh internal unattended`: the unattended launcher, which acts on a stored launch with the rights of its user.

use std::collections::BTreeMap;
use std::io::{PipeWriter, Write as _};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use agsh_base::error::describe;
use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_host::Host;
use agsh_ipc::launch::{Launch, StoredLaunch};
use agsh_ipc::run::Tier;
use agsh_ipc::unattended::{LABELS, LauncherCommand, LauncherInit, Report};
use agsh_manifest::guards;
use agsh_sys::wire;
use anyhow::{Context as _, ensure};

use crate::broker_client::BrokerClient;
use crate::run::client::{Launched, OutputStream};
use crate::run::environment::CallerEnv;
use crate::run::sealed_launch::SealedLaunch;
use crate::run::work::Work;
use crate::unattended::store::LaunchSpec;
use crate::unattended::watch;

/// How long the launcher waits for the broker's command.
const COMMAND_TIMEOUT: Duration = Duration::from_mins(1);

/// Receives a stored launch from the enforcer, and then carries out the broker's one command. The process must already
/// have dropped root. A failure after the first message is reported to the broker.
pub fn serve(socket: &UnixStream, client: &dyn BrokerClient) -> anyhow::Result<()> {
    let LauncherInit { home, stored } = wire::receive(socket).context("cannot read the stored launch")?;
    let home = home.map_or_else(Home::from_env, |dir| Home::at(&dir));
    if let Err(error) = execute_command(socket, stored, &home, client) {
        wire::send(socket, &Report::Failed(describe(error.as_ref())))?;
    }
    Ok(())
}

fn execute_command(
    socket: &UnixStream,
    stored: StoredLaunch,
    home: &Home,
    client: &dyn BrokerClient,
) -> anyhow::Result<()> {
    let spec: LaunchSpec = serde_json::from_str(&stored.spec).context("the stored launch is damaged")?;
    socket.set_read_timeout(Some(COMMAND_TIMEOUT))?;
    let command = wire::receive(socket)?;
    socket.set_read_timeout(None)?;
    match command {
        LauncherCommand::Run { labels, input, is_interactive } => {
            let launched = start(stored.launch, spec.caller_env, spec.is_unrecorded, labels, home, client)?;
            run(socket, launched, &spec.work, input, is_interactive)
        }
        LauncherCommand::Watch => watch::serve(socket, stored.launch.sealed, &spec.watched),
    }
}

fn start(
    mut launch: Launch,
    caller_env: CallerEnv,
    is_unrecorded: bool,
    labels: BTreeMap<String, String>,
    home: &Home,
    client: &dyn BrokerClient,
) -> anyhow::Result<Launched> {
    ensure!(labels.keys().all(|key| LABELS.contains(&key.as_str())), "a label is unknown");
    launch.scope.extend(labels);
    let host = Host::load(home)?;
    host.renew_own_grants(&mut launch.sealed, home);
    launch.sealed.observing = host.choose_mode(launch.sealed.observing, launch.tier == Tier::Bpf)?;
    guards::renew_guards(&mut launch.sealed)?;
    Launched::top_level(
        SealedLaunch {
            launch,
            caller_env,
            logins: Vec::new(),
            program: None,
            manifest_file: None,
            is_unrecorded,
            connection: None,
        },
        home,
        client,
    )
}

/// Begins the work, writes `input` to it, and reports its output and its end to the broker. With `is_interactive`, each
/// further message from the broker is more input, and the run ends when the broker disconnects.
fn run(
    socket: &UnixStream,
    launched: Launched,
    work: &Work,
    input: String,
    is_interactive: bool,
) -> anyhow::Result<()> {
    let broker = socket.try_clone()?;
    let control = launched.sandbox.control.try_clone()?;
    let write_input = move |mut stdin: PipeWriter| {
        if !is_interactive {
            let _ = stdin.write_all(input.as_bytes());
            return;
        }
        // Write to the run on another thread. If the run stops reading its input, this thread must still notice that
        // the broker has disconnected.
        let (sender, inputs) = std::sync::mpsc::sync_channel::<String>(1);
        let write = move || [input].into_iter().chain(inputs).try_for_each(|input| stdin.write_all(input.as_bytes()));
        let _writer = std::thread::Builder::new().spawn(write);
        while let Ok(input) = wire::receive(&broker) {
            if sender.try_send(input).is_err() {
                break;
            }
        }
        let _ = control.shutdown(Shutdown::Both);
    };
    // A trigger's run continues when the broker is gone, so a failure to send a report is ignored.
    let socket = Mutex::new(socket);
    let report_to_broker = |report: Report| {
        let _ = wire::send(&lock(&socket), &report);
    };
    report_to_broker(Report::Started(launched.run()));
    let on_line = |stream, text| match stream {
        OutputStream::Out => report_to_broker(Report::Stdout(text)),
        OutputStream::Err => report_to_broker(Report::Stderr(text)),
    };
    report_to_broker(Report::Ended(launched.pipe(work, write_input, on_line)?));
    Ok(())
}
