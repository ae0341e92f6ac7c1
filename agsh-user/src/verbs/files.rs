//! Verbs on files.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Call, Context, Effect, Entry, Failure, Verb, entry};
use crate::worker::messages::{FileRead, FileWritten, Job, Kind, Listing};

/// Far more than a model reads at once, and little enough to hold for many calls.
const MAX_READ_BYTES: u64 = 1 << 20;
const MAX_WRITE_BYTES: usize = 4 << 20;
const MAX_ENTRIES: usize = 10_000;

pub fn entries() -> Vec<Entry> {
    vec![entry::<ReadFile>(), entry::<WriteFile>(), entry::<ListDir>()]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadFile {
    /// Absolute, or relative to the session's cwd.
    path: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Excerpt {
    path: String,
    /// Empty for a binary file.
    content: String,
    /// Of the whole file, in bytes.
    size: u64,
    /// The file is not UTF-8 text.
    binary: bool,
    /// The content is only the start of the file.
    truncated: bool,
}

impl Verb for ReadFile {
    const NAME: &str = "read_file";
    const DESCRIPTION: &str = "Read a text file, up to its first MiB.";
    const EFFECT: Effect = Effect::Reads;
    type Output = Excerpt;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    async fn call(self, context: &Call) -> Result<Excerpt, Failure> {
        let path = self.target(context);
        let job = Job::ReadFile { path: path.clone(), max_bytes: MAX_READ_BYTES };
        let FileRead { text, size, truncated } = context.work(&job).await?.value;
        Ok(Excerpt { path, binary: text.is_none(), content: text.unwrap_or_default(), size, truncated })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    /// Absolute, or relative to the session's cwd.
    path: String,
    content: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Written {
    path: String,
    /// In bytes.
    size: usize,
    /// The file did not exist before.
    created: bool,
}

impl Verb for WriteFile {
    const NAME: &str = "write_file";
    const DESCRIPTION: &str =
        "Create a text file, with any missing directories, or replace its whole content. At most 4 MiB.";
    const EFFECT: Effect = Effect::Overwrites;
    type Output = Written;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    async fn call(self, context: &Call) -> Result<Written, Failure> {
        let (path, size) = (self.target(context), self.content.len());
        if size > MAX_WRITE_BYTES {
            return Err(Failure::Error(format!(
                "the content has {size} bytes, over the limit of {MAX_WRITE_BYTES}; nothing was written"
            )));
        }
        let job = Job::WriteFile { path: path.clone(), content: self.content };
        let FileWritten { created } = context.work(&job).await?.value;
        Ok(Written { path, size, created })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListDir {
    /// Absolute, or relative to the session's cwd, which is the default.
    #[serde(default)]
    path: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Directory {
    path: String,
    entries: Vec<Named>,
    /// The directory has more entries than these.
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
struct Named {
    name: String,
    path: String,
    kind: Kind,
}

impl Verb for ListDir {
    const NAME: &str = "list_dir";
    const DESCRIPTION: &str = "List a directory's entries, sorted by name. At most 10,000.";
    const EFFECT: Effect = Effect::Reads;
    const LIST: Option<&str> = Some("entries");
    type Output = Directory;

    fn target(&self, context: &Context) -> String {
        context.absolute(&self.path)
    }

    async fn call(self, context: &Call) -> Result<Directory, Failure> {
        let path = self.target(context);
        let job = Job::ListDir { path: path.clone(), max_entries: MAX_ENTRIES };
        let Listing { entries, truncated } = context.work(&job).await?.value;
        let entry = |(name, kind)| Named { path: format!("{}/{name}", path.trim_end_matches('/')), name, kind };
        Ok(Directory { entries: entries.into_iter().take(MAX_ENTRIES).map(entry).collect(), path, truncated })
    }
}
