//! Finds credentials in text, so that the log can leave them out.
#![forbid(unsafe_code)]

mod delimiters;
pub mod find;
pub mod names;
mod placeholder;
mod source;
#[cfg(test)]
mod tests;
mod urls;

pub use crate::placeholder::REDACTED;
