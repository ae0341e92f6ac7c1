//! Tests of how the enforcer applies the host's policy to a sealed manifest that a client may have tampered with.

use std::path::Path;

use agsh_base::home::Home;
use agsh_common::rights::Rights;
use agsh_host::Host;
use agsh_policy::address::parse_request;
use agsh_policy::error::Error;
use agsh_policy::{Access, Author, Evaluator, Kind, SealedManifest, Source};
use serde_json::json;

use crate::files::Request;
use crate::seal::seal;
use crate::tests::fixtures::bare;

const USER_HOME: &str = "/home/u";

struct Fixture {
    dir: tempfile::TempDir,
    home: Home,
}

impl Fixture {
    fn new(host_toml: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let home = Home::at(dir.path());
        std::fs::create_dir_all(&home.config).unwrap();
        std::fs::create_dir(dir.path().join("ws")).unwrap();
        std::fs::write(home.config.join("host.toml"), host_toml).unwrap();
        Self { dir, home }
    }

    fn seal(&self, manifest: &str) -> SealedManifest {
        let source = Source::new("test.toml".into(), &format!("version = 1\n{manifest}"));
        let workspace = self.dir.path().join("ws");
        let user_home = Path::new(USER_HOME);
        let request = Request {
            manifest: Some(&source),
            roles: &[],
            workspace: &workspace,
            tilde: user_home,
            user_home,
            chosen_by: &[],
        };
        seal(&request, &self.home).unwrap().0
    }

    fn apply_host_policy(&self, mut sealed: SealedManifest) -> Result<SealedManifest, Error> {
        Host::load(&self.home)?.apply_host_policy(&mut sealed, Path::new(USER_HOME), &self.home).map(|()| sealed)
    }
}

fn allows(sealed: &SealedManifest, path: impl AsRef<Path>, need: Rights) -> bool {
    Evaluator::new(sealed.clone()).unwrap().decide(&Access::Path { path: path.as_ref().into(), need }).allowed
}

#[test]
fn an_honest_manifest_passes_unchanged() {
    let fixture = Fixture::new(
        "[floor]\nfs.deny = ['/bin/su', '/srv', '!/srv/www']\nnet.deny = ['10.0.0.0/8:*', '!10.1.0.0/16:443']\n\
         limits.processes = 9\n[ceiling]\nnet.connect = []\nlimits.memory = '1GiB'",
    );
    let sealed = fixture.seal("extends = ['engineer', 'rust']");
    assert_eq!((sealed.limits.processes, sealed.limits.memory), (Some(9), Some(1 << 30)));
    let sent = serde_json::from_str(&serde_json::to_string(&sealed).unwrap()).unwrap();
    assert_eq!(fixture.apply_host_policy(sent).unwrap(), sealed);
}

#[test]
fn a_floor_that_was_removed_or_carved_is_put_back() {
    let fixture = Fixture::new("floor.limits.processes = 9");
    let honest = fixture.seal("fs.write = ['/']\nnet.unix = ['/']\nnet.connect = ['0.0.0.0/0:*', '[::]/0:*']");
    let mut removed = honest.clone();
    removed.lists.retain(|list| list.author == Author::Manifest);
    removed.limits.processes = None;
    removed.home = "/elsewhere".into();
    let mut carved = honest.clone();
    for list in carved.lists.iter_mut().filter(|list| list.kind.restricts()) {
        list.carve_outs = bare(&["fs.read = ['/']"]).lists.remove(0).rules;
    }
    for edited in [removed, carved] {
        assert!(allows(&edited, "/home/u/.ssh/id_rsa", Rights::READ));
        let sealed = fixture.apply_host_policy(edited).unwrap();
        assert!(!allows(&sealed, "/home/u/.ssh/id_rsa", Rights::READ));
        assert!(allows(&sealed, "/home/u/notes", Rights::WRITE));
        assert!(!allows(&sealed, fixture.home.log(), Rights::READ));
        assert!(!allows(&sealed, fixture.home.grpc_socket(), Rights::UNIX));
        assert!(allows(&sealed, fixture.home.agent_socket(), Rights::UNIX));
        assert!(!allows(&sealed, fixture.home.agent_socket(), Rights::REMOVE));
        assert_eq!(sealed.limits.processes, Some(9));
        let evaluator = Evaluator::new(sealed).unwrap();
        let floored = |target| evaluator.decide(&Access::Net(parse_request(target, false).unwrap())).floor;
        assert!(floored("169.254.0.1:80") && floored("[::ffff:169.254.0.1]:80") && floored("[fe80::1]:80"));
        assert!(!floored("169.253.0.1:80"));
    }
}

