//! Formats that others defined, and that several parts of agsh read.

pub mod binary;
pub mod pem;
pub mod sse;
