//! Takes credentials out of every event on its way into the log, and so out of all that reads or exports the log.
#![forbid(unsafe_code)]

mod calls;
mod fields;
mod key;
mod redactor;
mod values;

pub use crate::calls::CallRedactor;
pub use crate::key::DigestKey;
pub use crate::redactor::{Redactor, RunRedaction};
