//! The step that both walks of a path share.

use agsh_common::table::{NAME_DECIDED, Table};

/// Feeds the automaton the first `len` bytes of `word`, and stops early once the name is decided. This is a global BPF
/// function, so the verifier checks it once and not for each branch of a walk.
#[unsafe(no_mangle)]
#[inline(never)]
pub unsafe extern "C" fn agsh_feed(table: *const Table, state: u64, mut word: u64, len: u64) -> u64 {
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
