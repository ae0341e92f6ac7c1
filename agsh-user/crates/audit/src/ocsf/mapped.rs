//! The part of an OCSF event that depends on its kind, and a builder for it.

use agsh_api::proto::Denial;
use agsh_api::rules;
use agsh_base::text;
use serde_json::{Value, json};

/// OCSF's id for a value that its enums do not define.
pub(crate) const OTHER: u32 = 99;

/// A class's number and caption.
pub(crate) type Class = (u32, &'static str);
/// An activity's number and caption.
pub(crate) type Activity = (u32, &'static str);

#[derive(Clone, Copy)]
pub(crate) enum Severity {
    Informational = 1,
    Low,
    Medium,
    High,
}

impl Severity {
    pub(crate) fn caption(self) -> &'static str {
        ["Informational", "Low", "Medium", "High"][self as usize - 1]
    }
}

/// The class, activity, severity and attributes that an event's kind determines.
pub(crate) struct Mapped {
    pub class: Class,
    pub activity: Activity,
    pub severity: Severity,
    pub fields: Value,
}

impl Mapped {
    pub(crate) fn new(class: Class, activity: Activity, fields: Value) -> Self {
        Self { class, activity, severity: Severity::Informational, fields }
    }

    pub(crate) fn with(mut self, more: Value) -> Self {
        if let (Value::Object(fields), Value::Object(more)) = (&mut self.fields, more) {
            fields.extend(more);
        }
        self
    }

    pub(crate) fn with_severity(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }

    /// Sets the status: success if `error` is empty, and otherwise failure.
    pub(crate) fn with_status(self, error: &str) -> Self {
        let (id, status) = if error.is_empty() { (1, "Success") } else { (2, "Failure") };
        self.with(json!({ "status_id": id, "status": status, "status_detail": error }))
    }

    pub(crate) fn with_decision(self, action: (u32, &str), disposition: (u32, &str), rule: &str) -> Self {
        self.with(json!({
            "action_id": action.0, "action": action.1, "disposition_id": disposition.0, "disposition": disposition.1,
            "policy": { "name": text::clip(rule), "uid": (!rule.is_empty()).then(|| rules::id(rule)) },
        }))
    }

    pub(crate) fn allowed(self, rule: &str) -> Self {
        self.with_decision((1, "Allowed"), (1, "Allowed"), rule)
    }

    pub(crate) fn blocked(self, rule: &str, why: &str) -> Self {
        self.with_decision((2, "Denied"), (2, "Blocked"), rule)
            .with_status(&text::clip(why))
            .with_severity(Severity::Medium)
    }

    pub(crate) fn denied(self, denial: &Denial, quiet: bool) -> Self {
        let denied = self.blocked(&denial.rule, if denial.message.is_empty() { "denied" } else { &denial.message });
        denied.with_source(denial).with_severity(match denial.source.as_str() {
            _ if quiet => Severity::Informational,
            "floor" | "guard" => Severity::High,
            _ => Severity::Medium,
        })
    }

    /// For what a run was let through to do, because it only observes its manifest.
    pub(crate) fn observed(self, denial: &Denial) -> Self {
        self.with_decision((3, "Observed"), (17, "Logged"), &denial.rule)
            .with_source(denial)
            .with_severity(Severity::Low)
    }

    fn with_source(mut self, denial: &Denial) -> Self {
        self.fields["policy"]["group"] = json!({ "name": denial.source });
        self
    }
}
