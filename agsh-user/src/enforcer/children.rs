//! Starts a run for another run. The kernel says which run asks, and the child is sealed outside its cage but
//! as its user, so that neither root nor the parent has a hand in it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write as _;
use std::os::fd::{AsFd as _, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agsh_common::rights::Rights;
use serde::{Deserialize, Serialize};

use super::answer::NotStarted;
use super::deputy::LABELS;
use super::messages::{Launch, Lineage, RunId, RunRecord, Spawn, Tier};
use super::{Enforcer, cage, launch, process, runtime};
use crate::error::{Doing as _, Error, Result, lock};
use crate::home::Home;
use crate::os::clock;
use crate::os::peer::Peer;
use crate::policy::{self, Grant, Judge, Request, Sealed, Source, Wish};
use crate::wire;
use crate::worker::messages::Ending;

/// Generations beneath a run that a person started, and its live descendants. Each has limits of its own, so
/// these bound what one manifest can take of the host.
const MAX_DEPTH: usize = 8;
const MAX_DESCENDANTS: usize = 64;
const MAX_SPAWNS_A_MINUTE: usize = 300;

/// What a child has of its parent besides its manifest.
pub struct Descent {
    pub lineage: Lineage,
    /// The parent as it was when the child was compared with it.
    parent: Arc<RunRecord>,
    pub borrowed: Option<Wish>,
}

#[derive(Serialize, Deserialize)]
struct Order {
    account: cage::Account,
    user_home: PathBuf,
    home: Option<PathBuf>,
    parent: Sealed,
    tier: Tier,
    grants: Vec<Grant>,
    spawn: Spawn,
}

pub fn may_spawn(parent: &RunRecord) -> Result<()> {
    let granted = parent.grants_at(clock::since_boot_nanos()).into_iter().flat_map(|grant| &grant.wish.verbs);
    let held = granted.chain(&parent.sealed.verbs).any(|verb| verb == "spawn_agent");
    held.then_some(()).ok_or_else(|| {
        Error("a process inside a run cannot start another, unless the run has the verb spawn_agent".into())
    })
}

pub fn prepare(
    enforcer: &Enforcer,
    peer: &Peer,
    parent: Arc<RunRecord>,
    spawn: Spawn,
) -> Result<(Launch, Descent), NotStarted> {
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
    let lineage = Lineage { run: parent.id, call_id: spawn.call_id, is_engine: false };
    let order = Order {
        account: cage::Account::of(peer),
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
    let helper = process::start("seal", None)?;
    let answer = wire::send(&helper.line, &order)
        .and_then(|()| wire::receive::<Result<(Sealed, Option<Wish>), String>>(&helper.line));
    helper.discard();
    let (sealed, borrowed) = answer.doing("seal the child's manifest")?.map_err(Error)?;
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
        Descent { lineage, parent, borrowed },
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
pub fn charge(live: &Live, child: &RunRecord, home: &Home) -> Result<()> {
    if child.is_engine() {
        return Ok(());
    }
    ancestors(live, child).try_for_each(|run| {
        let file = File::options().append(true).create(true).open(run.id.spawn_tally(home));
        file.and_then(|mut file| file.write_all(b".")).doing("count the child")
    })
}

/// For a child that ended before it got its command, so that trying again after a restart costs no budget.
pub fn refund(live: &Live, child: &RunRecord, home: &Home) -> Result<()> {
    if child.is_engine() {
        return Ok(());
    }
    ancestors(live, child).try_for_each(|run| {
        let file = File::options().write(true).open(run.id.spawn_tally(home));
        file.and_then(|file| file.set_len(run.id.spawned(home).saturating_sub(1))).doing("refund the child")
    })
}

impl Descent {
    pub fn of_engine(parent: Arc<RunRecord>) -> Self {
        Self { lineage: Lineage { run: parent.id, call_id: 0, is_engine: true }, parent, borrowed: None }
    }

    /// What the child's worker watches, so as to end with it: the parent's worker, and the file of its ending.
    pub fn watch_parent(&self, home: &Home) -> Result<[OwnedFd; 2]> {
        let worker = self.parent.worker.open().ok_or_else(|| Error("the parent has ended".into()))?;
        let ending = File::open(runtime::ending_file(home, self.parent.id)).doing("watch the parent")?;
        Ok([worker.as_fd().try_clone_to_owned().doing("watch the parent")?, ending.into()])
    }

    /// The caller holds the turn for grants from here until the child is live.
    pub fn check_again(&self, enforcer: &Enforcer) -> Result<(), NotStarted> {
        if self.lineage.is_engine {
            return Ok(());
        }
        let parent = enforcer.record(self.parent.id).ok_or_else(|| Error("the parent has ended".into()))?;
        if parent.grants != self.parent.grants {
            return Err(NotStarted::Unavailable("the parent's grants changed while the child was starting".into()));
        }
        check_room(enforcer, &self.parent)
    }
}

/// The helper's side.
pub fn seal(line: &UnixStream) -> Result<()> {
    let Order { account, user_home, home, parent, tier, grants, spawn } =
        wire::receive(line).doing("read the order")?;
    account.assume()?;
    let home = home.map_or_else(Home::from_env, |dir| Home::at(&dir));
    wire::send(line, &seal_child(spawn, (&parent, tier, &grants), &user_home, &home).map_err(|error| error.to_string()))
        .doing("answer the enforcer")
}

/// As the run's user. Also returns the child's rules that rest on its parent's grants.
pub fn seal_child(
    spawn: Spawn,
    (parent, tier, grants): (&Sealed, Tier, &[Grant]),
    user_home: &Path,
    home: &Home,
) -> Result<(Sealed, Option<Wish>), policy::Error> {
    let held = Judge::new(parent.widened(grants.iter().map(|grant| &grant.wish)))?;
    // Sealing looks into the workspace, and the result goes back to the parent.
    let workspace = policy::real_path(&parent.workspace.join(&spawn.workspace))?;
    if workspace != parent.workspace && !held.decide_on_host(&workspace, Rights::READ).allowed {
        return Err(policy::Error::Invalid(
            "a child's workspace must be a directory of the host's that its parent can read".into(),
        ));
    }
    let manifest = spawn.manifest.map(|(name, text)| Source::received(&name, &text)).transpose()?;
    let request = Request {
        manifest: manifest.as_ref(),
        roles: &spawn.roles,
        workspace: &workspace,
        tilde: &parent.home,
        user_home,
        chosen_by: &[],
    };
    let mut child = policy::seal_within(&request, home, Some(&held.sealed().verbs))?.0;
    if child.workspace != workspace {
        return Err(policy::Error::Invalid("the child's workspace changed while it was being sealed".into()));
    }
    child.recording = parent.recording.max(spawn.recording);
    let borrowed = policy::fit(&mut child, parent, &grants.iter().collect::<Vec<_>>(), home)?;
    if tier == Tier::Landlock {
        policy::fit_without_denies(&child, parent)?;
    }
    Ok((child, borrowed))
}
