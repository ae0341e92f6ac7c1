//! Reads the tables that are not lists of rules: each `[[net.http]]`, `[model]`, and a host's `[egress]` and
//! `[approvals]`.

use std::ops::Range;

use agsh_common::outside::{MAX_PROGRAMS, Outside};
use agsh_patterns::pattern::MAX_RULE_BYTES;
use toml::de::DeTable;

use crate::error::{Error, suggest};
use crate::model::egress::{EgressSettings, MAX_ADMIT_SECONDS};
use crate::model::http::{HttpRule, HttpRuleSpec, MAX_HTTP_RULES, WEBSOCKET, check_secret_name, parse_method};
use crate::model::limits::parse_duration;
use crate::model::model_servers::{Model, Server};
use crate::model::rollout::{Mode, Requirements, check_program_name};
use crate::model::rules::MAX_REASON_BYTES;
use crate::syntax::source::Source;
use crate::syntax::values::Value;

const HTTP_KEYS: [&str; 5] = ["url", "methods", "secret", "addresses", "reason"];
const MODEL_KEYS: [&str; 5] = ["url", "name", "secret", "addresses", "fallback"];
const FALLBACK_KEYS: [&str; 4] = ["url", "name", "secret", "addresses"];
const EGRESS_KEYS: [&str; 6] = ["proxy", "no_proxy", "check_proxied_names", "ca_file", "admit_for", "idle_timeout"];

impl Source {
    pub(crate) fn check_keys<const N: usize>(
        &self,
        prefix: &str,
        table: &DeTable,
        known: [&str; N],
    ) -> Result<(), Error> {
        let Some(key) = table.keys().find(|key| !known.contains(&key.get_ref().as_ref())) else { return Ok(()) };
        let advice = suggest(key.get_ref(), known);
        Err(self.error(key.span(), &format!("unknown key `{prefix}.{}`; {advice}", key.get_ref())))
    }

    pub(crate) fn http_rules(&self, value: &Value) -> Result<Vec<HttpRule>, Error> {
        let wanted = "[[net.http]], with two pairs of brackets, above each rule";
        let items = value.get_ref().as_array().ok_or_else(|| self.type_error("net.http", value, wanted))?;
        if let Some(item) = items.get(MAX_HTTP_RULES) {
            return Err(self
                .error(item.span(), &format!("this passes the limit of {MAX_HTTP_RULES} HTTP rules; use wildcards")));
        }
        items.iter().map(|item| self.http_rule(item)).collect()
    }

    fn http_rule(&self, item: &Value) -> Result<HttpRule, Error> {
        let table =
            item.get_ref().as_table().ok_or_else(|| self.type_error("net.http", item, "{ url = \"https://...\" }"))?;
        self.check_keys("net.http", table, HTTP_KEYS)?;
        let (mut written, url) = self.destination(item, table)?;
        let is_websocket = written.url.starts_with("wss://") || written.url.starts_with("ws://");
        if is_websocket {
            written.url.replace_range(.."ws".len(), "http");
        }
        let methods = match table.get("methods") {
            None if is_websocket => vec![WEBSOCKET.into()],
            Some(value) if is_websocket => {
                return Err(self.error(value.span(), "a WebSocket has no methods; remove them, or write https://"));
            }
            None => vec!["GET".into()],
            Some(value) => {
                let methods = self.names("methods", value, |method| parse_method(method, true).map(|_| ()))?;
                if methods.is_empty() {
                    return Err(self.error(value.span(), "this allows nothing; list a method, such as \"GET\""));
                }
                methods
            }
        };
        HttpRule::try_from(HttpRuleSpec { methods, ..written })
            .map_err(|problem| self.error(url, &format!("in `net.http`: {problem}")))
    }

    /// Reads the keys that an HTTP rule and a model server share. Also returns the position of the URL.
    pub(crate) fn destination(&self, item: &Value, table: &DeTable) -> Result<(HttpRuleSpec, Range<usize>), Error> {
        let text = |key: &str, max_bytes| {
            table.get(key).map(|value| self.string(key, value, max_bytes).map(String::from)).transpose()
        };
        let url =
            table.get("url").ok_or_else(|| self.error(item.span(), "`url` is missing; write url = \"https://...\""))?;
        let secret = text("secret", MAX_RULE_BYTES)?;
        if let Some(name) = &secret
            && let Some(value) = table.get("secret")
        {
            check_secret_name(name).map_err(|problem| self.error(value.span(), &problem))?;
        }
        let addresses = table.get("addresses").map(|value| self.names("addresses", value, |_| Ok(())));
        let written = HttpRuleSpec {
            origin: self.origin(url.span().start),
            url: self.string("url", url, MAX_RULE_BYTES)?.into(),
            secret,
            addresses: addresses.transpose()?.unwrap_or_default(),
            reason: text("reason", MAX_REASON_BYTES)?,
            ..HttpRuleSpec::default()
        };
        let scheme = written.url.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
        if written.secret.is_some() && matches!(scheme.as_deref(), Some("http" | "ws")) {
            return Err(self.error(url.span(), "a secret is never sent in clear text; use https://"));
        }
        Ok((written, url.span()))
    }

