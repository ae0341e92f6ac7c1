//! The first process of a run. It starts the run's command, executes the verbs' jobs, and reaps child processes.
//!
//! The worker runs inside the sandbox as the run's user, so the kernel checks its accesses too. It keeps running while
//! the broker or the enforcer is down. When the worker exits, the run ends.
#![forbid(unsafe_code)]

mod background;
mod children;
mod cleanup;
mod commands;
mod dispatch;
mod environment;
mod exec;
mod files;
mod git_env;
mod git_guard;
mod limiter;
mod output;
mod path_check;
mod poll;
mod process_tree;
mod program;
mod programs;
mod recorder;
mod remote_memory;
mod serve;
mod socket_holder;
mod sockets;
mod state;

pub use crate::program::main;
