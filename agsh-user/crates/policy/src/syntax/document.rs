//! Parses manifests, roles, guards and `host.toml`, and keeps the position of every entry for error messages.

use std::collections::BTreeMap;

use toml::de::{DeTable, DeValue};

use crate::error::{Error, suggest};
use crate::model::egress::EgressSettings;
use crate::model::http::HttpRule;
use crate::model::limits::{Limit, Limits};
use crate::model::loss::DROPPED_KINDS;
use crate::model::model_servers::Model;
use crate::model::rollout::{Mode, Requirements};
use crate::model::rules::Kind;
use crate::model::tool_servers::{check_server_name, split_tool_verb, tool_verb};
use crate::model::validate::{check_passed_name, check_set_name, check_user_name};
use crate::model::verbs;
use crate::syntax::source::Source;
use crate::syntax::specs::{ProgramSpec, ServerSpec, SwitchSpec};
use crate::syntax::values::{Entry, Value};

/// The only version of the format.
const VERSION: &str = "1";
/// What `detect` can list.
const DETECTED: [&str; 4] = ["caches", "key_agents", "programs", "registries"];

impl Source {
    pub fn manifest(&self) -> Result<Body, Error> {
        self.versioned(Section::Manifest)
    }

    /// Parses a role, which is a manifest that may also describe an agent.
    pub fn role(&self) -> Result<Body, Error> {
        self.versioned(Section::Role)
    }

    fn versioned(&self, section: Section) -> Result<Body, Error> {
        let table = self.table()?;
        let version = table.get("version");
        if let Some(version) = version {
            self.check_version(version)?;
        }
        let body = self.body(&table, section)?;
        if version.is_none() {
            return Err(self.error(0..0, &format!("`version` is missing; start the file with `version = {VERSION}`")));
        }
        Ok(body)
    }

    /// Parses a `host.toml` into its tables.
    pub fn host(&self) -> Result<HostFile, Error> {
        let mut file = HostFile::default();
        for (key, value) in &self.table()? {
            match key.get_ref().as_ref() {
                "version" => self.check_version(value)?,
                "floor" => file.floor = self.body(self.as_table("floor", value)?, Section::Floor)?,
                "ceiling" => file.ceiling = self.body(self.as_table("ceiling", value)?, Section::Ceiling)?,
                "egress" => file.egress = self.egress(self.as_table("egress", value)?)?,
                "approvals" => file.approvers_only = self.approvals(self.as_table("approvals", value)?)?,
                "rollout" => file.mode = self.rollout(self.as_table("rollout", value)?)?,
                "require" => file.requirements = self.requirements(self.as_table("require", value)?)?,
                other => {
                    let known = ["version", "floor", "ceiling", "egress", "approvals", "rollout", "require"];
                    let advice = suggest(other, known);
                    return Err(self.error(key.span(), &format!("unknown key `{other}`; {advice}")));
                }
            }
        }
        Ok(file)
    }

    /// Parses a group of guards.
    pub(crate) fn guards(&self) -> Result<Body, Error> {
        self.body(&self.table()?, Section::Guards)
    }

    fn check_version(&self, value: &Value) -> Result<(), Error> {
        if value.get_ref().as_integer().is_some_and(|number| number.as_str() == VERSION) {
            return Ok(());
        }
        Err(self.error(value.span(), &format!("unknown version; this release reads only `version = {VERSION}`")))
    }

    fn body(&self, table: &DeTable, section: Section) -> Result<Body, Error> {
        let mut body = Body::default();
        self.fill(&mut body, table, "", &section.fields())?;
        Ok(body)
    }

    /// Reads the keys of `section` in the table `name`, which also has `own_keys` for the caller to read.
    pub(crate) fn body_beside(
        &self,
        name: &str,
        table: &DeTable,
        section: Section,
        own_keys: &[&str],
    ) -> Result<Body, Error> {
        let keys = section.fields().into_iter().chain(own_keys.iter().map(|&key| (key, Field::Other)));
        let keys: Vec<_> = keys.map(|(key, field)| (format!("{name}.{key}"), field)).collect();
        let fields: Vec<_> = keys.iter().map(|(key, field)| (key.as_str(), *field)).collect();
        let mut body = Body::default();
        self.fill(&mut body, table, &format!("{name}."), &fields)?;
        Ok(body)
    }

