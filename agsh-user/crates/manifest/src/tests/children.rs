//! Tests that no child run, at any depth or time, is allowed anything that its parent is not. The evaluator, which
//! checks one rule at a time, serves as the oracle.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use agsh_base::home::Home;
use agsh_common::net::flag::TCP;
use agsh_common::rights::Rights;
use agsh_policy::address::parse_request;
use agsh_policy::error::Error;
use agsh_policy::subset::grant_expiry;
use agsh_policy::{
    Access, Author, Evaluator, Grant, HostName, HttpRule, Kind, List, RequestedRights, SealedManifest, Source, Target,
};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use crate::child::fit;
use crate::tests::fixtures::{bare, seeded};

const PATHS: [&str; 11] = ["/", "/a", "/a/b", "/a/*", "/*/b", "/**/k", "/a/**/k", "/b", "/b/k", "/[ab]/a", "/a/b/k"];
const PEERS: [&str; 10] = [
    "10.0.0.0/8:1-9",
    "10.1.0.0/16:5",
    "10.1.1.1:*",
    "10.1.1.1:5",
    "**.t:1-9",
    "*.t:5",
    "a.t:5",
    "*.a.t:*",
    "a.*.t:5",
    "a.a.t:5",
];
const URLS: [&str; 5] =
    ["https://**.t:5/**", "https://a.t:5/**", "https://a.t:5/a/*", "https://*.t:5/*/b", "https://a.t:5/a/b?q=1"];
const VERBS: [&str; 3] = ["read_file", "exec_command", "http_get"];

/// A manifest's key, and one entry under it.
type Entry = (&'static str, Value);

/// A generated child: the entries that it copies from its ancestors, its new entries, its denies, and the entries that
/// it later requests from its parent.
type Child = (Vec<Entry>, Vec<Entry>, Vec<Entry>, Vec<Entry>);

fn grant() -> impl Strategy<Value = Entry> {
    let http = (select(&URLS[..]), select(&["GET", "PUT", "*"][..]), select(&[None, Some("s"), Some("t")][..]));
    prop_oneof![
        4 => (select(&["fs.read", "fs.write", "exec.allow", "net.unix"][..]), select(&PATHS[..]).prop_map(Value::from)),
        2 => (Just("net.connect"), select(&PEERS[..]).prop_map(Value::from)),
        1 => (Just("verbs"), select(&VERBS[..]).prop_map(Value::from)),
        1 => http.prop_map(|(url, method, secret)| {
            let mut rule = json!({ "url": url, "methods": [method] });
            if let Some(name) = secret { rule["secret"] = name.into(); }
            ("net.http", rule)
        }),
    ]
}

/// Generates a deny entry or an exception (`!`) entry.
fn limitation() -> impl Strategy<Value = Entry> {
    let entry = |keys: &'static [&'static str], texts: &'static [&'static str]| {
        (select(keys), select(texts), any::<bool>()).prop_map(|(key, text, carves)| {
            (key, Value::from(if carves || !key.contains("deny") { format!("!{text}") } else { text.into() }))
        })
    };
    prop_oneof![
        2 => entry(&["fs.deny", "fs.deny", "fs.deny_write", "exec.deny", "fs.read", "fs.write"], &PATHS[1..]),
        1 => entry(&["net.deny", "net.connect"], &PEERS),
    ]
}

fn object(lines: &[Entry]) -> serde_json::Map<String, Value> {
    let mut keys: BTreeMap<&str, Vec<Value>> = BTreeMap::new();
    for (key, entry) in lines {
        keys.entry(key).or_default().push(entry.clone());
    }
    keys.retain(|_, entries| entries.iter().any(|entry| entry.as_str().is_none_or(|text| !text.starts_with('!'))));
    let mut manifest = json!({});
    for (key, entries) in keys {
        *key.split('.').fold(&mut manifest, |table, name| &mut table[name]) = entries.into();
    }
    manifest.as_object().unwrap().clone()
}

