//! Reads manifests, roles and `host.toml`, keeping the place of every entry.

use std::collections::BTreeMap;
use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::egress::EgressSettings;
use crate::error::{Error, suggest};
use crate::http::HttpRule;
use crate::limits::{Limit, Limits};
use crate::model::Model;
use crate::pattern::MAX_RULE_BYTES;
use crate::rules::Kind;
use crate::source::Source;
use crate::validate::{check_passed_name, check_set_name, check_user_name};
use crate::verbs;

/// A reason is repeated in every denial, so it must be short.
pub(crate) const MAX_REASON_BYTES: usize = 512;
/// The only version of the format.
const VERSION: &str = "1";

pub(super) type Value<'i> = Spanned<DeValue<'i>>;

impl Source {
    /// Parses a manifest or a role.
    pub fn manifest(&self) -> Result<Body, Error> {
        let table = self.table()?;
        let version = table.get("version");
        version.map_or(Ok(()), |version| self.check_version(version))?;
        let body = self.body(&table, Section::Manifest)?;
        if version.is_none() {
            return Err(self.error(0..0, &format!("`version` is missing; start the file with `version = {VERSION}`")));
        }
        Ok(body)
    }

    /// Parses a `host.toml` into its floor, its ceiling and its settings.
    pub fn host(&self) -> Result<(Body, Body, EgressSettings), Error> {
        let (mut floor, mut ceiling, mut egress) = Default::default();
        for (key, value) in &self.table()? {
            match key.get_ref().as_ref() {
                "version" => self.check_version(value)?,
                "floor" => floor = self.body(self.as_table("floor", value)?, Section::Floor)?,
                "ceiling" => ceiling = self.body(self.as_table("ceiling", value)?, Section::Ceiling)?,
                "egress" => egress = self.egress(self.as_table("egress", value)?)?,
                other => {
                    let advice = suggest(other, ["version", "floor", "ceiling", "egress"]);
                    return Err(self.error(key.span(), &format!("unknown key `{other}`; {advice}")));
                }
            }
        }
        Ok((floor, ceiling, egress))
    }

    /// Parses a group of guards.
    pub(super) fn guards(&self) -> Result<Body, Error> {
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
            Field::Version => {}
            Field::Extends => body.extends = self.entries(key, value)?,
            Field::List(kind) => drop(body.lists.insert(kind, self.entries(key, value)?)),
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
                    let text = text.ok_or_else(|| self.mistyped(key, value, "a string in quotes, with no NUL"))?;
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

    pub(super) fn names(
        &self,
        key: &str,
        value: &Value,
        check: fn(&str) -> Result<(), String>,
    ) -> Result<Vec<String>, Error> {
        let checked = |entry: Entry| match check(&entry.text) {
            Ok(()) => Ok(entry.text),
            Err(problem) => Err(self.error(entry.span, &problem)),
        };
        self.entries(key, value)?.into_iter().map(checked).collect()
    }

    fn entries(&self, key: &str, value: &Value) -> Result<Vec<Entry>, Error> {
        let items =
            value.get_ref().as_array().ok_or_else(|| self.mistyped(key, value, "a list, as in [\"a\", \"b\"]"))?;
        let mut entries = Vec::new();
        for item in items {
            let Some(table) = item.get_ref().as_table() else {
                entries.push(self.entry(key, item, None)?);
                continue;
            };
            if let Some(other) = table.keys().find(|name| !["rule", "reason"].contains(&name.get_ref().as_ref())) {
                let advice = suggest(other.get_ref(), ["rule", "reason"]);
                return Err(self.error(other.span(), &format!("unknown key `{}`; {advice}", other.get_ref())));
            }
            let reason = table.get("reason").map(|reason| self.string(key, reason, MAX_REASON_BYTES)).transpose()?;
            let missing = || self.error(item.span(), "`rule` is missing; write { rule = \"...\", reason = \"...\" }");
            let rule = table.get("rule").ok_or_else(missing)?;
            for rule in rule.get_ref().as_array().map_or(std::slice::from_ref(rule), |rules| rules) {
                entries.push(self.entry(key, rule, reason)?);
            }
        }
        Ok(entries)
    }

    fn entry(&self, key: &str, value: &Value, reason: Option<&str>) -> Result<Entry, Error> {
        let text = self.string(key, value, MAX_RULE_BYTES)?;
        Ok(Entry { text: text.into(), span: value.span(), reason: reason.map(Into::into) })
    }

    /// Space at either end is dropped: left in a deny, it would quietly protect nothing.
    pub(super) fn string<'v>(&self, key: &str, value: &'v Value, max_bytes: usize) -> Result<&'v str, Error> {
        let text = value.get_ref().as_str().ok_or_else(|| self.mistyped(key, value, "a string in quotes"))?;
        if text.len() > max_bytes {
            return Err(self.error(value.span(), &format!("this passes the limit of {max_bytes} bytes; shorten it")));
        }
        Ok(text.trim())
    }

    pub(super) fn as_table<'v, 'i>(&self, key: &str, value: &'v Value<'i>) -> Result<&'v DeTable<'i>, Error> {
        value.get_ref().as_table().ok_or_else(|| self.mistyped(key, value, &format!("a table, as in [{key}]")))
    }

    pub(super) fn mistyped(&self, key: &str, value: &Value, wanted: &str) -> Error {
        self.error(value.span(), &format!("`{key}` cannot take this {}; write {wanted}", value.get_ref().type_str()))
    }
}