    fn fill(&self, body: &mut Body, table: &DeTable, prefix: &str, fields: &[(&str, Field)]) -> Result<(), Error> {
        for (key, value) in table {
            let name = format!("{prefix}{}", key.get_ref());
            let inner = format!("{name}.");
            // A quoted key with a dot in it would let one list be given twice.
            let plain = !key.get_ref().contains('.');
            if let Some((_, field)) = fields.iter().find(|(known, _)| plain && *known == name) {
                self.set(body, &name, *field, value)?;
            } else if fields.iter().any(|(known, _)| known.starts_with(&inner)) {
                self.fill(body, self.as_table(&name, value)?, &inner, fields)?;
            } else {
                return Err(self.error(key.span(), &unknown_key(prefix, key.get_ref(), fields)));
            }
        }
        Ok(())
    }

    fn set(&self, body: &mut Body, key: &str, field: Field, value: &Value) -> Result<(), Error> {
        match field {
            Field::Other => {}
            Field::Programs => body.programs = self.tables(key, value, Self::program)?,
            Field::Switches => body.switches = self.tables(key, value, Self::switch)?,
            Field::Servers => body.servers = self.servers(value)?,
            Field::Agent => body.is_agent = true,
            Field::Detect => body.detect = self.names(key, value, check_detected)?,
            Field::Extends => body.extends = self.entries(key, value)?,
            Field::List(kind) => {
                body.lists.insert(kind, self.entries(key, value)?);
            }
            Field::Http => body.http = Some(self.http_rules(value)?),
            Field::Model => body.model = Some(self.model(value)?),
            Field::Engine => body.engine = Some(Box::new(self.body(self.as_table(key, value)?, Section::Engine)?)),
            Field::Verbs => body.verbs = Some(self.names(key, value, check_verb)?),
            Field::EnvPass => body.env_pass = self.names(key, value, check_passed_name)?,
            Field::MessagesSend => body.messages_send = self.names(key, value, check_user_name)?,
            Field::MessagesReceive => body.messages_receive = self.names(key, value, check_user_name)?,
            Field::EnvSet => {
                for (name, value) in self.as_table(key, value)? {
                    check_set_name(name.get_ref()).map_err(|problem| self.error(name.span(), &problem))?;
                    let text = value.get_ref().as_str().filter(|text| !text.contains('\0'));
                    let text = text.ok_or_else(|| self.type_error(key, value, "a string in quotes, with no NUL"))?;
                    body.env_set.insert(name.get_ref().to_string(), text.into());
                }
            }
            Field::Limit(limit) => {
                let number = match value.get_ref() {
                    DeValue::String(text) => limit.parse(text),
                    DeValue::Integer(number) if number.radix() == 10 => limit.parse(number.as_str()),
                    DeValue::Float(number) => limit.parse(number.as_str()),
                    _ => None,
                };
                let invalid = || self.error(value.span(), &format!("invalid `{key}`; {}", limit.advice()));
                *body.limits.slot(limit) = Some(number.ok_or_else(invalid)?);
            }
        }
        Ok(())
    }
}

fn check_verb(name: &str) -> Result<(), String> {
    if let Some((server, tool)) = split_tool_verb(name) {
        check_server_name(server)?;
        let is_valid = tool == "*" || tool_verb(server, tool).as_deref() == Some(name);
        is_valid.then_some(()).ok_or_else(|| format!("`{name}` is not a tool's verb; write SERVER__TOOL, or SERVER__*"))
    } else if verbs::autonomy_for(name).is_some() {
        Ok(())
    } else {
        Err(format!("this release has no verb `{name}`; {}", suggest(name, verbs::names())))
    }
}

fn check_detected(name: &str) -> Result<(), String> {
    if DETECTED.contains(&name) {
        Ok(())
    } else {
        Err(format!("agsh cannot detect `{name}`; {}", suggest(name, DETECTED)))
    }
}

fn unknown_key(prefix: &str, key: &str, fields: &[(&str, Field)]) -> String {
    let name = format!("{prefix}{key}");
    if name == "agent" {
        return "only a role can describe an agent; save this as ~/.config/agsh/roles/NAME.toml".into();
    }
    if key.contains('.') {
        return format!("unknown key \"{key}\"; write it without quotes");
    }
    let mut beside: Vec<&str> =
        fields.iter().filter_map(|(known, _)| known.strip_prefix(prefix)?.split('.').next()).collect();
    beside.dedup();
    if ["programs.", "after.", "drop."].iter().any(|table| prefix.starts_with(table))
        && Kind::KEYS.iter().any(|(kind, known)| kind.grants() && name.ends_with(known))
    {
        return format!(
            "unknown key `{name}`; these rules can only take rights away, so use one of: {}",
            beside.join(", ")
        );
    }
    let elsewhere = fields.iter().find(|(known, _)| known.rsplit('.').next() == Some(key));
    let advice = match elsewhere.map(|(known, _)| known.split_once('.')) {
        Some(None) => "move it above the first [table]".into(),
        Some(Some((table, _))) if prefix.is_empty() => format!("move it under [{table}]"),
        _ => suggest(key, beside),
    };
    format!("unknown key `{name}`; {advice}")
}

