//! The loads and the loop on which the accessors for kernel objects are built.
//!
//! There are two ways to read kernel memory. [`load`] is one instruction, and needs a pointer whose type the verifier
//! has tracked from a hook's argument. [`peek`] is a helper call, and accepts any address. Both return zero for memory
//! that cannot be read, and neither can fault.
//!
//! All supported verifiers treat an integer field as a scalar, and allow a plain pointer to a struct to be followed.
//! They differ on any other pointer. From Linux 6.17 a `char *` or `void *` is a memory pointer and not a scalar. A
//! pointer that a Clang build tags as `__rcu`, or that the verifier lists as possibly null, allows no arithmetic. So
//! [`load`] reads only integers and plain struct pointers, and a nullable pointer only if the next step is to compare
//! it with zero. Everything else is read by [`peek`], whose result is a scalar to every verifier.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr::read_volatile;

use agsh_common::layout::Layout;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::programs::LsmContext;
use aya_ebpf::{EbpfContext as _, Global};

#[unsafe(no_mangle)]
pub static LAYOUT: Global<Layout> = Global::new(Layout::UNSET);

/// Reads one field of [`LAYOUT`], which the loader fills in. The value is a constant to the verifier, but unknown to
/// the compiler.
macro_rules! layout {
    ($field:ident) => {
        $crate::kernel::load::<u64>(
            &raw const $crate::kernel::LAYOUT as u64
                + core::mem::offset_of!(agsh_common::layout::Layout, $field) as u64,
        )
    };
}
pub(crate) use layout;

#[inline(always)]
pub fn load<T: Copy>(address: u64) -> T {
    // SAFETY: the verifier rejects the program unless the address is that of a field of a type that it knows, and the
    // kernel turns a fault in this load into a result of zero.
    unsafe { read_volatile(address as *const T) }
}

#[inline(always)]
pub fn peek<T: Copy>(address: u64) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper writes exactly `size_of::<T>()` bytes, which are zeros if it fails. Every `T` that is used here
    // consists of integers.
    unsafe {
        helper::bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as *const c_void);
        value.assume_init()
    }
}

/// Hides what the compiler knows about `value`, so that it keeps a check that the verifier needs.
#[inline(always)]
pub fn opaque(value: u64) -> u64 {
    // SAFETY: `value` is a live, aligned local variable.
    unsafe { read_volatile(&raw const value) }
}

/// The state of a `bpf_loop` loop, whose body the verifier checks once regardless of the number of iterations.
pub trait Loop: Sized {
    /// Runs one iteration, and returns whether the loop continues.
    fn step(&mut self, index: u64) -> bool;

    #[inline(always)]
    fn run(&mut self, times: u32) {
        extern "C" fn callback<L: Loop>(index: u64, state: &mut L) -> u64 {
            // The verifier of Linux 6.1 requires proof that the callback returns 0 or 1.
            opaque(u64::from(!state.step(index))) & 1
        }
        // SAFETY: the helper passes `self` only to `callback`, and keeps neither after it returns.
        unsafe { helper::bpf_loop(times, callback::<Self> as *mut c_void, core::ptr::from_mut(self).cast(), 0) };
    }
}

/// Reads a hook's argument. The read is volatile because the compiler could otherwise merge two reads into one with a
/// computed offset, which the verifier rejects.
#[inline(always)]
pub fn argument(context: &LsmContext, index: u64) -> u64 {
    load(context.as_ptr() as u64 + 8 * index)
}

/// Returns whether a pointer argument is null. From Linux 6.2, the verifier assumes that most arguments are non-null
/// and removes a plain comparison, so this reads the argument as a scalar.
#[inline(always)]
pub fn argument_is_null(context: &LsmContext, index: u64) -> bool {
    peek::<u64>(context.as_ptr() as u64 + 8 * index) == 0
}
