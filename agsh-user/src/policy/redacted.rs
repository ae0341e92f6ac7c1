//! The canonical form as the log has it: without the values of `env.set`, or credentials in URLs.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde_json::Value;

use super::http::{check_secret_name, placeholder};
use super::roles::SHIPPED;
use super::sealed::Sealed;
use crate::credentials::{self, MARK, Source};
use crate::text;

/// Each variable that a shipped role sets, with its value as written. Anyone can read those.
static SHIPPED_VARIABLES: LazyLock<BTreeSet<(String, String)>> = LazyLock::new(|| {
    let mut variables = BTreeSet::new();
    for role in
        SHIPPED.iter().filter(|(_, text)| text.contains("set")).filter_map(|(_, text)| text.parse::<toml::Table>().ok())
    {
        let tables = [role.get("env"), role.get("engine").and_then(|engine| engine.get("env"))];
        let set = tables.into_iter().filter_map(|env| env?.get("set")?.as_table()).flatten();
        variables.extend(set.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.into()))));
    }
    variables
});

impl Sealed {
    /// Whether the log leaves out this value of `env.set`. It keeps a secret's placeholder, and a shipped role's value.
    pub fn hides_variable(&self, name: &str, value: &str) -> bool {
        if value.strip_prefix(&placeholder("")).is_some_and(|secret| check_secret_name(secret).is_ok()) {
            return false;
        }
        let workspace = text::from_os(&self.workspace);
        !SHIPPED_VARIABLES
            .iter()
            .any(|(known, written)| known == name && written.replace("${workspace}", &workspace) == value)
    }

    /// [`Self::canonical`] with a mark in place of what the log leaves out.
    pub fn redacted(&self) -> String {
        let mut form = self.canonical_form();
        self.redact(&mut form);
        form.to_string()
    }

    fn redact(&self, form: &mut Value) {
        for (name, value) in form["env"]["set"].as_object_mut().into_iter().flatten() {
            if value.as_str().is_none_or(|value| self.hides_variable(name, value)) {
                *value = MARK.into();
            }
        }
        for key in ["http", "model"] {
            for line in form.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten() {
                *line = credentials::hide(line.as_str().unwrap_or_default(), Source::Name).into();
            }
        }
        if let Some(engine) = form.get_mut("engine") {
            self.redact(engine);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::home::Home;
    use crate::policy::{Request, seal};

    fn sealed(value: &str) -> Sealed {
        let text = format!(
            "version = 1\nextends = ['python']\nenv.set = {{ PIN = '{value}', UV_CACHE_DIR = '/{value}', T = '${{secret:a}}' }}\n\
             net.http = [{{ url = 'https://a.test/?kind=x&key={value}', secret = 'a' }}]\nengine.env.set.E = '{value}'"
        );
        let (manifest, top) =
            (crate::policy::Source::new("agsh.toml".into(), &text), std::path::Path::new("/nonexistent"));
        let (workspace, tilde) = (std::path::Path::new("/usr/share"), &top.join("home"));
        let request =
            Request { manifest: Some(&manifest), roles: &[], workspace, tilde, user_home: tilde, chosen_by: &[] };
        seal(&request, &Home::at(&top.join("agsh"))).unwrap().0
    }

    #[test]
    fn neither_the_logged_form_nor_its_hash_depends_on_a_hidden_value() {
        let (one, other) = (sealed("1234"), sealed("56789"));
        assert_eq!((one.redacted(), one.sha256()), (other.redacted(), other.sha256()));
        assert_ne!(one.canonical(), other.canonical());
        let recalled = Sealed::from_canonical(&one.redacted(), None).unwrap();
        assert_eq!((&*recalled.env_set["PIN"], &*recalled.env_set["T"]), (MARK, "agsh-placeholder-a"));
        assert_eq!(recalled.env_set["PIP_DISABLE_PIP_VERSION_CHECK"], "1");
    }
}
