//! The way into libFuzzer, which `cargo xtask fuzz` links to the unit tests.

use std::ffi::{CString, c_char, c_int};
use std::sync::OnceLock;

static CHECK: OnceLock<fn(&[u8])> = OnceLock::new();

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        argc: *mut c_int,
        argv: *mut *const *const c_char,
        one_input: unsafe extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

/// A panic cannot leave this function and so aborts, at which libFuzzer saves the input.
unsafe extern "C" fn one_input(data: *const u8, len: usize) -> c_int {
    // SAFETY: libFuzzer passes its own copy of the input, which is never null and lasts through the call.
    CHECK.wait()(unsafe { std::slice::from_raw_parts(data, len) });
    0
}

/// Calls `check` as libFuzzer's command line in `arguments` says.
pub fn run(arguments: &[String], check: fn(&[u8])) {
    CHECK.set(check).expect("a process can fuzz one target");
    let arguments: Vec<_> = arguments.iter().map(|argument| CString::new(argument.as_str()).unwrap()).collect();
    let pointers: Vec<_> = arguments.iter().map(|argument| argument.as_ptr()).chain([std::ptr::null()]).collect();
    let (mut argc, mut argv) = (c_int::try_from(arguments.len()).unwrap(), pointers.as_ptr());
    // SAFETY: `argv` holds `argc` strings, which outlive the call.
    assert_eq!(unsafe { LLVMFuzzerRunDriver(&raw mut argc, &raw mut argv, one_input) }, 0);
}
