//! Prepares the launch of a child run.
//!
//! The kernel tells the enforcer which run is asking. A helper seals the child's manifest outside that run's sandbox,
//! but as its user. So root resolves no path of the user's, and the parent cannot tamper with the result.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsFd as _;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agsh_base::error::{Context as _, Error, Result};
use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_ipc::account::Account;
use agsh_ipc::ending::Ending;
use agsh_ipc::launch::{Launch, Spawn};
use agsh_ipc::run::{ParentRun, RunRecord};
use agsh_ipc::seal_request::SealRequest;
use agsh_ipc::setup::ParentFds;
use agsh_ipc::unattended::LABELS;
use agsh_policy::{RequestedRights, SealedManifest};
use agsh_sys::peer::Peer;
use agsh_sys::{clock, wire};

use crate::live_runs::{ancestors, descendants};
use crate::replies::NotStarted;
use crate::state::Enforcer;
use crate::{admission, runtime};

/// How many generations may lie beneath a top-level run. Each child has resource limits of its own, so this and
/// [`MAX_DESCENDANTS`] bound how much of the host one manifest can take.
const MAX_DEPTH: usize = 8;
/// How many live descendants a top-level run may have.
const MAX_DESCENDANTS: usize = 64;
/// How many manifests of children are sealed for one user in a minute.
const MAX_SPAWNS_PER_MINUTE: usize = 300;

/// A child's manifest, and the rights in it that the parent has only through a grant.
type SealedChild = (SealedManifest, Option<RequestedRights>);

/// Ties a child that is starting to its parent.
pub(crate) struct ParentLink {
    /// What the child's record says of its parent.
    pub origin: ParentRun,
    /// The parent's record at the time that the child's manifest was compared with it.
    parent: Arc<RunRecord>,
    /// The rights that the parent has only through a grant. They become a grant of the child's, which ends with that.
    pub borrowed: Option<RequestedRights>,
    /// Set for the sandbox of one of the parent's servers.
    pub server: Option<String>,
}

/// Checks that `parent` has the verb `spawn_agent`, from its manifest or through a grant.
pub(crate) fn check_may_spawn(parent: &RunRecord) -> Result<()> {
    let granted = parent.grants_at(clock::since_boot_nanos()).into_iter().flat_map(|grant| &grant.requested.verbs);
    if !granted.chain(&parent.sealed.verbs).any(|verb| verb == "spawn_agent") {
        return Err(Error::new("a process inside a run cannot start another, unless the run has the verb spawn_agent"));
    }
    Ok(())
}

/// Turns a run's request for a child into a launch.
pub(crate) fn prepare(
    enforcer: &Enforcer,
    peer: &Peer,
    parent: Arc<RunRecord>,
    spawn: Spawn,
) -> Result<(Launch, ParentLink), NotStarted> {
    check_limits(enforcer, &parent)?;
    let scope = child_scope(&parent, &spawn)?;
    let command = spawn.command.clone();
    let terminal = spawn.terminal;
    let origin = ParentRun { run: parent.id, call_id: spawn.call_id, is_engine: false };
    let request = SealRequest {
        user_home: admission::look_up_user(peer.uid, &parent.sealed)?.home,
        home: enforcer.home.moved_to.clone(),
        parent: if parent.lends_engine { parent.sealed.clone() } else { parent.sealed.without_engine() },
        tier: parent.tier,
        grants: parent.grants_at(clock::since_boot_nanos()).into_iter().cloned().collect(),
        spawn,
    };
    let (sealed, borrowed) = seal_in_helper(enforcer, peer, &request)?;
    let launch = Launch {
        is_engine: !command.is_empty(),
        sealed,
        tier: parent.tier,
        command,
        scope,
        agent: parent.agent.clone(),
        terminal,
    };
    Ok((launch, ParentLink { origin, parent, borrowed, server: None }))
}

/// Returns the child's labels: all of its parent's, and those that the request adds.
fn child_scope(parent: &RunRecord, spawn: &Spawn) -> Result<BTreeMap<String, String>> {
    let mut scope = parent.scope.clone();
    for (key, value) in &spawn.scope {
        match scope.get(key) {
            Some(inherited) if inherited == value => {}
            Some(_) => {
                return Err(Error::new(format!("a child keeps its parent's scope, so it cannot have another {key}")));
            }
            // Triggers rely on these labels, so a run that could set one could block a trigger or hide from it.
            None if LABELS.contains(&key.as_str()) => {
                return Err(Error::new(format!("the label {key} is for agsh to set")));
            }
            None => {
                scope.insert(key.clone(), value.clone());
            }
        }
    }
    Ok(scope)
}

