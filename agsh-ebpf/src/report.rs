//! Reports decisions to the enforcer through the ring buffer. A decision is made before it is reported, and never
//! depends on the report. Events that cannot be reported are counted.

use core::ffi::c_void;
use core::intrinsics::{AtomicOrdering, atomic_xadd};

use agsh_common::event::{Action, Cause, Record};
use agsh_common::layers::{CAUSE_BYTES, MAX_SWITCHES};
use agsh_common::marks::CGROUP_ID_BITS;
use agsh_common::net::{Address, NetRequest};
use agsh_common::rights::Rights;
use agsh_common::run::{Class, RingPositions, RunState, Share};
use aya_ebpf::bindings::{BPF_NOEXIST, BPF_RB_CONS_POS, BPF_RB_PROD_POS};
use aya_ebpf::btf_maps::{LruHashMap, RingBuf};
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated as helper};
use aya_ebpf::macros::btf_map;

use crate::kernel::{Barrier, Dentry, Loop, opaque, peek, unknown_zero};
use crate::sandbox::{self, Sandbox, Verdict};
use crate::{actor, marks, switches};

#[btf_map]
pub static EVENTS: RingBuf<Record, { Share::RING_BYTES }> = RingBuf::new();

/// The file accesses that were already reported for runs started with `--record`. This only removes duplicates: an
/// access whose entry was evicted is reported again.
#[btf_map]
static SEEN: LruHashMap<[u64; 4], u8, { 1 << 12 }> = LruHashMap::new();

const EEXIST: i32 = 17;

/// An event that has not been written to the ring buffer yet.
#[repr(C)]
pub struct Report {
    run: u64,
    /// The address of a dentry, or of the name of an abstract socket.
    name: u64,
    address: Address,
    detail: u32,
    port: u16,
    action: u8,
    cause: u8,
    need: Rights,
    flags: u8,
    /// The switches that the operation throws, if it is allowed.
    throws: u8,
    padding: [u8; 5],
}

impl Report {
    #[inline(always)]
    pub fn new(sandbox: Sandbox, action: Action, detail: u32) -> Self {
        Self {
            run: sandbox.run,
            name: 0,
            address: Address::ANY_V6,
            detail,
            port: 0,
            action: action as u8,
            cause: Cause::Forbidden as u8,
            need: Rights::NONE,
            flags: 0,
            throws: 0,
            padding: [0; 5],
        }
    }

    #[inline(always)]
    pub fn path(sandbox: Sandbox, action: Action, dentry: Dentry, need: Rights, cause: u8) -> Self {
        let device = dentry.super_block().device();
        Self { name: dentry.0, need, cause, flags: Record::PATH, ..Self::new(sandbox, action, device) }
    }

    #[inline(always)]
    pub fn abstract_socket(sandbox: Sandbox, action: Action, name: u64, len: u32) -> Self {
        let (need, cause) = (Rights::UNIX, Cause::Rules as u8);
        Self { name, need, cause, flags: Record::ABSTRACT, ..Self::new(sandbox, action, len) }
    }

    #[inline(always)]
    pub fn address(sandbox: Sandbox, action: Action, request: &NetRequest, cause: Cause) -> Self {
        let (address, port) = (request.address, request.port as u16);
        Self { address, port, cause: cause as u8, flags: Record::ADDRESS, ..Self::new(sandbox, action, request.flags) }
    }

    #[inline(always)]
    pub fn because(self, cause: Cause) -> Self {
        Self { cause: cause as u8, ..self }
    }

    #[inline(always)]
    pub fn throwing(self, throws: u8) -> Self {
        Self { throws, ..self }
    }

    /// Returns whether this is the run's first use of these rights on this path, and marks the use as seen. The report
    /// must be about a path.
    #[inline(always)]
    pub fn is_unseen(&self) -> bool {
        // SAFETY: the pointer comes from `self`, so it points to a whole, live report.
        unsafe { agsh_is_unseen(self) != 0 }
    }

    #[inline(always)]
    fn class(&self) -> Class {
        Class::of(self.action, self.flags & Record::DENIED != 0)
    }

