//! Finds the rights that a table gives to a dentry, for a path of any depth.
//!
//! The automaton reads a path from the root down, but dentries only point to their parents. So for each component, the
//! walk climbs from the leaf until it reaches the previous component. That is quadratic in the depth, but a step is a
//! single load, nothing is copied, and the walk ends as soon as no further name can change the result. If the table has
//! a second automaton for the guards, the walk is then repeated in that one.

use agsh_common::event::Cause;
use agsh_common::rights::Rights;
use agsh_common::table::{Device, NAME_DECIDED, Table};

use crate::kernel::{Dentry, Loop, forget, opaque, unknown_zero};
use crate::shallow;

/// The number of ancestors that one loop iteration climbs past.
const CLIMB: u32 = 3;
/// The iteration limit. It is enough to walk the deepest path that fits in `PATH_MAX`, which has 2,048 levels, through
/// both automata.
const MAX_STEPS: u32 = 2 * 560_000;

const UNFINISHED: u64 = 0;
const REACHED: u64 = 1;
const FOLDED: u64 = 2;

/// The result of a walk, packed into 64 bits because a BPF function can return only one register.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Found(u64);

impl Found {
    const PRIVATE: u64 = 1 << 32;
    const GUARDS_BENEATH: u32 = 40;

    #[inline(always)]
    fn new(rights: Rights, cause: Cause, beneath: u16) -> Self {
        Self(u64::from(rights.0) | (cause as u64) << 8 | u64::from(beneath) << 16)
    }

    #[inline(always)]
    pub fn rights(self) -> Rights {
        Rights(self.0 as u8)
    }

    /// Returns the reason for these rights, as the number of a [`Cause`].
    #[inline(always)]
    pub fn cause(self) -> u8 {
        (self.0 >> 8) as u8
    }

    /// Returns whether two directories have the same rights, and give the same rights to every path beneath them.
    #[inline(always)]
    pub fn same_subtree(self, other: Self) -> bool {
        self.0 == other.0
    }

    /// Returns whether the file is on a file system that is private to the run, so that changes to it end with the run.
    #[inline(always)]
    pub fn is_private(self) -> bool {
        self.0 & Self::PRIVATE != 0
    }
}

/// The fast path for a read. Returns false if the manifest does not allow it, or if only [`find`] can tell. It costs
/// verifier time, so only the most frequent hook uses it.
#[inline(never)]
pub fn is_readable(table: &Table, leaf: Dentry) -> bool {
    let file_system = leaf.super_block();
    let (device, root) = (table.device(file_system.device() ^ table.records & Device::DECLARED), file_system.root());
    let is_plain = |device: &Device| device.flags & Device::FOLDS_NAMES == 0 && file_system.encoding() == 0;
    let Some(device) = device.filter(|device| leaf != root && is_plain(device)) else { return false };
    shallow::state(table, root, device.start, leaf)
        .is_some_and(|state| table.state(state).rights.contains(Rights::READ))
}

#[inline(never)]
pub fn find(table: &Table, leaf: Dentry) -> Found {
    Found(forget(search(table, leaf).0))
}

#[inline(always)]
fn search(table: &Table, leaf: Dentry) -> Found {
    let file_system = leaf.super_block();
    let Some(device) = table.device(file_system.device()) else {
        return if file_system.is_internal() {
            Found(Found::new(Rights::READ | Rights::WRITE, Cause::Anonymous, 0).0 | Found::PRIVATE)
        } else {
            Found::new(Rights::NONE, Cause::UnknownDevice, 0)
        };
    };
    let zero = unknown_zero();
    let root = file_system.root();
    let mut walk = Walk {
        table,
        leaf,
        root,
        start: blur(device.start.into(), zero),
        guard_start: blur(device.guard_start().into(), zero),
        first: unknown_zero(),
        encoding: file_system.encoding(),
        above: root,
        cursor: leaf.parent(),
        state: device.start.into(),
        offset: blur(0, zero),
        named: unknown_zero(),
        seq: unknown_zero(),
        outcome: blur(UNFINISHED, zero),
        zero,
    };
    if leaf == root || device.flags & Device::FOLDS_NAMES != 0 {
        walk.outcome = if leaf == root { REACHED } else { FOLDED };
        if device.guard_start() != 0 {
            (walk.first, walk.state) = (walk.state | walk.outcome << 16, device.guard_start().into());
        }
    } else {
        walk.run(MAX_STEPS);
    }
    // SAFETY: the pointer comes from a reference, so it points to a whole, live table.
    let found = unsafe { agsh_conclude(table, walk.first, walk.state | walk.outcome << 16) };
    Found(found | u64::from(device.flags & Device::PRIVATE) << 32)
}

/// Combines the results of both walks into a [`Found`]. `first` and `last` each hold the state in which a walk ended,
/// with its outcome above bit 16. `first` is zero if there was only one walk. This is a global BPF function, so the
/// verifier checks it once.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn agsh_conclude(table: *const Table, first: u64, last: u64) -> u64 {
    // SAFETY: the verifier proves that the pointer is null or to a whole table.
    let Some(table) = (unsafe { table.as_ref() }) else { return 0 };
    let conclude = |end: u64| {
        let (state, beneath) = (table.state(end as u16), table.step(end as u16, b'/'));
        match end >> 16 {
            REACHED => Found::new(state.rights, Cause::Rules, beneath),
            // In a case-insensitive directory, any spelling may refer to a denied name. So a file gets only the rights
            // that every name in the directory has.
            FOLDED => Found::new(state.least_beneath, Cause::FoldedNames, beneath),
            _ => Found::new(Rights::NONE, Cause::NoPath, 0),
        }
    };
    let found = conclude(last);
    if first == 0 || last >> 16 == UNFINISHED {
        return found.0;
    }
    let own = conclude(first);
    let rights = own.rights().limited_by(found.rights());
    let cause = if rights == own.rights() { own.cause() } else { found.cause() };
    own.0 & 0xffff_0000 | u64::from(rights.0) | u64::from(cause) << 8 | (found.0 >> 16) << Found::GUARDS_BENEATH
}

