//! The file that `--report` writes.

use serde::Serialize;

/// What a run and its descendants were denied.
#[derive(Default, Serialize)]
pub struct DenialReport {
    pub run_id: String,
    pub enforcement: String,
    pub exit_code: u8,
    pub denials: Vec<ReportedDenial>,
    /// How many denials are not in the list, because their events were lost or the list is full. Each child that was
    /// refused counts too.
    pub unlisted: u64,
    /// False in the Landlock tier, which logs only the denials of verbs and of the proxy.
    pub has_kernel_denials: bool,
}

#[derive(Serialize)]
pub struct ReportedDenial {
    pub run_id: String,
    pub operation: String,
    pub target: String,
    pub rule: String,
    pub rule_id: String,
    pub source: String,
    pub suggestion: String,
    /// Whether it was let through, since the run only observes.
    pub observed: bool,
    pub times: u64,
}
