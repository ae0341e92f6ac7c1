"""Names, the proxy and secrets under the kernel's hooks. Every server is on this guest's loopback device,
which is given addresses from the ranges kept for documentation, so that some of them count as public."""

import base64
import contextlib
import os
import re
import select
import shutil
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.agsh import as_user, eventually, populate
from support.mcp_client import Mcp
from support.probe import Probe
from support.web import NameServer, SiteProxy, WebServer, certify, leaks, rule, serving
from support.web_site import peak_memory

pytestmark = pytest.mark.slow("newest")

TOKEN = "ghp_7f3a9c51e2d84b06a1c5e9d3b7f2"
ZONE = {
    "one.test": ["192.0.2.10", "2001:db8::10"],
    "a.wild.test": ["192.0.2.11"],
    "alias.test": "target.test",
    "target.test": ["192.0.2.12"],
    "moving.test": ["192.0.2.13"],
    "brief.test": ["192.0.2.15"],
    "undeclared.test": ["192.0.2.16"],
    "a.b.wild.test": ["192.0.2.16"],
    "private.wild.test": ["127.0.0.9"],
    "mixed.wild.test": ["127.0.0.9", "::ffff:127.0.0.9", "192.0.2.11"],
    "ruled.wild.test": ["127.0.0.8"],
    "denied.wild.test": ["192.0.2.99"],
    "db.test": ["192.0.2.20"],
    "api.test": ["192.0.2.30"],
    "git.test": ["192.0.2.30"],
    "inside.test": ["127.0.0.30"],
    "rebound.test": ["127.0.0.30"],
}
MANIFEST = (
    """extends = ["engineer"]
[net]
connect = ["one.test:4400", "udp://one.test:4401", "*.wild.test:4400", "alias.test:4400", "moving.test:4400",
           "missing.test:4400", "listed.test:4400", "127.0.0.8:4400", "api.test:443"]
deny = ["192.0.2.99:*"]
"""
    + rule("https://api.test/api/**", secret="api")
    + rule("https://inside.test", addresses=["127.0.0.30"])
    + rule("https://rebound.test")
)


def ip(*words):
    subprocess.run(["busybox", "ip", *words], check=True)


@contextlib.contextmanager
def replaced(path, text):
    """Puts a link to a file with this text in the place of `path`, as systemd-resolved does."""
    path, saved, real = Path(path), Path(f"{path}.saved"), Path("/run") / Path(path).name
    real.write_text(text)
    path.touch()
    path.rename(saved)
    path.symlink_to(real)
    yield
    saved.rename(path)


@pytest.fixture(scope="module")
def world(agsh, tree):
    ip("address", "add", "192.0.2.1/24", "dev", "lo")
    ip("address", "add", "2001:db8::10/128", "dev", "lo")
    ca, context = certify(tree(), "api.test", "git.test", "inside.test", "rebound.test")
    # The system's store has only this one meanwhile, since each client would take seconds to read the usual ones.
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "certs", "/etc/ssl/certs"], check=True)
    shutil.copy(ca, "/etc/ssl/certs/ca-certificates.crt")
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced("/etc/resolv.conf", "nameserver 127.0.0.53\nsearch elsewhere.test\n"))
        stack.enter_context(replaced("/etc/hosts", "127.0.0.1 localhost\n192.0.2.17 listed.test\n"))
        names = stack.enter_context(serving(NameServer("127.0.0.53", dict(ZONE))))
        # On every address, so that a gateway must do without ports 443 and 53 of its own.
        web = stack.enter_context(serving(WebServer(context, ("0.0.0.0", 443))))
        for port in (53, 4400, 4401):
            stack.enter_context(socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True))
        assert (
            agsh.cli(
                "secret", "set", "api", "--origin", "https://api.test", input=TOKEN, env={"SUDO_UID": "2001"}
            ).returncode
            == 0
        )
        run = stack.enter_context(Probe(agsh, tree(), MANIFEST))
        assert run.attempt("def reach(host, port): socket.create_connection((host, port)).close()") == "ok"
        gateway = run.value("read('/etc/resolv.conf').split()[1]")
        yield SimpleNamespace(run=run, names=names, web=web, gateway=gateway)
    subprocess.run(["umount", "--lazy", "/etc/ssl/certs"], check=True)
    ip("address", "del", "192.0.2.1/24", "dev", "lo")