fn check_verb(name: &str) -> Result<(), String> {
    if verbs::autonomy_for(name).is_some() {
        Ok(())
    } else {
        Err(format!("this release has no verb `{name}`; {}", suggest(name, verbs::names())))
    }
}

fn unknown_key(prefix: &str, key: &str, fields: &[(&str, Field)]) -> String {
    let name = format!("{prefix}{key}");
    if key.contains('.') {
        return format!("unknown key \"{key}\"; write it without quotes");
    }
    let mut beside: Vec<&str> =
        fields.iter().filter_map(|(known, _)| known.strip_prefix(prefix)?.split('.').next()).collect();
    beside.dedup();
    let elsewhere = fields.iter().find(|(known, _)| known.rsplit('.').next() == Some(key));
    let advice = match elsewhere.map(|(known, _)| known.split_once('.')) {
        Some(None) => "move it above the first [table]".into(),
        Some(Some((table, _))) if prefix.is_empty() => format!("move it under [{table}]"),
        _ => suggest(key, beside),
    };
    format!("unknown key `{name}`; {advice}")
}

/// One string of a list.
#[derive(Clone, Debug)]
pub struct Entry {
    pub text: String,
    pub span: Range<usize>,
    pub reason: Option<String>,
}

/// What a manifest, a role, a floor or a ceiling says.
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
}

#[derive(Clone, Copy)]
enum Field {
    Version,
    Extends,
    Verbs,
    List(Kind),
    Http,
    Model,
    Engine,
    EnvPass,
    EnvSet,
    MessagesSend,
    MessagesReceive,
    Limit(Limit),
}

#[derive(Clone, Copy)]
enum Section {
    Manifest,
    Engine,
    Floor,
    Ceiling,
    Guards,
}

impl Section {
    /// The keys that it may have.
    fn fields(self) -> Vec<(&'static str, Field)> {
        let top = [("version", Field::Version), ("extends", Field::Extends), ("verbs", Field::Verbs)];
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
            (Self::Engine, field) => matches!(field, Field::List(_) | Field::Http | Field::EnvPass | Field::EnvSet),
            (Self::Manifest, _)
            | (_, Field::Limit(_))
            | (Self::Ceiling, Field::Verbs | Field::Http | Field::List(Kind::Unguard)) => true,
            (Self::Floor, Field::List(kind)) => kind.restricts() && kind != Kind::Vetted,
            (Self::Ceiling, Field::List(kind)) => kind.grants() && !matches!(kind, Kind::Private | Kind::Listing),
            _ => false,
        };
        let tables = [("model", Field::Model), ("engine", Field::Engine)];
        top.into_iter().chain(lists).chain(env).chain(messages).chain(limits).chain(tables).filter(allowed).collect()
    }
}
