//! The root daemon: it loads the BPF programs, starts runs, and hands their events to the broker. Started by another
//! user, it offers only the Landlock tier.
//!
//! `daemon` reads the settings, and `serve` starts these threads, which share the state in `state`:
//!
//! - One for each request. `requests` identifies the caller, `admission` checks what it asks for, and `launch` starts
//!   the run.
//! - The main thread, in `event_loop`. It owns the broker and the live runs. `batches` reports to the broker, and
//!   `supervise` ends runs and cleans up after them. Other threads reach it with a `Notice`.
//! - One for each change to a run's grants, in `grants`.
//! - One that applies changes to `host.toml`, in `host_watch`.
//! - The watchdog's, in `hook_faults`, on a kernel where `bpf` is not an active LSM.
#![forbid(unsafe_code)]

mod admission;
mod batches;
mod broker;
mod broker_account;
mod caller_view;
mod children;
mod daemon;
mod event_loop;
mod gateway;
mod grants;
mod hook_faults;
mod host_watch;
mod launch;
mod listeners;
mod live_runs;
mod notice;
mod outside;
mod pacing;
mod pause;
mod refusals;
mod replies;
mod requests;
mod runtime;
mod selection;
mod serve;
mod signer;
mod state;
mod stored_launches;
mod supervise;
mod user_helpers;
mod watchdog;
mod watched_run;
mod zygote;

pub use crate::daemon::main;
