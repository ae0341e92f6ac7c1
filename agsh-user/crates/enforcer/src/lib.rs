//! The root daemon: it loads the BPF programs, starts runs, and hands their events to the broker.
//!
//! Started by another user, it offers only the Landlock tier.
#![forbid(unsafe_code)]

mod answer;
mod broker;
mod broker_account;
mod caller_view;
mod children;
mod daemon;
mod event_loop;
mod gateway;
mod grants;
mod launch;
mod listeners;
mod pause;
mod runtime;
mod selection;
mod serve;
mod state;
mod stored_launches;
mod watchdog;
mod watched;
mod zygote;

pub use crate::daemon::main;
