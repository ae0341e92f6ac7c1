//! The Landlock tier: a cage that needs no root, and holds less. It says what it does not hold.

use std::fs::DirBuilder;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt as _;
use std::path::Path;

use agsh_base::error::{Context as _, Error, Result};
use agsh_common::rights::Rights;
use agsh_ipc::setup::Setup;
use agsh_landlock::abi::abi;
use agsh_landlock::covers::Covers;
use agsh_landlock::gaps::{self, Mounted};
use agsh_landlock::paths::{self, Granted};
use agsh_landlock::ports::Ports;
use agsh_policy::{Evaluator, Kind};
use agsh_sys::process;
use landlock::{
    ABI, Access as _, AccessFs, CompatLevel, Compatible as _, PathBeneath, PathFd, Ruleset, RulesetAttr as _,
    RulesetCreated, RulesetCreatedAttr as _, RulesetStatus, Scope,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::handles::{Covered, LandlockDuties};
use crate::landlock_mounts;
use crate::seccomp::Unhooked;

/// The worker's threads count against `RLIMIT_NPROC`, and it needs one for each call, such as the one that ends a job.
const SPARE_THREADS: u64 = 16;
/// The guard that names the credential stores.
const CREDENTIALS: &str = "policies/guards/credentials.toml";

/// A cage that is built, and not yet entered.
pub(crate) struct Plan {
    ruleset: RulesetCreated,
    duties: LandlockDuties,
    pub unhooked: Unhooked,
    pub not_enforced: Vec<String>,
    /// The run's own `/dev/shm`, if it has one.
    pub shared_memory: Option<OwnedFd>,
    /// Those of git's settings that have a stand-in.
    pub covered: Vec<Covered>,
}

impl Plan {
    /// Must be called as the run's user, since it opens what the manifest names. `namespace` says whether this process is
    /// in namespaces of its own, or why not. If it is, it makes the run's mounts, and then gives up its capabilities.
    pub(crate) fn new(setup: &Setup, namespace: nix::Result<()>) -> Result<Self> {
        let abi = abi()?;
        let evaluator = setup.rules.evaluator()?.clone();
        let temporary = setup.run.temporary_directory();
        if setup.private.iter().any(|directory| directory == Path::new("/tmp")) {
            DirBuilder::new()
                .mode(0o700)
                .create(&temporary)
                .context(format_args!("cannot create {}", temporary.display()))?;
        }

        let shared_memory = if namespace.is_ok() { landlock_mounts::make_private(setup)? } else { None };

        let ports = Ports::new(evaluator.sealed(), setup.gateway)?;
        let mut ruleset =
            strict().handle_access(AccessFs::from_all(abi)).context("cannot restrict files with Landlock")?;
        if !ports.handled(abi).is_empty() {
            ruleset = ruleset.handle_access(ports.handled(abi)).context("cannot restrict ports with Landlock")?;
        }
        if abi >= ABI::V6 {
            ruleset = ruleset.scope(Scope::from_all(abi)).context("cannot scope signals and sockets with Landlock")?;
        }
        let mut ruleset = ruleset.create().context("cannot create a Landlock ruleset")?;
        ports.grant(&mut ruleset, abi)?;
        let granted = paths::grant(&mut ruleset, abi, &evaluator, &temporary, shared_memory.is_some())?;
        refuse_writes_around_secrets(&evaluator, &granted)?;

        let mut covered = Vec::new();
        let mounted = match namespace {
            Ok(()) => {
                let covers = Covers::find(&evaluator)?;
                let stand_ins = &evaluator.sealed().survey.stand_ins;
                covered = landlock_mounts::arrange(&granted.writable, &covers, stand_ins)?;
                landlock_mounts::grant_stand_ins(&mut ruleset, stand_ins)?;
                process::drop_capabilities().context("cannot give up the namespace's capabilities")?;
                Ok(Mounted { covers, has_shared_memory: shared_memory.is_some() })
            }
            Err(errno) => Err(errno),
        };
        limit_processes(setup, mounted.is_ok())?;

        // Nothing of the run can then stop being the worker's descendant, which is how the doors know it.
        nix::sys::prctl::set_child_subreaper(true).context("cannot adopt the run's orphans")?;
        Ok(Self {
            ruleset,
            unhooked: Unhooked { tcp: ports.has_tcp(), udp: ports.has_udp(), holds_truncation: abi >= ABI::V3 },
            not_enforced: gaps::list(abi, evaluator.sealed(), &granted, &ports, &mounted),
            shared_memory,
            covered,
            duties: LandlockDuties { evaluator, temporary, child_domain: child_domain(abi)? },
        })
    }

    /// Confines this thread, and all that comes from it.
    pub(crate) fn enter(self) -> Result<LandlockDuties> {
        match self.ruleset.restrict_self().context("cannot enter the Landlock domain")?.ruleset {
            RulesetStatus::FullyEnforced => Ok(self.duties),
            _ => Err(Error::new("the kernel did not take the whole Landlock ruleset, so the run was not started")),
        }
    }
}

/// A mount hides only what exists, and only until it is replaced from outside. That is too little for agsh's own state
/// and for the user's credentials.
fn refuse_writes_around_secrets(evaluator: &Evaluator, granted: &Granted) -> Result<()> {
    let sealed = evaluator.sealed();
    for store in sealed.path_rules().filter(|rule| rule.kind == Kind::Deny && rule.is_literal && !rule.is_carve_out) {
        let is_store = store.origin == "built-in" || store.origin.starts_with(CREDENTIALS);
        let mut trees = granted.trees.iter().filter(|tree| !tree.is_scratch && tree.rights.contains(Rights::WRITE));
        if let Some(tree) = trees.find(|tree| store.prefix.starts_with(&tree.path))
            && store.is_from_host
            && is_store
            && evaluator.decide_on_host(&store.prefix, Rights::READ).by_deny
        {
            return Err(Error::new(format!(
                "the run could write {}, which holds {} ({}: {}), and the landlock tier cannot protect that there. \
                 Work in a directory that holds neither agsh's own files nor credentials",
                tree.path.display(),
                store.prefix.display(),
                store.origin,
                store.display
            )));
        }
    }
    Ok(())
}

/// `RLIMIT_NPROC` counts a user's processes in each user namespace apart. Without one it counts all of the user's, so
/// it can only be the bound for all runs together.
fn limit_processes(setup: &Setup, has_namespace: bool) -> Result<()> {
    let wanted = if has_namespace {
        setup.rules.limits.processes.unwrap_or(setup.capacity.for_one_run().tasks) + SPARE_THREADS
    } else {
        setup.capacity.for_all_runs().tasks
    };
    let (soft, hard) = getrlimit(Resource::RLIMIT_NPROC).context("cannot read the limit on processes")?;
    setrlimit(Resource::RLIMIT_NPROC, soft.min(wanted), hard.min(wanted)).context("cannot limit the run's processes")
}

/// By default the crate drops whatever the kernel lacks, and says nothing.
fn strict() -> Ruleset {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement)
}

/// A further layer for each program that the worker starts, which puts the worker beyond its signals.
fn child_domain(abi: ABI) -> Result<Option<OwnedFd>> {
    if abi < ABI::V6 {
        return Ok(None);
    }
    // Every layer refuses to move a file between directories unless it has a rule that allows it.
    let moves = PathBeneath::new(PathFd::new("/").context("cannot open /")?, AccessFs::Refer);
    let ruleset = strict().scope(Scope::Signal).and_then(|ruleset| ruleset.handle_access(AccessFs::Refer));
    let ruleset = ruleset.and_then(Ruleset::create).and_then(|ruleset| ruleset.add_rule(moves));
    let domain: Option<OwnedFd> = ruleset.context("cannot create a Landlock ruleset for the run's programs")?.into();
    domain.map(Some).ok_or_else(|| Error::new("the kernel made no Landlock ruleset for the run's programs"))
}
