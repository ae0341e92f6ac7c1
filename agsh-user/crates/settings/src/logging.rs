//! Sends a service's own messages to standard error.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Installs the global logger. agsh's crates log at `level`, and all others only their warnings and errors.
pub fn start_logging(level: LevelFilter) {
    // The BPF programs' diagnostics arrive as warnings from aya-log, so the default level lets them through.
    let filter = Targets::new().with_default(LevelFilter::WARN).with_target("agsh", level);
    // If standard error is closed, the logger's report of that failure would panic and end the service.
    let format = tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false);
    format.with_max_level(level).finish().with(filter).init();
}
