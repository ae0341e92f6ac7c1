//! A file for each trigger, so that one which cannot be read costs no other.

use std::path::PathBuf;

use prost::Message as _;
use serde::{Deserialize, Serialize};

use crate::enforcer::messages::RunId;
use crate::error::{Doing as _, Error, Result};
use crate::home::Home;
use crate::proto::Trigger;
use crate::store::replace;

const FORMAT: u32 = 1;

pub struct Stored {
    pub trigger: Trigger,
    pub warrant: RunId,
    /// A webhook's. A signature cannot be checked against a hash, so it is kept as it is.
    pub secret: String,
    /// The last event that it fired for or, before that, the log's last when it was added.
    pub seq: u64,
}

#[derive(Serialize, Deserialize)]
struct Content {
    /// As protobuf, in hex.
    trigger: String,
    warrant: RunId,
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

/// A file that cannot be read is reported, and left as it is.
pub fn load_all(home: &Home) -> Vec<Stored> {
    let load = |path: PathBuf| {
        let Some(Content { trigger, warrant, secret, seq }) = replace::load(&path, FORMAT)? else { return Ok(None) };
        let reading = format!("read {}", path.display());
        let trigger = Trigger::decode(&*hex::decode(trigger).doing(&reading)?).doing(&reading)?;
        Ok::<_, Error>(Some(Stored { trigger, warrant, secret, seq }))
    };
    let paths = std::fs::read_dir(directory(home)).into_iter().flatten().flatten().map(|entry| entry.path());
    let loaded = paths.filter(|path| path.extension().is_some_and(|end| end == "json")).map(load);
    loaded
        .filter_map(|loaded| loaded.inspect_err(|error| tracing::error!("a trigger will not fire: {error}")).ok()?)
        .collect()
}

impl Stored {
    pub fn save(&self, home: &Home) -> Result<()> {
        let content = Content {
            trigger: hex::encode(self.trigger.encode_to_vec()),
            warrant: self.warrant,
            secret: self.secret.clone(),
            seq: self.seq,
        };
        replace::store(&path(home, self.trigger.uid, &self.trigger.name), FORMAT, &content)
    }

    pub fn delete(&self, home: &Home) -> Result<()> {
        std::fs::remove_file(path(home, self.trigger.uid, &self.trigger.name))
            .and_then(|()| std::fs::File::open(directory(home))?.sync_all())
            .doing("remove the trigger")
    }
}
