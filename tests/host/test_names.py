"""What a manifest may say of names and URLs, as `check` and `why` tell it. Nothing is looked up."""

import pytest

from support.agsh import populate
from support.web import rule


@pytest.mark.parametrize(
    ("rules", "line", "advice"),
    [
        ('net.connect = ["api-*.example.org:443"]', 2, "whole label"),
        ('net.connect = [".example.org:443"]', 2, "**.example.org"),
        ('net.connect = ["**.a.**.org:443"]', 2, "only once"),
        ('net.connect = ["0x7f.1:443"]', 2, "end in a number"),
        ('net.connect = ["example.org"]', 2, "port is missing"),
        ('net.connect = ["https://example.org"]', 2, "[[net.http]]"),
        ('net.connect = ["*:443"]', 2, "`**` for every name"),
        ('net.listen = ["example.org:80"]', 2, "not a name"),
        (rule("http://example.org/**"), 3, "only loopback may be reached without TLS"),
        (rule("http://10.0.0.1/**"), 3, "only loopback"),
        (rule("http://localhost.example.org/**"), 3, "only loopback"),
        (rule("http://*/**"), 3, "only loopback"),
        (rule("http://localhost:8080/**", secret="a"), 3, "never sent in clear text"),
        (rule("example.org/**"), 3, "must start with https://"),
        (rule("https://me:pw@example.org/"), 3, "cannot hold a user"),
        (rule("https://example.org/a**"), 3, "whole segment"),
        (rule("https://example.org/a/../b"), 3, "dot segment"),
        (rule("https://example.org/a?b=*"), 3, "no wildcard in its query"),
        (rule("${origin}/**"), 3, "add `secret"),
        (rule("https://example.org", ["GET POST"]), 4, "not an HTTP method"),
        (rule("https://example.org", []), 4, "allows nothing"),
        (rule("https://example.org", secret="A B"), 5, "not a secret's name"),
        (rule("https://example.org", method="GET"), 5, "did you mean `methods`"),
        ('[net.http]\nurl = "https://example.org"', 2, "two pairs of brackets"),
    ],
)
def test_a_mistake_is_refused_with_its_line(site, rules, line, advice):
    result = site.check(rules)
    assert result.returncode == 1 and f"manifest.toml:{line}:" in result.stderr and advice in result.stderr


@pytest.mark.parametrize("url", ["http://localhost:3000/**", "http://127.0.0.2:*", "http://[::1]/a", "https://bü.test"])
def test_loopback_needs_no_tls_and_a_name_need_not_be_ascii(site, url):
    assert site.check(rule(url)).returncode == 0


def test_a_variable_can_name_only_a_secret_that_a_rule_uses(site):
    setting = 'env.set = { TOKEN = "${secret:a}" }\n'
    assert "no rule of [[net.http]] uses" in site.check(setting).stderr
    assert site.sealed(setting + rule("https://a.test", secret="a"))["env"]["set"] == {"TOKEN": "agsh-placeholder-a"}


def test_wildcards_carve_outs_and_denies(site):
    site.write(
        'net.connect = ["*.one.test:443", "**.Many.TEST.:1-9", "!*.no.many.test:5",'
        '"udp://time.test:123", "bü.test:1"]\n'
        'net.deny = ["bad.one.test:*"]\n' + rule("https://api.one.test/a/**")
    )
    allowed = ["a.one.test:443", "A.One.Test.:443", "a.b.many.test:5", "a.no.many.test:4", "udp://time.test:123"]
    denied = ["one.test:443", "a.b.one.test:443", "aone.test:443", "a.one.test:80", "many.test:5", "a.no.many.test:5"]
    assert [target for target in [*allowed, "xn--b-eha.test:1"] if not site.allows("connect", target)] == []
    assert [target for target in [*denied, "time.test:123"] if site.allows("connect", target)] == []
    assert "net.deny" in site.why("connect", "bad.one.test:443")["rule"]
    assert "only through the run's proxy" in site.why("connect", "api.one.test:443")["message"]
    assert site.allows("http", "https://api.one.test/a/b") and not site.allows("http", "PUT https://api.one.test/a/b")


def test_the_hash_covers_names_and_http_rules(site):
    forms = ['net.connect = ["a.test:1"]', 'net.connect = ["b.test:1"]', rule("https://a.test")]
    forms += [rule("https://a.test", ["PUT"]), rule("https://a.test", secret="a")]
    assert len({site.check(form).stdout for form in forms}) == len(forms)


