//! Formats that others defined, and that several parts of agsh read or write.

pub mod binary;
pub mod json;
pub mod pem;
pub mod sse;
