//! The two ways in which the services keep something on disk. Each file states its format.

pub mod replace;
pub mod sqlite;
