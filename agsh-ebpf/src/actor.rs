//! Says in an event which process acted, and which verb call or command that process belongs to.

use agsh_common::event::Record;
use agsh_common::marks::Marks;
use agsh_common::run::MAX_RUNS;
use aya_ebpf::btf_maps::LruHashMap;
use aya_ebpf::helpers::generated as helper;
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
    let mut record = Record::new_zeroed();
    describe(&mut record, Task(task), worker as u32);
    record.run = marks::of(Task(task)).0.into();
    let _ = VETTED_FOR.insert(run, record, 0);
    opaque(0)
}

/// Returns the marks of the process that the vetting thread acts for. If that is not known, it is under every rule.
#[inline(always)]
pub fn marks_of_vetted_process(run: u64) -> Marks {
    // SAFETY: a map value stays allocated until this program returns, and holds only integers.
    VETTED_FOR.get_ptr(run).map_or(Marks::new(u8::MAX, 0), |vetted| Marks(unsafe { (*vetted).run } as u32))
}

/// Fills in the fields about the current task. The record's run and flags must be set.
#[inline(always)]
pub fn describe_current(record: &mut Record, worker: u32) {
    let task = Task::current_address();
    let run = record.run;
    if task.thread() == worker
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
        describe(record, task, worker);
    }
}

#[inline(always)]
fn describe(record: &mut Record, task: Task, worker: u32) {
    // SAFETY: the helper is given the size of the buffer.
    unsafe { helper::bpf_probe_read_kernel(record.process_name.as_mut_ptr().cast(), 16, task.name() as *const _) };
    record.pid = task.tgid();
    if record.pid == worker {
        record.origin = task.local_thread();
        record.command = 0;
        return;
    }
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
        climb.leader.tgid()
    } else {
        climb.below.tgid()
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
