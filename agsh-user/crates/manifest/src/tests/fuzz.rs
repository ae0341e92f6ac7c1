//! Fuzz targets for manifests, sealed manifests, and the rules in them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt as _;
use std::path::Path;
use std::sync::LazyLock;

use agsh_base::home::Home;
use agsh_common::net::flag::{CONNECT, LISTEN};
use agsh_common::rights::Rights;
use agsh_compare::canonical;
use agsh_fuzz::{assert_printable, lines};
use agsh_host::Host;
use agsh_policy::compile::compile;
use agsh_policy::error::Error;
use agsh_policy::evaluator::hits;
use agsh_policy::{
    Access, Author, Block, Evaluator, Glob, HostName, HttpRule, HttpRuleSpec, List, Mounts, PathVariables, Pattern,
    SealedManifest, Source, Subject, Target, address, decision, glob, subset,
};

use crate::files::Request;
use crate::seal::seal;
use crate::tests::fixtures::bare;

const GLOB_WORDS: &str = r"/ * ** ? [a-z] [!.] [] ] { , } {a,b} \ \* .. . ~ ${workspace} ${git_dir} ! @ é";
const NET_WORDS: &str =
    ": :* - / /0 /8 /128 [ ] :: ::ffff: 0.0.0.0 127.0.0.1 localhost udp:// tcp:// * ** . 0 65535 é xn--";
const URL_WORDS: &str = r"/ * ** {a,b} ? & = ; # . .. \ %2e %2F %25 %3F %2A %ff %20 @ :443 http:// ${origin} [::1] é";

const MANIFESTS: [&str; 4] = [
    "version = 1\nfs = { write = ['.'], list = ['/srv'], private = ['/tmp'], vetted = ['${git_dir}/config'] }\n\
     exec.deny = [{ rule = ['~/{a,b}/**/x*', '!~/a/[x-z]?'], reason = 'why' }]\nquiet.read = ['/a']",
    "version = 1\nverbs = ['read_file']\nautonomy = 1\nenv = { pass = ['LC_*'], set = { A = '${workspace}' } }\n\
     messages.send = ['bob']\nlimits = { memory = '1.5GiB', cpus = 0.5, wall_time = '1h30m' }\nbudget.calls = 1_000",
    "version = 1\n[net]\nconnect = ['10.0.0.0/8:1-9', '!10.0.0.1:5', 'udp://*.a.test:53']\nlisten = ['[::]:0']\n\
     unix = ['@bus*']\nhttp = [{ url = 'https://a.test/b c/**?k=v', secret = 's', addresses = ['10.0.0.0/8'] }]",
    "version = 1\nextends = ['git']\nengine.fs.read = ['/opt']\n\
     model = { url = 'https://a.test/v1', name = 'n', fallback = { url = 'http://localhost:1', name = 'm' } }",
];

/// The home directories need not exist, because sealing writes nothing.
const USER_HOME: &str = "/nonexistent/home";
static HOME: LazyLock<Home> = LazyLock::new(|| Home::at(Path::new("/nonexistent/agsh")));
static HOST: LazyLock<Host> = LazyLock::new(|| Host::load(&HOME).unwrap());
static MOUNTS: LazyLock<Mounts> = LazyLock::new(|| Mounts::parse(b"1 0 0:1 / / rw - ext4 x rw\n").unwrap());

fn places() -> PathVariables<'static> {
    PathVariables { workspace: Path::new("/ws"), home: Path::new("/home/u"), git_dir: Some(Path::new("/ws/.git")) }
}

fn as_sent(sealed: &SealedManifest) -> SealedManifest {
    serde_json::from_str(&serde_json::to_string(sealed).unwrap()).unwrap()
}

