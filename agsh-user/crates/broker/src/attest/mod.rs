//! Writes and signs the in-toto statement about a run.

mod api;
mod statement;
