//! Says in an event which process acted, and which verb call or command that process belongs to.

use agsh_common::event::Record;
use agsh_common::marks::Marks;
use agsh_common::run::MAX_RUNS;
use aya_ebpf::btf_maps::LruHashMap;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated as helper};
use aya_ebpf::macros::btf_map;
use zerocopy::FromZeros as _;

use crate::kernel::{Loop, Task, opaque, unknown_zero};
use crate::marks;

/// The maximum number of parents to follow from the process of an event to the worker.
const MAX_ANCESTORS: u32 = 64;

/// For each run, the process whose system call the worker's vetting thread is handling. Only the fields that
/// [`describe`] sets are used, and `run` has the process's marks.
#[btf_map]
static VETTED_FOR: LruHashMap<u64, Record, MAX_RUNS> = LruHashMap::new();

/// How long a thread's [`Lineage`] is used for its further changes to files. If the thread changes its session or its
/// parent meanwhile, they count for the command that it has just left.
const REUSE_NANOS: u64 = 10_000_000;

/// By its id on the host, the latest lineage of each thread that is changing files.
#[btf_map]
static LINEAGES: LruHashMap<u32, Lineage, MAX_RUNS> = LruHashMap::new();

/// The fields of a record that take a climb through the process's ancestors.
#[derive(Clone, Copy)]
#[repr(C)]
struct Lineage {
    until_nanos: u64,
    origin: u32,
    command: u32,
    flags: u64,
}

/// Notes that what the vetting thread does next, it does for `task`. That thread starts on each system call by looking
/// at the process that made it.
#[inline(always)]
pub fn note_vetted_process(run: u64, task: u64, worker: u32) {
    agsh_note_vetted_process(run, task, worker.into());
}

/// This is a global BPF function, so the verifier checks it only once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_note_vetted_process(run: u64, task: u64, worker: u64) -> u64 {
    if VETTED_FOR.get_ptr(run).is_none() {
        let _ = VETTED_FOR.insert(run, Record::new_zeroed(), 0);
    }
    // SAFETY: a map value stays allocated until this program returns, and only this thread uses this one.
    if let Some(record) = VETTED_FOR.get_ptr_mut(run).map(|record| unsafe { &mut *record }) {
        record.run = marks::of(Task(task)).0.into();
        record.flags = 0;
        // SAFETY: the helper has no preconditions.
        record.time_nanos = unsafe { helper::bpf_ktime_get_boot_ns() };
        describe(record, Task(task), worker as u32, true);
    }

    opaque(0)
}

/// Returns the marks of the process that the vetting thread acts for. If that is not known, it is under every rule.
#[inline(always)]
pub fn marks_of_vetted_process(run: u64) -> Marks {
    // SAFETY: a map value stays allocated until this program returns, and holds only integers.
    VETTED_FOR.get_ptr(run).map_or(Marks::new(u8::MAX, 0), |vetted| Marks(unsafe { (*vetted).run } as u32))
}

/// Fills in the fields about the current task. The record's run, time and flags must be set.
#[inline(always)]
pub fn describe_current(record: &mut Record, worker: u32, is_bulk: bool) {
    let task = Task::current_address();
    let run = record.run;
    if bpf_get_current_pid_tgid() as u32 == worker
        && let Some(vetted) = VETTED_FOR.get_ptr(run)
    {
        // SAFETY: a map value stays allocated until this program returns, and only this thread writes to this one.
        let vetted = unsafe { &*vetted };
        record.process_name = vetted.process_name;
        record.pid = vetted.pid;
        record.origin = vetted.origin;
        record.command = vetted.command;
        record.flags |= vetted.flags | Record::BY_WORKER;
    } else {
        describe(record, task, worker, is_bulk);
    }
}

#[inline(always)]
fn describe(record: &mut Record, task: Task, worker: u32, may_reuse: bool) {
    // SAFETY: the helper is given the size of the buffer.
    unsafe { helper::bpf_probe_read_kernel(record.process_name.as_mut_ptr().cast(), 16, task.name() as *const _) };
    record.pid = task.reported_tgid();
    if task.tgid() == worker {
        record.origin = task.local_thread();
        record.command = 0;
        return;
    }
    let thread = task.thread();
    // SAFETY: a map value stays allocated until this program returns, and holds only integers.
    let known = LINEAGES.get_ptr(thread).map(|known| unsafe { &*known });
    if let Some(known) = known.filter(|known| may_reuse && record.time_nanos < known.until_nanos) {
        record.origin = known.origin;
        record.command = known.command;
        record.flags |= known.flags as u8;
        return;
    }
    trace(record, task, worker);
    remember(record, thread);
}

#[inline(never)]
fn remember(record: &Record, thread: u32) {
    let lineage = Lineage {
        until_nanos: record.time_nanos + REUSE_NANOS,
        origin: record.origin,
        command: record.command,
        flags: (record.flags & Record::UNDER_THREAD).into(),
    };
    let _ = LINEAGES.insert(thread, lineage, 0);
}

/// Fills in the record's origin and command.
#[inline(always)]
fn trace(record: &mut Record, task: Task, worker: u32) {
    let mut climb =
        Climb { task, worker: worker.into(), below: task, leader: Task(unknown_zero()), group: task.group().into() };
    climb.run(MAX_ANCESTORS);
    let top = climb.task;
    let parent = top.parent();
    record.origin = top.local_session();
    record.command = if parent.thread() == worker {
        // The worker's first thread has adopted an orphan, which stays in the process group of its command.
        top.group()
    } else if record.origin != parent.local_session() {
        record.flags |= Record::UNDER_THREAD;
        parent.local_thread()
    } else if climb.leader.0 != 0 {
        climb.leader.reported_tgid()
    } else {
        climb.below.reported_tgid()
    };
}

/// Follows parent links up to the ancestor that is a direct child of the worker.
///
/// If that is the run's own command, the command that it has started is the topmost process outside its process group,
/// or else its child. The worker's `commands.rs` has the same rule, and its reasons.
#[repr(C)]
struct Climb {
    task: Task,
    worker: u64,
    /// The process from which `task` was reached.
    below: Task,
    /// The topmost process so far whose parent is in another process group, or zero.
    leader: Task,
    /// The process group of `task`.
    group: u64,
}

impl Loop for Climb {
    #[inline(always)]
    fn step(&mut self, _: u64) -> bool {
        let parent = self.task.parent();
        if u64::from(parent.tgid()) == self.worker {
            return false;
        }
        let group = u64::from(parent.group());
        if group != self.group {
            self.leader = self.task;
        }
        self.below = self.task;
        self.task = parent;
        self.group = group;
        true
    }
}