/// The parsed content of a `host.toml`.
#[derive(Clone, Default)]
pub struct HostFile {
    pub floor: Body,
    pub ceiling: Body,
    pub egress: EgressSettings,
    pub approvers_only: bool,
    pub mode: Option<Mode>,
    pub requirements: Requirements,
}

/// The parsed content of a manifest, a role, a group of guards, a floor or a ceiling.
#[derive(Clone, Debug, Default)]
pub struct Body {
    pub extends: Vec<Entry>,
    pub verbs: Option<Vec<String>>,
    pub lists: BTreeMap<Kind, Vec<Entry>>,
    pub http: Option<Vec<HttpRule>>,
    pub env_pass: Vec<String>,
    pub env_set: BTreeMap<String, String>,
    pub messages_send: Vec<String>,
    pub messages_receive: Vec<String>,
    pub limits: Limits,
    pub model: Option<Model>,
    pub engine: Option<Box<Self>>,
    /// Whether the role has an `[agent]` table. `agsh-agents` reads it.
    pub is_agent: bool,
    /// The kinds of rules that the run's caller works out on this machine.
    pub detect: Vec<String>,
    pub programs: Vec<ProgramSpec>,
    pub switches: Vec<SwitchSpec>,
    /// Each server with the rights of its sandbox.
    pub servers: Vec<(ServerSpec, Self)>,
}

impl Body {
    pub fn has_cache(&self) -> bool {
        self.detect.iter().any(|name| name == "caches")
    }
}

#[derive(Clone, Copy)]
enum Field {
    /// The key is read elsewhere.
    Other,
    Programs,
    Switches,
    Servers,
    Extends,
    Verbs,
    List(Kind),
    Http,
    Model,
    Engine,
    Agent,
    Detect,
    EnvPass,
    EnvSet,
    MessagesSend,
    MessagesReceive,
    Limit(Limit),
}

#[derive(Clone, Copy)]
pub(crate) enum Section {
    /// The deny rules of `[[programs]]` and `[[after]]`.
    Loss,
    Server,
    Manifest,
    Role,
    Engine,
    Floor,
    Ceiling,
    Guards,
}

impl Section {
    /// Returns the keys that this section may contain.
    fn fields(self) -> Vec<(&'static str, Field)> {
        let top = [("version", Field::Other), ("extends", Field::Extends), ("verbs", Field::Verbs)];
        let lists =
            Kind::KEYS.map(|(kind, key)| (key, if kind == Kind::Proxied { Field::Http } else { Field::List(kind) }));
        let env = [("env.pass", Field::EnvPass), ("env.set", Field::EnvSet)];
        let messages = [("messages.send", Field::MessagesSend), ("messages.receive", Field::MessagesReceive)];
        let limits = Limit::ALL.map(|limit| (limit.key(), Field::Limit(limit)));
        let allowed = |(_, field): &(&str, Field)| match (self, *field) {
            (Self::Guards, field) => {
                matches!(field, Field::List(kind) if kind.restricts() || kind.is_only_for_guards())
            }
            (_, Field::List(kind)) if kind.is_only_for_guards() => false,
            (Self::Loss, field) => matches!(field, Field::List(kind) if DROPPED_KINDS.contains(&kind)),
            (Self::Server, Field::Extends) => true,
            (Self::Engine | Self::Server, field) => {
                matches!(field, Field::List(_) | Field::Http | Field::EnvPass | Field::EnvSet)
            }
            (section, Field::Agent) => matches!(section, Self::Role),
            (Self::Manifest | Self::Role, _)
            | (_, Field::Limit(_))
            | (Self::Ceiling, Field::Verbs | Field::Http | Field::List(Kind::Unguard)) => true,
            (Self::Floor, Field::List(kind)) => kind.restricts() && kind != Kind::Vetted,
            (Self::Ceiling, Field::List(kind)) => kind.grants() && !matches!(kind, Kind::Private | Kind::Listing),
            _ => false,
        };
        let tables = [
            ("model", Field::Model),
            ("engine", Field::Engine),
            ("agent", Field::Agent),
            ("detect", Field::Detect),
            ("programs", Field::Programs),
            ("after", Field::Switches),
            ("servers", Field::Servers),
        ];
        top.into_iter().chain(lists).chain(env).chain(messages).chain(limits).chain(tables).filter(allowed).collect()
    }
}
