//! Logs each change to `host.toml` and to the operator's roles, including one that was made while the services were
//! down.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read as _;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use agsh_api::proto::PolicyChanged;
use agsh_api::proto::event::Kind;
use agsh_audit::{Error, Log};
use agsh_base::error::describe;
use agsh_base::hash::sha256;
use agsh_base::home::Home;
use agsh_base::text;
use agsh_host::{Host, files};
use agsh_policy::error::in_one_line;

use crate::log_entry::{LogEntry, user_event};
use crate::marks;

/// More than any valid file has.
const MAX_BYTES: u64 = 1 << 20;

/// Each file, with its inode and the time of its last change.
type Stamps = Vec<(PathBuf, Option<(u64, i64, i64)>)>;

#[derive(Default)]
pub(crate) struct PolicyWatch {
    known: tokio::sync::Mutex<Option<Stamps>>,
    /// Whether `host.toml` names programs that must be in a run.
    pub names_programs: AtomicBool,
}

impl PolicyWatch {
    /// Logs what has changed since the last call, or since an earlier broker's.
    pub(crate) async fn check(&self, home: &Home, log: &Log) -> Result<(), Error> {
        let mut known = self.known.lock().await;
        let stamp = |path: &Path| path.metadata().ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec()));
        let stamps: Stamps = files::list(home).into_iter().map(|path| (path.clone(), stamp(&path))).collect();
        if known.as_ref() == Some(&stamps) {
            return Ok(());
        }
        if let Ok(host) = Host::load(home) {
            self.names_programs.store(!host.programs.is_empty(), Ordering::Relaxed);
        }
        let LogEntry { events, marks } = changes(home, &stamps, log.marks(marks::POLICY)?);
        if !events.is_empty() {
            log.append_with(events, marks).await?;
        }
        *known = Some(stamps);
        Ok(())
    }
}

/// `logged` has the marks. Each is named by a path in hex and a dot, since a mark is deleted by its prefix.
fn changes(home: &Home, files: &Stamps, mut logged: BTreeMap<String, u64>) -> LogEntry {
    let mut entry = LogEntry::default();
    let mut add = |name: &str, mark, change| {
        entry.marks.push((format!("{}{name}", marks::POLICY), mark));
        entry.events.push(user_event(0, Kind::PolicyChanged(change)));
    };
    for (path, _) in files {
        let mut bytes = Vec::new();
        let _ = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
        let hash = sha256(&[&bytes]);
        let mark = hash.iter().take(7).fold(0, |number, &byte| number << 8 | u64::from(byte));
        let name = format!("{}.", hex::encode(path.as_os_str().as_encoded_bytes()));
        let action = match logged.remove(&name) {
            Some(old) if old == mark => continue,
            Some(_) => "changed",
            None => "added",
        };
        let error = files::check(home, path).err().map(|error| in_one_line(&describe(&error))).unwrap_or_default();
        add(
            &name,
            Some(mark),
            PolicyChanged { path: text::from_os(path), action: action.into(), sha256: hex::encode(hash), error },
        );
    }
    for name in logged.keys() {
        let path = text::from_bytes(&hex::decode(name.trim_end_matches('.')).unwrap_or_default());
        add(name, None, PolicyChanged { path, action: "removed".into(), ..PolicyChanged::default() });
    }
    entry
}
