//! Tests of the kernel's table for cases that the property tests do not generate.

use std::ffi::OsStr;
use std::fmt::Write as _;
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use agsh_base::home::Home;
use agsh_common::rights::Rights;
use agsh_common::table::{ABSTRACT_SOCKETS, Device, Table};
use agsh_policy::compile::compile;
use agsh_policy::error::Error;
use agsh_policy::{Access, AutomatonCache, Evaluator, Mounts, SHIPPED, SealedManifest, Source};
use zerocopy::{FromZeros as _, IntoBytes as _};

use crate::files::Request;
use crate::seal::seal;
use crate::tests::fixtures::bare;

const ROOT: &str = "1 0 0:1 / / rw - ext4 /dev/sda rw\n";

fn mounts(more: &str) -> Mounts {
    Mounts::parse(format!("{ROOT}{more}").as_bytes()).unwrap()
}

#[test]
fn a_wildcard_for_one_character_takes_a_whole_one() {
    let cases: &[(&str, &[u8], bool)] = &[
        ("?", "é".as_bytes(), true),
        ("??", "é".as_bytes(), false),
        ("*??", "語".as_bytes(), false),
        ("a?b", "a🦀b".as_bytes(), true),
        ("[^a]", "語".as_bytes(), true),
        ("[a-z]", "é".as_bytes(), false),
        ("caf?", b"caf\xe9", true),
        ("[^.]*", b"\x80abc", true),
        ("*.key", b"\xff\xfe.key", true),
        ("é", b"\xe9", false),
        ("[]]", b"]", true),
        ("*", b".hidden", true),
    ];
    for &(glob, name, expected) in cases {
        let sealed = bare(&[format!("fs.read = ['/{glob}']")]);
        let path = [b"/", name].concat();
        assert_eq!(compile(&sealed, &mounts("")).unwrap().rights(1, &path) == Rights::READ, expected, "{glob}");
        let access = Access::Path { path: OsStr::from_bytes(&path).into(), need: Rights::READ };
        assert_eq!(Evaluator::new(sealed).unwrap().decide(&access).allowed, expected, "{glob}");
    }
}

#[test]
fn abstract_sockets_match_by_whole_name() {
    let sealed = bare(&["net.unix = ['@app-*', '!@app-admin', '@one', '/run']\nnet.deny = ['@*/secret']"]);
    let table = compile(&sealed, &mounts("")).unwrap();
    let evaluator = Evaluator::new(sealed).unwrap();
    let cases = [
        ("app-a/b\0", true),
        ("app-admin", false),
        ("app-/secret", false),
        ("one", true),
        ("one/x", false),
        ("/run", false),
    ];
    for (name, expected) in cases {
        assert_eq!(table.rights(ABSTRACT_SOCKETS, name.as_bytes()) == Rights::UNIX, expected, "{name}");
        assert_eq!(evaluator.decide(&Access::Abstract(name.into())).allowed, expected, "{name}");
    }
}

#[test]
fn a_cached_automaton_gives_the_same_table_as_a_new_one() {
    let manifests =
        ["fs.read = ['/a']", "fs.read = ['/a']\nfs.deny = ['/a/b']", "fs.write = ['/b']"].map(|it| bare(&[it]));
    // The first mount is varied by device number, by using the root's device (an alias), by mount point and by root.
    let hosts = ["0:7 / /a", "0:8 / /a", "0:1 /b /a", "0:8 / /b", "0:8 /b /a"];
    let hosts = hosts.map(|line| mounts(&format!("2 1 {line} rw - tmpfs x rw\n")));
    let cache = AutomatonCache::default();
    for (sealed, host) in (0..30).map(|step| (&manifests[step / 2 % 3], &hosts[step % 5])) {
        let mut table = Table::new_box_zeroed().unwrap();
        cache.compile(sealed, host).unwrap().fill(&mut table).unwrap();
        assert!(table.as_bytes() == compile(sealed, host).unwrap().as_bytes());
    }
}

#[test]
fn a_table_is_shared_just_when_the_manifest_and_the_mounts_are_the_same() {
    let manifests = ["fs.read = ['/a']", "fs.read = ['/a']\nnet.connect = ['10.0.0.1:80']"].map(|it| bare(&[it]));
    let hosts = ["0:7 / /a rw - tmpfs", "0:8 / /a rw - tmpfs", "0:8 / /a rw - vfat"];
    let hosts = hosts.map(|line| mounts(&format!("2 1 {line} x rw\n")));
    let cache = AutomatonCache::default();
    let mut made = Vec::new();
    for case in (0..12).map(|step| (step % 2, step % 3)) {
        let compiled = cache.compile(&manifests[case.0], &hosts[case.1]).unwrap();
        let mut table = Table::new_box_zeroed().unwrap();
        compiled.fill(&mut table).unwrap();
        made.push((case, compiled.inputs(), table));
    }
    for (case, ingredients, table) in &made {
        for (other_case, other_ingredients, other_table) in &made {
            assert_eq!(ingredients == other_ingredients, case == other_case, "{case:?} {other_case:?}");
            assert_eq!(table.as_bytes() == other_table.as_bytes(), case == other_case, "{case:?} {other_case:?}");
        }
    }
}

