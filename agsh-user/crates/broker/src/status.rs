//! Reports the health of the log and its exporters, for `agsh audit status` and for Prometheus.

use std::collections::BTreeMap;
use std::fmt::{Display, Write as _};
use std::time::Duration;

use agsh_api::constants::PENDING;
use agsh_api::proto::{ExporterStatus, StatusResponse};
use agsh_audit::{BUCKET_MILLIS, Counts};
use agsh_base::error::Context as _;

use crate::control::ControlApi;
use crate::error::ControlError;
use crate::principal::{Principal, Scope};

impl ControlApi {
    pub async fn status(&self, principal: &Principal) -> Result<StatusResponse, ControlError> {
        principal.require_scope(Scope::EventsRead)?;
        self.status_for(principal).await
    }

    async fn status_for(&self, principal: &Principal) -> Result<StatusResponse, ControlError> {
        let (pruned, bytes) = self.0.readers.read(principal.uid, |log| Ok((log.last_pruning()?, log.bytes()?))).await?;
        let space = self.0.log.space().context("cannot look at the log's disk")?;
        Ok(StatusResponse {
            disk_free_bytes: space.free_bytes,
            disk_low: space.is_low(),
            pruned_through_seq: pruned.through_seq,
            head_seq: *self.0.log.committed().borrow(),
            bytes,
            write_error: self.0.log.counts().write_error.unwrap_or_default(),
            exporters: if principal.reads_all { self.0.exporters.statuses() } else { Vec::new() },
        })
    }

    /// Returns the metrics in Prometheus's text format.
    pub async fn metrics(&self, principal: &Principal) -> Result<String, ControlError> {
        principal.require_scope(Scope::MetricsRead)?;
        if !principal.reads_all {
            return Err(ControlError::Denied(
                "metrics count every user's runs, so they are for root and auditors".into(),
            ));
        }
        let status = self.status_for(principal).await?;
        let counts = self.0.log.counts();
        let mut page = Page::default();
        let version = format!("version=\"{}\"", env!("CARGO_PKG_VERSION"));
        page.family("build_info", "Always 1.", [(version, 1)]);
        let mut runs = BTreeMap::from([("bpf", 0), ("landlock", 0)]);
        let mut pending = 0;
        for run in self.0.runs.live() {
            *runs.entry(run.record().enforcement()).or_default() += 1;
            pending += run.requests.all.borrow().iter().filter(|request| request.status == PENDING).count();
        }
        page.family("runs", "Live runs.", labelled("enforcement", runs));
        page.single("requests_pending", "Requests that wait for a decision.", pending);
        page.of_events(&counts);
        page.single("log_bytes", "What the log's events take of its file.", status.bytes);
        page.single("log_disk_free_bytes", "The room that is left on the log's disk.", status.disk_free_bytes);
        page.single("log_head_seq", "The number of the last event.", status.head_seq);
        page.single(
            "log_pruned_seq",
            "The number up to which retention has dropped events.",
            status.pruned_through_seq,
        );
        page.single(
            "log_writable",
            "0 while calls and new runs cannot be logged.",
            u8::from(status.write_error.is_empty()),
        );
        page.single("log_write_failures_total", "Writes that failed.", counts.write_failures);
        page.of_exporters(&status.exporters, &counts);
        Ok(page.0)
    }
}

/// Pairs each value with its label. None of the label values in this file needs escaping.
fn labelled<K: Display, V>(label: &str, values: impl IntoIterator<Item = (K, V)>) -> impl Iterator<Item = (String, V)> {
    values.into_iter().map(move |(key, value)| (format!("{label}=\"{key}\""), value))
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn family<V: Display>(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, V)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP agsh_{name} {help}\n# TYPE agsh_{name} {kind}");
        for (labels, value) in samples {
            self.sample(name, &labels, value);
        }
    }

    fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, help, [(String::new(), value)]);
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
        let _ = writeln!(self.0, "agsh_{name}{labels} {value}");
    }

    fn of_events(&mut self, counts: &Counts) {
        const DURATION: &str = "call_duration_seconds";
        self.family("events_total", "Events logged.", labelled("kind", &counts.events));
        self.single("events_lost_total", "Decisions that were counted and not reported.", counts.lost);
        self.family("denials_total", "Denials, but for quiet ones.", labelled("operation", &counts.denials));
        let by_source = labelled("source", &counts.denials_by_source);
        self.family("denials_by_source_total", "The same denials, by what they come from.", by_source);
        let observed = labelled("operation", &counts.observed);
        self.family("would_deny_total", "What runs that observe would have been denied.", observed);
        let calls =
            counts.calls.iter().map(|((verb, end), count)| (format!("verb=\"{verb}\",outcome=\"{end}\""), count));
        self.family("calls_total", "Verb calls that have ended.", calls);

        let _ = writeln!(self.0, "# HELP agsh_{DURATION} How long verb calls took.\n# TYPE agsh_{DURATION} histogram");
        let all = counts.calls.values().sum();
        let seconds = |time: Duration| time.as_secs_f64().to_string();
        let bounds = BUCKET_MILLIS.map(Duration::from_millis).map(seconds);
        for (labels, count) in labelled("le", bounds.into_iter().zip(counts.calls_within).chain([("+Inf".into(), all)]))
        {
            self.sample(&format!("{DURATION}_bucket"), &labels, count);
        }
        self.sample(&format!("{DURATION}_sum"), "", seconds(Duration::from_nanos(counts.call_nanos)));
        self.sample(&format!("{DURATION}_count"), "", all);
    }

    fn of_exporters(&mut self, exporters: &[ExporterStatus], counts: &Counts) {
        let mut family = |name, help, value: &dyn Fn(&ExporterStatus) -> u64| {
            self.family(
                name,
                help,
                labelled("exporter", exporters.iter().map(|exporter| (&exporter.name, value(exporter)))),
            );
        };
        family("export_pending", "Events that wait to be exported.", &|exporter| exporter.pending);
        family("export_failures_total", "Tries that failed, and are made again.", &|exporter| exporter.failures);
        family("export_rejected_total", "Events that the consumer will not take.", &|exporter| exporter.rejected);
        family("export_pruned_total", "Events that retention dropped before they were exported.", &|exporter| {
            counts.pruned_unexported.get(&exporter.name).copied().unwrap_or(0)
        });
    }
}
