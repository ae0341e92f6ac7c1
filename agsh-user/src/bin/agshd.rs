//! The enforcer, which runs as root.
#![forbid(unsafe_code)]

agsh_sys::embed_build_id!();

#[global_allocator]
static ALLOCATOR: agsh_sys::wipe::WipeOnFree = agsh_sys::wipe::WipeOnFree;

fn main() -> std::process::ExitCode {
    agsh_enforcer::main()
}