#[test]
fn mountinfo_is_read_as_the_kernel_writes_it() {
    let mounts = mounts(
        "2 1 259:3 /a\\040b//deleted /mnt/x\\134y rw shared:1 master:2 - xfs /dev/x rw\n\
         3 1 0:4 net:[4026531840] /run/netns/n rw - nsfs nsfs rw\n",
    );
    assert_eq!(mounts.aliases(259 << 20 | 3, b"/a b/c"), [PathBuf::from("/mnt/x\\y/c")]);
    assert_eq!(mounts.aliases(1, b"/run/netns"), [PathBuf::from("/run/netns")]);
    assert!(mounts.aliases(1, b"/run/netns/n").is_empty());
    assert!(compile(&bare(&[""]), &mounts).unwrap().device(4).is_none());
    assert!(Mounts::parse(b"1 0 0:1 / /\n").unwrap_err().to_string().contains("mountinfo"));
}

#[test]
fn devices_are_flagged_and_all_get_a_slot() {
    let mut lines = "2 1 0:2 / /tmp rw - tmpfs none rw\n3 1 0:3 / /run rw - tmpfs none rw\n\
        4 1 0:4 / /boot rw - vfat /dev/x rw\n5 1 0:5 / /c rw - 9p C:\\134 rw,aname=drvfs;path=C:\\134\n\
        6 1 0:6 / /share rw - 9p host rw\n"
        .to_owned();
    for id in 7..1500 {
        writeln!(lines, "{id} 1 0:{id} / /var/containers/{id} rw - overlay overlay rw").unwrap();
    }
    let sealed =
        SealedManifest { private: vec!["/tmp".into()], ..bare(&["fs.write = ['/']\nfs.deny_write = ['/boot/x']"]) };
    let table = compile(&sealed, &mounts(&lines)).unwrap();
    let flags: Vec<u16> = (1..1500).map(|id| table.device(id).unwrap().flags).collect();
    assert_eq!(flags[..6], [0, Device::PRIVATE, 0, Device::FOLDS_NAMES, Device::FOLDS_NAMES, 0]);
    assert_eq!(table.rights(4, b"/X"), Rights::READ);
    assert!(table.rights(5, b"/X").contains(Rights::WRITE));
}

#[test]
fn many_rules_with_one_consequence_stay_small() {
    let rules: Vec<String> = (0..200).map(|n| format!("/ws/**/secret{n}/**")).collect();
    let table = compile(&bare(&[format!("fs.write = ['/ws']\nfs.deny = {rules:?}")]), &mounts("")).unwrap();
    assert_eq!(table.rights(1, b"/ws/a/secret199/b"), Rights::NONE);
    assert!(table.rights(1, b"/ws/a/secret200/b").contains(Rights::WRITE));
}

#[test]
fn a_manifest_that_explodes_is_refused() {
    let rules: Vec<String> = (0..30).map(|n| format!("/**/a{n}/**/b{n}")).collect();
    for rules in [format!("{rules:?}"), format!("['/*a{}']", "?".repeat(40)), format!("['/{}']", "*a".repeat(2000))] {
        let result = compile(&bare(&[format!("fs.read = {rules}")]), &mounts(""));
        assert!(matches!(result, Err(Error::TooComplex { .. })), "{rules}");
    }
}

#[test]
fn every_shipped_rule_has_a_reason() {
    let floor = Source::new(String::new(), include_str!("../../../../../policies/host.toml")).host().unwrap().floor;
    let roles = SHIPPED.iter().map(|(name, text)| Source::new((*name).into(), text).role().unwrap());
    for entry in roles.chain([floor]).flat_map(|body| body.lists.into_values().flatten()) {
        assert!(entry.reason.is_some(), "{}", entry.text);
    }
}

#[test]
fn the_shipped_roles_fit_in_one_table_and_let_ordinary_directories_move() {
    let dir = tempfile::tempdir().unwrap();
    let workspace = dir.path().canonicalize().unwrap();
    let roles: Vec<String> = SHIPPED.iter().map(|(name, _)| (*name).into()).collect();
    let user_home = Path::new("/home/someone");
    let request =
        Request { manifest: None, roles: &roles, workspace: &workspace, tilde: user_home, user_home, chosen_by: &[] };
    let (sealed, _) = seal(&request, &Home::at(Path::new("/nonexistent"))).unwrap();
    let table = compile(&sealed, &mounts("")).unwrap();
    let device = table.device(1).unwrap();
    let inside = |name: &str| {
        let path = format!("{}/{name}/", workspace.display());
        [device.start, device.guard_start()]
            .map(|start| path.bytes().fold(start, |state, byte| table.step(state, byte)))
    };
    assert_eq!(inside("src"), inside("target/debug/incremental"));
    let [reading, _] = inside("src");
    assert_eq!(table.step(reading, b'/'), reading, "a read beneath it looks at no further name");
    assert_ne!(inside("src"), inside(".git"));
    assert_ne!(inside("src"), inside(".claude"));
}
