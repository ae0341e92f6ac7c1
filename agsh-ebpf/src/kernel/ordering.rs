//! Memory barriers, for the few places where a decision depends on the order of two plain accesses.
//!
//! x86-64 never reorders a load with an earlier load, or a store with an earlier store, so there these functions only
//! keep the compiler from doing so. arm64 reorders both.
//!
//! BPF has no barrier instruction, and the verifier refuses a load-acquire from memory that may fault. But an atomic
//! operation that returns a value is fully ordered, and arm64's JIT compiles it to `ldaddal`, or on processors without
//! LSE to a loop that ends in `dmb ish`. So a barrier is such an operation on a word of the stack, which no other
//! processor has in its cache. It is in assembly, since the compiler would drop an atomic operation on a local.
//!
//! An emulator cannot show that a barrier is missing. `tests/guest/test_arm64.py` checks the compiled programs.

#[cfg(bpf_target_arch = "aarch64")]
pub use self::arm64::Barrier;
#[cfg(not(bpf_target_arch = "aarch64"))]
pub use self::x86_64::Barrier;

#[cfg(bpf_target_arch = "aarch64")]
mod arm64 {
    use core::arch::asm;

    /// The word of the stack on which barriers operate. Its value means nothing.
    #[repr(transparent)]
    pub struct Barrier(u32);

    impl Barrier {
        #[inline(always)]
        pub fn new() -> Self {
            Self(0)
        }

        /// Orders all earlier loads and stores before all later ones.
        #[inline(always)]
        pub fn full(&mut self) {
            // SAFETY: the instruction changes only the word of `self`, and the register that is declared.
            unsafe {
                asm!("w0 = atomic_fetch_add((u32 *)({word} + 0), w0)", word = in(reg) &raw mut self.0, inout("r0") 0_u64 => _);
            }
        }

        /// Loads the 32 bits at `address + OFFSET`, ahead of all later loads.
        #[inline(always)]
        pub fn load_first<const OFFSET: u64>(&mut self, address: u64) -> u64 {
            let value;
            // SAFETY: the load is that of `kernel::load`, and the rest is that of `Self::full`.
            unsafe {
                asm!(
                    "{value} = *(u32 *)({address} + {offset})",
                    "w0 = atomic_fetch_add((u32 *)({word} + 0), w0)",
                    value = out(reg) value,
                    address = in(reg) address,
                    offset = const OFFSET,
                    word = in(reg) &raw mut self.0,
                    inout("r0") 0_u64 => _,
                );
            }
            value
        }

        /// Loads the 32 bits at `address + OFFSET`, after all earlier loads.
        #[inline(always)]
        pub fn load_last<const OFFSET: u64>(&mut self, address: u64) -> u64 {
            let value;
            // SAFETY: as in `Self::load_first`.
            unsafe {
                asm!(
                    "w0 = atomic_fetch_add((u32 *)({word} + 0), w0)",
                    "{value} = *(u32 *)({address} + {offset})",
                    value = lateout(reg) value,
                    address = in(reg) address,
                    offset = const OFFSET,
                    word = in(reg) &raw mut self.0,
                    inout("r0") 0_u64 => _,
                );
            }
            value
        }
    }
}

#[cfg(not(bpf_target_arch = "aarch64"))]
#[expect(clippy::unused_self, reason = "arm64's barrier has a word of memory")]
mod x86_64 {
    use crate::kernel::load;

    pub struct Barrier;

    impl Barrier {
        #[inline(always)]
        pub fn new() -> Self {
            Self
        }

        #[inline(always)]
        pub fn full(&mut self) {
            // SAFETY: there is no instruction.
            unsafe { core::arch::asm!("") };
        }

        #[inline(always)]
        pub fn load_first<const OFFSET: u64>(&mut self, address: u64) -> u64 {
            load::<u32>(address + OFFSET).into()
        }

        #[inline(always)]
        pub fn load_last<const OFFSET: u64>(&mut self, address: u64) -> u64 {
            load::<u32>(address + OFFSET).into()
        }
    }
}
