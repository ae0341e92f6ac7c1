//! One of an agent's existing logins: where its key or tokens are, where they may be sent, and how a refresh is saved.

use std::fs::File;
use std::io::Write as _;
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};

use agsh_policy::Origin;
use agsh_policy::http::placeholder;
use agsh_project::registries::Token;
use anyhow::Context as _;
use serde_json::Value;

use crate::document::{Format, keys, read, slot};
use crate::table::RefreshTable;

pub(crate) enum Place {
    /// A variable of the user's, with its value.
    Variable(String),
    /// A field of a file, which is read anew each time, since the agent may refresh it outside agsh.
    Field { file: PathBuf, pointer: String },
    /// A package manager's settings.
    Registry(Box<Token>),
}

/// It does not implement `Debug`, so that no message can print it.
pub struct Login {
    /// The name of its secret.
    pub name: String,
    pub origins: Vec<Origin>,
    /// The header whose whole value it is. Empty for a bearer token.
    pub header: String,
    /// Where the agent refreshes this login. Empty for a key.
    pub token_url: String,
    pub(crate) place: Place,
    pub(crate) refresh: Option<RefreshTable>,
}

/// Keeps the user's other runs from refreshing the same login, until it is dropped.
pub struct LoginLock {
    _directory: File,
}

impl From<Token> for Login {
    fn from(token: Token) -> Self {
        Self {
            name: token.name.clone(),
            origins: vec![token.origin.clone()],
            header: if token.is_bearer { String::new() } else { "authorization".into() },
            token_url: String::new(),
            place: Place::Registry(token.into()),
            refresh: None,
        }
    }
}

impl Login {
    /// Returns the current key or access token.
    pub fn value(&self) -> anyhow::Result<String> {
        match &self.place {
            Place::Variable(value) => Ok(value.clone()),
            Place::Registry(token) => token.value(),
            Place::Field { file, pointer } => {
                let value = read(file)?.pointer(pointer).and_then(Value::as_str).map(|value| value.trim().to_owned());
                value.with_context(|| format!("{} no longer has it; log in again outside the run", file.display()))
            }
        }
    }

    /// Returns the refresh token, and the Unix time at which the access token expires if the file says.
    pub fn refresh_token(&self) -> anyhow::Result<(String, Option<i64>)> {
        let (file, _, refresh) = self.refreshable()?;
        let content = read(file)?;
        let token = content.pointer(&refresh.token).and_then(Value::as_str).unwrap_or_default().into();
        let millis = refresh.expires.as_ref().and_then(|pointer| content.pointer(pointer)?.as_i64());
        Ok((token, millis.map(|millis| millis / 1000)))
    }

    fn refreshable(&self) -> anyhow::Result<(&Path, &str, &RefreshTable)> {
        match (&self.place, &self.refresh) {
            (Place::Field { file, pointer }, Some(refresh)) => Ok((file, pointer, refresh)),
            _ => anyhow::bail!("it cannot be refreshed"),
        }
    }

    pub fn lock(&self) -> anyhow::Result<LoginLock> {
        let (file, ..) = self.refreshable()?;
        // The file itself is replaced by each refresh.
        let directory = File::open(file.parent().unwrap_or(file))?;
        directory.lock().with_context(|| format!("cannot lock the directory of {}", file.display()))?;
        Ok(LoginLock { _directory: directory })
    }

    /// Writes the tokens in a token server's `reply` to the user's real file, and leaves its other fields as they are.
    pub fn save(&self, reply: &[u8]) -> anyhow::Result<()> {
        let (file, pointer, refresh) = self.refreshable()?;
        let reply: Value = serde_json::from_slice(reply).ok().context("the token server's reply is not JSON")?;
        let now = jiff::Timestamp::now();
        let expires = reply["expires_in"]
            .as_i64()
            .map(|seconds| now.as_millisecond().saturating_add(seconds.saturating_mul(1000)));
        let mut content = read(file)?;
        for (pointer, value) in [
            (Some(pointer), reply["access_token"].clone()),
            (Some(&refresh.token), reply["refresh_token"].clone()),
            (refresh.id_token.as_deref(), reply["id_token"].clone()),
            (refresh.expires.as_deref(), expires.into()),
            (refresh.refreshed.as_deref(), now.to_string().into()),
        ] {
            if let Some(pointer) = pointer.filter(|_| !value.is_null()) {
                *slot(&mut content, &keys(pointer)) = value;
            }
        }
        replace(file, &Format::of(file).write(&content)?).with_context(|| format!("cannot write {}", file.display()))
    }

    /// Returns the fields of the run's copy of the file, with a placeholder for each token in `real`.
    pub(crate) fn placeholders(&self, real: &Value) -> Value {
        let mut fields = Value::Null;
        let Place::Field { pointer, .. } = &self.place else { return fields };
        *slot(&mut fields, &keys(pointer)) = placeholder(&self.name).into();
        let Some(refresh) = &self.refresh else { return fields };
        *slot(&mut fields, &keys(&refresh.token)) = placeholder(&self.name).into();
        for pointer in [&refresh.expires, &refresh.refreshed].into_iter().flatten() {
            if let Some(time) = real.pointer(pointer) {
                *slot(&mut fields, &keys(pointer)) = time.clone();
            }
        }
        // An ID token tells the agent the user's plan. Without its signature it proves nothing to a server.
        if let Some(pointer) = &refresh.id_token
            && let Some((claims, _signature)) = real.pointer(pointer).and_then(|token| token.as_str()?.rsplit_once('.'))
        {
            *slot(&mut fields, &keys(pointer)) = format!("{claims}.unsigned").into();
        }
        fields
    }
}

/// Replaces a file that only its user may read, in one step that survives a power cut. A link to it stays a link.
fn replace(file: &Path, text: &str) -> std::io::Result<()> {
    let file = file.canonicalize()?;
    let temporary = file.with_added_extension("agsh-new");
    let _ = std::fs::remove_file(&temporary);
    let mut new = File::options().write(true).create_new(true).mode(0o600).open(&temporary)?;
    new.write_all(text.as_bytes())?;
    new.sync_all()?;
    std::fs::rename(&temporary, &file)?;
    File::open(file.parent().unwrap_or(&file))?.sync_all()
}
