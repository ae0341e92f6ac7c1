//! Finds files by name, and lines by a regular expression.

use std::io;
use std::ops::ControlFlow;
use std::path::Path;

use agsh_base::text;
use agsh_jobs::details::{Found, FoundFile, FoundLine, Kind, Search, SearchScope};
use agsh_jobs::job::Failure;
use grep_matcher::{LineTerminator, Matcher as _};
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkMatch};

use crate::files::open::open_to_read;
use crate::files::walk::{Collector, walk};
use crate::limiter::JobLimiter;
use crate::state::Worker;

/// Limits on a regex: its compiled size, and its nesting depth, which bounds the stack that compiling it needs.
const MAX_REGEX_BYTES: usize = 10 << 20;
const MAX_REGEX_DEPTH: u32 = 64;
/// A file with a longer line is skipped.
const MAX_LINE_BYTES: usize = 16 << 20;
/// How much of a long line is shown around its match.
const SHOWN_BYTES: usize = 400;

pub(crate) fn find(
    worker: &Worker,
    limiter: &JobLimiter<'_>,
    scope: &SearchScope,
) -> Result<Found<FoundFile>, Failure> {
    walk(worker, limiter, scope, |path, kind, collector| {
        let size = if kind == Kind::File { Some(path.symlink_metadata()?.len()) } else { None };
        let name = text::from_path(path.file_name().unwrap_or_default());
        let path = text::from_path(path);
        let bytes = name.len() + path.len();
        Ok(collector.add(FoundFile { name, path, kind, size }, bytes))
    })
}

pub(crate) fn search(worker: &Worker, limiter: &JobLimiter<'_>, request: &Search) -> Result<Found<FoundLine>, Failure> {
    let matcher = RegexMatcherBuilder::new()
        .fixed_strings(request.literal)
        .case_insensitive(request.ignore_case)
        .multi_line(true)
        .crlf(true)
        .size_limit(MAX_REGEX_BYTES)
        .dfa_size_limit(MAX_REGEX_BYTES)
        .nest_limit(MAX_REGEX_DEPTH)
        .build(&request.pattern)
        .map_err(|error| {
            // Only the error's last line is used. The earlier lines quote the pattern, which must stay out of the log.
            let cause = error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned();
            Failure::new(format!(
                "the pattern is not a valid regular expression: {cause}. Set `literal` for plain text"
            ))
        })?;
    let call_memory =
        worker.limits().call_memory.map_or(usize::MAX, |bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
    let mut searcher = SearcherBuilder::new()
        .line_terminator(LineTerminator::crlf())
        .binary_detection(BinaryDetection::quit(0))
        .heap_limit(Some(MAX_LINE_BYTES.min(call_memory)))
        .before_context(request.context)
        .after_context(request.context)
        .build();
    let root = text::to_path(&request.scope.path).canonicalize().unwrap_or_default();
    walk(worker, limiter, &request.scope, |path, kind, collector| {
        let mut lines = LineSink {
            path,
            matcher: &matcher,
            first_match_only: request.files_only,
            collector,
            flow: ControlFlow::Continue(()),
        };
        if kind == Kind::File || path == root {
            let (file, _) = open_to_read(&worker.children.path_check, path)?;
            searcher.search_reader(&matcher, limiter.reader(file), &mut lines)?;
        }
        Ok(lines.flow)
    })
}

struct LineSink<'a> {
    path: &'a Path,
    matcher: &'a RegexMatcher,
    first_match_only: bool,
    collector: &'a mut Collector<FoundLine>,
    flow: ControlFlow<()>,
}

impl LineSink<'_> {
    /// Adds a line to the results. Returns whether there is room for more.
    fn add(&mut self, number: Option<u64>, line: &[u8], context: bool) -> bool {
        let line = line.strip_suffix(b"\n").map_or(line, |line| line.strip_suffix(b"\r").unwrap_or(line));
        let found = if line.len() > SHOWN_BYTES { self.matcher.find(line).ok().flatten() } else { None };
        // Both ends of the excerpt are moved forward to a UTF-8 character boundary.
        let boundary =
            |at: usize| (at..line.len()).take(4).find(|&at| line[at] & 0xc0 != 0x80).unwrap_or(line.len().min(at + 4));
        let start = found.map_or(0, |found| found.start().saturating_sub(SHOWN_BYTES / 4));
        let end = boundary(start + SHOWN_BYTES);
        let start = if start == 0 { 0 } else { boundary(start) };
        let before = if start > 0 { "[...]" } else { "" };
        let after = if end < line.len() { "[...]" } else { "" };
        let path = text::from_path(self.path);
        let text = format!("{before}{}{after}", text::from_bytes(&line[start..end]));
        let bytes = path.len() + text.len();
        self.flow = self.collector.add(FoundLine { path, line: number.unwrap_or(0), text, context }, bytes);
        self.flow.is_continue()
    }
}

impl Sink for LineSink<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, found: &SinkMatch<'_>) -> io::Result<bool> {
        Ok(self.add(found.line_number(), found.bytes(), false) && !self.first_match_only)
    }

    fn context(&mut self, _: &Searcher, near: &SinkContext<'_>) -> io::Result<bool> {
        Ok(self.first_match_only || self.add(near.line_number(), near.bytes(), true))
    }
}
