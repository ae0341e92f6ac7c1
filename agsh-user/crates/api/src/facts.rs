//! Finds in an event what its kinds have in common: a denial, a rule or a target.

use crate::proto::event::Kind;
use crate::proto::{Denial, Event, HttpRequest, KernelDenied, NameLookup};

impl Kind {
    /// Returns the denial by the kernel, the resolver or the proxy, unless it is quiet.
    pub fn shown_denial(&self) -> Option<&Denial> {
        match self {
            Self::KernelDenied(KernelDenied { denial, quiet: false, .. })
            | Self::NameLookup(NameLookup { denial, quiet: false, .. })
            | Self::HttpRequest(HttpRequest { denial, quiet: false, .. }) => denial.as_ref(),
            _ => None,
        }
    }

    /// Returns the denial that a run was spared, because it only observes its manifest.
    pub fn would_deny(&self) -> Option<&Denial> {
        match self {
            Self::KernelAllowed(allowed) => allowed.would_deny.as_deref(),
            Self::NameLookup(lookup) => lookup.would_deny.as_deref(),
            Self::HttpRequest(request) => request.would_deny.as_deref(),
            _ => None,
        }
    }

    /// Returns the rule that would have denied, or else the one that decided.
    pub fn rule(&self) -> Option<&str> {
        let (denial, granting) = match self {
            Self::KernelAllowed(allowed) => (None, allowed.rule.as_str()),
            Self::KernelDenied(denied) => (denied.denial.as_ref(), ""),
            Self::CallEnded(call) => (call.denial.as_ref(), ""),
            Self::ModelCall(call) => (call.denial.as_ref(), ""),
            Self::NameLookup(lookup) => (lookup.denial.as_ref(), lookup.rule.as_str()),
            Self::HttpRequest(request) => (request.denial.as_ref(), request.rule.as_str()),
            _ => return None,
        };
        Some(self.would_deny().or(denial).map_or(granting, |denial| &denial.rule)).filter(|rule| !rule.is_empty())
    }

    /// Returns the path, the address, the host or the URL that the event is about.
    pub fn target(&self) -> Option<&str> {
        Some(match self {
            Self::KernelAllowed(allowed) => &allowed.target,
            Self::KernelDenied(denied) => &denied.denial.as_ref()?.target,
            Self::CallStarted(call) => &call.target,
            Self::CallEnded(call) => &call.target,
            Self::NameLookup(lookup) => &lookup.name,
            Self::HttpRequest(request) => &request.url,
            Self::HttpResponse(response) => &response.url,
            Self::ModelCall(call) => &call.url,
            Self::ExecOutside(exec) => &exec.target,
            Self::PolicyChanged(change) => &change.path,
            _ => return None,
        })
    }
}

impl Event {
    /// Returns a denial that is not quiet. A call's counts only if no other event has it, so each is returned once.
    pub fn denial(&self) -> Option<&Denial> {
        match self.kind.as_ref()? {
            Kind::CallEnded(call) => call.denial.as_ref().filter(|denial| match denial.operation.as_str() {
                "call" => denial.target == call.verb,
                "message" | "spawn" => true,
                "http" => denial.action == "get_secret",
                _ => self.enforcement == "landlock",
            }),
            Kind::ModelCall(call) => call.denial.as_ref(),
            other => other.shown_denial(),
        }
    }
}
