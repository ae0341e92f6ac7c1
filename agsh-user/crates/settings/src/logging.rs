//! Sends a service's own messages to standard error.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Sends a service's own messages to standard error.
pub fn start_logging(level: LevelFilter) {
    // The BPF programs' own diagnostics come as warnings.
    let filter = Targets::new().with_default(LevelFilter::WARN).with_target("agsh", level);
    // Reporting that standard error is closed would panic, and end the service.
    let format = tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false);
    format.with_max_level(level).finish().with(filter).init();
}