fn sealed(lines: &[Entry]) -> SealedManifest {
    let source = Source::from_json(&object(lines)).unwrap();
    let body = source.manifest().unwrap();
    let mut sealed = bare(&[source.into_parts().1.replace("version = 1\n", "")]);
    sealed.verbs = body.verbs.unwrap_or_default();
    sealed.http = body.http.unwrap_or_default();
    let closed = sealed.http.iter().filter_map(HttpRule::direct_connection_deny).collect();
    sealed.lists.push(List::new(Kind::Proxied, Author::Manifest, closed));
    sealed
}

/// Returns every access that `sealed` allows, out of a set of paths, addresses and URLs small enough to enumerate.
fn allowed(sealed: SealedManifest) -> BTreeSet<String> {
    allowed_by(&Evaluator::new(sealed).unwrap())
}

fn allowed_by(evaluator: &Evaluator) -> BTreeSet<String> {
    let words = |separator: &'static str| {
        let longer = move |words: &Vec<String>| {
            Some(words.iter().flat_map(|word| ["a", "b", "k"].map(|part| format!("{word}{separator}{part}"))).collect())
        };
        std::iter::successors(Some(vec![String::new()]), longer).skip(1).take(3).flatten()
    };
    let verbs = VERBS.into_iter().chain(["s__a", "s__b", "s__c"]);
    let is_held = |verb: &&str| evaluator.sealed().has_verb(verb) && evaluator.check_verb(verb, |_| false).is_ok();
    let mut found: BTreeSet<String> = verbs.filter(is_held).map(Into::into).collect();
    let mut note = |allowed: bool, what: String| {
        if allowed {
            found.insert(what);
        }
    };
    for path in words("/") {
        for (name, need) in
            [("read", Rights::READ), ("write", Rights::WRITE), ("exec", Rights::EXEC), ("unix", Rights::UNIX)]
        {
            note(
                evaluator.decide(&Access::Path { path: path.clone().into(), need }).allowed,
                format!("{name} of {path}"),
            );
        }
    }
    for port in [4, 5, 10] {
        for address in ["10.1.1.1", "10.1.2.2", "10.2.2.2"].map(|address| format!("{address}:{port}")) {
            note(evaluator.decide(&Access::Net(parse_request(&address, false).unwrap())).allowed, address);
        }
        for name in words(".").map(|labels| HostName::parse(&format!("{}.t", &labels[1..])).unwrap()) {
            note(evaluator.sealed().ports_of(&name).contains(TCP, port), format!("{name}:{port}"));
        }
    }
    for url in ["a.t:5/a/b", "a.t:5/a/b?q=1", "a.t:5/a/a", "b.t:5/a/b", "a.a.t:5/b"].map(|url| format!("https://{url}"))
    {
        for method in ["GET", "PUT", "POST"] {
            for rule in
                evaluator.decide_http(method, &Target::parse(&url).unwrap(), &|_| Vec::new()).unwrap_or_default()
            {
                note(true, format!("{method} {url}"));
                note(rule.secret().is_some(), format!("{method} {url} with {:?}", rule.secret()));
            }
        }
    }
    found
}

fn timed(requested: RequestedRights, until_nanos: u64) -> Grant {
    Grant { id: String::new(), requested, since_nanos: 0, until_nanos, from_parent: true, revoked: false, serial: 0 }
}

fn allowed_at(sealed: &SealedManifest, grants: &[Grant], time: u64) -> BTreeSet<String> {
    allowed(sealed.widened(grants.iter().filter(|grant| grant.holds_at(time)).map(|grant| &grant.requested)))
}

