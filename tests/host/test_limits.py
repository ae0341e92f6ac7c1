"""Each stated limit that no other file tries: at it, and one past it. See also test_limits_slow.py."""

import contextlib
import json
import socket
from pathlib import Path

import pytest

from support.agsh import PATIENCE, eventually, populate
from support.human_door import Daemon, issue, log_in, request
from support.limits import CPU_SECONDS, DATA_BYTES, KIB, MIB, Door, both_sides, capped, complaint, fill, refusal
from support.mcp_client import Mcp
from support.web import WebServer, serving


def table(*cases):
    """Each case is a name, a limit, what has a given size, and words of the refusal."""
    return pytest.mark.parametrize(("limit", "make", "said"), [pytest.param(*rest, id=name) for name, *rest in cases])


def many(form, count):
    return [form.format(number) for number in range(count)]


def listed(key, form):
    return lambda count: f"{key} = {many(form, count)}"


def repeated(flag, form):
    return lambda count: [word for value in many(form, count) for word in (flag, value)]


def padded(start, filler="x"):
    return lambda size: start.ljust(size, filler)


def http(**fields):
    return "[[net.http]]\n" + "\n".join(f"{key} = {value!r}" for key, value in {"url": URL, **fields}.items())


URL = "https://a.test/"


@pytest.fixture(scope="module")
def agsh(install):
    return capped(install())


@pytest.fixture(scope="module")
def daemon(agsh):
    with Daemon(agsh, "--http", "127.0.0.1:0") as daemon:
        yield daemon


@pytest.fixture(scope="module")
def server():
    with serving(WebServer(None)) as server:
        yield server


@pytest.fixture(scope="module")
def mcp(agsh, daemon, tree, server):
    manifest = f"extends = ['engineer']\n{http(url=f'{server.url}/**', methods=['*'])}"
    with Mcp(agsh.start("mcp", *agsh.flags(tree({"a": "a"}), manifest), "--record=arguments")) as mcp:
        yield mcp


def test_the_services_are_under_the_caps(agsh, daemon):
    for pid in agsh.services().values():
        words = Path(f"/proc/{pid}/limits").read_text().split()
        assert (words[words.index("cpu") + 2], words[words.index("data") + 2]) == (str(CPU_SECONDS), str(DATA_BYTES))
    assert len(agsh.services()) == 2


@table(
    ("file", 256 * KIB - len("version = 1\n"), padded("#"), "256 KiB"),
    ("rule", 4096, lambda size: f"fs.read = ['{padded('/')(size)}']", "4096 bytes"),
    ("reason", 512, lambda size: f"fs.read = [{{ rule = '/a', reason = '{'x' * size}' }}]", "512 bytes"),
    ("braces", 256, lambda count: "fs.read = ['/{" + ",".join(many("{}", count)) + "}']", "256 patterns"),
    ("env", 128 * KIB - 3, lambda size: f"env.set.A = '{'x' * size}'", "128 KiB"),
    ("quiet", 32, listed("quiet.read", "/{:01023}"), "32768 bytes of quiet rules"),
    ("users", 256, listed("messages.send", "u{}"), "256 users"),
    ("names", 1024, listed("net.connect", "h{}.test:1"), "1024 host names"),
    ("labels", 16, lambda count: f"net.connect = ['{'a.' * count}:1']", "16 labels"),
    ("http rules", 256, lambda count: "\n".join(http(url=url) for url in many(URL + "{}", count)), "256 HTTP rules"),
    ("http url", KIB, lambda size: http(url=padded(URL)(size)), "1024 bytes"),
    ("http paths", 16, lambda count: http(url=URL + "{" + ",".join(many("{}", count)) + "}"), "16 paths"),
    ("http methods", 16, lambda count: http(methods=["M" * (n + 1) for n in range(count)]), "up to 16"),
    ("http networks", 16, lambda count: http(addresses=many("10.0.0.{}", count)), "up to 16"),
)
def test_a_manifest(agsh, limit, make, said):
    both_sides(limit, lambda size: complaint(agsh.cli("check", agsh.flags("/", make(size))[1])), said)


def test_roles_that_extend_one_another(agsh):
    roles = {f"roles/r{n}.toml": f"version = 1\nextends = {many(f'r{n - 1}', min(n - 1, 1))}" for n in range(1, 66)}
    populate(agsh.config, roles)
    both_sides(64, lambda n: complaint(agsh.cli("check", agsh.flags("/", f"extends = ['r{n}']")[1])), "64 roles")


