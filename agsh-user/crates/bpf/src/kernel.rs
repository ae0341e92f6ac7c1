//! The loaded BPF programs, their maps and the cgroups of runs.

use std::os::fd::AsFd as _;
use std::os::unix::ffi::OsStrExt as _;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use agsh_base::error::{Context as _, Error, Result};
use agsh_base::hash::sha256;
use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_common::run::{RunState, Share};
use agsh_ipc::capacity::Capacity;
use agsh_ipc::check::Check;
use agsh_ipc::host_checks;
use agsh_ipc::limit::DefaultLimits;
use agsh_ipc::refusal::Refusal;
use agsh_ipc::run::{Attachment, RunId};
use agsh_policy::{Compiled, Limits};
use agsh_sys::peer::{self, PARENT_CGROUP_PREFIX};
use agsh_sys::ring::Ring;
use aya::maps::{HashMap, Map, MapData};
use nix::unistd::Pid;
use zerocopy::{FromZeros as _, transmute};

use crate::btf::Btf;
use crate::cgroup::Cgroup;
use crate::load::{Loaded, Pins};
use crate::names::Names;
use crate::table_cache::TableCache;
use crate::tables::{TableMap, Tables};
use crate::{attachment, hooks, proof};

type States = HashMap<MapData, u64, [u8; size_of::<RunState>()]>;

/// The loaded programs, seen to deny.
pub struct Kernel {
    pub attachment: Attachment,
    pub has_namespace_hook: bool,
    /// If not, the seccomp filter has to.
    pub denies_user_namespaces: bool,
    pins: Pins,
    parent: Cgroup,
    pub tables: Tables,
    recent: TableCache,
    states: Mutex<States>,
    pub names: Mutex<Names>,
    diagnostics: Mutex<Box<dyn FnMut() + Send>>,
}

/// The ring buffer, and a number that no other ring of this host has had.
pub struct Events {
    pub ring: Ring,
    pub identity: u64,
}

/// The name of an installation's parent cgroup and pin directory.
pub(crate) fn instance_name(home: &Home) -> String {
    match &home.moved_to {
        None => PARENT_CGROUP_PREFIX.into(),
        Some(dir) => {
            format!("{PARENT_CGROUP_PREFIX}-{}", hex::encode(&sha256(&[dir.as_os_str().as_bytes()])[..6]))
        }
    }
}

fn parent_cgroup(home: &Home) -> Option<PathBuf> {
    Some(peer::cgroup_root()?.join(instance_name(home)))
}

/// Freezes or thaws the cgroup of all runs, if there is one. A run that is itself frozen stays so.
pub fn freeze_all(home: &Home, frozen: bool) -> Result<()> {
    match parent_cgroup(home).filter(|path| path.exists()) {
        Some(path) => Cgroup::open(path)?.freeze(frozen),
        None => Ok(()),
    }
}

impl Kernel {
    /// Loads this build's programs and proves them, and only then detaches those of another build, so an
    /// upgrade leaves no gap.
    pub fn start(home: &Home) -> Result<(Self, Events), Refusal> {
        Refusal::unless_passed(host_checks::checks())?;
        let bytes = host_checks::read_btf()?;
        let btf = Btf::of_kernel(&bytes).map_err(|error| Refusal::of_mismatch(error.to_string()))?;
        let attachment = attachment::choose(&btf)?;
        let parent = Cgroup::ensure(parent_cgroup(home).ok_or_else(|| Error::new("cgroup v2 is not mounted"))?)?;
        let pins = Pins::of(home);
        let Loaded { mut object, links } = pins.load(&btf, attachment, &parent)?;

        let mut logger = aya_log::EbpfLogger::init(&mut object).context("cannot read the programs' diagnostics")?;
        let open = |name| MapData::from_pin(pins.0.join(name)).context(format_args!("cannot open the map {name}"));
        let states = States::try_from(Map::HashMap(open("RUNS")?)).context("cannot open the map RUNS")?;
        let events = Events::open(&open("EVENTS")?)?;
        let diagnostics = Mutex::new(Box::new(move || logger.flush()) as _);
        let names = Mutex::new(Names::open(open("GATEWAYS")?, open("ADMITTED")?, &object)?);
        // The pins hold the programs, and this has a copy of each.
        drop(object);
        let mut kernel = Self {
            attachment,
            has_namespace_hook: btf.function(&hooks::function(attachment, hooks::USER_NAMESPACE_HOOK)).is_some(),
            denies_user_namespaces: false,
            tables: Tables(pins.0.join("TABLES")),
            recent: TableCache::default(),
            pins,
            parent,
            states: Mutex::new(states),
            names,
            diagnostics,
        };

        // The newest program on a hook runs first, so these denials are the new set's.
        let proved = proof::prove(&kernel).map_err(Refusal::from).and_then(|proof| {
            kernel.denies_user_namespaces = proof.denies_user_namespaces;
            Refusal::unless_passed(proof.checks)
        });
        if let Err(refusal) = proved {
            links.abandon();
            return Err(refusal);
        }
        kernel.pins.keep_only(&links)?;
        Ok((kernel, events))
    }

