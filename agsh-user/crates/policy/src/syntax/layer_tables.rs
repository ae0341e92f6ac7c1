//! Reads the tables of `[[programs]]` and `[[after]]`.

use agsh_patterns::command::Word;
use agsh_patterns::pattern::MAX_RULE_BYTES;
use toml::de::DeTable;

use crate::error::{Error, suggest};
use crate::model::http::{HttpRule, HttpRuleSpec, Site, parse_method};
use crate::model::loss::{KEEP_REGISTRIES, NET, SECRETS, WRITE};
use crate::model::programs::Gate;
use crate::model::rules::MAX_REASON_BYTES;
use crate::model::tool_servers::split_tool_verb;
use crate::model::verbs;
use crate::syntax::document::Section;
use crate::syntax::source::Source;
use crate::syntax::specs::{LayerSpec, ProgramSpec, SwitchSpec};
use crate::syntax::values::{Entry, Value};

/// The most patterns in `match`, `env` or a list of verbs. Each is tried on every command or call.
const MAX_PATTERNS: usize = 64;
const PROGRAM_KEYS: [&str; 9] = ["name", "match", "env", "not_in", "ask", "refuse", "reason", "drop", "verbs"];
const SWITCH_KEYS: [&str; 7] = ["name", "read", "connect", "http", "verb", "reason", "drop"];

fn verb_pattern(text: String) -> Result<Word, String> {
    let pattern = Word::try_from(text)?;
    let text = pattern.to_string();
    if split_tool_verb(&text).is_none() && !verbs::names().any(|verb| pattern.matches(verb)) {
        return Err(format!("this matches no verb; {}", suggest(&text, verbs::names())));
    }
    Ok(pattern)
}

impl Source {
    /// Reads each table of `[[key]]` with `read`.
    pub(crate) fn tables<T>(
        &self,
        key: &str,
        value: &Value,
        read: fn(&Self, &Value, &DeTable) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        let wanted = format!("[[{key}]], with two pairs of brackets, above each rule");
        let items = value.get_ref().as_array().ok_or_else(|| self.type_error(key, value, &wanted))?;
        items.iter().map(|item| read(self, item, self.as_table(key, item)?)).collect()
    }

    fn optional_entries(&self, table: &DeTable, key: &str) -> Result<Vec<Entry>, Error> {
        table.get(key).map_or(Ok(Vec::new()), |value| self.entries(key, value))
    }

    fn patterns<T>(&self, table: &DeTable, key: &str, parse: fn(String) -> Result<T, String>) -> Result<Vec<T>, Error> {
        let entries = self.optional_entries(table, key)?;
        if let Some(entry) = entries.get(MAX_PATTERNS) {
            return Err(self.error(entry.span.clone(), &format!("this passes the limit of {MAX_PATTERNS} patterns")));
        }
        let parse = |Entry { text, span, .. }| parse(text).map_err(|problem| self.error(span, &problem));
        entries.into_iter().map(parse).collect()
    }

