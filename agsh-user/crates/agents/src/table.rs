//! The `[agent]` table of a role. `docs/agents.md` describes its keys.
//!
//! Most strings are templates, which [`crate::lookup`] expands. A list of templates stands for the first one that has a
//! value.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Deserialize)]
pub(crate) struct Role {
    pub agent: AgentTable,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct AgentTable {
    pub program: String,
    /// The directory of the agent's real settings, which `${config}` stands for.
    #[serde(default)]
    pub config: Vec<String>,
    /// Fields whose members the agent takes as environment variables.
    #[serde(default)]
    pub variables: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Symbolic links in the run's directory, each with its target.
    #[serde(default)]
    pub links: BTreeMap<String, String>,
    /// Files in the run's directory, each with its text.
    #[serde(default)]
    pub texts: BTreeMap<String, String>,
    #[serde(default)]
    pub files: BTreeMap<String, FileTable>,
    #[serde(default)]
    pub logins: Vec<LoginTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct FileTable {
    /// The user's file: the first of these that exists.
    #[serde(default)]
    pub from: Vec<String>,
    /// The name of the run's copy, if it gets one.
    pub to: Option<String>,
    /// The only fields that are copied. Without it, all are, apart from `drop` and whatever looks like a credential.
    pub keep: Option<Vec<String>>,
    #[serde(default)]
    pub drop: Vec<String>,
    /// Fields that the copy has at each start.
    #[serde(default)]
    pub set: serde_json::Value,
    /// Items that are added to the user's own lists.
    #[serde(default)]
    pub add: serde_json::Value,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LoginTable {
    /// The name of the secret.
    pub name: String,
    /// Where the key or the access token may be: each a variable's name, or a field as `FILE#POINTER`.
    pub at: Vec<String>,
    /// The base URL. The last is the provider's own.
    pub url: Vec<String>,
    /// Each is methods and a path beneath `url`, or a whole URL.
    pub requests: Vec<String>,
    /// The header that carries the bare key. Without it, the key is a bearer token.
    #[serde(default)]
    pub header: String,
    pub refresh: Option<RefreshTable>,
}

/// How an OAuth login is refreshed. All but `url` are pointers into the file that has the access token.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RefreshTable {
    pub url: Vec<String>,
    pub token: String,
    /// When the access token expires, in milliseconds since 1970.
    pub expires: Option<String>,
    pub id_token: Option<String>,
    /// When the tokens were last refreshed, in RFC 3339.
    pub refreshed: Option<String>,
}
