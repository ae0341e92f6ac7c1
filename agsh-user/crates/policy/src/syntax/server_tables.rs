//! Reads the tables of `[servers]`.

use agsh_patterns::bound::Bound;
use agsh_patterns::pattern::MAX_RULE_BYTES;
use agsh_patterns::target::Target;
use toml::de::{DeTable, DeValue};

use crate::error::Error;
use crate::model::http::{HttpRule, HttpRuleSpec, Purpose};
use crate::model::limits::Limit;
use crate::model::tool_servers::{check_server_name, split_tool_verb, tool_verb};
use crate::syntax::document::{Body, Section};
use crate::syntax::source::Source;
use crate::syntax::specs::{PlaceSpec, ServerSpec};
use crate::syntax::values::Value;

const KEYS: [&str; 8] = ["command", "url", "secret", "addresses", "tools", "read_only", "arguments", "timeout"];
const MAX_COMMAND_WORDS: usize = 64;

impl Source {
    /// Returns each server with the rights of its sandbox.
    pub(crate) fn servers(&self, value: &Value) -> Result<Vec<(ServerSpec, Body)>, Error> {
        let mut servers = Vec::new();
        for (name, item) in self.as_table("servers", value)? {
            check_server_name(name.get_ref()).map_err(|problem| self.error(name.span(), &problem))?;
            let key = format!("servers.{}", name.get_ref());
            let table = self.as_table(&key, item)?;
            let rights = self.body_beside(&key, table, Section::Server, &KEYS)?;
            let timeout = table.get("timeout").map(|value| {
                let invalid =
                    || self.error(value.span(), &format!("invalid `timeout`; {}", Limit::CallTimeout.advice()));
                Limit::CallTimeout.parse(self.string("timeout", value, MAX_RULE_BYTES)?).ok_or_else(invalid)
            });
            let tools = |key| table.get(key).map(|value| self.tools(name.get_ref(), key, value)).transpose();
            let spec = ServerSpec {
                name: name.get_ref().to_string(),
                span: name.span(),
                origin: self.origin(name.span().start),
                place: self.place(item, table)?,
                tools: tools("tools")?,
                read_only: tools("read_only")?.unwrap_or_default(),
                arguments: table.get("arguments").map(|value| self.bounds(value)).transpose()?.unwrap_or_default(),
                timeout_secs: timeout.transpose()?,
            };
            servers.push((spec, rights));
        }
        Ok(servers)
    }

    fn tools(&self, server: &str, key: &str, value: &Value) -> Result<Vec<String>, Error> {
        let mut tools = Vec::new();
        for entry in self.entries(key, value)? {
            let verb = tool_verb(server, &entry.text).filter(|_| !entry.text.contains('*'));
            let (_, tool) = verb.as_deref().and_then(split_tool_verb).ok_or_else(|| {
                self.error(entry.span, "this is not a tool's name; write each name in full, or leave the key out")
            })?;
            tools.push(tool.to_owned());
        }
        tools.sort();
        tools.dedup();
        Ok(tools)
    }

    fn place(&self, item: &Value, table: &DeTable) -> Result<Option<PlaceSpec>, Error> {
        let misplaced =
            |is_wrong: &dyn Fn(&str) -> bool, problem: &str| match table.keys().find(|key| is_wrong(key.get_ref())) {
                Some(key) => Err(self.error(key.span(), problem)),
                None => Ok(()),
            };
        if table.contains_key("url") {
            misplaced(
                &|key| key == "command" || !KEYS.contains(&key),
                "a server with a `url` runs elsewhere, and has no command or rights here; remove this",
            )?;
            let (written, span) = self.destination(item, table)?;
            let methods = ["POST", "DELETE"].map(String::from).into();
            let rule = match Target::parse(&written.url) {
                _ if written.url.contains(['*', '{']) => {
                    Err("this is one server's URL; write it with no wildcard".into())
                }
                Ok(_) => HttpRule::try_from(HttpRuleSpec { methods, purpose: Some(Purpose::Server), ..written }),
                Err(problem) => Err(problem),
            };
            return Ok(Some(PlaceSpec::Url(Box::new(rule.map_err(|problem| self.error(span, &problem))?))));
        }
        misplaced(
            &|key| ["secret", "addresses"].contains(&key),
            "this is for a server with a `url`; for a local one, put it in a rule of the server's `net.http`",
        )?;
        let Some(command) = table.get("command") else { return Ok(None) };
        let wanted = "a list of words, as in [\"python3\", \"server.py\"]";
        let words = command.get_ref().as_array().filter(|words| (1..=MAX_COMMAND_WORDS).contains(&words.len()));
        let words = words.ok_or_else(|| self.type_error("command", command, wanted))?.iter();
        let words = words.map(|word| self.string("command", word, MAX_RULE_BYTES).map(String::from));
        Ok(Some(PlaceSpec::Command(words.collect::<Result<_, _>>()?)))
    }

    fn bounds(&self, value: &Value) -> Result<Vec<(String, Bound)>, Error> {
        let mut bounds = Vec::new();
        for (key, value) in self.as_table("arguments", value)? {
            let written = to_json(value.get_ref()).ok_or("JSON has no such value; write it in quotes".to_owned());
            let bound = written.and_then(Bound::parse).map_err(|problem| self.error(value.span(), &problem))?;
            bounds.push((key.get_ref().to_string(), bound));
        }
        Ok(bounds)
    }
}

fn to_json(value: &DeValue) -> Option<serde_json::Value> {
    Some(match value {
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Boolean(truth) => (*truth).into(),
        DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix()).ok()?.into(),
        DeValue::Float(number) => serde_json::Number::from_f64(number.as_str().parse().ok()?)?.into(),
        DeValue::Array(items) => items.iter().map(|item| to_json(item.get_ref())).collect::<Option<_>>()?,
        DeValue::Table(table) => table
            .iter()
            .map(|(key, item)| Some((key.get_ref().to_string(), to_json(item.get_ref())?)))
            .collect::<Option<_>>()?,
        DeValue::Datetime(_) => return None,
    })
}
