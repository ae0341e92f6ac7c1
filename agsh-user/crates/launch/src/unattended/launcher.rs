//! `agsh internal unattended`: the unattended launcher, which acts on a stored launch with the rights of its user.

use std::collections::BTreeMap;
use std::io::{PipeWriter, Write as _};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_ipc::launch::Launch;
use agsh_ipc::unattended::{LABELS, LauncherCommand, LauncherInit, Report};
use agsh_manifest::guards;
use agsh_policy::Host;
use agsh_sys::wire;
use anyhow::{Context as _, ensure};

use crate::run::client::{Channel, Launched};
use crate::run::sealed_launch::SealedLaunch;
use crate::unattended::store::LaunchSpec;
use crate::unattended::watch;

/// How long a deputy waits for its errand.
const PATIENCE: Duration = Duration::from_mins(1);

/// `agsh internal unattended`, once it has become the user.
pub fn serve(line: &UnixStream) -> anyhow::Result<()> {
    let LauncherInit { home, warrant } = wire::receive(line).context("cannot read the brief")?;
    let home = home.map_or_else(Home::from_env, |dir| Home::at(&dir));
    let act = || {
        let terms: LaunchSpec = serde_json::from_str(&warrant.terms).context("the warrant is damaged")?;
        line.set_read_timeout(Some(PATIENCE))?;
        let errand = wire::receive(line)?;
        line.set_read_timeout(None)?;
        match errand {
            LauncherCommand::Run { labels, input, converses } => {
                run(line, warrant.launch, terms, labels, (input, converses), &home)
            }
            LauncherCommand::Watch => watch::serve(line, warrant.launch.sealed, &terms.watched),
        }
    };
    act().or_else(|error: anyhow::Error| {
        Ok(wire::send(line, &Report::Failed(agsh_base::error::describe(error.as_ref())))?)
    })
}

fn run(
    line: &UnixStream,
    mut launch: Launch,
    terms: LaunchSpec,
    labels: BTreeMap<String, String>,
    (input, converses): (String, bool),
    home: &Home,
) -> anyhow::Result<()> {
    ensure!(labels.keys().all(|key| LABELS.contains(&key.as_str())), "a label is unknown");
    launch.scope.extend(labels);
    Host::load(home)?.renew_own_grants(&mut launch.sealed, home);
    guards::renew_guards(&mut launch.sealed)?;
    let launched = Launched::top_level(SealedLaunch { launch, caller_env: terms.caller_env }, home)?;
    let (broker, control) = (line.try_clone()?, launched.sandbox.control.try_clone()?);
    let feed = move |mut stdin: PipeWriter| {
        if !converses {
            let _ = stdin.write_all(input.as_bytes());
            return;
        }
        // A run that does not read its input must not hide that the broker has hung up.
        let (more, inputs) = std::sync::mpsc::sync_channel::<String>(1);
        let write = move || [input].into_iter().chain(inputs).try_for_each(|input| stdin.write_all(input.as_bytes()));
        let _writer = std::thread::Builder::new().spawn(write);
        while wire::receive(&broker).is_ok_and(|input| more.try_send(input).is_ok()) {}
        let _ = control.shutdown(Shutdown::Both);
    };
    // A trigger's run goes on when the broker has gone, so a failure to tell it is no failure.
    let line = Mutex::new(line);
    let tell = |report: Report| drop(wire::send(&lock(&line), &report));
    tell(Report::Started(launched.run()));
    let hear = |channel, text| tell(if channel == Channel::Out { Report::Out(text) } else { Report::Err(text) });
    tell(Report::Ended(launched.pipe(&terms.work, feed, hear)?));
    Ok(())
}
