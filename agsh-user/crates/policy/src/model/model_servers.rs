//! The `[model]` table of a manifest, which names the servers of the run's language model.

use agsh_patterns::target::Target;
use serde::{Deserialize, Serialize};

use crate::model::http::{HttpRule, HttpRuleSpec};

const MAX_NAME_BYTES: usize = 256;
const BENEATH: &str = "/**";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Model {
    pub main: Server,
    pub fallback: Option<Server>,
}

/// One model on one server. The broker sends its requests under `rule`, which the run itself does not hold.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Server {
    pub name: String,
    pub rule: HttpRule,
}

impl Model {
    pub fn servers(&self) -> impl Iterator<Item = &Server> {
        std::iter::once(&self.main).chain(&self.fallback)
    }

    pub(crate) fn describe(&self) -> Vec<String> {
        self.servers().map(Server::describe).collect()
    }
}

impl Server {
    /// Builds and validates a server. `written.url` is the base URL, to which the API's paths are appended.
    pub(crate) fn new(name: String, written: HttpRuleSpec) -> Result<Self, String> {
        let url = format!("{}{BENEATH}", written.url.trim_end_matches('/'));
        let rule = HttpRule::try_from(HttpRuleSpec { url, methods: vec!["POST".into()], is_model: true, ..written })?;
        let server = Self { name, rule };
        server.check()?;
        Ok(server)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        if !(1..=MAX_NAME_BYTES).contains(&self.name.len()) || self.name.contains(char::is_control) {
            return Err(format!("the model's name is unusable; write 1 to {MAX_NAME_BYTES} bytes on one line"));
        }
        if self.url().contains(['*', '?', '{', '$']) {
            return Err("this is one server's URL; write it with no wildcard, variable or query".into());
        }
        if self.url().ends_with("/completions") {
            return Err("agsh adds the last part itself; end the URL before /chat/completions".into());
        }
        Target::parse(self.url())?;
        Ok(())
    }

    pub fn url(&self) -> &str {
        self.rule.written.url.strip_suffix(BENEATH).unwrap_or(&self.rule.written.url)
    }

    /// Describes everything that identifies the server, as in `large at https://example.org/v1 with secret models`.
    pub(crate) fn describe(&self) -> String {
        format!("{} at {}{}", self.name, self.url(), self.rule.describe_terms())
    }
}

pub const NO_MODEL: &str = "the manifest names no model; add [model] with a url and a name";