    fn set_state(&self, run: u64, state: &RunState) -> Result<()> {
        let bytes: [u8; size_of::<RunState>()] = transmute!(*state);
        lock(&self.states).insert(run, bytes, 0).context("cannot record the run in the kernel")
    }

    pub fn state(&self, run: u64) -> Option<RunState> {
        lock(&self.states).get(&run, 0).ok().map(|bytes| transmute!(bytes))
    }

    /// A cgroup whose processes are not confined until [`Self::confine`].
    pub fn create_cgroup(&self, run: RunId) -> Result<Cgroup> {
        // The programs know the parent by its id. One that was removed and made again would cage nothing.
        if Cgroup::open(self.parent.path.clone()).ok().is_none_or(|now| now.id != self.parent.id) {
            return Err(Error::new(format!(
                "the cgroup {} was removed; restart agsh's services",
                self.parent.path.display()
            )));
        }
        let cgroup = Cgroup::ensure(self.parent.path.join(run.to_string()))?;
        if let Err(error) = self.set_state(cgroup.id, &RunState { preparing: 1, ..RunState::new_zeroed() }) {
            cgroup.destroy()?;
            return Err(error);
        }
        Ok(cgroup)
    }

    /// Limits a run, and all runs together. Returns the defaults that the run got.
    pub fn limit(&self, cgroup: &Cgroup, limits: &Limits, host: Capacity) -> Result<DefaultLimits> {
        let defaults = cgroup.limit(limits, host.for_one_run())?;
        self.parent.limit_all_runs(host.for_all_runs())?;
        Ok(defaults)
    }

    /// Says which default limits runs get. It always passes, since runs start without them.
    pub fn describe_limits(&self, host: Capacity) -> Check {
        let one = host.for_one_run();
        let mut details = Vec::new();
        let mut missing = Vec::new();
        for (controller, key, value) in
            [("memory", "memory", format!("{} MiB", one.memory >> 20)), ("pids", "processes", one.tasks.to_string())]
        {
            if self.parent.offer(controller).is_ok() {
                details.push(format!("limits.{key} is {value} by default"));
            } else {
                details.push(format!("limits.{key} has NO default, for lack of cgroup v2's {controller} controller"));
                missing.push(controller);
            }
        }
        let mut check = Check::passed("limits", details.join("; "));
        if !missing.is_empty() {
            check.fix = Some(format!(
                "give cgroup v2 {}: boot without cgroup_disable and without cgroup v1",
                missing.join(" and ")
            ));
        }
        check
    }

    pub fn cgroup(&self, run: RunId) -> Result<Cgroup> {
        Cgroup::open(self.parent.path.join(run.to_string()))
    }

    pub fn confine(&self, run: u64, worker: Pid, rules: &Compiled) -> Result<()> {
        self.confine_to(run, worker, self.recent.table_for(rules)?)
    }

    pub(crate) fn confine_to(&self, run: u64, worker: Pid, table: Arc<TableMap>) -> Result<()> {
        self.set_state(run, &RunState { worker: worker.as_raw().cast_unsigned(), ..RunState::new_zeroed() })?;
        self.tables.add(run, table)
    }

    /// Ends and forgets a run. Its table stays for as long as any of its processes does.
    pub fn remove(&self, cgroup: &Cgroup) -> Result<()> {
        cgroup.destroy()?;
        self.forget(cgroup.id)
    }

    fn forget(&self, run: u64) -> Result<()> {
        self.tables.forget(run)?;
        lock(&self.names).forget(run);
        let _ = lock(&self.states).remove(&run);
        Ok(())
    }

    /// Removes what launches that were cut short left behind.
    pub fn sweep(&self, live: &[u64]) -> Result<()> {
        self.parent.children().iter().filter(|cgroup| !live.contains(&cgroup.id)).try_for_each(Cgroup::destroy)?;
        let mut known: Vec<_> = lock(&self.states).keys().flatten().collect();
        known.extend(self.tables.runs()?);
        known.into_iter().filter(|run| !live.contains(run)).try_for_each(|run| self.forget(run))
    }

    /// Passes what the programs said through aya-log on to this process's own log, and frees spare tables.
    pub fn tidy(&self) {
        lock(&self.diagnostics)();
        self.recent.drop_unused();
    }

    /// Takes agsh out of the kernel, unless a cgroup still needs it there.
    pub fn retire(&self) {
        if std::fs::remove_dir(&self.parent.path).is_ok() {
            let _ = std::fs::remove_dir_all(&self.pins.0);
            let _ = self.pins.0.parent().map(std::fs::remove_dir);
        }
    }
}

impl Events {
    fn open(map: &MapData) -> Result<Self> {
        let fd = map.fd().as_fd().try_clone_to_owned().context("cannot open the ring buffer")?;
        let ring = Ring::new(fd, Share::RING_BYTES).context("cannot map the ring buffer")?;
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").context("cannot read the boot id")?;
        let id = map.info().context("cannot look at the ring buffer")?.id();
        let digest = sha256(&[&boot, &id.to_le_bytes()]);
        let identity = digest.iter().take(7).fold(0, |number, &byte| number << 8 | u64::from(byte));
        Ok(Self { ring, identity })
    }
}