/// Any manifest that seals is accepted unchanged by the enforcer, and can be rebuilt from its canonical form.
#[test]
fn manifest() {
    let words = format!("{GLOB_WORDS} {NET_WORDS} {URL_WORDS} ' \" = \n \r \t \\u0000 \\u001b \u{feff} [[net.http]]");
    agsh_fuzz::run(&MANIFESTS, &words, |input| {
        let Ok(text) = str::from_utf8(input) else { return };
        let source = Source::new("m.toml".into(), text);
        let home = Path::new(USER_HOME);
        let workspace = Path::new("/usr/share");
        let request =
            Request { manifest: Some(&source), roles: &[], workspace, tilde: home, user_home: home, chosen_by: &[] };
        // Most inputs already fail to parse, which is far cheaper to find out than by sealing.
        let (sealed, warnings) = match source.manifest().and_then(|_| seal(&request, &HOME)) {
            Ok(sealed) => sealed,
            Err(error) => return assert_printable(error),
        };
        warnings.iter().for_each(assert_printable);
        let mut sent = as_sent(&sealed);
        HOST.apply_host_policy(&mut sent, home, &HOME).unwrap();
        assert!(sent == sealed);
        let canonical = SealedManifest { model: None, engine: None, ..sent }.canonical();
        assert_eq!(canonical::parse(&canonical, None).unwrap().canonical(), canonical);
    });
}

/// Any sealed manifest that the enforcer accepts from a caller enforces the floor.
#[test]
fn sealed() {
    let seed = |rules: &str| serde_json::to_string(&bare(&[rules])).unwrap();
    let seeds = [
        seed("fs.write = ['/']\nfs.deny = ['~/.ssh', '!~/.ssh/*']")
            .replace("Manifest", "Host")
            .replacen("Host", "Manifest", 1),
        seed("net.connect = ['0.0.0.0/0:*', '**.a.test:443']\nnet.deny = ['169.254.0.0/16:*', '!169.254.0.0/17:1']"),
        seed("net.unix = ['@*', '/run']"),
    ];
    let words = format!("{GLOB_WORDS} Host BuiltIn InUse Deny Private Proxied Vetted \"/tmp\" null [] 4294967295");
    agsh_fuzz::run(&seeds, &words, |input| {
        let Ok(mut sealed) = serde_json::from_slice::<SealedManifest>(input) else { return };
        let as_given = sealed.clone();
        if let Err(error) = HOST.apply_host_policy(&mut sealed, Path::new("/home/u"), &HOME) {
            return assert_printable(error);
        }
        if let Err(error) = compile(&as_given, &MOUNTS) {
            assert_printable(error);
        }
        let evaluator = Evaluator::new(sealed).unwrap();
        for access in [
            Access::Path { path: "/home/u/.ssh/id".into(), need: Rights::READ },
            Access::Path { path: HOME.log(), need: Rights::READ },
            Access::Path { path: "/run/docker.sock".into(), need: Rights::UNIX },
            Access::Abstract(b"/tmp/dbus-1".into()),
            Access::Net(address::parse_request("169.254.1.1:80", false).unwrap()),
        ] {
            let decision = evaluator.decide(&access);
            assert!(!decision.allowed, "{}", decision.message);
            assert_printable(decision.message);
        }
    });
}

/// The input is a path and two rules. The kernel's table must agree with the evaluator, and a pattern must survive
/// formatting and parsing.
#[test]
fn glob() {
    let seeds = ["/ws/a/.env\n**/.env*\n!*/.env.[a-z]?", "/home/u/é/x\n~/{?,b/c}/../?/x\n/**", "/a[b]\n/a\\[b]\n@a*"];
    agsh_fuzz::run(&seeds, GLOB_WORDS, |input| {
        let [path, rules @ ..] = lines::<3>(input);
        let names =
            path.split(|&byte| byte == b'/').filter(|name| !name.contains(&0) && !matches!(*name, b"" | b"." | b".."));
        let path: Vec<u8> = names.flat_map(|name| [b"/", name].concat()).collect();
        assert!(Glob::parse(&glob::escape(&path)).unwrap().matches(&path));

        let rules = rules.map(String::from_utf8_lossy);
        for pattern in rules.iter().flat_map(|rule| Pattern::expand(rule, &places(), true).unwrap_or_default()) {
            assert_eq!(Pattern::try_from(pattern.to_string()).as_ref(), Ok(&pattern));
        }
        let [first, second] = rules.map(|rule| decision::quote(&rule));
        let text =
            format!("version = 1\nfs.write = ['/']\nfs.deny_write = [{first}, {second}]\nexec.allow = [{first}]");
        let source = Source::new("m.toml".into(), &text);
        let lists = source.manifest().and_then(|body| List::all_in(&source, &body, Author::Manifest, &places()));
        let sealed = lists.map(|lists| SealedManifest { lists: lists.into(), ..bare(&[""]) });
        let (table, sealed) = match sealed.and_then(|sealed| Ok((compile(&sealed, &MOUNTS)?, sealed))) {
            Ok(compiled) => compiled,
            Err(error) => return assert_printable(error),
        };
        let effects =
            hits(&sealed, &Subject::path(Path::new(OsStr::from_bytes(&path)))).into_iter().map(|hit| hit.effect);
        assert_eq!(table.rights(1, &path), effects.reduce(|a, b| a | b).unwrap_or_default().rights());
        let excess = subset::find_counterexample(&sealed, &sealed);
        assert!(matches!(excess, Ok(None) | Err(Error::TooComplex { .. })), "{excess:?}");
    });
}

