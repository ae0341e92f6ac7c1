//! Copies denies, variables and limits from the original manifest, because no log can show that they are unnecessary.

use std::collections::BTreeSet;

use agsh_base::text;
use agsh_manifest::{AccessQuery, redacted};
use agsh_policy::decision::quote;
use agsh_policy::{Author, Kind, Limit, List, Pattern, Subject};

use crate::learn::draft::Draft;
use crate::learn::learner::{Learner, has_rule};

/// Returns whether `pattern` covers the path or socket of any of `queries`.
fn touches(pattern: &Pattern, queries: &BTreeSet<AccessQuery>) -> bool {
    queries.iter().any(|query| match query {
        AccessQuery::Path(path, _) => pattern.compare(&Subject::path(path)).covered,
        AccessQuery::Abstract(name) => pattern.compare(&Subject::Abstract(name.as_bytes())).covered,
        _ => false,
    })
}

impl Learner<'_> {
    pub(super) fn carry_over(&self, draft: &mut Draft) {
        let original = self.original();
        let baseline = self.baseline.sealed();
        let is_carried =
            |list: &&List| list.author == Author::Manifest && !list.kind.grants() && list.kind != Kind::Proxied;
        for list in original.lists.iter().filter(is_carried) {
            self.carry_list(draft, list);
        }
        for name in original.env_pass.iter().filter(|name| !baseline.env_pass.contains(name)) {
            draft.add("env.pass", name);
        }
        for (name, value) in original.env_set.iter().filter(|(name, value)| baseline.env_set.get(*name) != Some(value))
        {
            if redacted::hides_variable(original, name, value) {
                draft.left_out.push(format!("env.set.{name}"));
                continue;
            }
            let value = text::replace_path(value, &text::from_os(&original.workspace), "${workspace}");
            draft.values.insert(format!("env.set.{name}"), quote(&value));
        }
        for (verb, key, users) in [
            ("send_message", "messages.send", &original.messages_send),
            ("read_messages", "messages.receive", &original.messages_receive),
        ] {
            if self.trace.allowed.contains(&AccessQuery::Verb(verb.into())) {
                for user in users {
                    draft.add(key, user);
                }
            }
        }
        for limit in Limit::ALL {
            if let Some(value) = original.limits.get(limit).filter(|&value| baseline.limits.get(limit) != Some(value)) {
                let shown = limit.show(value);
                let toml = if shown.parse::<f64>().is_ok() { shown } else { quote(&shown) };
                draft.values.insert(limit.key().into(), toml);
            }
        }
    }

    /// Copies one list. A deny is always kept, with only the exceptions that the run used. A quiet rule is kept only if
    /// it matched a denial.
    fn carry_list(&self, draft: &mut Draft, list: &List) {
        let is_deny = list.kind.restricts();
        let quiet = &self.trace.quiet;
        let stays = |pattern: &&Pattern| {
            !has_rule(self.baseline.sealed(), list.kind, pattern) && (is_deny || touches(pattern, quiet))
        };
        let mut entries: Vec<_> = list.patterns().filter(stays).map(|pattern| self.format_pattern(pattern)).collect();
        if is_deny || quiet.iter().any(|query| !matches!(query, AccessQuery::Path(..))) {
            entries.extend(list.blocks().map(ToString::to_string).chain(list.names().concat()));
        }
        if !entries.is_empty() {
            let exceptions = list.carved().filter(|pattern| !is_deny || touches(pattern, &self.trace.allowed));
            entries.extend(exceptions.map(|pattern| format!("!{}", self.format_pattern(pattern))));
        }
        for entry in &entries {
            draft.add(list.kind.key(), entry);
        }
    }
}