NAMES = '[ceiling]\nnet.connect = ["**.corp.test:443", "!**.hr.corp.test:*", "10.0.0.0/8:443"]'
URLS = '[[ceiling.net.http]]\nurl = "https://*.corp.test/api/**"\nmethods = ["GET"]'


@pytest.mark.parametrize(
    ("ceiling", "rules", "example"),
    [
        (NAMES, 'net.connect = ["*.corp.test:443"]', None),
        (NAMES, 'net.connect = ["*.*.corp.test:443"]', "connect to any.hr.corp.test:443"),
        (NAMES, 'net.connect = ["*.*.corp.test:443"]\nnet.deny = ["*.hr.corp.test:*"]', None),
        (NAMES, 'net.connect = ["a.corp.test:443-444"]', "connect to a.corp.test:444"),
        (NAMES, rule("https://a.corp.test", addresses=["10.1.0.0/16"]), None),
        (NAMES, rule("https://a.corp.test", addresses=["192.168.0.1"]), "connect to 192.168.0.1:443"),
        (NAMES, rule("https://example.org"), "connect to example.org:443"),
        (URLS, rule("https://a.corp.test/api/*/x"), None),
        (URLS, rule("https://a.corp.test/**"), "GET https://a.corp.test/**"),
        (URLS, rule("https://a.corp.test/api/x", ["GET", "PUT"]), "PUT https://"),
        ('[ceiling]\nnet.connect = ["0.0.0.0/0:443", "[::]/0:443"]', 'net.connect = ["**:443"]', None),
    ],
)
def test_the_ceiling_bounds_names_and_urls(site, ceiling, rules, example):
    (site.config / "host.toml").write_text(ceiling)
    result = site.check(rules)
    assert (result.returncode, (example or "") in result.stderr) == (1 if example else 0, True), result.stderr


REMOTES = """[remote "origin"]
url = https://me:token@git.test/o/a.git
[remote "other"]
url = short:by-ssh
[url "git@forge.test:team/"]
insteadOf = short:
[remote "added"]
url = https://git.test/o/added.git
addedByRun = true
"""


@pytest.mark.parametrize(
    ("request_", "coder", "publisher"),
    [
        ("GET https://git.test/o/a.git/info/refs?service=git-upload-pack", True, True),
        ("POST https://git.test/o/a/git-upload-pack", True, True),
        ("POST https://forge.test/team/by-ssh.git/git-upload-pack", True, True),
        ("GET https://git.test/o/a.git/info/refs?service=git-receive-pack", False, True),
        ("POST https://git.test/o/a.git/git-receive-pack", False, True),
        ("POST https://git.test/o/a.git/git-receive-pack%3F/git-upload-pack", False, False),
        ("POST https://git.test/o/a/contents/git-upload-pack", False, False),
        ("POST https://git.test/o/payroll.git/git-upload-pack", False, False),
        ("POST https://forge.test/o/a.git/git-upload-pack", False, False),
        ("POST https://git.test/o/added.git/git-upload-pack", False, False),
    ],
)
def test_a_coder_only_fetches_and_both_roles_reach_only_the_workspaces_remotes(site, request_, coder, publisher):
    populate(site.workspace, {".git/objects/": "", ".git/config": REMOTES})
    for role, allowed in [("coder", coder), ("publisher", publisher)]:
        site.write(f'extends = ["{role}"]')
        assert site.allows("http", request_) == allowed


def test_the_caller_can_name_another_repository(site):
    why = ["why", "--role=coder", "http", "https://git.test/o/b.git/info/refs?service=git-upload-pack"]
    assert "--repository https://git.test/o/b.git" in site.agsh(*why).stdout
    assert site.agsh(*why, "--repository=git@git.test:o/b").returncode == 0
    assert "takes a URL" in site.agsh(*why, "--repository=../b").stderr


def test_the_ceiling_bounds_each_request_to_a_secrets_origin(site):
    (site.config / "host.toml").write_text(NAMES)
    site.write('extends = ["coder"]')
    remotes = "".join(f'[remote "{host}"]\nurl = https://{host}/group/a\n' for host in ["git.corp.test", "example.org"])
    populate(site.workspace, {".git/objects/": "", ".git/config": remotes})
    fetch = "/group/a.git/info/refs?service=git-upload-pack"
    assert site.allows("http", f"https://git.corp.test{fetch}")
    assert "ceiling" in site.why("http", f"https://example.org{fetch}")["message"]
