//! Finds the rights that a table gives to a dentry, for a path of any depth.
//!
//! The automaton reads a path from the root down, but dentries only point to their parents. So for each component, the
//! walk climbs from the leaf until it reaches the previous component. That is quadratic in the depth, but a step is a
//! single load, nothing is copied, and the walk ends as soon as no further name can change the result. If the table has
//! further automata, for the guards and the layers, the walk is then repeated in each.

use agsh_common::event::Cause;
use agsh_common::rights::Rights;
use agsh_common::table::{Device, NAME_DECIDED, Table};

use crate::feed::agsh_feed;
use crate::found::{END_BITS, FOLDED, Found, Plan, REACHED, UNFINISHED};
use crate::kernel::{Barrier, Dentry, Loop, forget, opaque, unknown_zero};
use crate::sandbox::Sandbox;
use crate::shallow;

/// The number of ancestors that one loop iteration climbs past.
const CLIMB: u32 = 3;
/// The iteration limit. It is enough to walk the deepest path that fits in `PATH_MAX`, which has 2,048 levels, through
/// all three automata.
const MAX_STEPS: u32 = 3 * 560_000;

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

/// Like [`find`], but tries the fast path first. That costs verifier time, so only the hooks that an install or a build
/// calls for each file use it.
#[inline(never)]
pub fn find_quickly(sandbox: Sandbox, leaf: Dentry) -> Found {
    Found(forget(search::<true>(sandbox, leaf).0))
}

/// Returns the ends of the walks through the manifest's automaton and the guards', unless the fast path gives up.
#[inline(always)]
fn shallow_ends(table: &Table, leaf: Dentry, start: u16, plan: Plan) -> u64 {
    let first = shallow_end(table, leaf, start);
    if first == UNFINISHED || plan.guard_start() == 0 {
        return first;
    }
    match shallow_end(table, leaf, plan.guard_start()) {
        UNFINISHED => UNFINISHED,
        second => forget(first << END_BITS | second),
    }
}

/// Returns the end of the fast path's walk from `start`.
#[inline(never)]
fn shallow_end(table: &Table, leaf: Dentry, start: u16) -> u64 {
    let state = shallow::state(table, leaf.super_block().root(), start, leaf);
    forget(state.map_or(UNFINISHED, |state| u64::from(state) | REACHED << 16))
}

#[inline(never)]
pub fn find(sandbox: Sandbox, leaf: Dentry) -> Found {
    Found(forget(search::<false>(sandbox, leaf).0))
}

#[inline(always)]
fn search<const IS_QUICK: bool>(Sandbox { run, table }: Sandbox, leaf: Dentry) -> Found {
    let file_system = leaf.super_block();
    let Some(device) = table.device(file_system.device()) else {
        return if file_system.is_internal() {
            Found(Found::new(Rights::READ | Rights::WRITE, Cause::Anonymous).0 | Found::PRIVATE)
        } else {
            Found::new(Rights::NONE, Cause::UnknownDevice)
        };
    };
    let plan = Plan::new(table, run, device);
    let is_root = leaf == file_system.root();
    let ends = if is_root || device.flags & Device::FOLDS_NAMES != 0 {
        agsh_ends_at_the_root(plan.starts() << 16 | u64::from(device.start), if is_root { REACHED } else { FOLDED })
    } else {
        let is_plain = IS_QUICK && !plan.has_layers() && file_system.encoding() == 0;
        match if is_plain { shallow_ends(table, leaf, device.start, plan) } else { UNFINISHED } {
            UNFINISHED => walk(table, leaf, device.start, plan.starts()),
            ends => ends,
        }
    };
    plan.conclude(table, ends)
}

/// Returns the ends of walks that stay at their `starts`. This is a global BPF function, so the verifier checks it only
/// once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_ends_at_the_root(mut starts: u64, outcome: u64) -> u64 {
    let mut ends = starts & 0xffff | outcome << 16;
    for _ in 0..2 {
        starts >>= 16;
        if starts != 0 {
            ends = ends << END_BITS | starts & 0xffff | outcome << 16;
        }
    }
    ends
}

/// Walks the path of `leaf` from `start` and then from each of `starts`, and returns the ends. It has a frame of its
/// own, so that the functions which come before and after it have its stack.
#[inline(never)]
fn walk(table: &Table, leaf: Dentry, start: u16, starts: u64) -> u64 {
    let file_system = leaf.super_block();
    let zero = unknown_zero();
    let root = file_system.root();
    let mut walk = Walk {
        table,
        leaf,
        root,
        start: blur(start.into(), zero),
        starts,
        ends: unknown_zero(),
        encoding: file_system.encoding(),
        above: root,
        cursor: leaf.parent(),
        state: start.into(),
        offset: blur(0, zero),
        named: unknown_zero(),
        seq: unknown_zero(),
        outcome: blur(UNFINISHED, zero),
        zero,
    };
    walk.run(MAX_STEPS);
    forget(walk.ends << END_BITS | walk.state | walk.outcome << 16)
}

#[repr(C)]
struct Walk<'a> {
    table: &'a Table,
    leaf: Dentry,
    root: Dentry,
    start: u64,
    /// What is left of [`Plan::starts`].
    starts: u64,
    /// The ends of the walks so far.
    ends: u64,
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
    /// Restarts the walk at the root, after a concurrent rename or for the next automaton. Always returns true.
    #[inline(always)]
    fn restart(&mut self) -> bool {
        self.above = self.root;
        self.cursor = self.leaf.parent();
        self.state = self.start;
        self.offset = blur(0, self.zero);
        true
    }

    /// Ends the current walk, and returns whether another follows.
    #[inline(always)]
    fn finish(&mut self, outcome: u64) -> bool {
        if self.starts == 0 {
            self.outcome = outcome;
            return false;
        }
        self.ends = (self.ends << END_BITS | self.state | outcome << 16) ^ self.zero;
        self.start = blur(self.starts, self.zero);
        self.starts = self.starts >> 16 ^ self.zero;
        self.restart()
    }

    /// Feeds the automaton up to eight bytes of the name of `child`, which was just seen to be a child of `above`.
    /// Returns whether the loop continues.
    #[inline(always)]
    fn feed(&mut self, child: Dentry, is_leaf: bool) -> bool {
        let mut state = self.state as u16;
        let offset = self.offset;
        let mut barrier = Barrier::new();
        // The verifier treats the difference of two pointers as a scalar.
        let identity = opaque(child.0.wrapping_sub(self.root.0));
        if offset == 0 {
            if self.encoding != 0 && self.above.inode().folds_case() {
                return self.finish(FOLDED);
            }
            (self.named, self.seq) = (identity, child.seq_before(&mut barrier));
            state = self.table.step(state, b'/');
        }
        let len = child.name_len();
        let word = child.name_word(offset, len);
        // The loads of the name and the parent lie between the two barriers, so an unchanged count means that they
        // belong together. The climb needs no barrier, since it only proposes a child, which this checks.
        let moved = child.parent() != self.above || child.seq_after(&mut barrier) != self.seq || self.seq & 1 != 0;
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
