//! Stores each trigger in a file of its own, so that a corrupt file affects no other trigger.

use std::path::{Path, PathBuf};

use agsh_api::proto::Trigger;
use agsh_base::atomic_file;
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::home::Home;
use agsh_ipc::run::RunId;
use prost::Message as _;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

pub struct StoredTrigger {
    pub trigger: Trigger,
    pub launch_id: RunId,
    /// A webhook's secret. It is stored in the clear, since a signature cannot be verified with only its hash.
    pub secret: String,
    /// The last event that the trigger fired for or, before its first firing, the log's last event when it was added.
    pub seq: u64,
}

#[derive(Serialize, Deserialize)]
struct TriggerFile {
    /// The [`Trigger`], encoded as protobuf and then as hex.
    trigger: String,
    #[serde(rename = "warrant")]
    launch_id: RunId,
    secret: String,
    seq: u64,
}

fn directory(home: &Home) -> PathBuf {
    home.state.join("triggers")
}

fn path(home: &Home, uid: u32, name: &str) -> PathBuf {
    directory(home).join(format!("{uid}-{name}.json"))
}

pub fn exists(home: &Home, uid: u32, name: &str) -> bool {
    path(home, uid, name).exists()
}

/// Loads all triggers. A file that cannot be read is reported and left in place.
pub fn load_all(home: &Home) -> Vec<StoredTrigger> {
    let load = |path: &Path| {
        let Some(TriggerFile { trigger, launch_id, secret, seq }) = atomic_file::load(path, FORMAT)? else {
            return Ok(None);
        };
        let reading = format!("cannot read {}", path.display());
        let trigger = Trigger::decode(&*hex::decode(trigger).context(&reading)?).context(&reading)?;
        Ok::<_, Error>(Some(StoredTrigger { trigger, launch_id, secret, seq }))
    };
    let paths = std::fs::read_dir(directory(home)).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut triggers = Vec::new();
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "json")) {
        match load(&path) {
            Ok(Some(trigger)) => triggers.push(trigger),
            Ok(None) => {}
            Err(error) => tracing::error!("a trigger will not fire: {error}"),
        }
    }
    triggers
}

impl StoredTrigger {
    pub fn save(&self, home: &Home) -> Result<()> {
        let content = TriggerFile {
            trigger: hex::encode(self.trigger.encode_to_vec()),
            launch_id: self.launch_id,
            secret: self.secret.clone(),
            seq: self.seq,
        };
        atomic_file::store(&path(home, self.trigger.uid, &self.trigger.name), FORMAT, &content)
    }

    pub fn delete(&self, home: &Home) -> Result<()> {
        std::fs::remove_file(path(home, self.trigger.uid, &self.trigger.name))
            .and_then(|()| std::fs::File::open(directory(home))?.sync_all())
            .context("cannot remove the trigger")
    }
}
