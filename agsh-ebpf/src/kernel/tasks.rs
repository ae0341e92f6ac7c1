//! Accessors for threads and processes.

use aya_ebpf::helpers::generated as helper;

use super::primitives::{layout, load, peek};

const PIDTYPE_TGID: u64 = 1;

#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { helper::bpf_get_current_task_btf() } as u64)
    }

    /// Like [`Self::current`], but the result is a scalar to the verifier, which a loop's state can hold.
    #[inline(always)]
    pub fn current_address() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { helper::bpf_get_current_task() })
    }

    /// Returns the first thread of the task's process.
    #[inline(always)]
    pub fn leader(self) -> Self {
        Self(peek(self.0 + layout!(task_leader)))
    }

    /// Returns when the task began, on `CLOCK_BOOTTIME`.
    #[inline(always)]
    pub fn started(self) -> u64 {
        peek(self.0 + layout!(task_started))
    }

    /// Returns whether a stacked file system, such as overlayfs, is accessing its layers with its mounter's
    /// credentials. The system call that caused this access has been checked already. A run cannot fake this state: it
    /// has no capability, no user namespace to gain one in, and no `io_uring` to borrow credentials with.
    #[inline(always)]
    pub fn acts_for_a_mounter(self) -> bool {
        const CAP_SYS_ADMIN: u32 = 1 << 21;
        let cred: u64 = peek(self.0 + layout!(task_cred));
        cred != peek::<u64>(self.0 + layout!(task_real_cred))
            && peek::<u32>(cred + layout!(cred_effective)) & CAP_SYS_ADMIN != 0
    }

    /// Returns whether the task has the personality `READ_IMPLIES_EXEC`, which makes its readable mappings executable.
    #[inline(always)]
    pub fn reading_implies_exec(self) -> bool {
        const READ_IMPLIES_EXEC: u32 = 0x40_0000;
        load::<u32>(self.0 + layout!(task_personality)) & READ_IMPLIES_EXEC != 0
    }

    /// Returns the process id in the host's PID namespace.
    #[inline(always)]
    pub fn tgid(self) -> u32 {
        peek(self.0 + layout!(task_tgid))
    }

    /// Returns the process id as events have it, which is in the services' PID namespace. It is zero for a process
    /// above that namespace.
    #[inline(always)]
    pub fn reported_tgid(self) -> u32 {
        if layout!(services_pid_level) == 0 {
            return self.tgid();
        }
        let pid = self.pid_of_type(PIDTYPE_TGID);
        if level_of(pid) < layout!(services_pid_level) { 0 } else { number_at(pid, layout!(services_pid_level)) }
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(peek(self.0 + layout!(task_parent)))
    }

    /// Returns the thread id in the run's PID namespace.
    #[inline(always)]
    pub fn local_thread(self) -> u32 {
        local_number(peek(self.0 + layout!(task_thread_pid)))
    }

    /// Returns the thread id in the host's PID namespace.
    #[inline(always)]
    pub fn thread(self) -> u32 {
        peek(self.0 + layout!(task_id))
    }

    /// Returns the address of the task's name, which has 16 bytes.
    #[inline(always)]
    pub fn name(self) -> u64 {
        self.0 + layout!(task_name)
    }

    /// Returns the session id in the run's PID namespace.
    #[inline(always)]
    pub fn local_session(self) -> u32 {
        const PIDTYPE_SID: u64 = 3;
        local_number(self.pid_of_type(PIDTYPE_SID))
    }

    /// Returns the id of the process group in the services' PID namespace.
    #[inline(always)]
    pub fn group(self) -> u32 {
        const PIDTYPE_PGID: u64 = 2;
        number_at(self.pid_of_type(PIDTYPE_PGID), layout!(services_pid_level))
    }

    #[inline(always)]
    pub fn process(self) -> Process {
        Process(peek(self.0 + layout!(task_signal)))
    }

    /// Returns the address of a `struct pid`.
    #[inline(always)]
    fn pid_of_type(self, kind: u64) -> u64 {
        self.process().pid_of_type(kind)
    }

    #[inline(always)]
    pub fn run(self) -> u64 {
        run_of_cgroup(peek(peek::<u64>(self.0 + layout!(task_cgroups)) + layout!(css_set_cgroup)))
    }
}

/// A `struct signal_struct`, which the threads of a process share and which lasts through an exec. It is read only with
/// [`peek`], so using the address of a freed one is safe.
#[derive(Clone, Copy)]
pub struct Process(pub u64);

impl Process {
    #[inline(always)]
    fn pid_of_type(self, kind: u64) -> u64 {
        peek(self.0 + layout!(signal_pids) + 8 * kind)
    }

    #[inline(always)]
    pub fn hard_limit(self, resource: u32) -> u64 {
        peek(self.0 + layout!(signal_limits) + 16 * u64::from(resource) + 8)
    }

    /// Returns whether this is still the process with the id `tgid`, and it has not exited.
    #[inline(always)]
    pub fn lives_as(self, tgid: u64) -> bool {
        u64::from(peek::<u32>(self.pid_of_type(PIDTYPE_TGID) + layout!(pid_numbers))) == tgid
            && peek::<u32>(self.0 + layout!(signal_threads)) != 0
    }
}

/// Returns the number that a `struct pid` has in its innermost PID namespace.
#[inline(always)]
fn local_number(pid: u64) -> u32 {
    number_at(pid, level_of(pid))
}

/// Returns the depth of the innermost PID namespace of a `struct pid`.
#[inline(always)]
fn level_of(pid: u64) -> u64 {
    peek::<u32>(pid + layout!(pid_level)).into()
}

#[inline(always)]
fn number_at(pid: u64, level: u64) -> u32 {
    const SIZE_OF_UPID: u64 = 16;
    peek(pid + layout!(pid_numbers) + SIZE_OF_UPID * level)
}

/// Returns the id of the ancestor of `cgroup` at the depth of the runs' cgroups, or zero if `cgroup` is not that deep.
#[inline(always)]
pub(super) fn run_of_cgroup(cgroup: u64) -> u64 {
    if u64::from(peek::<u32>(cgroup + layout!(cgroup_level))) < layout!(run_level) {
        return 0;
    }
    let ancestor: u64 = peek(cgroup + layout!(cgroup_ancestors) + 8 * layout!(run_level));
    peek(peek::<u64>(ancestor + layout!(cgroup_node)) + layout!(kernfs_node_id))
}
