//! Values and texts that the broker and its clients must agree on.

/// Leaves room under the 4 MiB that gRPC clients accept by default, so that no event can stop a stream.
pub const MAX_EVENT_BYTES: usize = 3 << 20;

pub const PENDING: &str = "pending";

/// The code of the error that a client gets once the budget is gone.
pub const BUDGET_SPENT: &str = "budget_spent";

/// So that doors, and scanners for leaked secrets, know one when they see it.
pub const TOKEN_PREFIX: &str = "agsh_";
