//! Finds credentials in text, so that the log can leave them out.
#![forbid(unsafe_code)]

pub mod find;
pub mod names;
#[cfg(test)]
mod tests;
mod urls;

pub use crate::find::MARK;
