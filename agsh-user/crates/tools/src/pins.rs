//! Stores the definitions of each server's tools that a user trusts, and those that the server has offered since.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use agsh_api::proto::{self, WithheldTool};
use agsh_base::error::{Context as _, Result};
use agsh_base::hash::sha256_hex;
use agsh_base::{atomic_file, text};
use agsh_credentials::find::{self, Source};
use agsh_policy::ToolServer;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{Mutex, MutexGuard};

use crate::tool::Definitions;

const FORMAT: u32 = 1;
/// Beyond this, a user's server that was used longest ago is forgotten.
const MAX_SERVERS: usize = 1024;
const CHANGE_ID_DIGITS: usize = 16;

pub struct Pins {
    directory: PathBuf,
    /// Held from reading a file until it is written.
    lock: Mutex<()>,
}

/// The pins of one server.
#[derive(Clone)]
pub struct PinFile {
    path: PathBuf,
    pub(crate) content: Content,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Content {
    name: String,
    source: String,
    workspace: String,
    /// `None` until the server has first listed its tools.
    pub trusted: Option<Definitions>,
    pub withheld: Definitions,
}

impl Pins {
    pub fn new(state: &Path) -> Self {
        Self { directory: state.join("tools"), lock: Mutex::default() }
    }

    pub async fn lock(&self) -> MutexGuard<'_, ()> {
        self.lock.lock().await
    }

    /// Returns a server's file, without reading it. The same command can be another program in another workspace.
    pub(crate) fn file_of(&self, uid: u32, name: &str, server: &ToolServer, workspace: &Path) -> PinFile {
        let url = server.rule().map(|rule| &rule.written.url);
        let workspace = if url.is_some() { String::new() } else { text::from_os(workspace) };
        let key = sha256_hex(json!([name, server.command(), url, workspace]).to_string());
        let source = match url {
            Some(url) => find::redact(url, Source::Name),
            None => text::command_line(&find::redact_command(server.command(), |_| Vec::new())),
        };
        PinFile {
            path: self.directory.join(uid.to_string()).join(key + ".json"),
            content: Content { name: name.into(), source, workspace, ..Content::default() },
        }
    }

    pub fn of_user(&self, uid: u32) -> Result<Vec<PinFile>> {
        let read = |path: PathBuf| Ok(PinFile { content: atomic_file::load(&path, FORMAT)?, path });
        let mut files =
            files_in(&self.directory.join(uid.to_string())).into_iter().map(read).collect::<Result<Vec<_>>>()?;
        files.sort_by(|a, b| (&a.content.name, &a.content.workspace).cmp(&(&b.content.name, &b.content.workspace)));
        Ok(files)
    }
}

fn files_in(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "json")).collect()
}

impl PinFile {
    pub(crate) fn load(&self) -> Result<Self> {
        let stored: Option<Content> = atomic_file::load(&self.path, FORMAT)?;
        let _ = File::open(&self.path).and_then(|file| file.set_modified(SystemTime::now()));
        Ok(Self { path: self.path.clone(), content: stored.unwrap_or_else(|| self.content.clone()) })
    }

    /// The caller must hold [`Pins::lock`], as for [`Self::remove`].
    pub fn store(&self) -> Result<()> {
        atomic_file::store(&self.path, FORMAT, &self.content)?;
        let files = files_in(self.path.parent().unwrap_or(&self.path));
        if files.len() > MAX_SERVERS
            && let Some(oldest) = files.iter().min_by_key(|path| path.metadata().and_then(|file| file.modified()).ok())
        {
            let _ = fs::remove_file(oldest);
        }
        Ok(())
    }

    pub fn remove(&self) -> Result<()> {
        fs::remove_file(&self.path).context(format_args!("cannot remove {}", self.path.display()))
    }

    pub(crate) fn is_same_file(&self, other: &Self) -> bool {
        self.path == other.path
    }

    pub fn accept_withheld(&mut self) {
        self.content.trusted.get_or_insert_default().append(&mut self.content.withheld);
    }

    pub fn describe(&self) -> proto::ToolServer {
        let Content { name, source, workspace, trusted, withheld } = self.content.clone();
        let trusted = trusted.unwrap_or_default();
        let change_id = sha256_hex(json!([text::from_os(&self.path), withheld]).to_string());
        let describe = |(name, offered): (String, Value)| WithheldTool {
            trusted: trusted.get(&name).map(Value::to_string).unwrap_or_default(),
            offered: offered.to_string(),
            name,
        };
        proto::ToolServer {
            name,
            source,
            workspace,
            change_id: if withheld.is_empty() { String::new() } else { change_id[..CHANGE_ID_DIGITS].into() },
            withheld: withheld.into_iter().map(describe).collect(),
            trusted: trusted.into_keys().collect(),
        }
    }
}
