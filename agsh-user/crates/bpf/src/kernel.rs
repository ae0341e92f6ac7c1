//! The loaded BPF programs, their maps and the cgroups of runs.

use std::os::fd::AsFd as _;
use std::sync::{Arc, Mutex};

use agsh_base::error::{Context as _, Error, Result};
use agsh_base::hash::sha256;
use agsh_base::sync::lock;
use agsh_common::layout::Layout;
use agsh_common::marks::CGROUP_ID_MASK;
use agsh_common::run::{RunState, Share};
use agsh_ipc::capacity::Capacity;
use agsh_ipc::check::Check;
use agsh_ipc::limit::DefaultLimits;
use agsh_ipc::refusal::HOOKS_DID_NOT_ACT;
use agsh_ipc::run::{Attachment, RunId};
use agsh_policy::{Compiled, Limits};
use agsh_sys::ring::Ring;
use aya::Ebpf;
use aya::maps::{HashMap, Map, MapData};
use zerocopy::{FromZeros as _, transmute};

use crate::cgroup::Cgroup;
use crate::load::Pins;
use crate::network_maps::NetworkMaps;
use crate::programs::Programs;
use crate::switches::Switches;
use crate::table_cache::TableCache;
use crate::tables::{TableMap, Tables};

type States = HashMap<MapData, u64, [u8; size_of::<RunState>()]>;

/// A handle on the attached programs and their maps. Other crates get one only after the self-test has passed.
pub struct Kernel {
    pub attachment: Attachment,
    /// Whether this kernel has a hook for new user namespaces.
    pub(crate) has_namespace_hook: bool,
    /// Whether the self-test saw that hook deny. If it did not, seccomp must refuse user namespaces.
    pub denies_user_namespaces: bool,
    layout: Layout,
    pins: Pins,
    /// The parent cgroup of all runs.
    parent: Cgroup,
    pub tables: Tables,
    table_cache: TableCache,
    states: Mutex<States>,
    pub network: Mutex<NetworkMaps>,
    pub switches: Mutex<Switches>,
    /// Forwards the programs' aya-log messages to this process's log.
    flush_diagnostics: Mutex<Box<dyn FnMut() + Send>>,
}

/// The ring buffer in which the programs report events.
pub struct EventRing {
    pub ring: Ring,
    /// A number that differs from that of every other ring buffer that this host has had.
    pub identity: u64,
}

impl Kernel {
    /// Opens the maps of programs that have just been attached. `object` is dropped, since the pins keep the programs
    /// loaded and it holds a copy of each.
    pub(crate) fn open(
        mut object: Ebpf,
        pins: Pins,
        parent: Cgroup,
        attachment: Attachment,
        has_namespace_hook: bool,
        layout: &Layout,
    ) -> Result<(Self, EventRing)> {
        let mut logger = aya_log::EbpfLogger::init(&mut object).context("cannot read the programs' diagnostics")?;
        let open = |name| MapData::from_pin(pins.0.join(name)).context(format_args!("cannot open the map {name}"));
        let states = States::try_from(Map::HashMap(open("RUNS")?)).context("cannot open the map RUNS")?;
        let events = EventRing::open(&open("EVENTS")?)?;
        let network = NetworkMaps::open(open("GATEWAYS")?, open("ADMITTED")?, &object)?;
        let switches = Switches::open(open("SWITCH_IDS")?, open("SWITCHES")?)?.into();
        let kernel = Self {
            attachment,
            has_namespace_hook,
            denies_user_namespaces: false,
            tables: Tables(pins.0.join("TABLES")),
            table_cache: TableCache::default(),
            layout: *layout,
            pins,
            parent,
            states: Mutex::new(states),
            network: Mutex::new(network),
            switches,
            flush_diagnostics: Mutex::new(Box::new(move || logger.flush())),
        };
        Ok((kernel, events))
    }