#[test]
fn a_grant_cannot_pose_as_the_floor() {
    let mut sealed = bare(&["exec.allow = ['/opt']"]);
    assert!(Fixture::new("").apply_host_policy(sealed.clone()).is_ok());
    sealed.lists[0].author = Author::Host;
    assert!(matches!(Fixture::new("").apply_host_policy(sealed), Err(Error::Invalid(_))));
}

#[test]
fn a_grant_is_held_to_the_ceiling_whoever_it_claims_to_be_from() {
    let fixture = Fixture::new("ceiling.exec.allow = ['/bin']");
    assert!(fixture.apply_host_policy(fixture.seal("exec.allow = ['/bin/sh']")).is_ok());
    for author in [Author::Manifest, Author::BuiltIn] {
        let mut sealed = bare(&["exec.allow = ['/opt']"]);
        sealed.lists[0].author = author;
        assert!(matches!(fixture.apply_host_policy(sealed), Err(Error::AboveCeiling { .. })));
    }
}

#[test]
fn malformed_parts_are_refused() {
    let fixture = Fixture::new("");
    let honest = SealedManifest {
        private: vec!["/tmp".into()],
        ..bare(&["fs.private = ['/tmp']\nnet.connect = ['10.0.0.0/8:1']"])
    };
    assert_eq!((honest.lists[0].kind, honest.lists[1].kind), (Kind::Private, Kind::Connect));
    let edited = |pointer: &str, value| {
        let mut form = serde_json::to_value(&honest).unwrap();
        *form.pointer_mut(pointer).unwrap() = value;
        serde_json::from_value(form).is_ok_and(|sealed| fixture.apply_host_policy(sealed).is_ok())
    };
    assert!(edited("/kept", json!(["/tmp/a", "/tmp/b/c"])));
    assert!(edited("/engine", json!(honest)));
    let edits = [
        ("/engine", json!(SealedManifest { engine: Some(Box::new(honest.clone())), ..honest.clone() })),
        ("/engine", json!(SealedManifest { workspace: "ws".into(), ..honest.clone() })),
        ("/workspace", json!("ws")),
        ("/workspace", json!("/ws/../etc")),
        ("/workspace", json!("/tmp")),
        ("/home", json!("/home//u")),
        ("/private", json!(["/etc", "/tmp"])),
        ("/private", json!(["/tmp", "/tmp"])),
        ("/private", json!([])),
        ("/kept", json!(["/etc"])),
        ("/kept", json!(["/tmp"])),
        ("/kept", json!(["/tmp/../etc"])),
        ("/kept", json!(["/tmp/a", "/tmp/a/b"])),
        ("/verbs", json!(["become_root"])),
        ("/env_set", json!({ "AGSH_HOME": "/x" })),
        ("/env_set", json!({ "A": "x".repeat(1 << 20) })),
        ("/env_pass", json!(["A=B"])),
        ("/limits/millicpus", json!(u64::MAX)),
        ("/lists/0/author", json!("InUse")),
        ("/lists/0/rules/0/patterns/0", json!("/etc")),
        ("/lists/0/rules/0/patterns/0", json!("/tmp/..")),
        ("/lists/0/rules/0/patterns", json!(vec!["/tmp"; 5000])),
        ("/lists/1/rules/0/blocks/0/prefix", json!(200)),
        ("/lists/1/rules/0/blocks/0/uses", json!(0xff)),
    ];
    for (pointer, value) in edits {
        assert!(!edited(pointer, value.clone()), "{pointer} = {value}");
    }
}
