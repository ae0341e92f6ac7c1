//! Finds files by name, and lines by a pattern.

use std::io;
use std::ops::ControlFlow;
use std::path::Path;

use agsh_base::text;
use agsh_jobs::details::{Found, FoundFile, FoundLine, Kind, Scope, Search};
use agsh_jobs::job::Failure;
use grep_matcher::{LineTerminator, Matcher as _};
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkMatch};

use crate::files::open::open_to_read;
use crate::files::walk::{Harvest, walk};
use crate::limiter::JobLimiter;
use crate::state::Worker;

/// What a pattern may take once compiled, and how deep it may nest, which bounds the stack.
const MAX_REGEX_BYTES: usize = 10 << 20;
const MAX_REGEX_DEPTH: u32 = 64;
/// A file with a longer line is skipped.
const MAX_LINE_BYTES: usize = 16 << 20;
/// How much of a line is shown, around its match.
const SHOWN_BYTES: usize = 400;

pub(crate) fn find(worker: &Worker, pace: &JobLimiter<'_>, scope: &Scope) -> Result<Found<FoundFile>, Failure> {
    walk(worker, pace, scope, |path, kind, harvest| {
        let size = (kind == Kind::File).then(|| path.symlink_metadata()).transpose()?.map(|file| file.len());
        let (name, path) = (text::from_path(path.file_name().unwrap_or_default()), text::from_path(path));
        let bytes = name.len() + path.len();
        Ok(harvest.add(FoundFile { name, path, kind, size }, bytes))
    })
}

pub(crate) fn search(worker: &Worker, pace: &JobLimiter<'_>, order: &Search) -> Result<Found<FoundLine>, Failure> {
    let matcher = RegexMatcherBuilder::new()
        .fixed_strings(order.literal)
        .case_insensitive(order.ignore_case)
        .multi_line(true)
        .crlf(true)
        .size_limit(MAX_REGEX_BYTES)
        .dfa_size_limit(MAX_REGEX_BYTES)
        .nest_limit(MAX_REGEX_DEPTH)
        .build(&order.pattern)
        .map_err(|error| {
            // The lines before the last quote the pattern, which stays out of the log.
            let cause = error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned();
            Failure::new(format!(
                "the pattern is not a valid regular expression: {cause}. Set `literal` for plain text"
            ))
        })?;
    let mut searcher = SearcherBuilder::new()
        .line_terminator(LineTerminator::crlf())
        .binary_detection(BinaryDetection::quit(0))
        .heap_limit(Some(
            worker
                .limits()
                .call_memory
                .map_or(MAX_LINE_BYTES, |most| MAX_LINE_BYTES.min(usize::try_from(most).unwrap_or(usize::MAX))),
        ))
        .before_context(order.context)
        .after_context(order.context)
        .build();
    let root = text::to_path(&order.scope.path).canonicalize().unwrap_or_default();
    walk(worker, pace, &order.scope, |path, kind, harvest| {
        let mut lines =
            Lines { path, matcher: &matcher, once: order.files_only, harvest, flow: ControlFlow::Continue(()) };
        if kind == Kind::File || path == root {
            let (file, _) = open_to_read(&worker.children.gate, path)?;
            searcher.search_reader(&matcher, pace.reading(file), &mut lines)?;
        }
        Ok(lines.flow)
    })
}

struct Lines<'a> {
    path: &'a Path,
    matcher: &'a RegexMatcher,
    once: bool,
    harvest: &'a mut Harvest<FoundLine>,
    flow: ControlFlow<()>,
}

impl Lines<'_> {
    /// Returns whether there is room for more.
    fn add(&mut self, number: Option<u64>, line: &[u8], context: bool) -> bool {
        let line = line.strip_suffix(b"\n").map_or(line, |line| line.strip_suffix(b"\r").unwrap_or(line));
        let found = (line.len() > SHOWN_BYTES).then(|| self.matcher.find(line).ok().flatten()).flatten();
        // Neither end falls inside a character.
        let boundary =
            |at: usize| (at..line.len()).take(4).find(|&at| line[at] & 0xc0 != 0x80).unwrap_or(line.len().min(at + 4));
        let start = found.map_or(0, |found| found.start().saturating_sub(SHOWN_BYTES / 4));
        let (start, end) = (if start == 0 { 0 } else { boundary(start) }, boundary(start + SHOWN_BYTES));
        let [before, after] = [start > 0, end < line.len()].map(|is_cut| if is_cut { "[...]" } else { "" });
        let (path, text) =
            (text::from_path(self.path), format!("{before}{}{after}", text::from_bytes(&line[start..end])));
        let bytes = path.len() + text.len();
        self.flow = self.harvest.add(FoundLine { path, line: number.unwrap_or(0), text, context }, bytes);
        self.flow.is_continue()
    }
}

impl Sink for Lines<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, found: &SinkMatch<'_>) -> io::Result<bool> {
        Ok(self.add(found.line_number(), found.bytes(), false) && !self.once)
    }

    fn context(&mut self, _: &Searcher, near: &SinkContext<'_>) -> io::Result<bool> {
        Ok(self.once || self.add(near.line_number(), near.bytes(), true))
    }
}
