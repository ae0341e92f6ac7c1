//! The zygote, which `agshd` starts, and the workers that it forks: one for each run.
#![forbid(unsafe_code)]

agsh_sys::embed_build_id!();

fn main() -> std::process::ExitCode {
    agsh_worker::main()
}