def lookup(run, name):
    """The addresses that a program in the run gets."""
    run.begin("", f"sorted({{found[4][0] for found in socket.getaddrinfo({name!r}, 0)}})")
    return run.answer().get("value", [])


def shell(run, script):
    return run.value(f"os.popen({f'({script}) 2>&1'!r}).read()")


def test_a_declared_name_opens_its_addresses_at_its_ports_only(world):
    run = world.run
    assert run.attempt("reach('192.0.2.10', 4400)") == "EACCES"
    assert lookup(run, "one.test") == ZONE["one.test"]
    for host in ("one.test", "192.0.2.10", "2001:db8::10", "::ffff:192.0.2.10"):
        assert [run.attempt(f"reach({host!r}, {port})") for port in (4400, 4401)] == ["ok", "EACCES"]
    send = "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('one.test', {}))"
    assert [run.attempt(send.format(port)) for port in (4400, 4401)] == ["EACCES", "ok"]


@pytest.mark.parametrize("name", ["a.wild.test", "alias.test", "listed.test", "ruled.wild.test"])
def test_a_wildcard_an_alias_the_hosts_file_and_a_private_address_with_a_rule(world, name):
    assert world.run.attempt(f"reach({name!r}, 4400)") == "ok"


def test_an_undeclared_name_does_not_resolve_and_is_never_sent_upstream(world):
    world.names.asked.clear()
    for name in ("undeclared.test", "a.b.wild.test", "target.test", "missing.test"):
        assert lookup(world.run, name) == []
    assert set(world.names.asked) == {"missing.test"}
    assert world.run.attempt("socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.53', 53))") == "EACCES"


def test_a_private_or_denied_answer_is_withheld(world):
    found = [lookup(world.run, f"{name}.wild.test") for name in ("private", "denied", "mixed")]
    assert found == [[], [], ["192.0.2.11"]]
    assert [world.run.attempt(f"reach({host!r}, 4400)") for host in ("127.0.0.9", "192.0.2.99")] == ["EACCES"] * 2


def test_an_answer_that_changes_is_followed(world):
    assert lookup(world.run, "moving.test") == ["192.0.2.13"]
    world.names.zone["moving.test"] = ["192.0.2.14"]
    assert world.run.attempt("reach('192.0.2.14', 4400)") == "EACCES"
    assert lookup(world.run, "moving.test") == ["192.0.2.14"]
    assert [world.run.attempt(f"reach('192.0.2.{host}', 4400)") for host in (13, 14)] == ["ok", "ok"]


def test_each_lookup_is_an_event(agsh, world):
    lookup(world.run, "one.test"), lookup(world.run, "undeclared.test"), lookup(world.run, "private.wild.test")
    events = {(event["name"], event["record_type"]): event for event in agsh.events(world.run.run_id, "name_lookup")}
    assert (
        events["one.test", "AAAA"]["addresses"] == ["2001:db8::10"] and "net.connect" in events["one.test", "A"]["rule"]
    )
    assert events["undeclared.test", "A"]["denial"]["suggestion"] == 'net.connect = ["undeclared.test:443"]'
    assert events["private.wild.test", "A"]["denial"]["suggestion"] == 'net.connect = ["127.0.0.9:4400"]'


QUERY = b"\0\1\1\0\0\1\0\0\0\0\0\0\3one\4test\0\0\1\0\1"
WAYS = {
    "UDP, unconnected": "s = socket.socket(2, 2); s.sendto(query, (gateway, 53))",
    "UDP, mapped": "s = socket.socket(10, 2); s.sendto(query, ('::ffff:' + gateway, 53))",
    "UDP, mapped and connected": "s = socket.socket(10, 2); s.connect(('::ffff:' + gateway, 53)); s.send(query)",
    "TCP, on a port that the host serves": "s = socket.create_connection((gateway, 4401)); s.send(framed)",
    "TCP, mapped": "s = socket.create_connection(('::ffff:' + gateway, 53)); s.send(framed)",
    "TCP Fast Open": "s = socket.socket(); s.sendto(framed, socket.MSG_FASTOPEN, (gateway, 53))",
}


