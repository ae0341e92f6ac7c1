use std::path::{Path, PathBuf};

use agsh_common::rights::Rights;
use agsh_manifest::query;
use tempfile::TempDir;

use super::*;
use crate::canonical;
use crate::temp_names::temp_name_glob;

/// A workspace with some files, and a manifest that was sealed there.
struct Fixture {
    top: TempDir,
    original: SealedManifest,
    trace: Trace,
}

fn sealed(top: &TempDir, text: &str) -> SealedManifest {
    let source = Source::received("m", text).unwrap();
    let nowhere = Path::new("/nonexistent");
    let manifest = Some(&source);
    let workspace = &top.path().join("ws");
    let request = Request { manifest, roles: &[], workspace, tilde: nowhere, user_home: nowhere, chosen_by: &[] };
    seal(&request, &Home::at(&top.path().join("home"))).unwrap().0
}

impl Fixture {
    fn new(more: &str, directories: &[&str]) -> Self {
        let top = TempDir::new().unwrap();
        for dir in directories {
            std::fs::create_dir_all(top.path().join("ws").join(dir)).unwrap();
        }
        let original = sealed(&top, &format!("version = 1\nextends = ['engineer']\n{more}"));
        Self { original: canonical::parse(&original.canonical(), None).unwrap(), top, trace: Trace::default() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.original.workspace.join(name).components().collect()
    }

    fn used(&mut self, need: Rights, names: &[&str]) {
        let queries: Vec<_> = names.iter().map(|name| AccessQuery::Path(self.path(name), need)).collect();
        self.trace.allowed.extend(queries);
    }

    fn created(&mut self, names: &[&str]) {
        self.used(Rights::WRITE_DIR, names);
        self.trace.created.extend(names.iter().map(|name| self.original.workspace.join(name)));
    }

    fn moved(&mut self, from: &str, to: &str) {
        self.created(&[from, to]);
        self.trace.removed.insert(self.path(from));
        self.trace.moves.push((self.path(from), self.path(to)));
    }

    /// Learns a manifest. Returns it with a function that tells whether it grants a right on a path.
    fn learn(&self) -> (Learned, impl Fn(Rights, &str) -> bool) {
        let learned = learn(&self.trace, &self.original, &Home::at(&self.top.path().join("home")), "a test").unwrap();
        assert!(
            learned.missing.is_empty() && learned.warnings.iter().all(|warning| warning.contains("env.set")),
            "{}",
            learned.manifest
        );
        let evaluator = Evaluator::new(sealed(&self.top, &learned.manifest)).unwrap();
        (learned, move |need, name: &str| {
            query::decide(&evaluator, &AccessQuery::Path(self.path(name), need), &self.original).unwrap().allowed
        })
    }
}

#[test]
fn a_build_gets_its_own_files_and_no_others() {
    let more = "fs = { read = ['/srv/docs'], deny = ['**/.env*', '!**/.env.example', '!**/.env.test'] }\n\
                limits.memory = '1GiB'\nenv.set.OUT = '${workspace}/out'";
    let mut fixture = Fixture::new(more, &["src", "out"]);
    fixture.used(
        Rights::READ,
        &[".", "Makefile", "src/a.c", "src/b,c d ", ".env.example", "/usr/include/stdio.h", "/tmp/x"],
    );
    fixture.used(Rights::EXEC, &["/usr/bin/make", "/usr/bin/env", "out/app"]);
    fixture.moved("outAb12Cd", "out");
    fixture.created(&["out/app"]);
    fixture.trace.allowed.insert(AccessQuery::Verb("exec_command".into()));
    let (learned, allows) = fixture.learn();
    let expected = r#"# a test
version = 1
extends = ["base", "git"]
verbs = ["exec_command"]

[fs]
list = ["${workspace}"]
read = ["${workspace}/src/b,c d /", "${workspace}/{.env.example,Makefile}", "${workspace}/src/a.c"]
write = ["${workspace}/{out,out??????}"]
deny = [
    "${git_dir}", # the role git would let it be read
    "${workspace}/**/.env*",
    "!${workspace}/**/.env.example",
]

[exec]
allow = ["${workspace}/{out,out??????}", "/usr/bin/{env,make}"]

[limits]
memory = "1024MiB"
"#;
    assert_eq!(learned.manifest, expected);
    assert!(learned.warnings.iter().any(|warning| warning.contains("env.set.OUT")));
    assert!(allows(Rights::WRITE, "out/other") && allows(Rights::WRITE_DIR, "outZZZZZZ"));
    for untouched in ["notes", "src", "src/c.c", "out/.env", ".git/config"] {
        assert!(!allows(Rights::READ, untouched), "{untouched}");
    }
    let is_unused = |entry: &str| learned.unused.iter().any(|unused| unused == entry);
    assert!(is_unused("fs.read \"/srv/docs\"") && is_unused("exec.allow \"/tmp\""), "{:?}", learned.unused);
    assert!(!is_unused("exec.allow \"/usr/bin\"") && !is_unused("fs.write \"${workspace}\""));
}

#[test]
fn a_directory_stands_for_files_that_are_too_many_and_says_so() {
    let mut fixture = Fixture::new("", &["vendor"]);
    let names: Vec<_> = (0..300).map(|number| format!("vendor/{}/{number}.c", number % 50)).collect();
    fixture.used(Rights::READ, &names.iter().map(String::as_str).chain(["Makefile"]).collect::<Vec<_>>());
    let (learned, allows) = fixture.learn();
    assert!(learned.manifest.contains("\"${workspace}/vendor\", # too many"), "{}", learned.manifest);
    assert!(!allows(Rights::READ, "notes"));
}

#[test]
fn the_network_is_narrowed_to_what_was_reached() {
    let more = "[net]\nconnect = ['10.0.0.0/8:*', '*.example.org:22', 'idle.test:1']\nlisten = ['0.0.0.0:*']\n\
                http = [{ url = 'https://h.test/**', methods = ['*'], secret = 's' }]";
    let mut fixture = Fixture::new(more, &["src"]);
    let request = AccessQuery::Request("GET".into(), "https://h.test/a?key=*".into());
    fixture.trace.http_rules.insert(request.clone(), "m:6: net.http \"https://h.test/**\"".into());
    let connect = AccessQuery::Connect("10.0.0.2:5432".into());
    let listen = AccessQuery::Listen("0.0.0.0:80".into());
    fixture.trace.allowed.extend([request, connect, listen, AccessQuery::Lookup("git.example.org".into())]);
    let (learned, _) = fixture.learn();
    let expected = r#"[net]
connect = ["10.0.0.2:5432", "git.example.org:22"]
http = [{ url = "https://h.test/a", methods = ["GET"], secret = "s" }]
listen = ["0.0.0.0/32:80"]
"#;
    assert!(learned.manifest.contains(expected), "{}", learned.manifest);
    let net: Vec<_> =
        learned.unused.iter().filter(|unused| unused.starts_with("net.") || unused.contains("trust")).collect();
    assert_eq!(net, ["net.connect \"tcp://idle.test:1\""]);
}

#[test]
fn only_what_looks_random_in_a_temporary_name_becomes_a_wildcard() {
    for (name, glob) in [
        ("stAb3xYz", "st??????"),
        ("ccK9fooq.s", "cc??????.s"),
        ("tmpa_bcdefg.txt", "tmp????????.txt"),
        ("m.pyc.140234", "m.pyc.[0-9]*"),
        (".0123456789abcdef", ".[0-9a-f]*"),
        ("Makefile.tmp", "Makefile.tmp"),
        ("é[1].lock", r"é\[1\].lock"),
    ] {
        assert_eq!(temp_name_glob(name), glob);
    }
}
