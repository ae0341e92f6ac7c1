//! Who counts as a person at the human door, and what they may see and end.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::unistd::Group;

use super::Broker;
use super::control::{Control, ControlError, Person};
use crate::enforcer::messages::{FromBroker, RunId, RunRecord};
use crate::error::lock;
use crate::peer::Peer;
use crate::proto;

/// Its members read every user's events.
const AUDITORS: &str = "agsh-auditors";
/// A process that is stuck in the kernel can outlast any signal.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

fn controls(person: &Person, run: &RunRecord) -> bool {
    person.uid == 0 || person.uid == run.uid
}

#[tonic::async_trait]
impl Control for Broker {
    fn person(&self, peer: BorrowedFd<'_>) -> Result<Person, String> {
        let peer = Peer::of(peer).map_err(|error| error.to_string())?;
        if peer.caged_in().is_some() || self.find(|run| run.holds(&peer)).is_some() {
            return Err("this door is for people, and the caller is inside a run".into());
        }
        let auditors = Group::from_name(AUDITORS).ok().flatten().map(|group| group.gid.as_raw());
        let reads_all = peer.uid == 0 || auditors.is_some_and(|gid| gid == peer.gid || peer.groups.contains(&gid));
        Ok(Person { uid: peer.uid, reads_all })
    }

    fn list(&self, person: &Person) -> Vec<proto::Run> {
        let mut runs: Vec<_> =
            lock(&self.runs).values().filter(|run| controls(person, run.record())).map(|run| run.describe()).collect();
        runs.sort_by_key(|run| run.started_unix_nano);
        runs
    }

    async fn catch_up(&self) {
        self.line.catch_up(None).await;
    }

    async fn kill(&self, person: &Person, run_id: &str) -> Result<(), ControlError> {
        let id = RunId::parse(run_id).ok_or(ControlError::NotFound)?;
        let run = self.find(|run| run.id == id && controls(person, run)).ok_or(ControlError::NotFound)?;
        let _ = self.line.outbox.send(FromBroker::Kill(id));
        let mut ended = run.ended.subscribe();
        match tokio::time::timeout(KILL_TIMEOUT, ended.wait_for(|&ended| ended)).await {
            Ok(_) => Ok(()),
            Err(_) => Err(ControlError::Unavailable(format!("run {id} was killed, but has not ended yet"))),
        }
    }
}
