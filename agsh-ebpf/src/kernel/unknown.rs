//! Values that the verifier cannot know, so that it does not follow each outcome through the rest of a program.

use super::primitives::{layout, load, opaque};
use super::tasks::Task;

/// Returns a zero whose value the verifier does not know. Linux 6.1 checks a loop's body once, with the values that the
/// loop state has on entry, and then removes the branches that it did not see taken. So every field that a loop changes
/// must be initialized from a value that is derived from this one.
#[inline(always)]
pub fn unknown_zero() -> u64 {
    let unknown = u64::from(load::<u32>(Task::current().0 + layout!(task_tgid)));
    let zero = opaque(unknown) ^ unknown;
    zero << 32 | zero
}

/// Makes the verifier forget what it knows about `result`. Linux 6.12 checks the code after a loop once for each
/// distinct set of bounds that the loop's result can have, and this reduces those sets to one.
#[inline(always)]
pub fn forget(result: u64) -> u64 {
    result ^ unknown_zero()
}
