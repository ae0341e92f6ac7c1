//! TODO: describe this module.

pub mod check;
pub mod doctor;
pub mod init;
pub mod why;
