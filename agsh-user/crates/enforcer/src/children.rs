//! Starts a run for another run. The kernel says which run asks, and the child is sealed outside its cage but
//! as its user, so that neither root nor the parent has a hand in it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write as _;
use std::os::fd::AsFd as _;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agsh_base::error::{Context as _, Error, Result};
use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_ipc::account::Account;
use agsh_ipc::ending::Ending;
use agsh_ipc::launch::{Launch, Spawn};
use agsh_ipc::run::{ParentRun, RunId, RunRecord};
use agsh_ipc::seal_request::SealRequest;
use agsh_ipc::setup::ParentFds;
use agsh_ipc::unattended::LABELS;
use agsh_policy::{RequestedRights, SealedManifest};
use agsh_sys::peer::Peer;
use agsh_sys::{clock, wire};

use crate::answer::NotStarted;
use crate::state::Enforcer;
use crate::{launch, runtime};

/// Generations beneath a run that a person started, and its live descendants. Each has limits of its own, so
/// these bound what one manifest can take of the host.
const MAX_DEPTH: usize = 8;
const MAX_DESCENDANTS: usize = 64;
const MAX_SPAWNS_A_MINUTE: usize = 300;

/// What a child has of its parent besides its manifest.
pub(crate) struct ParentLink {
    pub lineage: ParentRun,
    /// The parent as it was when the child was compared with it.
    parent: Arc<RunRecord>,
    pub borrowed: Option<RequestedRights>,
}

pub(crate) fn may_spawn(parent: &RunRecord) -> Result<()> {
    let granted = parent.grants_at(clock::since_boot_nanos()).into_iter().flat_map(|grant| &grant.wish.verbs);
    let held = granted.chain(&parent.sealed.verbs).any(|verb| verb == "spawn_agent");
    held.then_some(()).ok_or_else(|| {
        Error::new("a process inside a run cannot start another, unless the run has the verb spawn_agent")
    })
}

pub(crate) fn prepare(
    enforcer: &Enforcer,
    peer: &Peer,
    parent: Arc<RunRecord>,
    spawn: Spawn,
) -> Result<(Launch, ParentLink), NotStarted> {
    check_room(enforcer, &parent)?;
    let mut scope = parent.scope.clone();
    for (key, value) in &spawn.scope {
        // Triggers go by these, so a run could otherwise hold one up or hide from it.
        if LABELS.contains(&key.as_str()) && !scope.contains_key(key) {
            return Err(NotStarted::Refused(format!("the label {key} is for agsh to set")));
        }
        if scope.entry(key.clone()).or_insert_with(|| value.clone()) != value {
            return Err(NotStarted::Refused(format!(
                "a child keeps its parent's scope, so it cannot have another {key}"
            )));
        }
    }
    let (command, terminal) = (spawn.command.clone(), spawn.terminal);
    let lineage = ParentRun { run: parent.id, call_id: spawn.call_id, is_engine: false };
    let order = SealRequest {
        user_home: launch::account(peer.uid, &parent.sealed)?.1,
        home: enforcer.home.moved_to.clone(),
        parent: if parent.lends_engine { parent.sealed.clone() } else { parent.sealed.without_engine() },
        tier: parent.tier,
        grants: parent.grants_at(clock::since_boot_nanos()).into_iter().cloned().collect(),
        spawn,
    };
    // Sealing takes the host's time and not the run's, so a user's runs take turns.
    let turns = enforcer.turns(peer.uid);
    let mut sealed_lately = lock(&turns.sealing);
    sealed_lately.retain(|time| time.elapsed() < Duration::from_mins(1));
    if sealed_lately.len() >= MAX_SPAWNS_A_MINUTE {
        return Err(NotStarted::Full(format!(
            "a user's runs may try to start {MAX_SPAWNS_A_MINUTE} children a minute"
        )));
    }
    sealed_lately.push(Instant::now());
    let helper = enforcer.start_user_helper("seal", &Account::of(peer))?;
    let answer = wire::send(&helper.socket, &order).and_then(|()| {
        wire::receive_at_most::<Result<(SealedManifest, Option<RequestedRights>), String>>(
            &helper.socket,
            wire::MAX_MESSAGE_BYTES,
        )
    });
    helper.discard();
    let (sealed, borrowed) = answer.context("cannot seal the child's manifest")?.map_err(Error::new)?;
    Ok((
        Launch {
            is_engine: !command.is_empty(),
            sealed,
            tier: parent.tier,
            command,
            scope,
            agent: parent.agent.clone(),
            terminal,
        },
        ParentLink { lineage, parent, borrowed },
    ))
}

