//! Removes credentials from every event before it is logged, so that nothing that reads or exports the log sees them.
#![forbid(unsafe_code)]

mod calls;
mod fields;
mod key;
mod redactor;
mod values;

pub use crate::calls::CallRedactor;
pub use crate::key::DigestKey;
pub use crate::redactor::{Redactor, RunRedaction};
