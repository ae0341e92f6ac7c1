//! Verbs that search a directory tree.

use agsh_jobs::details::{Found, FoundFile, FoundLine, Search, SearchScope};
use agsh_jobs::job::Job;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::answer::Hint;
use crate::context::{Call, Context};
use crate::failure::Failure;
use crate::files::read::{ReadFile, read_all_hint};
use crate::json::is_default;
use crate::verb::{Effect, Verb};

/// For more context than this, `read_file` is the better tool.
const MAX_CONTEXT_LINES: usize = 20;
/// Each glob is compiled to a regular expression.
const MAX_EXCLUDES: usize = 100;
const MAX_PATTERN_BYTES: usize = 16 << 10;

fn scope(path: String, glob: Option<String>, exclude: Vec<String>, ignored: bool) -> Result<SearchScope, Failure> {
    if exclude.len() > MAX_EXCLUDES {
        return Err(Failure::Error(format!("`exclude` may have {MAX_EXCLUDES} globs")));
    }
    Ok(SearchScope { path, glob: glob.filter(|glob| !glob.is_empty()), exclude, depth: None, ignored })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct FindFiles {
    #[serde(default)]
    path: String,
    glob: Option<String>,
    #[serde(default)]
    exclude: Vec<String>,
    depth: Option<usize>,
    #[serde(default)]
    ignored: bool,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Files {
    entries: Vec<FoundFile>,
    #[serde(skip_serializing_if = "is_default")]
    truncated: bool,
    /// The number of entries that could not be read.
    #[serde(skip_serializing_if = "is_default")]
    skipped: u64,
}

impl Verb for FindFiles {
    const NAME: &str = "find_files";
    const DESCRIPTION: &str =
        "List a tree, or what matches a glob such as *.rs or src/**/a*. Obeys .gitignore unless `ignored`.";
    const EFFECT: Effect = Effect::Reads;
    const LOGGED: &[&str] = &["glob", "exclude"];
    const LIST: Option<&str> = Some("entries");
    type Output = Files;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    async fn call(self, call: &Call) -> Result<Files, Failure> {
        let scope =
            SearchScope { depth: self.depth, ..scope(self.target(call), self.glob, self.exclude, self.ignored)? };
        let Found { items, truncated, skipped } = call.run_job(&Job::Find(scope)).await?.value;
        Ok(Files { entries: items, truncated, skipped })
    }

    fn suggest(files: &Files, handle: &str) -> Vec<Hint> {
        read_all_hint(files.entries.iter().map(|entry| entry.kind), handle).into_iter().collect()
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[expect(clippy::struct_excessive_bools, reason = "each is a switch of its own, as in grep")]
pub(crate) struct SearchText {
    pattern: String,
    #[serde(default)]
    path: String,
    glob: Option<String>,
    #[serde(default)]
    exclude: Vec<String>,
    #[serde(default)]
    literal: bool,
    #[serde(default)]
    ignore_case: bool,
    #[serde(default)]
    context: usize,
    #[serde(default)]
    files_only: bool,
    #[serde(default)]
    ignored: bool,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Hits {
    matches: Vec<Hit>,
    #[serde(skip_serializing_if = "is_default")]
    truncated: bool,
    #[serde(skip_serializing_if = "is_default")]
    skipped: u64,
}

#[derive(Serialize, JsonSchema)]
struct Hit {
    path: String,
    line: u64,
    text: String,
    /// The lines just before this one, as far as the previous match does not have them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    before: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    after: Vec<String>,
}

/// Attaches each line of context to one match: to the previous one if it is within `context` lines, and else to the
/// next.
fn group(lines: Vec<FoundLine>, context: usize) -> Vec<Hit> {
    let mut hits: Vec<Hit> = Vec::new();
    let mut before = Vec::new();
    for FoundLine { path, line, text, context: is_context } in lines {
        if !is_context {
            hits.push(Hit { path, line, text, before: std::mem::take(&mut before), after: Vec::new() });
        } else if let Some(hit) = hits.last_mut().filter(|hit| hit.path == path && hit.after.len() < context) {
            hit.after.push(text);
        } else {
            before.push(text);
        }
    }
    hits
}

impl Verb for SearchText {
    const NAME: &str = "search_text";
    const DESCRIPTION: &str = "Find the lines that match a regex, as ripgrep does. Obeys .gitignore unless `ignored`.";
    const EFFECT: Effect = Effect::Reads;
    const LOGGED: &[&str] = &["glob", "exclude"];
    const LIST: Option<&str> = Some("matches");
    type Output = Hits;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    async fn call(self, call: &Call) -> Result<Hits, Failure> {
        let path = self.target(call);
        let Self { pattern, glob, exclude, literal, ignore_case, context, files_only, ignored, .. } = self;
        if context > MAX_CONTEXT_LINES {
            return Err(Failure::Error(format!("`context` may be {MAX_CONTEXT_LINES} lines at most")));
        }
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err(Failure::Error(format!("the pattern is over the limit of {MAX_PATTERN_BYTES} bytes")));
        }
        let search =
            Search { scope: scope(path, glob, exclude, ignored)?, pattern, literal, ignore_case, context, files_only };
        let Found { items, truncated, skipped } = call.run_job(&Job::Search(search)).await?.value;
        Ok(Hits { matches: group(items, context), truncated, skipped })
    }

    fn suggest(found: &Hits, _: &str) -> Vec<Hint> {
        const AROUND: u64 = 20;
        let around = |first: &Hit| Hint {
            tool: ReadFile::NAME,
            args: json!({ "path": first.path, "line": first.line.saturating_sub(AROUND).max(1), "lines": 2 * AROUND }),
            why: "the lines around the first match",
        };
        found.matches.first().map(around).into_iter().collect()
    }
}