/// Has a helper with the rights of `peer`'s user seal the child's manifest, and compare it with the parent's.
fn seal_in_helper(enforcer: &Enforcer, peer: &Peer, request: &SealRequest) -> Result<SealedChild, NotStarted> {
    // The helper is outside the run's resource limits. So a user has one at a time, and their rate is limited.
    let user = enforcer.user_state(peer.uid);
    let mut recent_seals = lock(&user.recent_seals);
    recent_seals.retain(|time| time.elapsed() < Duration::from_mins(1));
    if recent_seals.len() >= MAX_SPAWNS_PER_MINUTE {
        return Err(NotStarted::Full(format!(
            "a user's runs may try to start {MAX_SPAWNS_PER_MINUTE} children a minute"
        )));
    }
    recent_seals.push(Instant::now());

    let helper = enforcer.start_user_helper("seal", &Account::of(peer))?;
    let reply = wire::send(&helper.socket, request)
        .and_then(|()| wire::receive_at_most::<Result<SealedChild, String>>(&helper.socket, wire::MAX_MESSAGE_BYTES));
    helper.discard();
    reply.context("cannot seal the child's manifest")?.map_err(NotStarted::Refused)
}

/// Checks that one more child of `parent` stays within the limits on depth and on live descendants, and within the
/// `budget.children` of `parent` and of each of its ancestors.
fn check_limits(enforcer: &Enforcer, parent: &Arc<RunRecord>) -> Result<(), NotStarted> {
    let live = lock(&enforcer.live).clone();
    let generations: Vec<_> = [parent].into_iter().chain(ancestors(&live, parent)).collect();
    let limit = format!("a run may have {MAX_DESCENDANTS} live descendants, in {MAX_DEPTH} generations");
    if generations.len() > MAX_DEPTH {
        return Err(NotStarted::Refused(limit));
    }
    for run in &generations {
        if let Some(budget) = run.sealed.limits.children
            && run.id.spawn_count(&enforcer.home) >= budget
        {
            let spent = format!("budget.children ({budget}) of run {} is spent", run.id);
            // A descendant that never got its command is refunded once its end is logged, so a retry may succeed.
            let awaits_refund = descendants(&live, run.id).filter(|other| other.server.is_none()).any(|other| {
                runtime::read_ending(&enforcer.home, other.id).is_some_and(Ending::never_started)
                    || !runtime::ending_file(&enforcer.home, other.id).exists()
            });
            return Err(if awaits_refund { NotStarted::Full(spent) } else { NotStarted::Refused(spent) });
        }
    }
    if generations
        .last()
        .is_some_and(|root| descendants(&live, root.id).filter(|run| run.server.is_none()).count() >= MAX_DESCENDANTS)
    {
        return Err(NotStarted::Full(limit));
    }
    Ok(())
}

impl ParentLink {
    /// Returns the link for the sandbox of a server or, without one, of the engine.
    pub(crate) fn of_part(parent: Arc<RunRecord>, server: Option<String>) -> Self {
        let origin = ParentRun { run: parent.id, call_id: 0, is_engine: server.is_none() };
        Self { origin, parent, borrowed: None, server }
    }

    pub(crate) fn cgroup_id(&self) -> Option<u64> {
        self.parent.cgroup_id
    }

    /// Opens what the child's worker watches in order to end with its parent.
    pub(crate) fn open_fds(&self, home: &Home) -> Result<ParentFds> {
        let worker = self.parent.worker.open().ok_or_else(|| Error::new("the parent has ended"))?;
        let ending = File::open(runtime::ending_file(home, self.parent.id)).context("cannot watch the parent")?;
        Ok(ParentFds { worker: worker.as_fd().try_clone_to_owned().context("cannot watch the parent")?, ending })
    }

    /// Checks that the parent still has the grants that the child was compared with, and still has room for a child.
    /// The caller must hold the user's `grants_lock` from this call until the child is live.
    pub(crate) fn check_again(&self, enforcer: &Enforcer) -> Result<(), NotStarted> {
        if self.origin.is_engine || self.server.is_some() {
            return Ok(());
        }
        let parent = enforcer.record(self.parent.id).ok_or_else(|| Error::new("the parent has ended"))?;
        if parent.grants != self.parent.grants {
            return Err(NotStarted::Unavailable("the parent's grants changed while the child was starting".into()));
        }
        check_limits(enforcer, &self.parent)
    }
}