@table(
    ("short lines", 256 * KIB, lambda size: ("A=\n" * (size // 3)).ljust(size), "over 262144 bytes"),
    ("one value", 256 * KIB, padded("A=", "#"), "over 262144 bytes"),
    ("labels", 16, lambda count: "SCOPE=" + " ".join(many("k{}:v", count)), "16 labels"),
    ("label", 256, lambda size: "SCOPE=" + padded("k:")(size), "256 bytes"),
)
def test_a_task_file(agsh, tree, limit, make, said):
    def attempt(size):
        root = tree({"task": make(size)})
        return complaint(agsh.cli("why", "--task", root / "task", "--role", "base", "read", "/usr"))

    both_sides(limit, attempt, said)


@table(
    ("exporters", 16, lambda count: "".join(many("export.e{0}.file = '/e{0}'\n", count)), "16 exporters"),
    ("files kept", 1000, lambda count: f"export.e = {{ file = '/e', keep = {count} }}", "1 to 1000"),
)
def test_the_settings(install, limit, make, said):
    def attempt(size):
        agsh.configure(make(size))
        return complaint(agsh.cli("daemon", "--on-demand", "--check"))

    agsh = capped(install())
    both_sides(limit, attempt, said)


SAME = {"old": "a", "new": "a"}
LIST = {"tool": "list_dir", "args": {}}


def filtered(include):
    return "pipeline", {"pipeline": [LIST, {"tool": "filter", "args": {"field": "name", "include": include}}]}


def each(items, **step):
    return "pipeline", {"pipeline": [LIST, items, {"tool": "for_each", "subtool": "file_info", "bind": "path", **step}]}


def asked(reason="r", path=""):
    return "request_capability", {"manifest": {"net": {"http": [{"url": URL + path}]}}, "reason": reason}


@table(
    ("edits", 100, lambda count: ("edit_file", {"path": "a", "edits": [SAME] * count}), "100 edits"),
    ("pattern", 16 * KIB, lambda size: ("search_text", {"pattern": "x" * size}), "16384 bytes"),
    ("context", 20, lambda lines: ("search_text", {"pattern": "a", "context": lines}), "20 lines"),
    ("excludes", 100, lambda count: ("find_files", {"exclude": many("{}", count)}), "100 globs"),
    ("glob", KIB, lambda size: ("find_files", {"glob": "x" * size}), "1024 bytes"),
    ("timeout", 3600, lambda time: ("exec_command", {"argv": ["true"], "timeout_seconds": time}), "3600"),
    ("values", 1 << 16, lambda count: ("exec_command", {"argv": ["true", *[""] * (count - 4)]}), "65536 values"),
    ("history", 200, lambda count: ("get_history", {"limit": count}), "200"),
    ("filters", 32, lambda count: filtered(many("{}", count)), "32 patterns"),
    ("filter", 256, lambda size: filtered("x" * size), "256 bytes"),
    ("parallel", 8, lambda count: each('["a"]', parallel=count), "8"),
    ("reason", KIB, lambda size: asked("x" * size), "1024 bytes"),
)
def test_a_verb(mcp, limit, make, said):
    both_sides(limit, lambda size: refusal(mcp.call(make(size)[0], **make(size)[1])), said)


@table(
    ("url", 8 * KIB, lambda url, size: {"url": padded(url)(size)}, "8192 bytes"),
    ("headers", 100, lambda _, count: {"headers": dict.fromkeys(many("x-{}", count), "v")}, "100 headers"),
    ("header bytes", 32 * KIB, lambda _, size: {"headers": {"x": "v" * (size - 1)}}, "32768 bytes"),
)
def test_an_http_verb(mcp, server, limit, make, said):
    url = f"{server.url}/"
    both_sides(limit, lambda size: refusal(mcp.call("http_post", **{"url": url, **make(url, size)})), said)


def test_the_variables_of_a_session(mcp):
    fill(256, lambda number: refusal(mcp.call("set_env", name=f"V{number}", value="")), "256 variables")
    both_sides(128 * KIB - 4, lambda size: refusal(mcp.call("set_env", name="V0", value="x" * size)), "131070 bytes")
    mcp.result("set_env", name="V0")


def test_arguments_too_large_to_record_are_logged_as_a_hash(agsh, mcp):
    room = MIB - len('{"content":"","path":"b"}')
    start = agsh.status()["head_seq"] + 1
    for size in (room, room + 1):
        mcp.result("write_file", path="b", content="x" * size)
    whole, hashed = (json.loads(event["arguments"]) for event in agsh.events(kind="call_started", start=start))
    assert len(whole["content"]) == room and "sha256" in hashed


def test_a_command_too_long_to_log_runs_whole_and_is_cut_in_the_log(agsh, daemon, tree):
    start = agsh.status()["head_seq"] + 1
    for count in (2, 8):
        done = agsh.run(
            tree(), "extends = ['engineer']", "sh", "-c", 'printf %s "$@" | wc -c', "", *["x" * 100_000] * count
        )
        assert done.stdout == f"{count}00000\n"
    whole, cut = (sum(map(len, event["command"])) for event in agsh.events(kind="run_started", start=start))
    assert 200_000 < whole < cut <= 256 * KIB


def test_requests_past_those_that_a_run_may_have_open_are_refused_and_counted(agsh, daemon, tree):
    with socket.create_server(("127.0.0.1", 0), backlog=256) as silent, contextlib.ExitStack() as held:
        silent.settimeout(PATIENCE)
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/"
        with Mcp(agsh.start("mcp", *agsh.flags(tree(), f"extends = ['engineer']\n{http(url=url)}"))) as mcp:
            at_once = ["--parallel", "--parallel-immediate", "--parallel-max", "256"]
            mcp.result("start_job", argv=["curl", "--silent", *at_once, f"{url}?[1-256]"])
            for _ in range(256):
                held.enter_context(silent.accept()[0])
            assert all("256 at once" in refusal(mcp.call("http_get", url=url)) for _ in range(3))
            run_id = mcp.result("get_session")["run_id"]
            eventually(lambda: sum(it["denied"] for it in agsh.events(run_id, "events_lost")) == 3, "they are counted")
            assert len(agsh.events(run_id, "http_request")) == 256


@table(
    ("value", 8 * KIB, lambda size: ("x" * size, "s", "--origin", URL), "8192 bytes"),
    ("name", 64, lambda size: ("value", "s" * size, "--origin", URL), "up to 64"),
    ("origins", 32, lambda count: ("value", "s", *repeated("--origin", "https://h{}.test")(count)), "32 origins"),
)
def test_a_secret(agsh, daemon, limit, make, said):
    both_sides(
        limit,
        lambda size: complaint(agsh.cli("secret", "set", *make(size)[1:], *agsh.run_flags[2:], input=make(size)[0])),
        said,
    )


@table(
    ("per hour", 3600, lambda count: ["--webhook", "--max-per-hour", count], "3600 times"),
    ("paths", 16, repeated("--watch", "p{}"), "16 paths"),
    (
        "matches",
        16,
        lambda count: ["--event", "limit_hit", *repeated("--match", "f{}=*")(count)],
        "16 paths, or fields",
    ),
)
def test_a_trigger(agsh, daemon, tree, limit, make, said):
    def attempt(size):
        root = tree(dict.fromkeys(many("p{}", 17), ""))
        flags = agsh.flags(root, "extends = ['engineer']")
        return complaint(agsh.cli("trigger", "add", "t", *flags, *make(size), "--", "true", cwd=root))

    def added_and_removed(size):
        return attempt(size) or complaint(agsh.cli("trigger", "remove", "t", *agsh.run_flags[2:]))

    both_sides(limit, added_and_removed, said)


def test_a_grpc_request(agsh, daemon):
    with Door(agsh).method("Audit", "Verify", "VerifyRequest") as verify:
        # The field's tag and length take three bytes.
        taken, refused = (verify(expected_hash="x" * size) or "" for size in (16 * KIB - 3, 16 * KIB - 2))
    assert "OUT_OF_RANGE" not in taken and "OUT_OF_RANGE" in refused


def test_logins_with_one_token(agsh, daemon):
    token = issue(agsh)
    first, *_ = (log_in(daemon.http, token) for _ in range(30))
    reply = request(daemon.http, "POST", "/api/v1/login", {"Origin": daemon.http}, {"token": token.secret})
    assert reply.status == 429 and "30 times a minute" in reply.body["error"]
    assert request(daemon.http, "GET", "/api/v1/me", first).status == 200
