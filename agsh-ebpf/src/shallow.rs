//! The fast path of the path walk, for paths of up to 12 components, which are the ones that programs open most.
//!
//! It climbs from the leaf to the root once, keeping the dentries on the stack, and reads their names on the way back
//! down. Each dentry's sequence count is read before its parent's and checked again after it, so there was a moment at
//! which the whole path was valid. In any unusual case it gives up, and the caller uses [`crate::walk`].

use agsh_common::layout::usual_dentry::{INLINE_NAME, NAME_LEN, PARENT, SEQ};
use agsh_common::table::{MAX_STATES, NAME_DECIDED, Table};

use crate::feed::agsh_feed;
use crate::kernel::{Barrier, Dentry, layout, load, opaque, peek};

/// Flags above the 16 bits of an automaton state. `SETTLED` means that no further name can change the state. `GAVE_UP`,
/// or any higher bit, means that the state is invalid.
const SETTLED: u64 = 1 << 16;
const GAVE_UP: u64 = 1 << 17;
/// The maximum number of eight-byte words that are read of one name. The first byte decides nearly all names.
const MAX_WORDS: u64 = 8;

/// Returns the automaton state for the path from `root` to `leaf`, or `None` if the fast path cannot determine it.
#[inline(always)]
pub fn state(table: &Table, root: Dentry, start: u16, leaf: Dentry) -> Option<u16> {
    type Four<Above> = Level<Level<Level<Level<Above>>>>;
    // `fits` is a constant to the verifier, which skips the rest of this function if the kernel has other offsets.
    let fits = layout!(dentry_seq) == SEQ
        && layout!(dentry_parent) == PARENT
        && layout!(dentry_name_len) == NAME_LEN
        && layout!(dentry_inline_name) == INLINE_NAME;
    if !fits {
        return None;
    }
    // Each level takes 16 of the stack's 512 bytes.
    let state = <Four<Four<Four<TooDeep>>>>::state(table, root, start.into(), leaf, &mut Barrier::new());
    (state < GAVE_UP).then_some(state as u16)
}

/// Recursion at the type level, which the compiler unrolls. A loop over an array of dentries would not work, because
/// the verifier loses a pointer's type once it is stored in an array.
trait Climb {
    fn state(table: &Table, root: Dentry, start: u64, dentry: Dentry, barrier: &mut Barrier) -> u64;
}

struct Level<Above>(Above);
struct TooDeep;

impl Climb for TooDeep {
    #[inline(always)]
    fn state(_: &Table, _: Dentry, _: u64, _: Dentry, _: &mut Barrier) -> u64 {
        GAVE_UP
    }
}

impl<Above: Climb> Climb for Level<Above> {
    #[inline(always)]
    fn state(table: &Table, root: Dentry, start: u64, dentry: Dentry, barrier: &mut Barrier) -> u64 {
        // The count is odd during a rename. Clearing its lowest bit makes the later comparison fail in that case.
        // A rename makes the count odd, changes the parent and the name, and makes it even, with a write barrier
        // between the steps. If the parent or the name could be loaded ahead of the count, they could be those from
        // before a rename that the count already includes.
        let seq = barrier.load_first::<SEQ>(dentry.0) & !1;
        let parent = load::<Dentry>(dentry.0 + PARENT);
        let mut state = if parent == root { start } else { Above::state(table, root, start, parent, barrier) };
        if state < SETTLED {
            let (len, word) = (u64::from(load::<u32>(dentry.0 + NAME_LEN)), load::<u64>(dentry.0 + INLINE_NAME));
            let known = &table.states[state as usize % MAX_STATES];
            state = if len < Dentry::INLINE_NAME && known.is_usual(word as u8) {
                known.usual.into()
            } else {
                // SAFETY: `table` is a reference, so it points to a whole, live table.
                unsafe { agsh_descend(table, state, len, word, if len > 8 { dentry.name() } else { 0 }) }
            };
        }
        // If this load could overtake the others, it could miss a rename of which they saw a part. It also has to follow
        // the parent's, so that the parent's interval lies within this one.
        state | (barrier.load_last::<SEQ>(dentry.0) ^ seq) << GAVE_UP.ilog2()
    }
}

/// Advances the automaton over a slash and one name. This is a global BPF function, so the verifier checks it once and
/// not for each level.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn agsh_descend(table: *const Table, above: u64, mut left: u64, mut word: u64, name: u64) -> u64 {
    // SAFETY: the verifier proves that the pointer is null or to a whole table.
    let Some(table) = (unsafe { table.as_ref() }) else { return GAVE_UP };
    let mut state = table.step(above as u16, b'/');
    if state & NAME_DECIDED != 0 {
        return if state == above as u16 { above | SETTLED } else { state.into() };
    }
    for index in 0..MAX_WORDS {
        if index != 0 || left >= Dentry::INLINE_NAME {
            word = peek(name + 8 * index);
        }
        if word as u8 == 0 {
            break;
        }
        // SAFETY: the pointer comes from a reference, so it points to a whole, live table.
        state = unsafe { agsh_feed(table, state.into(), word, left) } as u16;
        if state & NAME_DECIDED != 0 || left <= 8 {
            return state.into();
        }
        // Without `opaque`, the compiler would work out each value in advance, and keep them all on the stack.
        left = opaque(left - 8);
    }
    GAVE_UP
}