@pytest.fixture(scope="module")
def neighbour(agsh, tree, world):
    manifest = 'extends = ["engineer"]\nnet.connect = ["127.0.0.0/8:*", "udp://127.0.0.0/8:*", "brief.test:4400"]'
    populate(agsh.config, {"host.toml": '[egress]\nadmit_for = "3s"'})
    with Probe(agsh, tree(), manifest) as other:
        assert lookup(other, "brief.test") == ["192.0.2.15"]
        (agsh.config / "host.toml").unlink()
        yield other


@pytest.mark.parametrize("way", WAYS)
def test_a_gateway_answers_its_own_run_on_any_port_and_no_other(world, neighbour, way):
    statements = f"gateway, query = {world.gateway!r}, {QUERY!r}; framed = bytes([0, len(query)]) + query; {WAYS[way]}"
    assert world.run.value("list(s.recv(512)[-4:])", statements) == [192, 0, 2, 10]
    assert neighbour.attempt(statements) == "EACCES"


def test_a_gateway_is_deaf_to_a_process_outside_its_run(world):
    address = (world.gateway, int.from_bytes(socket.inet_aton(world.gateway)[2:]))
    with socket.socket() as stream, socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        stream.setblocking(False)
        stream.connect_ex(address)
        datagrams.sendto(QUERY, address)
        # These come later, and are answered.
        assert shell(world.run, "curl -sS https://api.test/api/a") == "hello\n"
        assert lookup(world.run, "one.test") == ZONE["one.test"]
        assert select.select([datagrams], [stream], [], 0) == ([], [], [])


def test_an_admitted_address_is_one_runs_and_closes_in_time(world, neighbour):
    other, attempt = neighbour, "socket.create_connection(('192.0.2.15', 4400)).close()"
    assert other.attempt("socket.create_connection(('brief.test', 4400)).close()") == "ok"
    assert world.run.attempt(attempt) == "EACCES"
    eventually(lambda: other.attempt(attempt) == "EACCES", "the address is closed again")


def test_the_proxy_is_the_only_way_to_a_host_of_an_http_rule(world):
    assert lookup(world.run, "api.test") == [world.gateway]
    assert world.run.attempt("reach('192.0.2.30', 443)") == "EACCES"


@pytest.mark.one_kernel("newest")
def test_node_comes_to_the_proxy_though_it_ignores_the_setting(world):
    world.web.requests.clear()
    script = "require('https').get('https://api.test/api/a', reply => reply.pipe(process.stdout))"
    assert shell(world.run, f'env -u https_proxy -u HTTPS_PROXY node --no-warnings -e "{script}"') == "hello\n"
    assert world.web.requests[0].headers["Authorization"] == f"Bearer {TOKEN}"


@pytest.mark.one_kernel("newest")
def test_the_broker_dials_a_private_address_only_for_a_rule_that_names_it(world):
    text = shell(world.run, "curl -sS https://inside.test/a https://rebound.test/a")
    assert text.startswith("hello\nagsh denied connect to rebound.test at 127.0.0.30:443") and "addresses =" in text
    assert world.run.attempt("reach('127.0.0.30', 443)") == "EACCES"


@pytest.mark.one_kernel("newest")
def test_a_name_that_goes_to_the_sites_proxy_has_its_addresses_checked_first(agsh, tree, world):
    with serving(SiteProxy(443)) as site:
        populate(agsh.config, {"host.toml": f'[egress]\nproxy = "127.0.0.1:{site.port}"'})
        with Mcp(agsh.start("mcp", *agsh.flags(tree(), rule("https://*.test")))) as mcp:
            (agsh.config / "host.toml").unlink()
            assert "private address" in mcp.refusal("http_get", url="https://rebound.test")["message"]
            assert mcp.result("http_get", url="https://git.test")["body"] == "hello\n"
    assert [request.split()[1] for request in site.requests] == ["git.test:443"]


def memory_of(pid):
    """All that a process has written to."""
    regions = re.findall(r"(?m)^(\w+)-(\w+) rw", Path(f"/proc/{pid}/maps").read_text())
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for start, end in ((int(start, 16), int(end, 16)) for start, end in regions):
            yield os.pread(memory.fileno(), end - start, start)