#[test]
fn no_descendant_is_ever_allowed_what_its_parent_is_not() {
    let list = prop::collection::vec;
    let families = (list(grant(), 4..10), list(grant(), 0..3)).prop_flat_map(move |(own, granted)| {
        // Most entries are drawn from the ancestors' own, since few children would be accepted otherwise.
        let pool = [own.clone(), granted.clone()].concat();
        let child = (
            subsequence(pool.clone(), 1..pool.len()),
            list(grant(), 0..2),
            prop::collection::vec(limitation(), 0..2),
            prop::collection::vec(prop_oneof![select(pool), grant()], 3),
        );
        (Just(own), prop::collection::vec(limitation(), 0..3), Just(granted), prop::collection::vec(child, 8))
    });
    let home = Home::at(Path::new("/agsh"));
    let counts = [(); 4].map(|()| Cell::new(0));
    let [refused, deep, borrowing, answered] = &counts;
    let check = |(own, limits, granted, children): (Vec<Entry>, Vec<Entry>, Vec<Entry>, Vec<Child>)| {
        let mut parent = sealed(&[own, limits].concat());
        let request = |entry: Entry, sealed: &SealedManifest| {
            RequestedRights::parse(&object(&[entry]), Vec::new(), sealed, "grant").unwrap()
        };
        let mut grants: Vec<_> = (1..).zip(granted).map(|(end, entry)| timed(request(entry, &parent), end)).collect();
        let mut depth = 0;
        for (inherited, new, limits, asked) in children {
            let mut child = sealed(&[inherited, new, limits].concat());
            let held = Vec::from_iter(&grants);
            let borrowed = match fit(&mut child, &parent, &held, &home) {
                Err(Error::AboveParent { example, .. }) => {
                    if let Some((operation, path)) =
                        example.split_once(" of /").map(|(operation, path)| (operation, format!("/{path}")))
                    {
                        let needs = if operation == "write" {
                            vec![Rights::WRITE, Rights::WRITE_DIR, Rights::REMOVE]
                        } else {
                            vec![Rights::READ, Rights::EXEC, Rights::MAP, Rights::UNIX]
                        };
                        let allows = |sealed: SealedManifest, need| {
                            Evaluator::new(sealed)
                                .unwrap()
                                .decide(&Access::Path { path: path.clone().into(), need })
                                .allowed
                        };
                        let widened = || parent.widened(grants.iter().map(|grant| &grant.requested));
                        prop_assert!(
                            needs.iter().any(|&need| allows(child.clone(), need) && !allows(widened(), need)),
                            "{example}"
                        );
                    }
                    refused.set(refused.get() + 1);
                    continue;
                }
                fitted => fitted.unwrap(),
            };
            borrowing.set(borrowing.get() + u32::from(borrowed.is_some()));
            let mut lent: Vec<Grant> = Vec::new();
            for requested in borrowed.into_iter().chain(asked.into_iter().map(|entry| request(entry, &child))) {
                let until = grant_expiry(&child, &Vec::from_iter(&lent), &requested, &parent, &held);
                lent.extend(until.map(|until| timed(requested, until)));
            }
            answered.set(answered.get() + u32::from(lent.len() > 1));
            for time in 0..3 {
                let own = allowed_at(&child, &lent, time);
                let most = allowed_at(&parent, &grants, time);
                prop_assert!(own.is_subset(&most), "at {time}, the child has {:?}", own.difference(&most));
            }
            depth += 1;
            deep.set(deep.get() + u32::from(depth >= 3));
            parent = child;
            grants = lent;
        }
        Ok(())
    };
    TestRunner::new(seeded(150)).run(&families, check).unwrap();
    assert!(counts.iter().all(|count| count.get() >= 10), "too few cases of some kind: {counts:?}");
}

/// Generates a rule for programs, a switch, or a list of a server's tools.
fn table() -> impl Strategy<Value = Entry> {
    let loss = prop_oneof![
        select(&["net", "write", "secrets"][..]).prop_map(Value::from),
        select(&PATHS[1..]).prop_map(|path| json!({ "fs": { "deny": [path] } })),
        select(&PEERS[..]).prop_map(|peer| json!({ "net": { "deny": [peer] } })),
    ];
    (loss, select(&PATHS[1..]), 0..4).prop_map(|(loss, path, kind)| match kind {
        0 => ("programs", json!({ "match": ["x"], "drop": [loss] })),
        1 => ("after", json!({ "read": [path], "drop": [loss] })),
        2 => ("after", json!({ "verb": ["read_file"], "drop": [loss, { "verbs": ["s__a", "http_*"] }] })),
        _ => ("servers.s.tools", json!(["a", "b", "c"][path.len() % 3])),
    })
}

