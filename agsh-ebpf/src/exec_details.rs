//! Reports the arguments, the working directory and the ancestors of a process that calls `execve`.
//!
//! The arguments are read from the caller's memory. The kernel's own copy is in an address space that no helper can
//! read yet, and does not exist at all when the program's file is denied.

use core::ffi::c_void;

use agsh_common::event::{Action, Record};
use agsh_common::exec::{Ancestor, Details, MAX_ANCESTORS, MAX_TEXT_BYTES};
use agsh_common::run::{Class, Share};
use aya_ebpf::helpers::generated as helper;

use crate::kernel::{Loop, Task, layout, opaque, peek, unknown_zero};
use crate::report::{self, CopyPath, EVENTS};
use crate::sandbox::{self, Sandbox};

/// Most commands fit this much text.
const SHORT_BYTES: usize = 512;
/// How much of a string is copied at a time.
const PIECE_BYTES: usize = 128;
/// Room for one more component of a path, or one more piece.
const SLACK_BYTES: usize = 256;

#[repr(C)]
pub struct Entry<const TEXT: usize> {
    pub record: Record,
    details: Details,
    text: [u8; TEXT],
    slack: [u8; SLACK_BYTES],
}

/// Sends the details of the current task's `execve`, ahead of the event itself. If there is no room, that goes without.
#[inline(always)]
pub fn send(sandbox: Sandbox) {
    agsh_send_exec_details(sandbox.run);
}

/// This is a global BPF function, so the verifier checks it only once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_send_exec_details(run: u64) -> u64 {
    if let Some(state) = sandbox::state(run)
        && report::admits(&mut state.share, Class::Notable)
        && !write::<SHORT_BYTES>(run, state.worker, &mut state.share)
    {
        write::<MAX_TEXT_BYTES>(run, state.worker, &mut state.share);
    }
    opaque(0)
}

/// Returns false if the ring is full, or if the text needs the larger entry.
#[inline(always)]
fn write<const TEXT: usize>(run: u64, worker: u32, share: &mut Share) -> bool {
    let Some(mut reserved) = EVENTS.reserve_untyped::<Entry<TEXT>>(0) else { return false };
    let wake = share.record(Class::Notable, size_of::<Entry<TEXT>>() as u64);
    // SAFETY: the entry holds only integers, and nothing reads the bytes that stay unwritten.
    let entry = unsafe { &mut *reserved.as_mut_ptr() };
    let directory: u64 = peek(peek::<u64>(Task::current_address().0 + layout!(task_fs)) + layout!(fs_directory));
    let zero = unknown_zero();
    let mut path =
        CopyPath::<TEXT, SLACK_BYTES> { into: entry.text.as_mut_ptr(), dentry: directory, len: zero, whole: zero };
    path.run(TEXT as u32);
    let is_whole = entry.fill(Action::ExecDetails, worker, path.len * path.whole);
    entry.record.run = run;
    entry.record.detail = peek(peek::<u64>(directory + layout!(dentry_sb)) + layout!(sb_device));
    entry.record.flags = if path.whole == 0 { Record::CUT } else { 0 };
    if TEXT < MAX_TEXT_BYTES && (!is_whole || path.whole == 0) {
        reserved.discard(0);
        return false;
    }
    reserved.submit(wake);
    true
}

impl<const TEXT: usize> Entry<TEXT> {
    #[inline(always)]
    pub fn text(&mut self) -> *mut u8 {
        self.text.as_mut_ptr()
    }