@pytest.mark.one_kernel("newest")
def test_no_trace_of_an_echoed_secret_is_found_outside_the_broker(agsh, tree, world):
    workspace = tree()
    with Mcp(agsh.start("mcp", *agsh.flags(workspace, MANIFEST))) as mcp:
        script = "curl -sSi 'https://api.test/api/echo?encoding=gzip&bytewise=1' | tee reply /tmp/reply; env"
        results = [mcp.result("exec_command", argv=["sh", "-c", script]), mcp.result("get_secret", name="api")]
        results += [mcp.result("http_get", url="https://api.test/api/echo", auth_scope="api")]
        results += [mcp.result("open_socket", address="one.test:4400"), mcp.result("get_capabilities")]
        assert "start Bearer ***" in results[0]["stdout"] and "start Bearer ***" in results[2]["body"]
        assert "Bearer ***" in shell(world.run, "curl -sS https://api.test/api/echo")
        runs = [mcp.result("get_session")["run_id"], world.run.run_id]
        pids = [pid for run in runs for pid in Path(f"/sys/fs/cgroup/agsh/{run}/cgroup.procs").read_text().split()]
        memory = b"".join(region for pid in [*pids, mcp.process.pid] for region in memory_of(pid))
        places = [workspace, Path(f"/proc/{pids[0]}/root/tmp"), agsh.runtime]
        files = [path for place in places for path in place.rglob("*") if path.is_file()]
        files += agsh.state.glob("log.sqlite*")
        assert {"reply", "daemon.log", "log.sqlite"} <= {path.name for path in files}
        everything = b"".join([memory, *map(Path.read_bytes, files)])
    assert b"agsh-placeholder-api" in memory and b"Bearer ***" in memory
    assert leaks(TOKEN, everything) == [] and leaks(TOKEN, results) == []


@pytest.mark.one_kernel("newest")
def test_a_hung_slow_or_endless_server_costs_one_call_while_others_go_on(agsh, tree, world):
    with Mcp(agsh.start("mcp", *agsh.flags(tree(), MANIFEST))) as mcp:
        for path in ("/api/hung", "/api/slow"):
            world.web.requests.clear()
            arguments = {"url": f"https://api.test{path}", "timeout_seconds": 8}
            mcp.begin("tools/call", {"name": "http_get", "arguments": arguments})
            eventually(lambda: world.web.requests, "the server has the request")
            assert shell(world.run, "curl -sS https://api.test/api/a") == "hello\n"
            result = mcp.receive()["result"]
            assert result["isError"] and "8 s" in result["content"][0]["text"]
        reply = mcp.result("http_get", url="https://api.test/api/endless")
        assert (reply["size"], reply["truncated"]) == (8 << 20, True)
        eventually(lambda: {"/api/hung", "/api/slow", "/api/endless"} <= set(world.web.hung_up), "each is closed")
    assert peak_memory(agsh) < 200


@pytest.mark.one_kernel("newest")
def test_a_removed_secret_is_wiped_from_the_brokers_memory(agsh, world):
    def in_the_broker():
        return any(leaks(TOKEN, region) for region in memory_of(agsh.services()["broker"]))

    assert in_the_broker()
    assert agsh.cli("secret", "remove", "api", user="bob").returncode == 1
    assert agsh.cli("secret", "remove", "api", user="alice").returncode == 0
    assert not in_the_broker()