    fn set_state(&self, cgroup_id: u64, state: &RunState) -> Result<()> {
        let bytes: [u8; size_of::<RunState>()] = transmute!(*state);
        lock(&self.states).insert(cgroup_id, bytes, 0).context("cannot record the run in the kernel")
    }

    /// Returns the state and the counters that the kernel keeps for a run.
    pub fn state(&self, cgroup_id: u64) -> Option<RunState> {
        lock(&self.states).get(&cgroup_id, 0).ok().map(|bytes| transmute!(bytes))
    }

    /// Creates a run's cgroup. Its processes are not confined until [`Self::confine`], so that the worker can build its
    /// sandbox.
    pub fn create_cgroup(&self, run: RunId) -> Result<Cgroup> {
        // The programs identify the parent cgroup by its id. If it was removed and created again, it has a new id, and
        // nothing in it would be confined.
        if Cgroup::open(self.parent.path.clone()).ok().is_none_or(|now| now.id != self.parent.id) {
            return Err(Error::new(format!(
                "the cgroup {} was removed; restart agsh's services",
                self.parent.path.display()
            )));
        }
        let cgroup = Cgroup::ensure(self.parent.path.join(run.to_string()))?;
        let recorded = match cgroup.id {
            ..=CGROUP_ID_MASK => self.set_state(cgroup.id, &RunState { preparing: 1, ..RunState::new_zeroed() }),
            _ => Err(Error::new("this host has made more cgroups than agsh can tell apart; reboot it")),
        };
        if let Err(error) = recorded {
            cgroup.destroy()?;
            return Err(error);
        }
        Ok(cgroup)
    }

    /// Sets the resource limits of a run, and those of all runs together. Returns the defaults that the run got.
    pub fn limit(&self, cgroup: &Cgroup, limits: &Limits, host: Capacity) -> Result<DefaultLimits> {
        let defaults = cgroup.limit(limits, host.for_one_run())?;
        self.parent.limit_all_runs(host.for_all_runs())?;
        Ok(defaults)
    }

    /// Returns the line of `agsh doctor` on default limits. The check always passes, since runs can start without them.
    pub fn describe_limits(&self, host: Capacity) -> Check {
        let one = host.for_one_run();
        let mut details = Vec::new();
        let mut missing = Vec::new();
        for (controller, key, value) in
            [("memory", "memory", format!("{} MiB", one.memory >> 20)), ("pids", "processes", one.tasks.to_string())]
        {
            if self.parent.enable_for_children(controller).is_ok() {
                details.push(format!("limits.{key} is {value} by default"));
            } else {
                details.push(format!("limits.{key} has NO default, for lack of cgroup v2's {controller} controller"));
                missing.push(controller);
            }
        }
        let mut check = Check::passed("limits", details.join("; "));
        if !missing.is_empty() {
            check.fix = Some(format!(
                "give cgroup v2 {}: boot without cgroup_disable and without cgroup v1, and delegate to any container",
                missing.join(" and ")
            ));
        }
        check
    }

    /// Returns a line for `agsh doctor` if the path walk cannot use its fast path on this kernel.
    pub fn describe_slow_walk(&self) -> Option<Check> {
        describe_slow_walk(&self.layout)
    }

    pub fn cgroup(&self, run: RunId) -> Result<Cgroup> {
        Cgroup::open(self.parent.path.join(run.to_string()))
    }

    /// Installs a run's table. From then on the programs enforce it on every process in the run's cgroup.
    pub fn confine(&self, cgroup_id: u64, rules: &Compiled) -> Result<()> {
        if self.state(cgroup_id).is_none_or(|state| state.worker == 0) {
            return Err(Error::new(HOOKS_DID_NOT_ACT));
        }
        self.confine_with_table(cgroup_id, self.table_cache.table_for(rules)?)
    }

    pub(crate) fn confine_with_table(&self, cgroup_id: u64, table: Arc<TableMap>) -> Result<()> {
        let worker = self.state(cgroup_id).map_or(0, |state| state.worker);
        self.set_state(cgroup_id, &RunState { worker, ..RunState::new_zeroed() })?;
        self.tables.add(cgroup_id, table)
    }