#[repr(C)]
struct Walk<'a> {
    table: &'a Table,
    leaf: Dentry,
    root: Dentry,
    start: u64,
    /// The start state of the guards' automaton. It is zero once the second walk has begun, or if there are no guards.
    guard_start: u64,
    /// The final state and outcome of the first walk. It is set when the second walk begins.
    first: u64,
    encoding: u64,
    /// The last component whose whole name was fed to the automaton.
    above: Dentry,
    /// The current position of the climb toward `above`. Neither field ever holds the leaf: Linux 6.12 gives a hook's
    /// argument a verifier type of its own, and would check the loop once for each combination of the two types.
    cursor: Dentry,
    state: u64,
    /// The number of bytes of the next component's name that were fed so far. `named` and `seq` identify that component
    /// and hold its sequence count at the first byte, so that a concurrent rename is detected.
    offset: u64,
    named: u64,
    seq: u64,
    outcome: u64,
    zero: u64,
}

/// Hides the value of a 16-bit number from the verifier. If Linux 6.12 could track `offset`, it would check the loop
/// once for each value.
#[inline(always)]
fn blur(value: u64, zero: u64) -> u64 {
    value.wrapping_add(zero) & 0xffff
}

impl Walk<'_> {
    /// Restarts the walk at the root, after a concurrent rename or for the second automaton. Always returns true.
    #[inline(always)]
    fn restart(&mut self) -> bool {
        self.above = self.root;
        self.cursor = self.leaf.parent();
        self.state = self.start;
        self.offset = blur(0, self.zero);
        true
    }

    /// Ends the current walk, and returns whether the walk through the guards' automaton follows.
    #[inline(always)]
    fn finish(&mut self, outcome: u64) -> bool {
        if self.guard_start == 0 {
            self.outcome = outcome;
            return false;
        }
        self.first = (self.state | outcome << 16) ^ self.zero;
        (self.start, self.guard_start) = (blur(self.guard_start, self.zero), blur(0, self.zero));
        self.restart()
    }

    /// Feeds the automaton up to eight bytes of the name of `child`, which was just seen to be a child of `above`.
    /// Returns whether the loop continues.
    #[inline(always)]
    fn feed(&mut self, child: Dentry, is_leaf: bool) -> bool {
        let mut state = self.state as u16;
        let offset = self.offset;
        // The verifier treats the difference of two pointers as a scalar.
        let identity = opaque(child.0.wrapping_sub(self.root.0));
        if offset == 0 {
            if self.encoding != 0 && self.above.inode().folds_case() {
                return self.finish(FOLDED);
            }
            (self.named, self.seq) = (identity, child.seq());
            state = self.table.step(state, b'/');
        }
        let len = child.name_len();
        let word = child.name_word(offset, len);
        // x86 does not reorder loads. Other architectures would need read barriers around these.
        let moved = child.parent() != self.above || child.seq() != self.seq || self.seq & 1 != 0;
        if moved || identity != self.named || word as u8 == 0 {
            return self.restart();
        }
        let left = len.wrapping_sub(offset);
        // SAFETY: the pointer comes from a reference, so it points to a whole, live table.
        state = unsafe { agsh_feed(self.table, state.into(), word, left) } as u16;
        self.state = state.into();
        if state & NAME_DECIDED == 0 && left > 8 {
            if !is_leaf {
                self.cursor = child;
            }
            self.offset = blur(offset + 8, self.zero);
            return true;
        }
        if is_leaf || (state & NAME_DECIDED != 0 && self.table.step(state, b'/') == state) {
            return self.finish(REACHED);
        }
        self.above = child;
        self.cursor = self.leaf.parent();
        self.offset = blur(0, self.zero);
        true
    }
}

impl Loop for Walk<'_> {
    #[inline(always)]
    fn step(&mut self, _: u64) -> bool {
        let above = self.above;
        if self.leaf.parent() == above {
            return self.feed(self.leaf, true);
        }
        let mut child = self.cursor;
        let mut parent = child.parent();
        for _ in 0..CLIMB {
            if parent == above {
                break;
            }
            child = parent;
            parent = child.parent();
        }
        if parent == child {
            // The climb has reached the top of a dentry tree. If that is not the file system's root, the dentry has no
            // path.
            return child == self.root && self.restart();
        }
        if parent == above {
            return self.feed(child, false);
        }
        self.cursor = parent;
        true
    }
}

/// Feeds the automaton the first `len` bytes of `word`, and stops early once the name is decided. This is a global BPF
/// function, so the verifier checks it once and not for each branch of the walk.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn agsh_feed(table: *const Table, state: u64, mut word: u64, len: u64) -> u64 {
    // SAFETY: the verifier proves that the pointer is null or to a whole table.
    let Some(table) = (unsafe { table.as_ref() }) else { return 0 };
    let mut state = state as u16;
    for index in 0..8 {
        if state & NAME_DECIDED != 0 || index >= len {
            break;
        }
        state = table.step(state, word as u8);
        word >>= 8;
    }
    state.into()
}
