//! The BPF programs that enforce a run's manifest.
//!
//! Each LSM program is named after its hook. The loader attaches it by that name, either to the hook or to the
//! `security_*` function that calls the hook. A few more programs are attached to the parent cgroup of all runs:
//! `egress` checks outgoing packets, and `gateway` rewrites ports.
#![expect(unreachable_pub, reason = "a program exports nothing")]
#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "the BPF target has atomic addition only as an intrinsic")]
#![expect(unsafe_code, reason = "kernel memory, maps and helpers are all reached through raw pointers")]
#![expect(clippy::inline_always, reason = "the verifier loses bounds across calls, and the stack is 512 bytes")]
#![expect(clippy::cast_possible_truncation, reason = "hook arguments and loop state are 64-bit slots")]

mod actor;
mod addresses;
mod exec_details;
mod feed;
mod found;
mod hard_links;
mod hooks;
mod kernel;
mod layers;
mod marks;
mod names;
mod net_layers;
mod outside;
mod report;
mod sandbox;
mod shallow;
mod switches;
mod walk;

/// The kernel loads LSM programs only under a licence that is compatible with the GPL.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// This handler is never reached, because the verifier rejects a program that could get here.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