    /// Fills in all but the first `place_len` bytes of the text, and the record's run, detail, origin and flags. The
    /// ancestors end at the process `top`. Returns whether all arguments fit.
    #[inline(always)]
    pub fn fill(&mut self, action: Action, top: u32, place_len: u64) -> bool {
        let task = Task::current_address();
        let mut climb = CopyAncestors { into: self.details.ancestors.as_mut_ptr(), task, top: top.into() };
        climb.run(MAX_ANCESTORS as u32);
        let zero = unknown_zero();
        let into = self.text.as_mut_ptr();
        let mut copy =
            CopyArguments::<TEXT> { into, list: arguments(), next: zero, len: place_len ^ zero, whole: zero };
        copy.run(2 * TEXT as u32);
        self.details.place_len = place_len as u32;
        self.details.is_whole = copy.whole as u32;
        self.record.action = action as u8;
        self.record.pid = task.reported_tgid();
        self.record.name_len = (size_of::<Details>() as u64 + copy.len) as u16;
        // SAFETY: the first helper has no preconditions, and the second is given the size of the buffer.
        unsafe {
            self.record.time_nanos = helper::bpf_ktime_get_boot_ns();
            helper::bpf_get_current_comm(self.record.process_name.as_mut_ptr().cast(), 16);
        }
        copy.whole != 0
    }
}

/// Returns the `argv` of the current system call, which is `execve` or `execveat`.
#[inline(always)]
fn arguments() -> u64 {
    // SAFETY: the helper is given the current task.
    let registers = unsafe { helper::bpf_task_pt_regs(Task::current().0 as *mut _) }.cast_unsigned();
    let is_at = u64::from(peek::<u32>(registers + layout!(registers_call))) == layout!(execveat_number);
    let (second, third) = (peek(registers + layout!(registers_second)), peek(registers + layout!(registers_third)));
    if is_at { third } else { second }
}

#[repr(C)]
struct CopyAncestors {
    into: *mut Ancestor,
    /// The process whose parent is next.
    task: Task,
    top: u64,
}

impl Loop for CopyAncestors {
    #[inline(always)]
    fn step(&mut self, index: u64) -> bool {
        let index = opaque(index) as usize;
        if index >= MAX_ANCESTORS {
            return false;
        }
        // SAFETY: the index is within the array.
        let ancestor = unsafe { &mut *self.into.add(index) };
        let parent = self.task.parent().leader();
        let is_past_the_top = u64::from(self.task.tgid()) == self.top;
        ancestor.pid = if is_past_the_top { 0 } else { parent.reported_tgid().into() };
        ancestor.started_nanos = parent.started();
        // SAFETY: the helper is given the size of the buffer.
        unsafe { helper::bpf_probe_read_kernel(ancestor.name.as_mut_ptr().cast(), 16, parent.name() as *const _) };
        self.task = parent;
        !is_past_the_top
    }
}

#[repr(C)]
struct CopyArguments<const TEXT: usize> {
    into: *mut u8,
    /// The address of the pointer to the next argument.
    list: u64,
    /// The address of the rest of the current argument, or zero between arguments.
    next: u64,
    len: u64,
    whole: u64,
}

impl<const TEXT: usize> Loop for CopyArguments<TEXT> {
    #[inline(always)]
    fn step(&mut self, _: u64) -> bool {
        if self.next == 0 {
            let mut next = 0_u64;
            // SAFETY: the helper is given the size of the buffer.
            let failed =
                unsafe { helper::bpf_probe_read_user((&raw mut next).cast(), 8, self.list as *const c_void) } != 0;
            self.whole = u64::from(!failed && next == 0);
            self.next = next;
            self.list += 8;
            return next != 0;
        }
        if self.len >= TEXT as u64 {
            return false;
        }
        // SAFETY: the mask keeps the write within the entry's `text` and `slack`.
        let copied = unsafe {
            let into = self.into.add(opaque(self.len) as usize & (TEXT - 1));
            helper::bpf_probe_read_user_str(into.cast(), PIECE_BYTES as u32 + 1, self.next as *const c_void)
        };
        if copied < 0 {
            return false;
        }
        // Older kernels do not count the NUL of an empty string.
        let copied = copied.max(1);
        // The count includes a NUL. After a full piece that is the helper's own, and the next piece overwrites it.
        let is_full = copied.cast_unsigned() > PIECE_BYTES as u64;
        self.len += if is_full { PIECE_BYTES as u64 } else { copied.cast_unsigned() };
        self.next = if is_full { self.next + PIECE_BYTES as u64 } else { 0 };
        true
    }
}