    pub(crate) fn model(&self, value: &Value) -> Result<Model, Error> {
        let main = self.server("model", value, MODEL_KEYS)?;
        let fallback = self.as_table("model", value)?.get("fallback");
        Ok(Model {
            main,
            fallback: fallback.map(|value| self.server("model.fallback", value, FALLBACK_KEYS)).transpose()?,
        })
    }

    fn server<const N: usize>(&self, key: &str, value: &Value, known: [&str; N]) -> Result<Server, Error> {
        let table = self.as_table(key, value)?;
        self.check_keys(key, table, known)?;
        let (written, url) = self.destination(value, table)?;
        let missing =
            || self.error(value.span(), "`name` is missing; write the name by which the server knows the model");
        let name = self.string("name", table.get("name").ok_or_else(missing)?, MAX_RULE_BYTES)?;
        Server::new(name.into(), written).map_err(|problem| self.error(url, &format!("in `{key}`: {problem}")))
    }

    /// Returns whether only approvers may decide requests.
    pub(crate) fn approvals(&self, table: &DeTable) -> Result<bool, Error> {
        self.check_keys("approvals", table, ["approvers_only"])?;
        let Some(value) = table.get("approvers_only") else { return Ok(false) };
        value.get_ref().as_bool().ok_or_else(|| self.type_error("approvers_only", value, "true or false"))
    }

    pub(crate) fn rollout(&self, table: &DeTable) -> Result<Option<Mode>, Error> {
        self.check_keys("rollout", table, ["mode"])?;
        let Some(value) = table.get("mode") else { return Ok(None) };
        match self.string("mode", value, MAX_RULE_BYTES)? {
            "observe" => Ok(Some(Mode::Observe)),
            "enforce" => Ok(Some(Mode::Enforce)),
            _ => Err(self.error(value.span(), "invalid `rollout.mode`; write \"observe\" or \"enforce\"")),
        }
    }

    pub(crate) fn requirements(&self, table: &DeTable) -> Result<Requirements, Error> {
        self.check_keys("require", table, ["enforcement", "log_outside", "refuse_outside"])?;
        let mut requirements = Requirements::default();
        if let Some(value) = table.get("enforcement") {
            if self.string("enforcement", value, MAX_RULE_BYTES)? != "bpf" {
                return Err(self.error(value.span(), "invalid `require.enforcement`; write \"bpf\", or leave it out"));
            }
            requirements.bpf_tier = true;
        }
        for (key, outside) in [("log_outside", Outside::Log), ("refuse_outside", Outside::Refuse)] {
            let Some(value) = table.get(key) else { continue };
            requirements
                .programs
                .extend(self.names(key, value, check_program_name)?.into_iter().map(|name| (name, outside)));
            if requirements.programs.len() > MAX_PROGRAMS {
                return Err(
                    self.error(value.span(), &format!("this passes the limit of {MAX_PROGRAMS} programs; name fewer"))
                );
            }
        }
        Ok(requirements)
    }

    pub(crate) fn egress(&self, table: &DeTable) -> Result<EgressSettings, Error> {
        self.check_keys("egress", table, EGRESS_KEYS)?;
        let text = |key: &str| table.get(key).map(|value| self.string(key, value, MAX_RULE_BYTES)).transpose();
        let seconds = |key: &str, default: u64| {
            let Some(value) = table.get(key) else { return Ok(default) };
            let text = self.string(key, value, MAX_RULE_BYTES)?;
            let seconds =
                parse_duration(&text.to_ascii_lowercase()).filter(|seconds| (1..=MAX_ADMIT_SECONDS).contains(seconds));
            seconds.ok_or_else(|| {
                self.error(value.span(), &format!("invalid `egress.{key}`; write a time from \"1s\" to \"1d\""))
            })
        };
        let default = EgressSettings::default();
        Ok(EgressSettings {
            proxy: text("proxy")?.map(Into::into),
            no_proxy: table.get("no_proxy").map(|value| self.names("no_proxy", value, |_| Ok(()))).transpose()?,
            check_proxied_names: match table.get("check_proxied_names") {
                Some(value) => value
                    .get_ref()
                    .as_bool()
                    .ok_or_else(|| self.type_error("check_proxied_names", value, "true or false"))?,
                None => default.check_proxied_names,
            },
            ca_file: text("ca_file")?.map(Into::into),
            admit_seconds: seconds("admit_for", default.admit_seconds)?,
            idle_seconds: seconds("idle_timeout", default.idle_seconds)?,
        })
    }
}