    /// Sends the report, marked as a denial unless `verdict` allows the operation, and returns `verdict`.
    #[inline(always)]
    pub fn decide(mut self, verdict: Verdict) -> Verdict {
        if verdict != Verdict::ALLOW {
            self.flags |= Record::DENIED;
        } else if self.throws != 0 {
            for index in 0..MAX_SWITCHES as u64 {
                // SAFETY: the pointer comes from `self`, so it points to a whole, live report.
                unsafe { agsh_throw(&raw const self, index) };
            }
        }
        // SAFETY: the pointer comes from `self`, so it points to a whole, live report.
        unsafe { agsh_report(&raw const self) };
        verdict
    }
}

#[inline(always)]
pub fn count(counter: &mut u64) {
    // SAFETY: the counter is an aligned word of a map value.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, 1) };
}

/// Sends a report. This is a global BPF function, so the verifier checks it once and not at each call. A global
/// function must return a scalar, and must handle a null pointer.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn agsh_report(report: *const Report) -> u64 {
    // SAFETY: the verifier proves that the pointer is null or to a whole report.
    if let Some(report) = unsafe { report.as_ref() } {
        send(report);
    }
    opaque(0)
}

/// Throws the switch with this index if the report does, and keeps the report as its cause if it is the first. This is
/// a global BPF function, so the verifier checks it only once.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn agsh_throw(report: *const Report, index: u64) -> u64 {
    // SAFETY: the verifier proves that the pointer is null or to a whole report.
    let report = unsafe { report.as_ref() }.filter(|report| report.throws >> (index & 7) & 1 != 0);
    let Some(report) = report else { return opaque(0) };
    let id = switches::id(report.run, index as usize);
    let Some(switch) = switches::state(id) else { return opaque(0) };
    // SAFETY: both pointers are to words of a map value.
    let set = |word: &mut u32| unsafe { core::ptr::write_volatile(word, 1) };
    let mut barrier = Barrier::new();
    set(&mut switch.is_thrown);
    // Whoever sees the data that this call is about to get must also see the switch. `agsh_thrown` has the other half.
    barrier.full();
    if switch.is_described != 0 || SEEN.insert([id, 0, 0, 0], 0, BPF_NOEXIST.into()) == Err(-EEXIST) {
        return opaque(0);
    }
    fill(&mut switch.record, report, sandbox::state(report.run).map_or(0, |state| state.worker));
    if report.flags & Record::PATH != 0 {
        let zero = unknown_zero();
        let into = switch.name.as_mut_ptr();
        let mut copy = CopyPath::<CAUSE_BYTES, 256> { into, dentry: report.name, len: zero, whole: zero };
        copy.run(CAUSE_BYTES as u32);
        switch.record.name_len = copy.len as u16;
        switch.record.flags |= if copy.whole == 0 { Record::CUT } else { 0 };
    }
    // The enforcer reads the cause once it has seen this word.
    barrier.full();
    set(&mut switch.is_described);
    opaque(0)
}

/// Implements [`Report::is_unseen`]. This is a global BPF function, so the verifier checks it only once.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn agsh_is_unseen(report: *const Report) -> u64 {
    // SAFETY: the verifier proves that the pointer is either null or points to a whole report.
    let Some(report) = (unsafe { report.as_ref() }) else { return opaque(0) };
    // The key has both the dentry and the inode, since a dentry's memory is reused and a file can have several names.
    let key = [report.run, report.name, Dentry(report.name).inode().identity(), report.need.0.into()];
    opaque(u64::from(SEEN.insert(key, 0, BPF_NOEXIST.into()) != Err(-EEXIST)))
}

#[inline(always)]
fn send(report: &Report) {
    let Some(state) = sandbox::state(report.run) else { return };
    let denied = report.flags & Record::DENIED != 0;
    if denied {
        count(&mut state.denials);
    }
    // Most paths are short, so a small entry is tried first. Entries have fixed sizes because Linux 6.1 cannot fill a
    // record of variable size in a loop.
    if !(admits(&mut state.share, report.class())
        && (write::<256, 128>(report, state) || write::<4096, 256>(report, state)))
    {
        count(if denied { &mut state.lost_denied } else { &mut state.lost_allowed });
    }
}

#[inline(always)]
pub fn admits(share: &mut Share, class: Class) -> bool {
    let ring = (&raw const EVENTS).cast_mut().cast::<c_void>();
    // SAFETY: `ring` is a ring buffer map, and the helpers only read.
    let (now, consumer, producer) = unsafe {
        (
            helper::bpf_ktime_get_boot_ns(),
            helper::bpf_ringbuf_query(ring, BPF_RB_CONS_POS.into()),
            helper::bpf_ringbuf_query(ring, BPF_RB_PROD_POS.into()),
        )
    };
    share.admits(class, now, RingPositions { consumer, producer })
}

