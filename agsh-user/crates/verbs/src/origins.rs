//! Maps the origins in the kernel's events to the calls that caused them.
//!
//! An origin is the id of one of the worker's threads, or of a command's subreaper. Both are used again, so each is
//! mapped for a span of time.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use agsh_base::sync::lock;
use agsh_egress::Requester;

/// How many of the worker's latest jobs are remembered. Events are seldom logged more than a few jobs late.
const MAX_RECENT: usize = 1024;
/// How many of the latest background jobs are remembered.
const MAX_BACKGROUND: usize = 1024;

struct Span {
    origin: u32,
    since: Duration,
    until: Option<Duration>,
    requester: Requester,
}

#[derive(Default)]
struct Spans {
    recent: VecDeque<Span>,
    background: VecDeque<Span>,
}

#[derive(Default)]
pub struct Origins(Mutex<Spans>);

impl Origins {
    /// Notes that `origin` works for `requester` from `since` on.
    pub(crate) fn begin(&self, origin: u32, since: Duration, requester: Requester) {
        let recent = &mut lock(&self.0).recent;
        recent.truncate(MAX_RECENT - 1);
        recent.push_front(Span { origin, since, until: None, requester });
    }

    pub(crate) fn end(&self, origin: u32, until: Duration) {
        if let Some(span) = lock(&self.0).recent.iter_mut().find(|span| span.origin == origin) {
            span.until = Some(until);
        }
    }

    /// Notes that `origin` is a background job that the call `call_id` has started.
    pub fn add_job(&self, origin: u32, since: Duration, call_id: u64) {
        let background = &mut lock(&self.0).background;
        background.truncate(MAX_BACKGROUND - 1);
        background.push_front(Span {
            origin,
            since,
            until: None,
            requester: Requester { call_id, ..Requester::default() },
        });
    }

    /// Returns the call that a process belongs to. A command's subreaper is known only once its call has returned.
    /// Until then, the call is that of `thread`, which has started the subreaper.
    pub fn find_process(&self, origin: u32, thread: Option<u32>, time: Duration) -> Option<Requester> {
        self.find(origin, time).or_else(|| self.find(thread?, time))
    }

    /// Returns who `origin` worked for at `time`.
    pub fn find(&self, origin: u32, time: Duration) -> Option<Requester> {
        let spans = lock(&self.0);
        let covers =
            |span: &&Span| span.origin == origin && span.since <= time && span.until.is_none_or(|until| time <= until);
        spans.recent.iter().chain(&spans.background).find(covers).map(|span| span.requester.clone())
    }
}
