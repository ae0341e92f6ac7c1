//! Finds the [`Marks`] of a process, and remembers which process each approved command began with.

use agsh_common::marks::{MAX_COMMANDS_ON_A_HOST, Marks, command_key};
use aya_ebpf::btf_maps::LruHashMap;
use aya_ebpf::macros::btf_map;

use crate::kernel::{Process, Task, opaque, peek};
use crate::{actor, sandbox};

pub const RLIMIT_LOCKS: u32 = 10;

/// By its [`command_key`], the address and the id of each approved command's first process. A command whose entry is
/// evicted loses its rights.
#[btf_map]
static COMMANDS: LruHashMap<u64, [u64; 2], MAX_COMMANDS_ON_A_HOST> = LruHashMap::new();

/// The marks under which approved commands have connected sockets, by each socket's cookie. A packet has no process.
#[btf_map]
static COMMAND_SOCKETS: LruHashMap<u64, u32, MAX_COMMANDS_ON_A_HOST> = LruHashMap::new();

#[inline(always)]
pub fn note_socket(cookie: u64, marks: Marks) {
    let _ = COMMAND_SOCKETS.insert(cookie, marks.0, 0);
}

#[inline(always)]
pub fn of_socket(run: u64, cookie: u64) -> Marks {
    // SAFETY: a map value stays allocated until this program returns, and is an integer.
    COMMAND_SOCKETS.get_ptr(cookie).map_or(Marks::default(), |marks| in_force(run, Marks(unsafe { *marks })))
}

#[inline(always)]
pub fn of(task: Task) -> Marks {
    Marks::of_limit(task.process().hard_limit(RLIMIT_LOCKS))
}

/// Notes that the approved command with this serial number begins with `task`, and so ends with it.
#[inline(always)]
pub fn note_command(run: u64, serial: u32, task: Task) {
    let _ = COMMANDS.insert(command_key(run, serial), [task.process().0, task.tgid().into()], 0);
}

/// Returns `marks`, without their serial number if that command has ended.
#[inline(always)]
pub fn in_force(run: u64, marks: Marks) -> Marks {
    // SAFETY: a map value stays allocated until this program returns, and holds only integers.
    let first = COMMANDS.get_ptr(command_key(run, marks.serial())).map(|first| unsafe { *first });
    if first.is_some_and(|[process, tgid]| Process(process).lives_as(tgid)) {
        marks
    } else {
        Marks::new(marks.programs(), 0)
    }
}

/// Returns the marks that hold for the current thread. The worker has those of the process that it acts for.
#[inline(always)]
pub fn current(run: u64) -> Marks {
    Marks(agsh_marks(run) as u32)
}

/// This is a global BPF function, so the verifier checks it only once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_marks(run: u64) -> u64 {
    let task = Task::current_address();
    let worker = sandbox::state(run).map_or(0, |state| state.worker);
    let marks = if task.tgid() != worker {
        of(task)
    } else if task.thread() == worker {
        actor::marks_of_vetted_process(run)
    } else {
        Marks::of_thread_suffix(peek(task.name() + Marks::THREAD_PREFIX.len() as u64))
    };
    opaque(if marks.serial() == 0 { marks } else { in_force(run, marks) }.0.into())
}
