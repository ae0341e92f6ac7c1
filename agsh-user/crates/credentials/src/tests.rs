use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::find::{Source, redact, redact_command};
use crate::placeholder::REDACTED;

/// Commands with `¦` between their words, and `§` for a credential.
const WITH_CREDENTIALS: [&str; 30] = [
    "curl¦-H¦Authorization: Bearer §¦https://example.test/",
    "curl¦--header¦X-Tenant: §",
    "curl¦-u¦bob:§¦-v",
    "curl¦--user=bob@example.test:§",
    "curl¦https://example.test/a?k=§&b=§",
    "curl¦https://hooks.slack.com/services/§",
    "curl¦https://api.telegram.org/bot§/getMe",
    "curl¦-d¦{\"user\": \"bob\", \"apiKey\": \"§\"}",
    "git¦clone¦https://§@example.test/a.git",
    "git¦-c¦http.extraHeader=Authorization: Basic §¦fetch",
    "tool¦--password=§¦next",
    "tool¦--api-key¦§¦next",
    "env¦PGPASSWORD=§¦psql",
    "docker¦run¦-e¦DB_PASS=§¦image",
    "docker¦login¦-p¦§",
    "mysql¦-p§¦shop",
    "sshpass¦-p¦§¦ssh¦-p¦22¦host",
    "openssl¦enc¦-k¦§",
    "aws¦configure¦set¦aws_secret_access_key¦§",
    "npm¦config¦set¦//registry.example.test/:_authToken=§",
    "sh¦-c¦TOKEN=§ make test",
    "sh¦-c¦export GH_TOKEN='§'; make",
    "sh¦-c¦curl -H 'Cookie: §' -u \"bob:§\" host",
    "sh¦-c¦curl -d \"{\\\"password\\\":\\\"§\\\"}\" host",
    "sh¦-c¦mysql -p'§' shop",
    "sh¦-c¦tool --token § && ls",
    "agsh¦agent¦Log in. The password is § and the user is bob.",
    "agsh¦agent¦Use the API key § for that",
    "agsh¦agent¦user: bob\npassword: §\nGo on.",
    "agsh¦agent¦-----BEGIN RSA PRIVATE KEY-----§-----END RSA PRIVATE KEY----- is it",
];

fn command(line: &str) -> String {
    redact_command(&line.split('¦').map(String::from).collect::<Vec<_>>(), |_| Vec::new()).join("¦")
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn only_the_credential_is_redacted_from_a_command(credential in "[a-zA-Z]{5,9}[0-9][a-z0-9_+!%é]{0,5}") {
        for line in WITH_CREDENTIALS {
            prop_assert_eq!(command(&line.replace('§', &credential)), line.replace('§', REDACTED));
        }
    }

    #[test]
    fn any_text_can_be_searched(line in "(token|key|-p|-H|-u|mysql|a://|bearer|is|PRIVATE KEY-----|[ =:@/?&'\"\\\\é¦$*\n\0]){0,30}") {
        prop_assert_eq!(command(&line).matches('¦').count(), line.matches('¦').count());
    }
}

#[test]
fn a_whole_value_is_redacted_whatever_it_contains() {
    for (line, hidden) in [
        ("tool¦--password¦a b;c¦d", "tool¦--password¦§¦d"),
        ("env¦SECRET=a b¦d", "env¦SECRET=§¦d"),
        ("sh¦-c¦PASSWORD=\"a\\\" b\" d", "sh¦-c¦PASSWORD=\"§\" d"),
        ("psql¦postgres://bob:a/b@c@host/db", "psql¦postgres://§@host/db"),
        ("curl¦-u¦abcdef:¦host", "curl¦-u¦§¦host"),
        ("echo¦ghp_0123456789abcdefghij¦AKIAIOSFODNN7EXAMPLE", "echo¦§¦§"),
        ("echo¦q7Zp2LmX9aRt4KwB8nVc3YhD", "echo¦§"),
    ] {
        assert_eq!(command(line), hidden.replace('§', REDACTED));
        assert_eq!(command(&command(line)), command(line));
    }
}

#[test]
fn ordinary_commands_stay_as_they_are() {
    for line in [
        "mkdir¦-p¦a/b",
        "docker¦run¦-u¦1000:1000¦-p¦80:80¦image",
        "git¦checkout¦3a83098e11c787c0993f4a4d1edb1fd941e3a830",
        "git¦clone¦ssh://git@example.test/a.git",
        "curl¦-H¦Content-Type: text/plain¦https://example.test:8443/@scope/a",
        "tool¦--password-file¦a¦--max-tokens=5¦--password-stdin¦--no-auth¦-v",
        "cargo¦test¦token::tests¦TestParseHttp2RequestHeaderFields",
        "sh¦-c¦curl -H \"Authorization: Bearer $TOKEN\" https://x:${TOKEN}@host; TOKEN=$(cat a) PWD=/a make",
        "env¦GH_TOKEN=agsh-placeholder-github¦npm_config_update_notifier=false¦gh",
        "agsh¦agent¦Why is the token refused? The key is not read, and the tests pass: fix it.",
    ] {
        assert_eq!(command(line), line);
    }
}

#[test]
fn only_certain_credentials_are_redacted_from_rules_and_messages() {
    assert_eq!(
        redact("GET https://a.test/?kind=x&api_key=y", Source::Name),
        format!("GET https://a.test/?kind=x&api_key={REDACTED}")
    );
    let message = "agsh denied read /ws/token: no rule. Add { url = \"https://a.test/?key=*&*\", secret = \"github\" }";
    assert_eq!(redact(message, Source::Message), message);
}

#[test]
fn credentials_in_a_file_are_redacted_but_source_code_is_not() {
    let text = "password = §\ntoken: '§'\ntoken = read_token()\nfn f(secret: &str, password: Option<u8>)";
    assert_eq!(redact(&text.replace('§', "hunter"), Source::Data), text.replace('§', REDACTED));
}

#[test]
fn a_long_text_is_searched_in_linear_time() {
    for piece in ["a://", "token=", "token=$A ", "token:'", "-u a", "-H\0", "mysql -p", "PRIVATE KEY-----", "key "] {
        redact(&piece.repeat(1 << 16), Source::Typed);
    }
}
