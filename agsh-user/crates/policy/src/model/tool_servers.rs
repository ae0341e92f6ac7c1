//! The tables of `[servers.NAME]`: outside MCP servers, whose tools become verbs.

use agsh_patterns::bound::Bound;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::model::http::HttpRule;
use crate::model::programs::drop_defaults;

/// The most servers of one run. Each local one has a sandbox, which counts as a run.
pub(crate) const MAX_SERVERS: usize = 16;
pub(crate) const MAX_TOOLS: usize = 256;
/// The longest name of a tool that the models' APIs accept.
const MAX_VERB_BYTES: usize = 64;
const MAX_NAME_BYTES: usize = 24;
const SEPARATOR: &str = "__";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolServer {
    /// Where the table was written, as `FILE:LINE`.
    pub origin: String,
    pub place: Place,
    /// The tools that the run may call, as the ends of their verbs. `None` stands for all.
    pub tools: Option<Vec<String>>,
    /// The tools that count as read-only, besides those that say so themselves.
    pub read_only: Vec<String>,
    /// Each bound with its key, which is `ARGUMENT` or `TOOL.ARGUMENT`. All must hold.
    pub arguments: Vec<(String, Bound)>,
    pub timeout_secs: Option<u64>,
    /// Whether the server acts with one of the user's secrets.
    pub uses_secret: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    /// A program, which has a sandbox of its own.
    Local(Vec<String>),
    /// A URL. The broker sends its requests under this rule, which the run itself does not hold.
    Remote(Box<HttpRule>),
    /// The server of the same name that the run's parent has.
    Parent,
}

pub(crate) fn check_server_name(name: &str) -> Result<(), String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(SEPARATOR) && !name.ends_with('_') {
        return Ok(());
    }
    Err(format!("`{name}` is not a server's name; use up to {MAX_NAME_BYTES} letters, digits, `-` and single `_`"))
}

/// Returns the verb for a server's tool, or `None` if it would be too long. MCP allows characters in a tool's name that
/// the models' APIs do not, and each becomes `_`.
pub fn tool_verb(server: &str, tool: &str) -> Option<String> {
    let tool = tool.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    Some(format!("{server}{SEPARATOR}{tool}")).filter(|verb| !tool.is_empty() && verb.len() <= MAX_VERB_BYTES)
}

/// Splits a verb into its server and its tool. No verb of agsh's own has the separator.
pub fn split_tool_verb(verb: &str) -> Option<(&str, &str)> {
    verb.split_once(SEPARATOR)
}

impl ToolServer {
    pub fn has_tool(&self, tool: &str) -> bool {
        self.tools.as_ref().is_none_or(|tools| tools.iter().any(|listed| listed == tool))
    }

    /// Returns the command of a local server, and nothing for another.
    pub fn command(&self) -> &[String] {
        if let Place::Local(command) = &self.place { command } else { &[] }
    }

    pub fn rule(&self) -> Option<&HttpRule> {
        if let Place::Remote(rule) = &self.place { Some(rule) } else { None }
    }

    /// Returns the verbs that the server gives, with `NAME__*` for all.
    pub fn verbs(&self, name: &str) -> Vec<String> {
        let all = ["*".to_owned()];
        self.tools.as_deref().unwrap_or(&all).iter().map(|tool| format!("{name}{SEPARATOR}{tool}")).collect()
    }

    /// Returns the lowest autonomy that may call one of the server's tools.
    pub fn autonomy_for(&self, is_read_only: bool) -> u64 {
        if self.uses_secret { 2 } else { (!is_read_only).into() }
    }

    /// Returns a table of `[servers]` that has this meaning, without the rights of a local server.
    pub fn written(&self) -> Value {
        let spec = self.rule().map(|rule| &rule.written);
        // A child's bound comes after its parent's on the same argument.
        let arguments: Map<_, _> = self.arguments.iter().map(|(key, bound)| (key.clone(), bound.written())).collect();
        let mut table = json!({
            "command": if let Place::Local(command) = &self.place { Some(command) } else { None },
            "url": spec.map(|spec| &spec.url),
            "secret": spec.map(|spec| &spec.secret),
            "addresses": spec.map(|spec| &spec.addresses),
            "read_only": self.read_only,
            "arguments": arguments,
            "timeout": self.timeout_secs.map(|seconds| format!("{seconds}s")),
        });
        drop_defaults(&mut table);
        if let Some(tools) = &self.tools {
            table["tools"] = json!(tools);
        }
        table
    }
}
