//! The exit statuses that agsh itself gives.

/// The exit status for a failure of agsh itself, for a program that may not be run, and for one not found.
pub const EXIT_FAILED: u8 = 125;

pub const EXIT_NOT_ALLOWED: u8 = 126;

pub const EXIT_NOT_FOUND: u8 = 127;

/// The exit status of a command that could not do its work. 1 is kept for an answer of "no".
pub const FAILED: u8 = 2;
