//! The canonical form of a manifest as it is logged: without the values of `env.set` and without credentials in URLs.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use agsh_base::{hash, text};
use agsh_credentials::REDACTED;
use agsh_credentials::find::{self, Source};
use agsh_policy::http::{check_secret_name, placeholder};
use agsh_policy::{SHIPPED, SealedManifest};
use serde_json::Value;

/// The name and unexpanded value of each variable that a shipped role sets. These are public, so the log keeps them.
static SHIPPED_VARIABLES: LazyLock<BTreeSet<(String, String)>> = LazyLock::new(|| {
    let mut variables = BTreeSet::new();
    // Parsing is skipped for the roles that cannot have an `env.set`.
    let texts = SHIPPED.iter().map(|(_, text)| text).filter(|text| text.contains("set"));
    for role in texts.filter_map(|text| text.parse::<toml::Table>().ok()) {
        let tables = [role.get("env"), role.get("engine").and_then(|engine| engine.get("env"))];
        let set = tables.into_iter().filter_map(|env| env?.get("set")?.as_table()).flatten();
        variables.extend(set.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.into()))));
    }
    variables
});

/// Returns whether this value of `env.set` is redacted in the log. Every value is, except for a secret's placeholder
/// and a value that a shipped role sets.
pub fn hides_variable(sealed: &SealedManifest, name: &str, value: &str) -> bool {
    if value.strip_prefix(&placeholder("")).is_some_and(|secret| check_secret_name(secret).is_ok()) {
        return false;
    }
    let workspace = text::from_os(&sealed.workspace);
    !SHIPPED_VARIABLES
        .iter()
        .any(|(known, written)| known == name && written.replace("${workspace}", &workspace) == value)
}

/// Returns [`SealedManifest::canonical`] with each redacted value replaced by [`REDACTED`].
pub fn canonical(sealed: &SealedManifest) -> String {
    let mut form = sealed.canonical_form();
    redact(sealed, &mut form);
    form.to_string()
}

fn redact(sealed: &SealedManifest, form: &mut Value) {
    for (name, value) in form["env"]["set"].as_object_mut().into_iter().flatten() {
        if value.as_str().is_none_or(|value| hides_variable(sealed, name, value)) {
            *value = REDACTED.into();
        }
    }
    for (_, server) in form.get_mut("servers").and_then(Value::as_object_mut).into_iter().flatten() {
        if let Some(rights) = server.get_mut("sandbox") {
            redact(sealed, rights);
        }
        if let Some(words) = server.get_mut("command") {
            let given: Vec<String> = serde_json::from_value(words.take()).unwrap_or_default();
            *words = find::redact_command(&given, |_| Vec::new()).into();
        }
        if let Some(url) = server.get_mut("url") {
            *url = find::redact(url.as_str().unwrap_or_default(), Source::Name).into();
        }
    }
    for key in ["http", "model", "registries", "agent"] {
        for line in form.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten() {
            *line = find::redact(line.as_str().unwrap_or_default(), Source::Name).into();
        }
    }
    if let Some(engine) = form.get_mut("engine") {
        redact(sealed, engine);
    }
}

/// Returns the manifest's hash, which is the SHA-256 of [`canonical`] in hexadecimal.
pub fn sha256(sealed: &SealedManifest) -> String {
    hash::sha256_hex(canonical(sealed))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use agsh_base::home::Home;
    use agsh_compare::canonical;

    use super::*;
    use crate::files::Request;
    use crate::seal::seal;

    fn sealed(value: &str) -> SealedManifest {
        let text = format!(
            "version = 1\nextends = ['python']\nenv.set = {{ PIN = '{value}', UV_CACHE_DIR = '/{value}', T = '${{secret:a}}' }}\n\
             net.http = [{{ url = 'https://a.test/?kind=x&key={value}', secret = 'a' }}]\nengine.env.set.E = '{value}'"
        );
        let manifest = agsh_policy::Source::new("agsh.toml".into(), &text);
        let top = Path::new("/nonexistent");
        let workspace = Path::new("/usr/share");
        let tilde = &top.join("home");
        let request =
            Request { manifest: Some(&manifest), roles: &[], workspace, tilde, user_home: tilde, chosen_by: &[] };
        seal(&request, &Home::at(&top.join("agsh"))).unwrap().0
    }

    #[test]
    fn neither_the_logged_form_nor_its_hash_depends_on_a_hidden_value() {
        let one = sealed("1234");
        let other = sealed("56789");
        assert_eq!((canonical(&one), sha256(&one)), (canonical(&other), sha256(&other)));
        assert_ne!(one.canonical(), other.canonical());
        let recalled = canonical::parse(&canonical(&one), None).unwrap();
        assert_eq!((&*recalled.env_set["PIN"], &*recalled.env_set["T"]), (REDACTED, "agsh-placeholder-a"));
        assert_eq!(recalled.env_set["PIP_DISABLE_PIP_VERSION_CHECK"], "1");
    }
}