#[test]
fn a_child_loses_all_that_its_parent_would_and_calls_no_other_tool() {
    let list = prop::collection::vec;
    let families = list(grant(), 4..10).prop_flat_map(move |own| {
        let tables = || prop::collection::vec(table(), 0..3);
        (subsequence(own.clone(), 1..own.len()), Just(own), tables(), tables(), any::<[u8; 2]>())
    });
    let (accepted, narrowed) = (Cell::new(0), Cell::new(0));
    let check =
        |(inherited, own, tables, childs_tables, [programs, thrown]): (Vec<_>, Vec<_>, Vec<_>, Vec<_>, [u8; 2])| {
            let parent = sealed(&[own, tables, vec![("servers.s.command", "x".into())]].concat());
            let mut child = sealed(&[inherited, childs_tables].concat());
            match fit(&mut child, &parent, &[], &Home::at(Path::new("/agsh"))) {
                Err(Error::AboveParent { .. }) => return Ok(()),
                fitted => drop(fitted.unwrap()),
            }
            let under = |sealed: &SealedManifest| {
                allowed_by(&crate::query::narrowed(&Evaluator::new(sealed.clone()).unwrap(), programs, thrown).unwrap())
            };
            let (own, most) = (under(&child), under(&parent));
            prop_assert!(own.is_subset(&most), "the child has {:?}", own.difference(&most));
            let whole = allowed(parent);
            prop_assert!(most.is_subset(&whole), "a layer gives {:?}", most.difference(&whole));
            accepted.set(accepted.get() + 1);
            narrowed.set(narrowed.get() + u32::from(most != whole));
            Ok(())
        };
    TestRunner::new(seeded(200)).run(&families, check).unwrap();
    assert!(accepted.get() >= 50 && narrowed.get() >= 10, "too few cases: {accepted:?}, {narrowed:?}");
}

#[test]
fn a_grant_overrides_a_deny_only_for_what_it_names_outright() {
    let base = sealed(&[
        ("fs.write", "/a".into()),
        ("exec.allow", "/a".into()),
        ("fs.deny", "/**/k".into()),
        ("net.deny", "10.0.0.0/8:*".into()),
    ]);
    let gained = |key, entry: &str| {
        let requested = RequestedRights::parse(&object(&[(key, entry.into())]), Vec::new(), &base, "grant").unwrap();
        let overrides = requested.rights(&base).iter().any(|right| right.starts_with("# overrides"));
        (allowed(base.widened([&requested])).difference(&allowed(base.clone())).cloned().collect::<Vec<_>>(), overrides)
    };
    assert_eq!(gained("fs.read", "/a/b/k"), (vec!["read of /a/b/k".into()], true));
    assert_eq!(gained("fs.write", "/a/b/k"), (vec!["read of /a/b/k".into(), "write of /a/b/k".into()], true));
    assert_eq!(gained("fs.read", "/a"), (vec![], false));
    assert_eq!(gained("net.connect", "10.1.1.1:5"), (vec!["10.1.1.1:5".into()], true));
    assert_eq!(gained("net.connect", "0.0.0.0/0:5"), (vec![], false));
}

#[test]
fn a_child_may_have_sixteen_rules_that_rest_on_grants_and_no_more() {
    let parent = bare(&[""]);
    let request = json!({ "fs": { "read": ["/a"] } });
    let grant =
        timed(RequestedRights::parse(request.as_object().unwrap(), Vec::new(), &parent, "grant").unwrap(), u64::MAX);
    let fits = |rules: usize| {
        let paths: Vec<_> = (0..rules).map(|number| format!("/a/{number}")).collect();
        fit(&mut bare(&[&format!("fs.read = {paths:?}")]), &parent, &[&grant], &Home::at(Path::new("/nonexistent")))
    };
    assert!(fits(16).unwrap().is_some());
    assert!(matches!(fits(17), Err(Error::TooComplex { limit: 16, .. })));
}
