//! The log: every event in order, under a hash chain.
