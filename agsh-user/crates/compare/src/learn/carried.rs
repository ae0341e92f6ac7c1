//! What the new manifest takes over from the old: no log shows that a deny, a variable or a limit is not needed.

use std::collections::BTreeSet;

use agsh_base::text;
use agsh_manifest::{AccessQuery, redacted};
use agsh_policy::decision::quote;
use agsh_policy::{Author, Kind, Limit, List, Pattern, Subject};

use crate::learn::draft::Draft;
use crate::learn::learner::{Teacher, has_rule};

/// Whether `pattern` is about any of `wants`.
fn touches(pattern: &Pattern, wants: &BTreeSet<AccessQuery>) -> bool {
    wants.iter().any(|want| match want {
        AccessQuery::Path(path, _) => pattern.compare(&Subject::path(path)).covered,
        AccessQuery::Abstract(name) => pattern.compare(&Subject::Abstract(name.as_bytes())).covered,
        _ => false,
    })
}

impl Teacher<'_> {
    pub(super) fn carry_over(&self, draft: &mut Draft) {
        let (own, given) = (self.own(), self.given.sealed());
        let is_carried =
            |list: &&List| list.author == Author::Manifest && !list.kind.grants() && list.kind != Kind::Proxied;
        own.lists.iter().filter(is_carried).for_each(|list| self.carry_list(draft, list));
        own.env_pass.iter().filter(|name| !given.env_pass.contains(name)).for_each(|name| draft.add("env.pass", name));
        for (name, value) in own.env_set.iter().filter(|(name, value)| given.env_set.get(*name) != Some(value)) {
            if redacted::hides_variable(own, name, value) {
                draft.left_out.push(format!("env.set.{name}"));
                continue;
            }
            let value = text::replace_path(value, &text::from_os(&own.workspace), "${workspace}");
            draft.values.insert(format!("env.set.{name}"), quote(&value));
        }
        for (verb, key, users) in [
            ("send_message", "messages.send", &own.messages_send),
            ("read_messages", "messages.receive", &own.messages_receive),
        ] {
            let is_used = self.trace.allowed.contains(&AccessQuery::Verb(verb.into()));
            users.iter().filter(|_| is_used).for_each(|user| draft.add(key, user));
        }
        for limit in Limit::ALL {
            if let Some(value) = own.limits.get(limit).filter(|&value| given.limits.get(limit) != Some(value)) {
                let shown = limit.show(value);
                draft
                    .values
                    .insert(limit.key().into(), if shown.parse::<f64>().is_ok() { shown } else { quote(&shown) });
            }
        }
    }

    /// A deny stays, with the exceptions that were used. A quiet rule stays if it was met.
    fn carry_list(&self, draft: &mut Draft, list: &List) {
        let (is_deny, quiet) = (list.kind.restricts(), &self.trace.quiet);
        let stays = |pattern: &&Pattern| {
            !has_rule(self.given.sealed(), list.kind, pattern) && (is_deny || touches(pattern, quiet))
        };
        let mut entries: Vec<_> = list.patterns().filter(stays).map(|pattern| self.spell(pattern)).collect();
        if is_deny || quiet.iter().any(|want| !matches!(want, AccessQuery::Path(..))) {
            entries.extend(list.blocks().map(ToString::to_string).chain(list.names().concat()));
        }
        if !entries.is_empty() {
            let exceptions = list.carved().filter(|pattern| !is_deny || touches(pattern, &self.trace.allowed));
            entries.extend(exceptions.map(|pattern| format!("!{}", self.spell(pattern))));
        }
        for entry in &entries {
            draft.add(list.kind.key(), entry);
        }
    }
}
