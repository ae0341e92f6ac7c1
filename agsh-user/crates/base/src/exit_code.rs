//! The exit statuses that agsh itself produces, as opposed to those that it passes on from a command.

/// agsh itself failed while starting or running a program.
pub const EXIT_FAILED: u8 = 125;

/// The program exists, but may not be executed.
pub const EXIT_NOT_ALLOWED: u8 = 126;

/// The program was not found.
pub const EXIT_NOT_FOUND: u8 = 127;

/// A subcommand could not do its work. Status 1 is reserved for a subcommand whose answer is "no".
pub const FAILED: u8 = 2;
