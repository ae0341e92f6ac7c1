//! Values and texts that the broker and its clients must agree on.

/// The size limit of an encoded event. It is below the 4 MiB that gRPC clients accept by default, so that no event can
/// break a stream.
pub const MAX_EVENT_BYTES: usize = 3 << 20;

/// The `status` of a capability request that has not been decided yet.
pub const PENDING: &str = "pending";
/// The end of a grant that lasts as long as its run.
pub const END_OF_RUN: i64 = i64::MAX;
/// The answers that the person at a run's terminal can give to a request.
pub const ANSWER_ONCE: &str = "once";
pub const ANSWER_FOR_RUN: &str = "run";
pub const ANSWER_NO: &str = "no";

/// The error code with which the model gateway refuses a request once the run's token budget is used up.
pub const BUDGET_SPENT: &str = "budget_spent";

/// The prefix of every token that agsh issues. It lets agsh's servers and secret scanners recognize a token.
pub const TOKEN_PREFIX: &str = "agsh_";
