//! Logs or refuses the programs that the host names, when they are started outside a run.

use core::ffi::c_void;

use agsh_common::event::{Action, Record};
use agsh_common::exec::MAX_TEXT_BYTES;
use agsh_common::outside::{MAX_PROGRAMS, Outside, OutsideState, ProgramName};
use agsh_common::run::Class;
use aya_ebpf::btf_maps::{Array, HashMap};
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::btf_map;

use crate::exec_details::Entry;
use crate::kernel::{Loop, layout, opaque, peek, unknown_zero};
use crate::report::{self, EVENTS};
use crate::sandbox::{ON_DEMAND, Verdict};

const SHARES: usize = 64;
const PATH_MAX: u32 = 4096;
/// How much of the program's path is reported.
const PATH_BYTES: u32 = 1024;

/// The names of the programs. It also has the empty name, for as long as it has any other.
#[btf_map]
static PROGRAMS: HashMap<ProgramName, u8, { MAX_PROGRAMS + 1 }, ON_DEMAND> = HashMap::new();

/// Each user has one of these by their uid, so that one user's flood seldom costs another's events.
#[btf_map]
static OUTSIDE: Array<OutsideState, SHARES> = Array::new();

/// Decides on the `execve` of a task outside all runs. `program` is the address of its `linux_binprm`.
#[inline(always)]
pub fn check(program: u64) -> Verdict {
    if agsh_is_refused_outside(program) == 0 { Verdict::ALLOW } else { Verdict::EPERM }
}

/// A program is known by the name that it is called by, which is often a link, and by the name of its file. This is a
/// global BPF function, so the verifier checks it only once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_is_refused_outside(program: u64) -> u64 {
    if PROGRAMS.get_ptr([0; size_of::<ProgramName>()]).is_none() {
        return opaque(0);
    }
    // A container's policy holds only for the container's own processes.
    // SAFETY: the helper has no preconditions.
    if unsafe { helper::bpf_get_current_ancestor_cgroup_id(layout!(top_level) as i32) } != layout!(top_cgroup) {
        return opaque(0);
    }
    // For a script the hook is called again, with the interpreter's path here.
    let path: u64 = peek(program + layout!(binprm_interpreter));
    let mut last = FindLastName { next: path, name: path };
    last.run(PATH_MAX);
    let dentry: u64 = peek(peek::<u64>(program + layout!(binprm_file)) + layout!(file_dentry));
    let outside = look_up(last.name).max(look_up(peek(dentry + layout!(dentry_name))));
    if outside == 0 {
        return opaque(0);
    }
    // SAFETY: the helper has no preconditions.
    let uid = unsafe { helper::bpf_get_current_uid_gid() } as u32;
    // Root can edit the policy anyway, and must be able to if it names a shell by mistake.
    let is_refused = outside == Outside::Refuse as u64 && uid != 0;
    send(path, uid, is_refused);
    opaque(is_refused.into())
}

/// Returns the number of the [`Outside`] for the name at this address, or zero.
#[inline(always)]
fn look_up(name: u64) -> u64 {
    let mut key: ProgramName = [0; size_of::<ProgramName>()];
    // SAFETY: the helper is given the size of the buffer.
    unsafe { helper::bpf_probe_read_kernel_str(key.as_mut_ptr().cast(), key.len() as u32, name as *const c_void) };
    // SAFETY: a map value stays allocated until this program returns.
    PROGRAMS.get_ptr(key).map_or(0, |outside| unsafe { *outside }.into())
}

#[inline(always)]
fn send(path: u64, uid: u32, is_refused: bool) {
    // SAFETY: the value holds only integers, and lasts as long as the map.
    let Some(state) = OUTSIDE.get_ptr_mut(uid % SHARES as u32).map(|state| unsafe { &mut *state }) else { return };
    let is_admitted = report::admits(&mut state.share, Class::Denied);
    let reserved = if is_admitted { EVENTS.reserve_untyped::<Entry<MAX_TEXT_BYTES>>(0) } else { None };
    let Some(mut reserved) = reserved else { return report::count(&mut state.lost) };
    let wake = state.share.record(Class::Denied, size_of::<Entry<MAX_TEXT_BYTES>>() as u64);
    // SAFETY: the entry holds only integers, and nothing reads the bytes that stay unwritten.
    let entry = unsafe { &mut *reserved.as_mut_ptr() };
    // SAFETY: the text is longer than `PATH_BYTES`.
    let path_len = unsafe { helper::bpf_probe_read_kernel_str(entry.text().cast(), PATH_BYTES, path as *const c_void) };
    entry.fill(Action::ExecOutside, 1, path_len.max(0).cast_unsigned() ^ unknown_zero());
    entry.record.run = 0;
    entry.record.detail = uid;
    entry.record.origin = core::mem::take(&mut state.lost) as u32;
    entry.record.flags = if is_refused { Record::DENIED } else { 0 };
    reserved.submit(wake);
}

#[repr(C)]
struct FindLastName {
    next: u64,
    name: u64,
}

impl Loop for FindLastName {
    #[inline(always)]
    fn step(&mut self, _: u64) -> bool {
        let byte: u8 = peek(self.next);
        self.next += 1;
        if byte == b'/' {
            self.name = self.next;
        }
        byte != 0
    }
}
