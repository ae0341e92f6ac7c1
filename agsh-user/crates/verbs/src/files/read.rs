//! Verbs that read one file or directory.

use std::fmt::Write as _;

use agsh_api::verb_spec::Media;
use agsh_jobs::binary::Binary;
use agsh_jobs::details::{FileMetadata, FileRead, Kind, Listing, ReadRange};
use agsh_jobs::job::Job;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::answer::Hint;
use crate::context::{Call, Context};
use crate::failure::Failure;
use crate::fan_out::MAX_ITEMS;
use crate::json::is_default;
use crate::verb::{Effect, Verb};

/// Far more than a model reads at once, yet small enough to hold in memory for many calls.
const MAX_TEXT_BYTES: u64 = 1 << 20;
/// Encoded as base64, this is the 5 MB that model APIs accept for one image.
const MAX_MEDIA_BYTES: u64 = 3_750_000;
const MAX_ENTRIES: usize = 10_000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ReadFile {
    path: String,
    #[serde(default)]
    line: i64,
    lines: Option<usize>,
    #[serde(default)]
    offset: u64,
    #[serde(default)]
    base64: bool,
    #[serde(default)]
    numbers: bool,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Excerpt {
    path: String,
    content: String,
    /// The size of the whole file, in bytes.
    size: u64,
    #[serde(skip_serializing_if = "is_default")]
    binary: bool,
    #[serde(flatten)]
    description: Option<Binary>,
    /// Whether the size limit cut the content short of the end of the file or of the requested lines.
    #[serde(skip_serializing_if = "is_default")]
    truncated: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_offset: Option<u64>,
    #[serde(skip)]
    is_numbered: bool,
}

impl Verb for ReadFile {
    const NAME: &str = "read_file";
    const DESCRIPTION: &str = "Read a text file, or some `lines` from a `line` (negative: from the end) or byte \
        offset, with `numbers` if you wish. A binary file is described; base64 gives it, or shows an image.";
    const EFFECT: Effect = Effect::Reads;
    const ONLY_READS: bool = true;
    const GIVES_MEDIA: bool = true;
    type Output = Excerpt;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    async fn call(self, call: &Call) -> Result<Excerpt, Failure> {
        let path = self.target(call);
        let Self { line, lines, offset, base64, numbers, .. } = self;
        if line < 0 && offset > 0 {
            return Err(Failure::Error("a negative `line` counts from the end, so it takes no `offset`".into()));
        }
        if numbers && base64 {
            return Err(Failure::Error("`numbers` is for text, so it does not go with `base64`".into()));
        }
        let max_bytes = if base64 { MAX_MEDIA_BYTES } else { MAX_TEXT_BYTES };
        let part = ReadRange { offset, line, lines, max_bytes, base64, count_lines: numbers };
        let FileRead { mut content, binary, size, truncated, next_offset, first_line } =
            call.run_job(&Job::ReadFile { path: path.clone(), part }).await?.value;
        if numbers && binary.is_none() {
            let too_old = || Failure::Error("this run started before agsh was upgraded, and has no `numbers`".into());
            content = number_lines(&content, first_line.ok_or_else(too_old)?);
        }
        let description = binary;
        let binary = description.is_some();
        Ok(Excerpt { path, content, size, binary, description, truncated, next_offset, is_numbered: numbers })
    }

    fn suggest(excerpt: &Excerpt, _: &str) -> Vec<Hint> {
        let Excerpt { path, content, binary, next_offset, .. } = excerpt;
        let mut hints = Vec::new();
        if excerpt.truncated
            && let Some(offset) = next_offset
        {
            let mut args = json!({ "path": path, "offset": offset, "base64": binary });
            if excerpt.is_numbered {
                args["numbers"] = true.into();
            }
            hints.push(Hint { tool: Self::NAME, args, why: "the file's next part" });
        }
        if excerpt.media_type().is_some() && content.is_empty() && excerpt.size <= MAX_MEDIA_BYTES {
            hints.push(Hint { tool: Self::NAME, args: json!({ "path": path, "base64": true }), why: "show it" });
        }
        hints
    }

    fn media(excerpt: &mut Excerpt) -> Option<Media> {
        let is_whole = excerpt.content.len() as u64 == excerpt.size.div_ceil(3) * 4 && excerpt.next_offset.is_none();
        if !is_whole {
            return None;
        }
        let media_type = excerpt.media_type()?.into();
        Some(Media { media_type, base64: std::mem::take(&mut excerpt.content) })
    }
}

/// Puts each line's number and a tab before it.
fn number_lines(text: &str, first: u64) -> String {
    let mut numbered = String::new();
    for (number, line) in (first..).zip(text.split_inclusive('\n')) {
        let _ = write!(numbered, "{number}\t{line}");
    }
    numbered
}

impl Excerpt {
    /// Returns the file's media type, if it is one that clients can display or play.
    fn media_type(&self) -> Option<&str> {
        let media_type = self.description.as_ref()?.media_type.as_str();
        Media::can_show(media_type).then_some(media_type)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ListDir {
    #[serde(default)]
    path: String,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Directory {
    path: String,
    entries: Vec<DirEntry>,
    #[serde(skip_serializing_if = "is_default")]
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
struct DirEntry {
    name: String,
    path: String,
    kind: Kind,
}

impl Verb for ListDir {
    const NAME: &str = "list_dir";
    const DESCRIPTION: &str = "List a directory.";
    const EFFECT: Effect = Effect::Reads;
    const ONLY_READS: bool = true;
    const LIST: Option<&str> = Some("entries");
    type Output = Directory;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    async fn call(self, call: &Call) -> Result<Directory, Failure> {
        let path = self.target(call);
        let job = Job::ListDir { path: path.clone(), max_entries: MAX_ENTRIES };
        let Listing { entries, truncated } = call.run_job(&job).await?.value;
        let entry = |(name, kind)| DirEntry { path: format!("{}/{name}", path.trim_end_matches('/')), name, kind };
        Ok(Directory { entries: entries.into_iter().take(MAX_ENTRIES).map(entry).collect(), path, truncated })
    }

    fn suggest(directory: &Directory, handle: &str) -> Vec<Hint> {
        read_all_hint(directory.entries.iter().map(|entry| entry.kind), handle).into_iter().collect()
    }
}

/// Suggests a call that reads every regular file in the list `handle`, whose entries have the given `kinds`.
pub(crate) fn read_all_hint(kinds: impl ExactSizeIterator<Item = Kind>, handle: &str) -> Option<Hint> {
    let why = "read every file";
    let total = kinds.len();
    let files = kinds.filter(|kind| *kind == Kind::File).count();
    if files == 0 || files > MAX_ITEMS {
        return None;
    }
    if files == total {
        return Some(Hint { tool: ReadFile::NAME, args: json!({ "path": handle }), why });
    }
    let steps = json!([
        { "tool": "get_result", "args": { "handle": handle } },
        { "tool": "filter", "args": { "field": "kind", "include": "file" } },
        { "tool": "for_each", "subtool": ReadFile::NAME, "bind": "path" },
    ]);
    Some(Hint { tool: "pipeline", args: json!({ "pipeline": steps }), why })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct FileInfo {
    path: String,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Info {
    path: String,
    kind: Kind,
    size: u64,
    /// The permission bits, in octal.
    mode: String,
    modified: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    created: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    link: Option<String>,
    #[serde(flatten)]
    content: Option<Binary>,
}

impl Verb for FileInfo {
    const NAME: &str = "file_info";
    const DESCRIPTION: &str = "Describe a file, directory or link.";
    const EFFECT: Effect = Effect::Reads;
    const ONLY_READS: bool = true;
    const LOGGED: &[&str] = &["kind", "mode", "modified", "created", "link", "type"];
    type Output = Info;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    async fn call(self, call: &Call) -> Result<Info, Failure> {
        let path = self.target(call);
        let FileMetadata { kind, size, mode, modified_unix_seconds, created_unix_seconds, link, content } =
            call.run_job(&Job::FileFacts { path: path.clone() }).await?.value;
        let time = |seconds| {
            jiff::Timestamp::from_second(seconds).map_or_else(|_| format!("@{seconds}"), |time| time.to_string())
        };
        let modified = time(modified_unix_seconds);
        let created = created_unix_seconds.map(time);
        Ok(Info { path, kind, size, mode: format!("{mode:04o}"), modified, created, link, content })
    }
}
