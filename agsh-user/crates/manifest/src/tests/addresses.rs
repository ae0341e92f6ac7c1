//! Tests of address rules against the table and the evaluator. Nothing here opens a socket.

use agsh_common::net::NetRequest;
use agsh_common::table::Table;
use agsh_policy::address::parse_request;
use agsh_policy::compile::compile;
use agsh_policy::{Access, Evaluator, Mounts};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::tests::fixtures::{bare, seeded};

fn table_allows(table: &Table, request: &NetRequest) -> bool {
    table.net[..table.net_len as usize].iter().find(|rule| rule.matches(request)).is_some_and(|rule| !rule.denies())
}

/// Checks each case, which is `connect` or `listen`, a target, and whether the manifest should allow it.
fn check(manifest: &str, cases: &[(&str, &str, bool)]) {
    let sealed = bare(&[manifest]);
    let table = compile(&sealed, &Mounts::parse(b"").unwrap()).unwrap();
    let evaluator = Evaluator::new(sealed).unwrap();
    for &(action, target, expected) in cases {
        let request = parse_request(target, action == "listen").unwrap();
        assert_eq!(table_allows(&table, &request), expected, "the table, for {action} {target}");
        assert_eq!(evaluator.decide(&Access::Net(request)).allowed, expected, "the evaluator, for {action} {target}");
    }
}

#[test]
fn each_spelling_of_localhost_stands_for_the_loopback_addresses() {
    for name in ["LocalHost", "localhost.", "\u{ff4c}ocalhost"] {
        check(
            &format!("net.connect = ['{name}:*']\nnet.deny = ['{name}:80']"),
            &[("connect", "127.0.0.1:81", true), ("connect", "127.0.0.1:80", false), ("connect", "[::1]:80", false)],
        );
    }
}

#[test]
fn a_rule_is_for_one_protocol_and_action() {
    check(
        "net.connect = ['localhost:80', 'udp://10.0.0.2:123', '[::ffff:10.1.0.0]/112:*']",
        &[
            ("connect", "127.0.0.1:80", true),
            ("connect", "[::1]:80", true),
            ("connect", "[::ffff:127.0.0.1]:80", true),
            ("connect", "0.0.0.0:80", true),
            ("connect", "127.0.0.2:80", false),
            ("connect", "udp://127.0.0.1:80", false),
            ("listen", "127.0.0.1:80", false),
            ("connect", "udp://10.0.0.2:123", true),
            ("connect", "10.0.0.2:123", false),
            ("connect", "10.1.255.255:65535", true),
            ("connect", "10.2.0.0:1", false),
        ],
    );
}

#[test]
fn listening_on_every_address_and_on_any_port_are_asked_for_by_name() {
    check(
        "net.listen = ['127.0.0.1:0', '0.0.0.0:80', '[::]:81', '127.0.0.2:*']",
        &[
            ("listen", "127.0.0.1:0", true),
            ("listen", "127.0.0.1:1", false),
            ("listen", "0.0.0.0:0", false),
            ("listen", "10.0.0.1:80", true),
            ("listen", "[::]:80", false),
            ("listen", "10.0.0.1:81", true),
            ("listen", "[::]:81", true),
            ("listen", "127.0.0.2:0", true),
        ],
    );
}

#[test]
fn a_deny_covers_both_actions_and_unless_marked_both_protocols() {
    let all = "['0.0.0.0/0:*', 'udp://0.0.0.0/0:*']";
    check(
        &format!("[net]\nconnect = {all}\nlisten = {all}\ndeny = ['10.9.0.0/16:*', 'tcp://10.8.0.1:53', '0.0.0.0:22']"),
        &[
            ("connect", "10.9.1.1:1", false),
            ("listen", "udp://10.9.1.1:1", false),
            ("connect", "10.10.1.1:1", true),
            ("connect", "10.8.0.1:53", false),
            ("connect", "udp://10.8.0.1:53", true),
            ("connect", "0.0.0.0:22", false),
            ("listen", "0.0.0.0:22", false),
            ("connect", "[::2]:1", false),
        ],
    );
}

/// A prefix length, the last byte of a network in 10.0.0.0/28, the first and last port, and a protocol prefix.
type Rule = (u32, u32, u16, u16, &'static str);

fn rule() -> impl Strategy<Value = Rule> {
    (28..=32_u32, 0..16_u32, 1..4_u16, 0..3_u16, select(&["", "tcp://", "udp://"][..])).prop_map(
        |(prefix, host, first, more, mark)| (prefix, host >> (32 - prefix) << (32 - prefix), first, first + more, mark),
    )
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn carve_outs_leave_exactly_the_rest(denies in vec(rule(), 1..3), holes in vec(rule(), 1..4)) {
        let text = |(prefix, host, first, last, mark): &Rule| format!("{mark}10.0.0.{host}/{prefix}:{first}-{last}");
        let entries: Vec<String> = denies.iter().map(text).chain(holes.iter().map(|hole| format!("!{}", text(hole)))).collect();
        let mut cases = Vec::new();
        for (host, port) in (0..16).flat_map(|host| (1..6).map(move |port| (host, port))) {
            for protocol in ["tcp://", "udp://"] {
                let within = |&(prefix, network, first, last, mark): &Rule| {
                    (host ^ network) >> (32 - prefix) == 0 && (first..=last).contains(&port) && protocol.starts_with(mark)
                };
                cases.push((format!("{protocol}10.0.0.{host}:{port}"), !denies.iter().any(within) || holes.iter().any(within)));
            }
        }
        let cases: Vec<_> = cases.iter().map(|(target, allowed)| ("connect", target.as_str(), *allowed)).collect();
        check(&format!("net.connect = ['10.0.0.0/8:*', 'udp://10.0.0.0/8:*']\nnet.deny = {entries:?}"), &cases);
    }
}
