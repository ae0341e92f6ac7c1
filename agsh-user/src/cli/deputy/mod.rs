//! Both ends of a warrant: leaving one with the enforcer, and the deputy that later acts on it.

mod watch;

use std::collections::BTreeMap;
use std::io::{PipeWriter, Write as _};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use serde::{Deserialize, Serialize};

pub use self::watch::resolve;
use super::run::environment::Surroundings;
use super::run::launch::{Channel, Launched};
use super::run::work::Work;
use super::services;
use crate::enforcer::deputy::{Brief, Errand, LABELS, Report};
use crate::enforcer::messages::{Launch, Reply, Request, Warrant};
use crate::error::lock;
use crate::home::Home;
use crate::policy::{self, Host};
use crate::wire;

/// How long a deputy waits for its errand.
const PATIENCE: Duration = Duration::from_mins(1);

/// The part of a warrant that only the user's own processes read. It is stored, so it may only gain fields.
#[derive(Serialize, Deserialize)]
pub struct Terms {
    pub work: Work,
    pub around: Surroundings,
    pub watched: Vec<PathBuf>,
}

/// Returns the warrant's id, for the broker to claim.
pub fn leave(launch: Launch, mut terms: Terms, home: &Home) -> anyhow::Result<String> {
    terms.around.keep_only_for(&launch.sealed);
    let warrant = Warrant { launch, terms: serde_json::to_string(&terms)? };
    let enforcer = services::ask(&home.launch_socket(), &Request::Keep(Box::new(warrant)))?;
    match services::hear(&enforcer)?.0 {
        Reply::Kept(id) => Ok(id.to_string()),
        _ => bail!("the enforcer did not keep the warrant"),
    }
}

/// `agsh internal deputy`. It reads nothing from the broker until it has become the user.
pub fn serve(line: &UnixStream) -> anyhow::Result<()> {
    let Brief { account, home, warrant } = wire::receive(line).context("cannot read the brief")?;
    account.assume()?;
    let home = home.map_or_else(Home::from_env, |dir| Home::at(&dir));
    let act = || {
        let terms: Terms = serde_json::from_str(&warrant.terms).context("the warrant is damaged")?;
        line.set_read_timeout(Some(PATIENCE))?;
        let errand = wire::receive(line)?;
        line.set_read_timeout(None)?;
        match errand {
            Errand::Run { labels, input, converses } => {
                run(line, warrant.launch, &terms, labels, (input, converses), &home)
            }
            Errand::Watch => watch::serve(line, warrant.launch.sealed, &terms.watched),
        }
    };
    act().or_else(|error: anyhow::Error| Ok(wire::send(line, &Report::Failed(format!("{error:#}")))?))
}

fn run(
    line: &UnixStream,
    mut launch: Launch,
    terms: &Terms,
    labels: BTreeMap<String, String>,
    (input, converses): (String, bool),
    home: &Home,
) -> anyhow::Result<()> {
    ensure!(labels.keys().all(|key| LABELS.contains(&key.as_str())), "a label is unknown");
    launch.scope.extend(labels);
    Host::load(home)?.renew_own_grants(&mut launch.sealed, home);
    policy::renew_guards(&mut launch.sealed)?;
    let launched = Launched::of(launch, &terms.around, home)?;
    let (broker, control) = (line.try_clone()?, launched.cage.control.try_clone()?);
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