    /// Kills a run's processes, and removes its cgroup and its map entries. The table is removed only once no process
    /// is left.
    pub fn remove(&self, cgroup: &Cgroup) -> Result<()> {
        // A socket outlives its process, and goes on trying to send what a switch has held back. Without the table, the
        // hooks would let that pass.
        if lock(&self.switches).has_any(cgroup.id) {
            cgroup.kill()?;
            if lock(&self.switches).is_any_thrown(cgroup.id) {
                agsh_sys::bpf::drop_all_packets(cgroup.directory()?.as_fd())
                    .context("cannot cut off the run's sockets")?;
            }
        }
        cgroup.destroy()?;
        self.remove_entries(cgroup.id)
    }

    fn remove_entries(&self, cgroup_id: u64) -> Result<()> {
        self.tables.remove_entries(cgroup_id)?;
        lock(&self.network).remove_entries(cgroup_id);
        lock(&self.switches).remove_entries(cgroup_id);
        let _ = lock(&self.states).remove(&cgroup_id);
        Ok(())
    }

    /// Removes the cgroups and map entries that interrupted launches left behind, which are all but those in `live`.
    pub fn remove_stale(&self, live: &[u64]) -> Result<()> {
        for cgroup in self.parent.children() {
            if !live.contains(&cgroup.id) {
                cgroup.destroy()?;
            }
        }
        let mut known: Vec<_> = lock(&self.states).keys().flatten().collect();
        known.extend(self.tables.cgroup_ids()?);
        for cgroup_id in known {
            if !live.contains(&cgroup_id) {
                self.remove_entries(cgroup_id)?;
            }
        }
        Ok(())
    }

    /// Does the periodic work: forwards the programs' diagnostics to this process's log, and evicts cached tables.
    pub fn do_periodic_work(&self) {
        lock(&self.flush_diagnostics)();
        self.table_cache.drop_unused();
    }

    /// Detaches the programs and removes the maps, unless a run or the host's requirements still need them.
    pub fn unload_if_unused(&self) {
        if Programs::among(&self.pins).is_none_or(|programs| programs.is_empty())
            && std::fs::remove_dir(&self.parent.path).is_ok()
        {
            let _ = std::fs::remove_dir_all(&self.pins.0);
            if let Some(instance) = self.pins.0.parent() {
                let _ = std::fs::remove_dir(instance);
            }
        }
    }
}

impl EventRing {
    fn open(map: &MapData) -> Result<Self> {
        let fd = map.fd().as_fd().try_clone_to_owned().context("cannot open the ring buffer")?;
        let ring = Ring::new(fd, Share::RING_BYTES).context("cannot map the ring buffer")?;
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").context("cannot read the boot id")?;
        let id = map.info().context("cannot look at the ring buffer")?.id();
        // Map ids start again at each boot, so the identity also covers the boot id.
        let digest = sha256(&[&boot, &id.to_le_bytes()]);
        let identity = digest.iter().take(7).fold(0, |number, &byte| number << 8 | u64::from(byte));
        Ok(Self { ring, identity })
    }
}

fn describe_slow_walk(layout: &Layout) -> Option<Check> {
    if layout.has_usual_dentry() {
        return None;
    }
    let detail = "opening a file is slower than usual, because this kernel lays out `struct dentry` in an unusual way";
    Some(Check::passed("paths", detail))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doctor_mentions_the_walk_only_where_a_dentry_has_other_offsets() {
        let usual =
            Layout { dentry_seq: 4, dentry_parent: 24, dentry_name_len: 36, dentry_inline_name: 56, ..Layout::UNSET };
        assert!(describe_slow_walk(&usual).is_none());
        // `CONFIG_DEBUG_LOCK_ALLOC` makes the sequence count larger, which moves all that follows it.
        let check = describe_slow_walk(&Layout { dentry_parent: 80, ..usual }).unwrap();
        assert!(check.ok && check.detail.contains("slower"));
    }
}
