//! Reads git repositories, and keeps the record of their history that the guards need.
#![forbid(unsafe_code)]

pub mod command;
pub mod config;
pub mod files;
pub mod history;
pub mod markers;
pub mod objects;
mod ref_files;
pub mod repository;