    /// Reads the name, the reason, `drop`, and the deny rules beside it.
    fn layer(&self, key: &str, item: &Value, table: &DeTable, own_keys: &[&'static str]) -> Result<LayerSpec, Error> {
        let text = |key| table.get(key).map(|value| self.string(key, value, MAX_REASON_BYTES).map(String::from));
        let mut spec = LayerSpec {
            origin: self.origin(item.span().start),
            name: text("name").transpose()?,
            reason: text("reason").transpose()?,
            lists: vec![self.body_beside(key, table, Section::Loss, own_keys)?.lists],
            ..LayerSpec::default()
        };
        let Some(drop) = table.get("drop") else { return Ok(spec) };
        for item in drop.get_ref().as_array().map_or(std::slice::from_ref(drop), |items| items) {
            if let Some(table) = item.get_ref().as_table() {
                spec.lists.push(self.body_beside("drop", table, Section::Loss, &["verbs"])?.lists);
                spec.verbs.extend(self.patterns(table, "verbs", verb_pattern)?);
                continue;
            }
            let text = self.string("drop", item, MAX_RULE_BYTES)?;
            if !text.starts_with('!') && ![NET, SECRETS, WRITE].contains(&text) {
                let problem = format!(
                    "`{text}` cannot be dropped; write \"{NET}\", \"{SECRETS}\", \"{WRITE}\", an exception such as \
                     \"{KEEP_REGISTRIES}\", or rules such as {{ fs.deny_write = [\"src\"] }}"
                );
                return Err(self.error(item.span(), &problem));
            }
            spec.words.push(Entry { text: text.into(), span: item.span(), reason: None });
        }
        if let Some(first) = spec.words.first()
            && spec.words.iter().all(|word| word.text.starts_with('!'))
        {
            let problem = format!("this is an exception to nothing; drop \"{NET}\", \"{SECRETS}\" or \"{WRITE}\" too");
            return Err(self.error(first.span.clone(), &problem));
        }
        Ok(spec)
    }

    pub(crate) fn program(&self, item: &Value, table: &DeTable) -> Result<ProgramSpec, Error> {
        let is_set = |key| match table.get(key) {
            Some(value) => value.get_ref().as_bool().ok_or_else(|| self.type_error(key, value, "true or false")),
            None => Ok(false),
        };
        let variable = |text: String| Word::try_from(if text.contains('=') { text } else { text + "=*" });
        let spec = ProgramSpec {
            layer: self.layer("programs", item, table, &PROGRAM_KEYS)?,
            commands: self.patterns(table, "match", TryFrom::try_from)?,
            variables: self.patterns(table, "env", variable)?,
            not_in: self.optional_entries(table, "not_in")?,
            gate: match (is_set("refuse")?, is_set("ask")?) {
                (true, _) => Gate::Refuse,
                (false, true) => Gate::Ask,
                (false, false) => Gate::Open,
            },
        };
        let selects = !spec.commands.is_empty() || !spec.variables.is_empty();
        let problem = if table.contains_key("verbs") || !spec.layer.verbs.is_empty() {
            "a program that loses any right can call no verb; remove `verbs`"
        } else if spec.layer.name.is_some() && table.len() == 1 {
            return Ok(spec);
        } else if !selects {
            "this rule is for no command; add one, as in match = [\"git push **\"]"
        } else if spec.gate == Gate::Open && !spec.layer.drops_something() {
            "this rule does nothing; add `ask = true`, `refuse = true`, `drop` or a deny rule"
        } else {
            return Ok(spec);
        };
        Err(self.error(item.span(), problem))
    }

    pub(crate) fn switch(&self, item: &Value, table: &DeTable) -> Result<SwitchSpec, Error> {
        let wanted = "a list of URLs";
        let requests = table
            .get("http")
            .map(|value| value.get_ref().as_array().ok_or_else(|| self.type_error("http", value, wanted)));
        let requests = requests.transpose()?.into_iter().flatten();
        let spec = SwitchSpec {
            layer: self.layer("after", item, table, &SWITCH_KEYS)?,
            read: self.optional_entries(table, "read")?,
            connect: self.optional_entries(table, "connect")?,
            http: requests.map(|item| self.request_pattern(item)).collect::<Result<_, _>>()?,
            verbs: self.patterns(table, "verb", verb_pattern)?,
        };
        let problem = if spec.layer.name.is_some() && table.len() == 1 {
            return Ok(spec);
        } else if spec.read.is_empty() && spec.connect.is_empty() && spec.http.is_empty() && spec.verbs.is_empty() {
            "nothing throws this switch; add `read`, `connect`, `http` or `verb`"
        } else if !spec.layer.drops_something() {
            "this switch takes nothing away; add drop = [\"net\"], or another right"
        } else {
            return Ok(spec);
        };
        Err(self.error(item.span(), problem))
    }

    /// Reads a URL, or a table with a URL and methods. Without methods, every request matches.
    fn request_pattern(&self, item: &Value) -> Result<HttpRule, Error> {
        let mut url = item;
        let mut methods = vec!["*".into()];
        if let Some(table) = item.get_ref().as_table() {
            self.check_keys("http", table, ["url", "methods"])?;
            url = table.get("url").ok_or_else(|| self.error(item.span(), "`url` is missing"))?;
            if let Some(value) = table.get("methods") {
                methods = self.names("methods", value, |method| parse_method(method, true).map(drop))?;
            }
        }
        let url = self.string("http", url, MAX_RULE_BYTES)?.into();
        let written = HttpRuleSpec { origin: self.origin(item.span().start), url, methods, ..HttpRuleSpec::default() };
        let rule = HttpRule::try_from(written).and_then(|rule| match rule.site {
            Site::OfSecret => Err("this takes no variable; write the host".into()),
            _ if rule.written.methods.is_empty() => Err("this matches nothing; list a method".into()),
            _ => Ok(rule),
        });
        rule.map_err(|problem| self.error(item.span(), &format!("in `after.http`: {problem}")))
    }
}

impl LayerSpec {
    pub(crate) fn drops_something(&self) -> bool {
        let has_rules = self.lists.iter().flat_map(|lists| lists.values()).any(|entries| !entries.is_empty());
        has_rules || !self.words.is_empty() || !self.verbs.is_empty()
    }
}