/// The input is a rule, an exception and a destination. After the exception is subtracted, the rule must cover the
/// destination exactly if it did before and the exception does not.
#[test]
fn address() {
    let seeds = [
        "10.0.0.0/8:1-9\n10.1.0.0/16:5\n10.1.2.3:5",
        "udp://[fd00::]/8:*\n[fd00::1]:53\nudp://[fd00::1]:54",
        "localhost:80\n[::ffff:127.0.0.0]/104:*\n0.0.0.0:80",
        "**.é.test:443\n*.A.test.:*\na.b.test:443",
    ];
    agsh_fuzz::run(&seeds, NET_WORDS, |input| {
        let [rule, hole, destination] = lines(input).map(String::from_utf8_lossy);
        if let Ok(Some(names)) = address::parse_names(&rule, CONNECT) {
            assert_eq!(address::parse_names(&names.to_string(), CONNECT).as_ref(), Ok(&Some(names)));
        }
        if let Ok(name) = HostName::parse(&destination) {
            assert_eq!(HostName::parse(name.as_str()).as_ref(), Ok(&name));
            assert!(name.as_str().parse::<std::net::IpAddr>().is_err());
        }
        for actions in [CONNECT, LISTEN, CONNECT | LISTEN] {
            let [blocks, holes] = [&rule, &hole].map(|text| Block::parse(text, actions).unwrap_or_default());
            let left = address::subtract(blocks.clone(), &holes).unwrap();
            for block in &left {
                assert!(block.is_valid() && Block::from_canonical(&block.canonical()) == Some(*block), "{block:?}");
            }
            if let Ok(request) = address::parse_request(&destination, actions == LISTEN) {
                let covers = |blocks: &[Block]| blocks.iter().any(|block| block.contains(&request));
                assert_eq!(covers(&left), covers(&blocks) && !covers(&holes));
            }
        }
    });
}

/// The input is two rules and a URL. The URL that is sent must be the one that was checked, and a rule that covers
/// another must allow every path that the other allows.
#[test]
fn url() {
    let seeds = [
        "https://a.test/r/**\nhttps://a.test/r/*/{b,c*}?k=v\nhttps://A.test/r/x/c%20d?k=v&l=m#f",
        "https://*.a.test:1-999/*/b\nhttps://x.a.test/a%2Fb;c/b\nhttps://x.a.test/z/../a/b",
        "http://[::1]:80\nhttp://localhost/*\nhttp://127.1/",
    ];
    agsh_fuzz::run(&seeds, URL_WORDS, |input| {
        let rule = |url: &str| HttpRule::try_from(HttpRuleSpec { url: url.into(), ..HttpRuleSpec::default() });
        let [outer, inner, url] = lines(input).map(String::from_utf8_lossy);
        let rules = rule(&outer).ok().zip(rule(&inner).ok());
        assert!(rules.iter().all(|(outer, _)| outer.covers_paths_of(outer)));
        let Ok(target) = Target::parse(&url) else { return };

        let sent = Target::parse(&target.with_query()).unwrap();
        assert_eq!((sent.with_query(), &sent.readings), (target.with_query(), &target.readings));
        assert!(target.with_query().bytes().all(|byte| byte.is_ascii_graphic()));
        assert!(target.readings.iter().flatten().all(|segment| !matches!(&segment[..], b"." | b"..")));
        if let Ok(own) = rule(&target.as_rule()) {
            assert!(own.is_for(&target.origin, &|_| Vec::new()) && own.allows_path(&target), "{}", target.as_rule());
        }
        if let Some((outer, inner)) = rules.filter(|(outer, inner)| outer.covers_paths_of(inner)) {
            assert!(outer.allows_path(&target) || !inner.allows_path(&target));
        }
    });
}
