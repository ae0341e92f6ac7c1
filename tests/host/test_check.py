"""agsh check: what a manifest may say, and how mistakes are reported."""

import json

import pytest


@pytest.mark.parametrize(
    "role", ["base", "git", "reader", "reviewer", "engineer", "python", "node", "rust", "coder", "publisher"]
)
def test_each_shipped_role_is_valid(site, role):
    result = site.check(f'extends = ["{role}"]')
    assert result.returncode == 0, result.stderr
    assert "is valid" in result.stdout


@pytest.mark.parametrize(
    ("rules", "place", "advice"),
    [
        ('[fs]\nraed = ["/x"]', "3:1", "did you mean `read`"),
        ('[fs]\nextends = ["base"]', "3:1", "above the first [table]"),
        ('write = ["/x"]', "2:1", "under [fs]"),
        ('"fs.read" = ["/x"]', "2:1", "without quotes"),
        ('extends = ["enginer"]', "2:12", "did you mean `engineer`"),
        ('extends = ["host"]', "2:12", "no role"),
        ('extends = ["../x"]', "2:12", "not a path"),
        ('verbs = ["read_files"]', "2:10", "did you mean `read_file`"),
        ('fs.read = "/x"', "2:11", "a list"),
        ("fs.read = [1]", "2:12", "a string"),
        ('fs.read = ["/x" "/y"]', "2:17", "not valid TOML"),
        ('fs.read = ["/é", ""]', "2:18", "empty"),
        ('fs.read = ["$HOME/x"]', "2:12", "not a variable"),
        ('fs.read = ["/x/${workspace}"]', "2:12", "only start a path"),
        ('fs.read = ["/x/[a"]', "2:12", "never closed"),
        ('fs.read = ["/x/{a,b"]', "2:12", "never closed"),
        ('fs.deny = ["/x/**.key"]', "2:12", "whole component"),
        ('fs.read = ["/x/*/../y"]', "2:12", "cannot follow a wildcard"),
        ("fs.read = ['src\\main']", "2:12", "separate directories with `/`"),
        ('fs.read = ["/x\\u0000"]', "2:12", "NUL"),
        ('fs.deny = ["!/x"]', "2:12", "its own list"),
        ('fs.read = [{ rule = "/x", reson = "y" }]', "2:27", "did you mean `reason`"),
        ('fs.private = ["/etc"]', "2:15", "/var/tmp"),
        ('net.connect = ["127.0.0.1"]', "2:16", "port is missing"),
        ('net.connect = ["127.0.0.1:70000"]', "2:16", "65535"),
        ('net.connect = ["*.:80"]', "2:16", "`*` for every address"),
        ('net.connect = ["::1:80"]', "2:16", "brackets"),
        ('net.connect = ["10.0.0.5/8:80"]', "2:16", "write 10.0.0.0"),
        ('env.set = { AGSH_RUN = "x" }', "2:13", "for agsh to set"),
        ('env.pass = ["A=B"]', "2:13", "LC_*"),
        ("limits.memory = 512", "2:17", "512MiB"),
        ("limits.wall_time = 60", "2:20", "90s"),
        ("limits.processes = -1", "2:20", "whole number"),
        ("autonomy = 3", "2:12", "0 to read"),
        ("budget.calls = -1", "2:16", "whole number"),
        ("limits.call_timeout = 60", "2:23", "90s"),
        ("budget.tokens = -1", "2:17", "write a whole number"),
        ('model = { url = "http://example.org/v1", name = "a" }', "2:17", "only loopback may be reached without TLS"),
        ('model = { url = "http://[::1]:1", name = "a", secret = "k" }', "2:17", "never sent in clear text"),
        ('model = { url = "https://*.test/v1", name = "a" }', "2:17", "no wildcard"),
        ('model = { url = "https://a.test/v1/chat/completions", name = "a" }', "2:17", "end the URL before"),
        ('model = { url = "https://a.test/v1" }', "2:9", "`name` is missing"),
        ('engine.fs.raed = ["/opt"]', "2:11", "did you mean `read`"),
        ("engine.limits.cpus = 1", "2:8", "unknown key"),
    ],
)
def test_a_mistake_is_located_and_comes_with_advice(site, rules, place, advice):
    result = site.check(rules)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"manifest.toml:{place}" in result.stderr
    assert advice in result.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "`version` is missing"),
        ("version\u00a0= 1".encode(), "no-break space"),
        (b"version = 1\rverbs = []", "line endings"),
        (b"version = 2\nfuture = true", "unknown version"),
        ("version = 1".encode("utf-16"), "save the file as UTF-8"),
        (b"version = 1\n#" + b"x" * 300_000, "limit of 256 KiB"),
        (b"version = 1\nfs.read = " + b"[" * 100_000, "not valid TOML"),
        (b'version = 1\nfs.read = ["/' + b"{a,b}" * 50 + b'"]', "more than 256 patterns"),
        (b'version = 1\nfs.read = ["/*a' + b"?" * 40 + b'"]', "too complex"),
        (b"version = 1\nfs.read = [" + b'"/{a,b}",' * 3000 + b"]", "limit of 4096 patterns"),
        (b"version = 1\nnet.connect = [" + b'"localhost:1",' * 300 + b"]", "limit of 512"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_refused_with_its_cause(site, content, cause):
    site.manifest.write_bytes(content)
    result = site.agsh("check", site.manifest)
    assert result.returncode == 1
    assert cause in result.stderr


def test_a_missing_file_is_named(site):
    result = site.agsh("check", "--json", "absent.toml")
    assert result.returncode == 1
    assert "cannot read absent.toml" in result.stderr
    assert json.loads(result.stdout)["valid"] is False


def test_an_error_cannot_control_the_terminal(site):
    result = site.check('"\\u001b[2J" = 1 # \u202e')
    assert result.returncode == 1
    assert "\x1b" not in result.stderr
    assert "\u202e" not in result.stderr


def test_the_hash_follows_the_meaning_and_not_the_spelling(site):
    def sha256(name, text):
        (site.root / name).write_bytes(text.encode())
        return json.loads(site.agsh("check", "--json", site.root / name).stdout)["sha256"]

    clean = 'version = 1\n[fs]\nread = ["/srv/my döcs", "${workspace}/src"]\n[limits]\nmemory = "2GiB"\n'
    spellings = [
        "\ufeff" + clean.replace("\n", "\r\n"),
        clean.replace("döcs", "döcs/").replace("/srv", "//srv/."),
        clean.replace("${workspace}/src", " src/** "),
        clean.replace('"2GiB"', '"2048 mib"'),
        '# moved\n\nversion = 1\nlimits.memory = "2G"\nfs.read = [{ rule = ["src", "/srv/my döcs"], reason = "x" }]',
    ]
    expected = sha256("clean.toml", clean)
    assert [sha256(f"{number}.toml", text) for number, text in enumerate(spellings)] == [expected] * len(spellings)
    assert sha256("other.toml", clean.replace("döcs", "docs")) != expected


def test_the_lowest_limit_of_the_roles_wins_unless_the_manifest_has_its_own(site):
    (site.config / "roles/a.toml").write_text('version = 1\nextends = ["b"]\n[limits]\nprocesses = 50\ncpus = 0.5')
    (site.config / "roles/b.toml").write_text('version = 1\nextends = ["a"]\n[limits]\nprocesses = 20\ncpus = 1')
    limits = site.sealed('extends = ["a"]\n[limits]\ncpus = 4\nwall_time = "1h30m"\nmemory = "1.5GB"')["limits"]
    limits = {name: value for name, value in limits.items() if value is not None}
    assert limits == {"processes": 20, "millicpus": 4000, "wall_time_seconds": 5400, "memory_bytes": 1_500_000_000}


def test_verbs_follow_the_grants_unless_they_are_listed(site):
    reading, changing = {"read_file", "search_text", "pipeline"}, {"write_file", "remove_path", "start_job"}
    for manifest, expected in [
        ('extends = ["reader"]', reading),
        ('extends = ["engineer"]', reading | changing),
        ('extends = ["engineer"]\nautonomy = 0', reading),
    ]:
        assert set(site.sealed(manifest)["verbs"]) & {*reading, *changing, "open_socket"} == expected
    assert site.sealed('extends = ["engineer"]\nverbs = ["list_dir"]')["verbs"] == ["list_dir"]


CEILING = """
[ceiling]
verbs = ["read_file", "get_session"]
fs.write = ["${workspace}", "!${workspace}/ci"]
exec.allow = ["/usr/bin"]
net.connect = ["10.0.0.0/9:443", "10.128.0.0/9:443"]
net.unix = []
limits.memory = "1GiB"
"""


@pytest.mark.parametrize(
    ("within", "above", "named"),
    [
        ('fs.write = ["src"]', 'fs.write = ["src", "/srv/*.log"]', ['fs.write "/srv/*.log"', "write of /srv/.log"]),
        ('fs.write = ["."]\nfs.deny_write = ["ci"]', 'fs.write = ["."]', ["manifest.toml:3", "/ci"]),
        ('exec.allow = ["/usr/bin/*sh"]', 'exec.allow = ["/usr/bin*"]', ["exec of /usr/binx", "ceiling.exec.allow"]),
        ('net.connect = ["10.0.0.0/8:443"]', 'net.connect = ["10.0.0.0/8:443-444"]', ["connect to 10.0.0.1:444"]),
        ('net.listen = ["localhost:1"]', 'net.unix = ["@x*"]', ['net.unix "@x*"']),
        ('limits.memory = "1GiB"', 'limits.memory = "2GiB"', ["limits.memory = 2048MiB"]),
        ('verbs = ["read_file"]', 'verbs = ["write_file"]', ["write_file", "ceiling.verbs"]),
    ],
)
def test_a_manifest_above_the_ceiling_is_refused_with_an_example(site, within, above, named):
    (site.config / "host.toml").write_text(CEILING)
    allowed = site.check(f'extends = ["base"]\n{within}')
    assert allowed.returncode == 0, allowed.stderr
    refused = site.check(f'extends = ["base"]\n{above}')
    assert refused.returncode == 1
    assert [text for text in named if text not in refused.stderr] == [], refused.stderr


@pytest.mark.parametrize("text", ['[floor.fs]\nread = ["/x"]', '[floor.fs]\ndeny = ["${git_dir}"]', "\n[celing]"])
def test_a_broken_host_file_stops_every_manifest(site, text):
    assert site.check("").returncode == 0
    (site.config / "host.toml").write_text(text)
    result = site.check("")
    assert result.returncode == 1
    assert "host.toml:2:" in result.stderr