type Live = BTreeMap<RunId, Arc<RunRecord>>;

/// The parent first.
fn ancestors<'a>(live: &'a Live, run: &RunRecord) -> impl Iterator<Item = &'a Arc<RunRecord>> + use<'a> {
    let parent = run.parent_id().and_then(|parent| live.get(&parent));
    std::iter::successors(parent, |run| live.get(&run.parent_id()?))
}

fn check_room(enforcer: &Enforcer, parent: &Arc<RunRecord>) -> Result<(), NotStarted> {
    let live = lock(&enforcer.live).clone();
    let generations: Vec<_> = [parent].into_iter().chain(ancestors(&live, parent)).collect();
    let descendants = |of: RunId| {
        let live = &live;
        live.values().filter(move |run| ancestors(live, run).any(|ancestor| ancestor.id == of))
    };
    let limit = format!("a run may have {MAX_DESCENDANTS} live descendants, in {MAX_DEPTH} generations");
    if generations.len() > MAX_DEPTH {
        return Err(NotStarted::Refused(limit));
    }
    for run in &generations {
        if let Some(most) = run.sealed.limits.children.filter(|&most| run.id.spawned(&enforcer.home) >= most) {
            let spent = format!("budget.children ({most}) of run {} is spent", run.id);
            // A descendant that never got its command is refunded once its end is logged.
            let awaits_refund = descendants(run.id).any(|other| {
                runtime::read_ending(&enforcer.home, other.id).is_some_and(Ending::has_never_begun)
                    || !runtime::ending_file(&enforcer.home, other.id).exists()
            });
            return Err(if awaits_refund { NotStarted::Full(spent) } else { NotStarted::Refused(spent) });
        }
    }
    if generations.last().is_some_and(|root| descendants(root.id).count() >= MAX_DESCENDANTS) {
        return Err(NotStarted::Full(limit));
    }
    Ok(())
}

/// Takes a child from each ancestor's budget. The caller holds the lock on `live`, as for [`refund`].
pub(crate) fn charge(live: &Live, child: &RunRecord, home: &Home) -> Result<()> {
    if child.is_engine() {
        return Ok(());
    }
    ancestors(live, child).try_for_each(|run| {
        let file = File::options().append(true).create(true).open(run.id.spawn_count_file(home));
        file.and_then(|mut file| file.write_all(b".")).context("cannot count the child")
    })
}

/// For a child that ended before it got its command, so that trying again after a restart costs no budget.
pub(crate) fn refund(live: &Live, child: &RunRecord, home: &Home) -> Result<()> {
    if child.is_engine() {
        return Ok(());
    }
    ancestors(live, child).try_for_each(|run| {
        let file = File::options().write(true).open(run.id.spawn_count_file(home));
        file.and_then(|file| file.set_len(run.id.spawned(home).saturating_sub(1))).context("cannot refund the child")
    })
}

impl ParentLink {
    pub(crate) fn of_engine(parent: Arc<RunRecord>) -> Self {
        Self { lineage: ParentRun { run: parent.id, call_id: 0, is_engine: true }, parent, borrowed: None }
    }

    /// What the child's worker watches, so as to end with it: the parent's worker, and the file of its ending.
    pub(crate) fn watch_parent(&self, home: &Home) -> Result<ParentFds> {
        let worker = self.parent.worker.open().ok_or_else(|| Error::new("the parent has ended"))?;
        let ending = File::open(runtime::ending_file(home, self.parent.id)).context("cannot watch the parent")?;
        Ok(ParentFds { worker: worker.as_fd().try_clone_to_owned().context("cannot watch the parent")?, ending })
    }

    /// The caller holds the turn for grants from here until the child is live.
    pub(crate) fn check_again(&self, enforcer: &Enforcer) -> Result<(), NotStarted> {
        if self.lineage.is_engine {
            return Ok(());
        }
        let parent = enforcer.record(self.parent.id).ok_or_else(|| Error::new("the parent has ended"))?;
        if parent.grants != self.parent.grants {
            return Err(NotStarted::Unavailable("the parent's grants changed while the child was starting".into()));
        }
        check_room(enforcer, &self.parent)
    }
}
