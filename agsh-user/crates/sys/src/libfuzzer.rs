//! The binding to libFuzzer, which `cargo xtask fuzz` links into the unit tests.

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

/// The callback that libFuzzer calls with each input. A panic cannot unwind out of an `extern "C"` function, so it
/// aborts the process, and libFuzzer then saves the input.
unsafe extern "C" fn one_input(data: *const u8, len: usize) -> c_int {
    // SAFETY: libFuzzer passes its own copy of the input, which is never null and stays valid during the call.
    CHECK.wait()(unsafe { std::slice::from_raw_parts(data, len) });
    0
}

/// Fuzzes `check`. `arguments` is libFuzzer's command line.
pub fn run(arguments: &[String], check: fn(&[u8])) {
    CHECK.set(check).expect("a process can fuzz one target");
    let arguments: Vec<_> = arguments.iter().map(|argument| CString::new(argument.as_str()).unwrap()).collect();
    let pointers: Vec<_> = arguments.iter().map(|argument| argument.as_ptr()).chain([std::ptr::null()]).collect();
    let mut argc = c_int::try_from(arguments.len()).unwrap();
    let mut argv = pointers.as_ptr();
    // SAFETY: `argv` points to `argc` NUL-terminated strings and a null pointer, all of which outlive the call.
    assert_eq!(unsafe { LLVMFuzzerRunDriver(&raw mut argc, &raw mut argv, one_input) }, 0);
}