@pytest.mark.one_kernel("oldest")
def test_a_coder_commits_and_stops_and_a_publisher_pushes(agsh, tree, world):
    def git(*words):
        return subprocess.check_output(["/usr/bin/git", "-C", world.web.git_root / "app.git", *words], text=True)

    world.web.git_root = populate(tree(), {"app.git/": ""})
    world.web.git_login = "Basic " + base64.b64encode(f"agent:{TOKEN}".encode()).decode()
    git("init", "-q", "--bare", "-b", "main")
    first = (
        "commit refs/heads/main\ncommitter A <a@example.org> 0 +0000\ndata 5\nfirst\nM 644 inline README\ndata 3\nhi\n"
    )
    subprocess.run(
        ["/usr/bin/git", "-C", world.web.git_root / "app.git", "fast-import", "--quiet"], input=first, text=True
    )
    flags = ["--origin", "https://git.test", "--username", "agent"]
    assert agsh.cli("secret", "set", "git", *flags, input=TOKEN + "\n", user="alice").returncode == 0

    workspace = tree()
    script = """git clone -q $0 . && ! git fetch -q https://git.test/other.git &&
        git switch -qc fix && echo more >>README &&
        git -c user.name=A -c user.email=a@example.org commit -qam second && cat README && git push origin fix"""
    command = ["sh", "-c", script, "https://git.test/app.git"]
    coder = agsh.cli("run", "--role", "coder", "--workspace", workspace, "--", *command, user="alice")
    assert "--repository https://git.test/other.git" in coder.stderr
    assert (coder.returncode, coder.stdout) == (128, "hi\nmore\n"), coder.stderr
    assert "remote: agsh denied GET https://git.test/app.git/info/refs" in coder.stderr
    assert "a push takes the role publisher" in coder.stderr
    assert git("log", "--all", "--format=%s") == "first\n"

    push = ["git", "push", "-u", "origin", "fix"]
    publisher = agsh.cli("run", "--role", "publisher", "--workspace", workspace, "--", *push, user="alice")
    assert publisher.returncode == 0 and "denied" not in publisher.stderr, publisher.stderr
    assert git("log", "fix", "--format=%s") == "second\nfirst\n"
    assert '[branch "fix"]' in (workspace / ".git/config").read_text()


@pytest.mark.one_kernel("oldest")
@pytest.mark.only_on("x86_64")
def test_psql_reaches_postgresql_by_name_and_on_no_other_port(agsh, tree, world):
    programs, data = max(Path("/usr/lib/postgresql").glob("*/bin")), tree() / "data"
    setup = ["--no-sync", "--no-locale", "--auth=trust", "--wal-segsize=1"]
    subprocess.run([programs / "initdb", *setup, data], check=True, capture_output=True, cwd="/", **as_user("alice"))
    (data / "pg_hba.conf").write_text("host all all 192.0.2.0/24 trust\n")
    command = [programs / "postgres", "-D", data, "-h", "192.0.2.20", "-k", "", "-F", "-B", "16"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd="/", **as_user("alice")) as server:
        try:
            assert any("ready to accept" in line for line in server.stderr)
            psql = "psql -XAt -h db.test -d postgres -c 'select 6 * 7'"
            manifest = 'extends = ["engineer"]\nnet.connect = ["db.test:5432"]'
            done = agsh.run(tree(), manifest, "sh", "-c", f"{psql} && {psql} -p 4400")
        finally:
            server.terminate()
    assert (done.returncode, done.stdout) == (2, "42\n"), done.stderr
    assert "port 4400 failed: Permission denied" in done.stderr and "denied connect of 192.0.2.20:4400" in done.stderr


def test_a_switch_and_a_rule_for_programs_know_hosts_by_name(agsh, tree, world):
    manifest = """extends = ["engineer"]
net.connect = ["one.test:4400", "alias.test:4400", "a.wild.test:4400", "listed.test:4400"]
[[programs]]
match = ["nice **"]
drop = ["net", "!alias.test:4400"]
[[after]]
connect = ["one.test:4400"]
drop = ["net", "!a.wild.test:4400"]
"""
    reach = "socket.create_connection(({!r}, 4400))".format
    with Probe(agsh, tree(), manifest) as run:
        assert run.attempt(f"old = {reach('listed.test')}; kept = {reach('a.wild.test')}") == "ok"
        under_rule = "spawn('/usr/bin/nice', 'bash', '-c', '</dev/tcp/{}/4400')".format
        assert [run.value(under_rule(host)) for host in ["alias.test", "listed.test", "192.0.2.17"]] == [0, 1, 1]
        assert lookup(run, "one.test") and run.attempt("old.send(b'+')") == "ok"
        assert run.attempt(reach("192.0.2.10")) == "ok"
        after = ["old.send(b'+')", reach("192.0.2.17"), "kept.send(b'+')", reach("a.wild.test")]
        assert [run.attempt(action) for action in after] == ["EACCES", "EACCES", "ok", "ok"]
        assert lookup(run, "listed.test") == []
