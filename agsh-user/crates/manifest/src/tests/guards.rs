//! Tests that the kernel's table, which combines two automata, agrees with the evaluator, which reads all rules at
//! once.

use std::fs;
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use agsh_base::home::Home;
use agsh_policy::compile::compile;
use agsh_policy::{Evaluator, Mounts, Source};
use proptest::collection::vec;
use proptest::prop_assert_eq;
use proptest::sample::select;
use proptest::test_runner::TestRunner;

use crate::files::Request;
use crate::seal::seal;
use crate::tests::fixtures::seeded;

const MANIFEST: &str = r#"version = 1
extends = ["engineer"]
unguard = ["src/.vscode"]
fs.deny = ["**/vault/key", "!src/vault"]
fs.deny_write = ["**/hooks/a", ".git/refs/ab", ".claude/src"]
fs.vetted = ["**/a/config"]
"#;
/// Path prefixes that make the generated paths reach deeply nested rules.
const STARTS: &[&str] =
    &["", "src", ".git", ".git/objects", ".git/worktrees/a", ".git/modules/a", "src/a.git", ".claude"];
const NAMES: &[&str] = &[
    "a",
    "ab",
    "src",
    "vault",
    "key",
    "node_modules",
    ".git",
    "a.git",
    "HEAD",
    "config",
    "hooks",
    "objects",
    "refs",
    "logs",
    "agsh",
    "a.lock",
    "a.sample",
    ".claude",
    ".vscode",
    "settings.json",
    ".mcp.json",
    ".env",
    ".husky",
    "agsh.toml",
];

#[test]
fn the_table_and_the_evaluator_agree_under_every_guard() {
    let dir = tempfile::tempdir().unwrap();
    let workspace = dir.path().canonicalize().unwrap();
    for git_dir in [".git", ".git/modules/a"].map(|name| workspace.join(name)) {
        fs::create_dir_all(git_dir.join("objects")).unwrap();
        fs::create_dir_all(git_dir.join("refs")).unwrap();
        fs::write(git_dir.join("HEAD"), "ref: refs/heads/main\n").unwrap();
    }
    fs::create_dir_all(workspace.join("src/.claude")).unwrap();
    for file in [".env", ".mcp.json", "src/.claude/settings.json"] {
        fs::write(workspace.join(file), "a").unwrap();
    }
    let source = Source::new("m.toml".into(), MANIFEST);
    let user_home = Path::new("/home/someone");
    let request = Request {
        manifest: Some(&source),
        roles: &[],
        workspace: &workspace,
        tilde: user_home,
        user_home,
        chosen_by: &[],
    };
    let (sealed, _) = seal(&request, &Home::at(Path::new("/nonexistent"))).unwrap();
    let table = compile(&sealed, &Mounts::parse(b"1 0 0:1 / / rw - ext4 /dev/sda rw\n").unwrap()).unwrap();
    assert_ne!(table.device(1).unwrap().guard_start(), 0);
    let evaluator = Evaluator::new(sealed).unwrap();

    let tops = [workspace.clone(), "/tmp".into(), user_home.into()];
    let paths = (select(tops.to_vec()), select(STARTS), vec(select(NAMES), 1..4));
    let agree = |(top, start, names): (PathBuf, &str, Vec<&str>)| {
        let path = top.join(start).join(names.join("/"));
        prop_assert_eq!(table.rights(1, path.as_os_str().as_bytes()), evaluator.rights(&path), "{:?}", path);
        Ok(())
    };
    TestRunner::new(seeded(10_000)).run(&paths, agree).unwrap();
}
