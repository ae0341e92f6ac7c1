//! The git settings that a run may change. None of them starts a program or points git at other files.

use agsh_git::config::Entry;

use crate::git_guard::url;

#[derive(Clone, Copy)]
enum Value {
    /// Any text. git only stores or displays it.
    Text,
    /// A boolean, a number or the name of a mode.
    Word,
    /// A name that git may pass as a command's argument, so it must not look like an option.
    Ref,
    Url,
    /// One of these space-separated words.
    OneOf(&'static str),
}

const OFF: Value = Value::OneOf("false no off 0");
/// The allowed rebase modes. `interactive` is left out because it starts an editor.
const REBASE: Value = Value::OneOf("true false merges");

/// Each row has a section (with `.*` if it takes a subsection), its allowed keys in lower case, and their allowed
/// values.
const ALLOWED: &[(&str, &str, Value)] = &[
    ("core", "repositoryformatversion filemode bare logallrefupdates symlinks ignorecase", Value::Word),
    ("core", "precomposeunicode autocrlf safecrlf eol quotepath abbrev compression longpaths", Value::Word),
    ("core", "sparsecheckout sparsecheckoutcone untrackedcache preloadindex commitgraph", Value::Word),
    ("extensions", "objectformat refstorage worktreeconfig", Value::Word),
    ("index", "sparse version", Value::Word),
    ("init", "defaultbranch", Value::Ref),
    ("user", "name email", Value::Text),
    ("author", "name email", Value::Text),
    ("committer", "name email", Value::Text),
    // `remotes.rs` restricts these further.
    ("remote.*", "url", Value::Url),
    ("remote.*", "fetch partialclonefilter", Value::Ref),
    ("remote.*", "mirror prune promisor skipfetchall addedbyrun", Value::Word),
    ("remote.*", "tagopt", Value::OneOf("--tags --no-tags")),
    ("branch", "autosetupmerge autosetuprebase", Value::Word),
    ("branch.*", "remote pushremote", Value::Url),
    ("branch.*", "merge", Value::Ref),
    ("branch.*", "rebase", REBASE),
    ("branch.*", "description", Value::Text),
    // Metadata that other tools store. git renames and deletes it along with its branch or remote.
    ("branch.*", "vscode-merge-base gh-merge-base github-pr-base-branch github-pr-owner-number", Value::Ref),
    ("remote.*", "gh-resolved", Value::Ref),
    ("submodule.*", "url", Value::Url),
    ("submodule.*", "active", Value::Word),
    ("submodule.*", "update", Value::OneOf("checkout rebase merge none")),
    // The other modes push additional branches, or push to a different branch name.
    ("push", "default", Value::OneOf("simple current nothing")),
    ("push", "autosetupremote followtags", Value::Word),
    ("pull", "ff", Value::Word),
    ("pull", "rebase", REBASE),
    ("fetch", "prune", Value::Word),
    ("merge", "ff conflictstyle renames", Value::Word),
    ("rebase", "autosquash autostash updaterefs", Value::Word),
    ("rerere", "enabled autoupdate", Value::Word),
    ("diff", "algorithm renames", Value::Word),
    ("color", "ui", Value::Word),
    ("advice", "detachedhead", Value::Word),
    ("gc", "auto autodetach", Value::Word),
    ("maintenance", "auto", OFF),
    ("commit", "gpgsign", OFF),
    ("tag", "gpgsign", OFF),
    ("lfs", "repositoryformatversion", Value::Word),
];

/// Whether `proposed` differs from `present` only in allowed settings.
///
/// All other settings must keep their values and their order. The last value of a key wins, so removing or moving an
/// entry could reactivate a value that it overrides, from this file or from an included one.
pub(crate) fn permits(present: &[Entry], proposed: &[Entry]) -> bool {
    let fixed = |entries| <[Entry]>::iter(entries).filter(|entry| !is_allowed(entry));
    // An existing `extensions.worktreeConfig` must keep its value, since without it git would not read
    // `config.worktree`.
    let mut switches = present.iter().filter(|entry| entry.key == b"extensions.worktreeconfig");
    let last_switch = proposed.iter().rfind(|entry| entry.key == b"extensions.worktreeconfig");
    fixed(present).eq(fixed(proposed)) && switches.next_back().is_none_or(|switch| Some(switch) == last_switch)
}

fn is_allowed(entry: &Entry) -> bool {
    let Some((head, key)) = str::from_utf8(&entry.key).ok().and_then(|key| key.rsplit_once('.')) else { return false };
    let section = match head.split_once('.') {
        None => head.into(),
        Some(("remote", name)) if !url::is_safe(name) => return false,
        Some((_, name)) if !Value::Ref.fits(name) => return false,
        Some((section, _)) => format!("{section}.*"),
    };
    let rule = ALLOWED
        .iter()
        .find(|(rule_section, keys, _)| *rule_section == section && keys.split(' ').any(|known| known == key));
    rule.is_some_and(|&(_, _, value)| match &entry.value {
        // A key with no value means true.
        None => matches!(value, Value::Word),
        Some(_) if matches!(value, Value::Text) => true,
        // Versions of git disagree only on values that contain a tab, and none of these types accepts a tab.
        Some(text) => str::from_utf8(&text.kept).is_ok_and(|text| value.fits(text)),
    })
}

impl Value {
    fn fits(self, text: &str) -> bool {
        match self {
            Self::Text => true,
            Self::Word => text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'),
            Self::Ref => !text.starts_with('-') && !text.contains(char::is_control),
            Self::Url => url::is_safe(text),
            Self::OneOf(words) => words.split(' ').any(|word| word == text),
        }
    }
}

#[cfg(test)]
mod tests {
    use agsh_git::config;

