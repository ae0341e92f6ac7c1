//! The values that are hidden in one run's events, in addition to its user's long secrets.

use std::collections::BTreeMap;
use std::ops::Range;

use agsh_api::token::MIN_BYTES;
use agsh_base::error::{Context as _, Result};
use agsh_credentials::names::is_credential_name;
use agsh_egress::Vault;
use agsh_egress::scrub::is_distinctive;
use agsh_ipc::run::RunRecord;
use agsh_manifest::redacted;
use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

/// The value of a variable with an ordinary name is hidden if it is this long and has a digit. That leaves words such
/// as `production` alone.
const MIN_SUSPICIOUS_BYTES: usize = 8;

pub(crate) struct HiddenValues {
    values: AhoCorasick,
    /// For each value, whether it is also hidden inside a longer word or a path.
    is_anywhere: Vec<bool>,
}

impl HiddenValues {
    /// Collects the values of `env.set` that could be credentials, and the short secrets that the run was given. The
    /// user's other short secrets are left out: a run reads its own calls back from the log, so it could test guesses
    /// at them.
    pub(crate) fn of(record: &RunRecord, vault: Option<&Vault>) -> Result<Option<Self>> {
        let sealed = &record.sealed;
        let variables = || sealed.rights_of_all_sandboxes().flat_map(|sealed| &sealed.env_set);
        let mut values = BTreeMap::new();
        for (name, value) in variables().filter(|(name, value)| redacted::hides_variable(sealed, name, value)) {
            let is_suspicious = is_distinctive(value)
                || (value.len() >= MIN_SUSPICIOUS_BYTES && value.contains(|c: char| c.is_ascii_digit()));
            if is_credential_name(name) && value.len() >= MIN_BYTES {
                values.insert(value.as_str(), is_distinctive(value));
            } else if is_suspicious && !value.starts_with('/') {
                values.entry(value.as_str()).or_insert(false);
            }
        }
        let named = sealed.secrets();
        // This does not apply to a child, whose parent chooses its command and variables and could put guesses there.
        let is_given = |value: &str| {
            let mut given =
                record.command.iter().chain(record.scope.values()).chain(variables().map(|(_, value)| value));
            record.parent.is_none() && given.any(|text| text.contains(value))
        };
        for (name, value) in vault.into_iter().flat_map(Vault::values) {
            if !is_distinctive(value) && (named.contains(name) || is_given(value)) {
                values.insert(value, false);
            }
        }
        Self::new(&values)
    }

    /// Collects all of a user's short secrets, for an event that no run has influenced.
    pub(crate) fn short_secrets(vault: &Vault) -> Result<Option<Self>> {
        Self::new(
            &vault.values().filter(|(_, value)| !is_distinctive(value)).map(|(_, value)| (value, false)).collect(),
        )
    }

    fn new(values: &BTreeMap<&str, bool>) -> Result<Option<Self>> {
        if values.is_empty() {
            return Ok(None);
        }
        let mut builder = AhoCorasick::builder();
        builder.kind(Some(AhoCorasickKind::ContiguousNFA)).match_kind(MatchKind::LeftmostLongest);
        let is_anywhere = values.values().copied().collect();
        Ok(Some(Self { values: builder.build(values.keys()).context("cannot prepare to redact events")?, is_anywhere }))
    }

    /// Finds the values in `text`. A short value counts only as a whole word: with the password `admin`, a mark in
    /// `/home/admin` would give the password away.
    pub(crate) fn find(&self, text: &str) -> Vec<Range<usize>> {
        let continues_word = |c: char| c.is_alphanumeric() || matches!(c, '/' | '_');
        let stands_alone = |at: &Range<usize>| {
            !text[..at.start].ends_with(continues_word) && !text[at.end..].starts_with(continues_word)
        };
        let found = self
            .values
            .find_iter(text)
            .filter(|found| self.is_anywhere[found.pattern()] || stands_alone(&found.range()));
        found.map(|found| found.range()).collect()
    }

    pub(crate) fn find_distinctive(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        self.values.find_iter(text).filter(|found| self.is_anywhere[found.pattern()]).map(|found| found.range())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use agsh_credentials::REDACTED;
    use agsh_credentials::find::replace;

    #[test]
    fn a_short_value_is_hidden_only_as_a_word_and_a_long_one_anywhere() {
        let values = HiddenValues::new(&[("admin", false), ("0123456789ab", true)].into()).unwrap().unwrap();
        let text = "/home/admin administer x:admin@y /x0123456789ab";
        assert_eq!(replace(text, values.find(text)), format!("/home/admin administer x:{REDACTED}@y /x{REDACTED}"));
    }
}
