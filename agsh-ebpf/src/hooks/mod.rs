//! The hooks, with a file for each family.

mod exec;
mod file;
mod ioctl;
mod ip;
mod names;
mod path;
mod process;
mod system;
mod unix;