    pub(crate) fn permits(present: &[u8], proposed: &[u8]) -> bool {
        config::parse(present).zip(config::parse(proposed)).is_some_and(|(old, new)| super::permits(&old, &new))
    }

    #[test]
    fn each_refused_setting_has_a_similar_allowed_one() {
        for (refused, allowed) in [
            ("[core]fsmonitor=./x", "[core]filemode=true"),
            ("[CORE]\nHooksPath=x", "[CORE]\nFileMode"),
            ("[core]worktree=/", "[core]bare=false"),
            ("[core \"x\"]bare=false", "[branch \"x\"]rebase=true"),
            ("[include]path=x", "[user]name=include.path"),
            ("[user]name=a\n[alias]st=!x", "[user]name=a\\\n[alias]st=!x"),
            ("[user]name=a #\\\n[alias]st=!x", "[user]name=a #[alias]st=!x"),
            ("[remote.a]uploadpack=x", "[remote.a]url=x"),
            ("[remote \"a\"]url=ext::x", "[remote \"a\"]url=ext:x"),
            ("[remote \"ext::x\"]prune", "[remote \"x.y\"]prune"),
            ("[remote \"a\"]url", "[remote \"a\"]mirror"),
            ("[branch \"a\"]remote=--upload-pack=x", "[branch \"a\"]remote=."),
            ("[branch \"a\"]mergeoptions=-sx", "[branch \"a\"]merge=refs/heads/a"),
            ("[submodule \"a\"]update=!x", "[submodule \"a\"]update=merge"),
            ("[extensions]refstorage=files:///x", "[extensions]refstorage=files"),
            ("[remote \"a\"]pushurl=x", "[remote \"a\"]fetch=x"),
            ("[push]default=matching", "[push]default=current"),
            ("[commit]gpgsign", "[commit]gpgsign=false"),
            ("[user]name=\"a", "[user]name=\"a\""),
        ] {
            assert!(!permits(b"", refused.as_bytes()), "{refused}");
            assert!(permits(b"", allowed.as_bytes()), "{allowed}");
        }
    }

    #[test]
    fn other_settings_stay_as_they_are() {
        let present = b"[include]path=a\n[core]pager=b\npager=c\n[user]name=d";
        assert!(permits(present, b"[user]email=e\n[include]\n\tpath = \"a\"\n[core]pager=b\nbare=no\npager=c"));
        for proposed in [
            "[include]path=a\n[core]pager=b",
            "[include]path=a\n[core]pager=c\npager=b",
            "[core]pager=b\npager=c\n[include]path=a",
            "[include]path=a\n[core]pager=b\npager=c\npager=b",
            "[include]path=a\n[core]pager=b\npager=cc",
        ] {
            assert!(!permits(present, proposed.as_bytes()), "{proposed}");
        }
        assert!(!permits(b"[unreadable", b""));
    }
}

#[cfg(test)]
mod fuzz {
    use agsh_git::config::{self, Entry};

    use crate::git_guard::allowlist::tests::permits;

    /// Serializes one entry under its own section header, with the subsection and the value quoted.
    fn rewrite(entry: &Entry) -> Vec<u8> {
        let quote = |text: &[u8]| {
            let spell = |byte: &u8| match byte {
                b'\n' => b"\\n".to_vec(),
                b'"' | b'\\' => vec![b'\\', *byte],
                _ => vec![*byte],
            };
            [vec![b'"'], text.iter().flat_map(spell).collect(), vec![b'"']].concat()
        };
        let (head, key) = entry.key.split_at(entry.key.iter().rposition(|&byte| byte == b'.').unwrap());
        let header = match head.iter().skip(1).position(|&byte| byte == b'.') {
            Some(dot) => [&head[..=dot], b" ", &quote(&head[dot + 2..])].concat(),
            None => head.to_vec(),
        };
        let value = entry.value.as_ref().map(|text| [b"=", &quote(&text.kept)[..]].concat()).unwrap_or_default();
        [b"[", &header[..], b"]", &key[1..], &value, b"\n"].concat()
    }

    /// The verdict depends only on a file's parsed meaning, and no preceding text can hide a setting that starts a
    /// program.
    #[test]
    fn git_config() {
        let seeds = [
            "[core]\n\tbare = false ; c\n[remote \"o\"]\r\n\turl = ssh://git@[::1]:22/a\n\tprune",
            "\u{feff}[user] name = \"a \\\"b\\\"\" \\\n c\n[branch.x]merge=y\n[alias]st=!x",
        ];
        agsh_fuzz::run(&seeds, "[ ] \" \\ \n \r\n \t # ; = . :: - [core] pager", |input| {
            let Some(entries) = config::parse(input) else { return assert!(!permits(b"", input)) };
            assert!(permits(input, input));
            let plain: Vec<u8> = entries.iter().flat_map(rewrite).collect();
            let meaning = |entry: Entry| (entry.key, entry.value.map(|text| text.kept));
            assert!(config::parse(&plain).unwrap().into_iter().map(meaning).eq(entries.into_iter().map(meaning)));
            assert_eq!(permits(b"", &plain), permits(b"", input));
            assert!(!permits(input, &[input, b"\n\n[core]pager=x"].concat()));
        });
    }
}
