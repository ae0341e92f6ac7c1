//! Decides which runs and events match a search on the board.

use agsh_api::proto::event::Kind;
use agsh_api::proto::{self, Event};
use agsh_api::render;
use serde::Deserialize;

use crate::error::ControlError;

const MAX_SEARCH_BYTES: usize = 1024;

/// The words that must all occur, in any case.
#[derive(Default)]
pub(crate) struct Words(Vec<String>);

impl Words {
    pub(crate) fn of(search: &str) -> Result<Self, ControlError> {
        if search.len() > MAX_SEARCH_BYTES {
            return Err(ControlError::Invalid(format!("a search may have {MAX_SEARCH_BYTES} bytes")));
        }
        Ok(Self(search.split_whitespace().map(str::to_lowercase).collect()))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn are_in(&self, text: impl FnOnce() -> String) -> bool {
        if self.is_empty() {
            return true;
        }
        let text = text().to_lowercase();
        self.0.iter().all(|word| text.contains(word))
    }

    pub(crate) fn match_run(&self, run: &proto::Run) -> bool {
        self.are_in(|| {
            let labels = run.scope.iter().map(|(key, value)| format!("{key}:{value}"));
            let command = if run.command.is_empty() { "MCP session".into() } else { run.command.join(" ") };
            let ending = run
                .ending
                .iter()
                .map(|end| format!("{} {}", end.reason, end.exit_code.map(|it| it.to_string()).unwrap_or_default()));
            let holder = render::qualified_name(&run.user, &run.identity);
            let fields = [run.run_id.clone(), holder, command, run.workspace.clone(), run.state.clone()];
            fields.into_iter().chain(labels).chain(ending).collect::<Vec<_>>().join("\n")
        })
    }
}

/// Which of a run's events a timeline has.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Show {
    #[default]
    All,
    Verb,
    Report,
    Denial,
}

pub struct EventSearch {
    show: Show,
    words: Words,
}

impl EventSearch {
    pub fn new(show: Show, search: &str) -> Result<Self, ControlError> {
        Ok(Self { show, words: Words::of(search)? })
    }

    /// Whether `event` is of the chosen sort.
    pub(crate) fn shows(&self, event: &Event) -> bool {
        let (verb, is_denial) = match &event.kind {
            Some(Kind::CallStarted(call)) => (Some(&call.verb), false),
            Some(Kind::CallEnded(call)) => (Some(&call.verb), call.denial.is_some()),
            Some(Kind::KernelDenied(denied)) => (None, !denied.quiet),
            Some(Kind::NameLookup(lookup)) => (None, lookup.denial.is_some() && !lookup.quiet),
            Some(Kind::HttpRequest(request)) => (None, request.denial.is_some() && !request.quiet),
            Some(Kind::ModelCall(call)) => (None, call.denial.is_some()),
            _ => (None, false),
        };
        match self.show {
            Show::All => true,
            Show::Verb => verb.is_some(),
            Show::Report => verb.is_some_and(|verb| verb == "report"),
            Show::Denial => is_denial || event.kind.as_ref().is_some_and(|kind| kind.would_deny().is_some()),
        }
    }

    pub(crate) fn has_words(&self, event: &Event) -> bool {
        self.words.are_in(|| match &event.kind {
            Some(Kind::CallStarted(call)) => format!("{} {} {}", call.verb, call.target, render::call_subject(call)),
            Some(kind) => format!("{} {}", kind.name().replace('_', " "), render::details(event, kind)),
            None => String::new(),
        })
    }
}