/// A ring buffer entry with room for a path of `PATH` bytes. The verifier cannot relate an offset to a length, so
/// `slack` adds room for one more whole component.
#[repr(C)]
struct Entry<const PATH: usize, const COMPONENT: usize> {
    record: Record,
    name: [u8; PATH],
    slack: [u8; COMPONENT],
}

/// Writes the report to the ring buffer. Returns false if the ring is full, or if the path needs the larger entry.
#[inline(always)]
fn write<const PATH: usize, const COMPONENT: usize>(report: &Report, state: &mut RunState) -> bool {
    let Some(mut reserved) = EVENTS.reserve_untyped::<Entry<PATH, COMPONENT>>(0) else { return false };
    let wake = state.share.record(report.class(), size_of::<Entry<PATH, COMPONENT>>() as u64);
    // SAFETY: the entry holds only integers, and the bytes that stay unwritten are past `name_len`, where nothing
    // reads.
    let entry = unsafe { &mut *reserved.as_mut_ptr() };
    fill(&mut entry.record, report, state.worker);
    if report.flags & Record::PATH != 0 {
        if report.flags & Record::DENIED != 0 && Dentry(report.name).inode().is_directory() {
            entry.record.flags |= Record::DIRECTORY;
        }
        let zero = unknown_zero();
        let mut copy =
            CopyPath::<PATH, COMPONENT> { into: entry.name.as_mut_ptr(), dentry: report.name, len: zero, whole: zero };
        copy.run(PATH as u32);
        entry.record.name_len = copy.len as u16;
        if copy.whole == 0 {
            if PATH < 4096 {
                reserved.discard(0);
                return false;
            }
            entry.record.flags |= Record::CUT;
        }
    } else if report.flags & Record::ABSTRACT != 0 {
        let len = opaque(report.detail.into()) & 127;
        // SAFETY: `name` has room for 127 bytes.
        unsafe { helper::bpf_probe_read_kernel(entry.name.as_mut_ptr().cast(), len as u32, report.name as *const _) };
        entry.record.name_len = len as u16;
    }
    reserved.submit(wake);
    true
}

#[inline(never)]
fn fill(record: &mut Record, report: &Report, worker: u32) {
    record.run = report.run;
    record.address = report.address;
    record.detail = report.detail;
    record.port = report.port;
    record.name_len = 0;
    record.action = report.action;
    record.cause = report.cause;
    record.need = report.need;
    record.flags = report.flags;
    // SAFETY: the helper has no preconditions.
    record.time_nanos = unsafe { helper::bpf_ktime_get_boot_ns() };
    actor::describe_current(record, worker, report.class() == Class::Bulk);
    if report.flags & Record::PATH != 0 {
        record.address.low = bpf_get_current_pid_tgid() & u64::from(u32::MAX);
    }
    record.run |= u64::from(marks::current(report.run).0) << CGROUP_ID_BITS;
}

/// Copies a path's components into an entry in reverse order, from the leaf to the root.
#[repr(C)]
pub struct CopyPath<const PATH: usize, const COMPONENT: usize> {
    pub into: *mut u8,
    pub dentry: u64,
    pub len: u64,
    pub whole: u64,
}

impl<const PATH: usize, const COMPONENT: usize> Loop for CopyPath<PATH, COMPONENT> {
    #[inline(always)]
    fn step(&mut self, _: u64) -> bool {
        let (parent, name, len) = Dentry(self.dentry).peek_link();
        // A root dentry is its own parent and is named "/". A memfd is also its own parent, but its name is worth
        // reporting.
        if parent == self.dentry && peek::<u8>(name) == b'/' {
            self.whole = 1;
            return false;
        }
        let end = self.len + len;
        if len >= COMPONENT as u64 || end >= PATH as u64 {
            return false;
        }
        // SAFETY: the masks keep both writes within the entry's `name` and `slack`.
        unsafe {
            let into = self.into.add(opaque(self.len) as usize & (PATH - 1));
            helper::bpf_probe_read_kernel(
                into.cast(),
                (opaque(len) as usize & (COMPONENT - 1)) as u32,
                name as *const _,
            );
            *self.into.add(opaque(end) as usize & (PATH - 1)) = b'/';
        }
        self.len = end + 1;
        self.whole = u64::from(parent == self.dentry);
        self.dentry = parent;
        self.whole == 0
    }
}
