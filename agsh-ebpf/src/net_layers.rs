//! Checks an address against the layers of a run's table.

use agsh_common::layers::FIRST_SWITCH;
use agsh_common::marks::{Marks, command_key};
use agsh_common::names::{Admissions, SPANS_OF_AN_ADDRESS};
use agsh_common::net::{NetRequest, flag};
use agsh_common::table::Table;
use aya_ebpf::helpers::generated as helper;

use crate::addresses::{self, Ruling};
use crate::kernel::{Loop, opaque, unknown_zero};
use crate::sandbox::Sandbox;
use crate::{layers, marks, names};

/// What the layers make of a request that the rest of the table allows.
#[derive(Clone, Copy)]
pub struct Effect(u64);

impl Effect {
    #[inline(always)]
    pub fn is_denied(self) -> bool {
        self.0 & 1 != 0
    }

    /// Returns the switches that the request throws, and that are not thrown yet.
    #[inline(always)]
    pub fn throws(self) -> u8 {
        (self.0 >> FIRST_SWITCH) as u8
    }
}

/// Decides on a new connection, or on a port to listen on.
#[inline(always)]
pub fn on_new(sandbox: Sandbox, request: &NetRequest) -> Effect {
    // SAFETY: both pointers come from references.
    Effect(unsafe { agsh_net_layers(sandbox.table, sandbox.run, request, marks::current(sandbox.run).0.into(), 0) })
}

/// Decides on sending over a connection that is open. Only switches count, and of `marks` only the serial number.
#[inline(always)]
pub fn on_open(sandbox: Sandbox, marks: Marks, request: &NetRequest) -> Effect {
    // SAFETY: both pointers come from references.
    Effect(unsafe { agsh_net_layers(sandbox.table, sandbox.run, request, Marks::new(0, marks.serial()).0.into(), 1) })
}

/// This is a global BPF function, so the verifier checks it only once.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn agsh_net_layers(
    table: *const Table,
    run: u64,
    request: *const NetRequest,
    marks: u64,
    is_open: u64,
) -> u64 {
    // SAFETY: the verifier proves that each pointer is null or to a whole value.
    let (Some(table), Some(request)) = (unsafe { (table.as_ref(), request.as_ref()) }) else { return opaque(1) };
    if table.flags & Table::HAS_LAYERS == 0 {
        return opaque(0);
    }
    let mut rules = ScanRules { table, request, found: unknown_zero() };
    rules.run(table.flags >> Table::LAYER_RULES_SHIFT);
    let denied_by = rules.found & 0xffff;
    let mut without_network = rules.found >> ScanRules::WHOLE_NETWORK & 0xffff;
    let mut throws = rules.found >> ScanRules::THROWS;
    let marks = Marks(marks as u32);
    let notes = names::admissions(command_key(run, marks.serial()), request.address);
    if request.flags & flag::CONNECT != 0
        && let Some(notes) = notes.or_else(|| names::admissions(run, request.address))
    {
        // SAFETY: the helper has no preconditions.
        let now = unsafe { helper::bpf_ktime_get_boot_ns() };
        let mut notes = ScanNotes { notes, request, now, spared_by: unknown_zero(), throws: unknown_zero() };
        notes.run(SPANS_OF_AN_ADDRESS as u32);
        throws |= notes.throws << FIRST_SWITCH;
        if notes.spared_by != 0 {
            without_network = !notes.spared_by & 0xffff;
        }
    }
    let mut active = u64::from(layers::thrown(table, run) | u16::from(marks.programs()));
    let new_throws = throws & !active;
    if is_open != 0 {
        // The connection that has thrown a switch stays open, or its trigger would just be a deny.
        active &= !throws;
    }
    let is_own = || request.flags & flag::CONNECT != 0 && addresses::as_own(run, request) == Ruling::GRANTED;
    opaque(if denied_by & active != 0 || (without_network & active != 0 && !is_own()) { 1 } else { new_throws })
}

#[repr(C)]
struct ScanRules<'a> {
    table: &'a Table,
    request: &'a NetRequest,
    /// Three sets of layers: those that deny the request by a rule, and above them the two of the constants.
    found: u64,
}

impl ScanRules<'_> {
    const WHOLE_NETWORK: u32 = 16;
    const THROWS: u32 = 32;
}

impl Loop for ScanRules<'_> {
    #[inline(always)]
    fn step(&mut self, index: u64) -> bool {
        let rule = self.table.layer_rule(opaque(index) as usize);
        if rule.matches(self.request) {
            let shift = match rule.flags & (flag::DENY | flag::WHOLE_NETWORK) {
                flag::DENY => 0,
                flag::WHOLE_NETWORK => Self::WHOLE_NETWORK,
                _ => Self::THROWS,
            };
            self.found |= u64::from(rule.flags >> flag::LAYERS_SHIFT) << shift;
            self.found ^= unknown_zero();
        }
        true
    }
}

/// Combines the notes of the names that resolved to an address. It is lost only if all of them are.
#[repr(C)]
struct ScanNotes<'a> {
    notes: &'a Admissions,
    request: &'a NetRequest,
    now: u64,
    /// The layers that leave one of the names alone. Its upper bits are set once there is any note.
    spared_by: u64,
    throws: u64,
}

impl Loop for ScanNotes<'_> {
    #[inline(always)]
    fn step(&mut self, index: u64) -> bool {
        let note = &self.notes[index as usize % SPANS_OF_AN_ADDRESS];
        if note.is_note_on(self.request, self.now) {
            let zero = unknown_zero();
            self.spared_by = (self.spared_by | !u64::from(note.flags >> 1)) ^ zero;
            self.throws = (self.throws | u64::from(note.throws)) ^ zero;
        }
        true
    }
}
