"""`agsh secret`, and the store behind it."""

import contextlib
import json
import os
import pty
import subprocess

import pytest

from support.agsh import PATIENCE, populate
from support.fixtures import agsh_per_module  # noqa: F401
from support.human_door import Daemon
from support.mcp_client import Mcp
from support.web import leaks, rule
from support.web_site import TOKEN, open_web, owner, set_secret

# A file as the first release wrote it. Every later one must read it.
FORMAT_1 = """{"format": 1, "content": {
  "a": {"origins": ["https://a.test"], "header": "authorization", "scheme": {"basic": "me"},
        "source": {"value": "stored"}, "set_unix_nano": 1000000000},
  "b": {"origins": ["https://b.test:8443"], "header": "x-key", "scheme": "raw",
        "source": {"credential": "key"}, "set_unix_nano": 1000000000}}}"""


def listed(agsh):
    return {secret.pop("name"): secret for secret in agsh.json_lines("secret", "list", "--json", *owner(agsh))[0]}


def store(agsh, account):
    return agsh.state / f"secrets/{account.pw_uid}.json"


def test_a_secret_is_listed_without_its_value_kept_from_others_and_removed(agsh, account):
    set_secret(agsh, "github", TOKEN + "\n", "--origin", "https://API.example.org:443/", "--origin", "https://b.test")
    agsh.stop()
    secret = listed(agsh)["github"]
    assert secret["origins"] == ["https://api.example.org", "https://b.test"]
    assert (secret["header"], secret["scheme"]) == ("authorization", "bearer")
    table = agsh.cli("secret", "list", *owner(agsh)).stdout
    assert "https://b.test" in table and leaks(TOKEN, [table, secret, agsh.events()]) == []
    path = store(agsh, account)
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert json.loads(path.read_text())["content"]["github"]["source"] == {"value": TOKEN}

    assert [agsh.cli("secret", "remove", "github", *owner(agsh)).returncode for _ in range(2)] == [0, 1]
    assert listed(agsh) == {} and os.listdir(path.parent) == [path.name] and leaks(TOKEN, path.read_bytes()) == []
    assert [event["action"] for event in agsh.events(kind="secret_changed")] == ["set", "removed"]


@pytest.mark.parametrize(
    ("name", "flags", "value", "cause"),
    [
        ("a", ["--origin", "http://127.0.0.1:8080"], "hush hush", "clear text"),
        ("a", ["--origin", "https://a.test/path"], "hush hush", "has no path"),
        ("a", ["--origin", "https://*.a.test"], "hush hush", "not a host name"),
        ("a", ["--origin", "a.test"], "hush hush", "https://example.org"),
        ("../a", [], "hush hush", "not a secret's name"),
        ("a", ["--header", "Host"], "hush hush", "agsh sets or drops"),
        ("a", ["--header", "A: b"], "hush hush", "one word"),
        ("a", ["--scheme", "bearer", "--username", "me"], "hush hush", "only basic"),
        ("a", ["--credential", "absent"], "", "not started with"),
        ("a", [], "\n", "from 4 to 8192 bytes"),
        ("a", [], "hush" * 10_000, "from 4 to 8192 bytes"),
        ("a", [], "hush\nHost: b", "several lines"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_refused_unquoted_and_the_old_secret_stays(agsh, name, flags, value, cause):
    set_secret(agsh, "a", "the old one", "--origin", "https://old.test")
    done = agsh.cli("secret", "set", name, "--origin", "https://a.test", *flags, *owner(agsh), input=value)
    assert done.returncode == 2 and cause in done.stderr and "hush" not in done.stderr
    assert listed(agsh)["a"]["origins"] == ["https://old.test"]


def test_a_terminal_does_not_show_the_value(agsh):
    master, terminal = pty.openpty()
    command = [agsh.binary, "secret", "set", "typed", "--origin", "https://a.test", *owner(agsh)]
    with subprocess.Popen(command, stdin=terminal, stderr=terminal, env=agsh.env) as process:
        assert os.read(master, 5) == b"Value"
        os.write(master, b"hush hush\n")
        assert process.wait(PATIENCE) == 0
    assert b"hush" not in os.read(master, 1000) and "typed" in listed(agsh)
    os.close(master), os.close(terminal)


def test_the_first_format_opens_and_an_unknown_one_is_left_alone(install, account):
    agsh = install()
    set_secret(agsh, "any", "makes the file", "--origin", "https://a.test")
    path = store(agsh, account)
    for text, cause in [
        ('{"format": 2, "content": 7}', "upgrade agsh"),
        ('{"format": 1, "content": "hush"}', "damaged"),
    ]:
        agsh.stop()
        path.write_text(text)
        done = agsh.cli("secret", "set", "new", "--origin", "https://a.test", *owner(agsh), input="a value")
        assert done.returncode == 2 and cause in done.stderr and "hush" not in done.stderr
        assert path.read_text() == text
    path.write_text(FORMAT_1)
    seen = {name: (it["origins"], it["scheme"], it["username"], it["credential"]) for name, it in listed(agsh).items()}
    assert seen == {"a": (["https://a.test"], "basic", "me", ""), "b": (["https://b.test:8443"], "raw", "", "key")}


def test_a_systemd_credential_is_a_source(install, new_directory, tree, account):
    agsh = install()
    credentials = populate(new_directory(), {"api-key": "from systemd\n"})
    credentials.chmod(0o700)
    agsh.env["CREDENTIALS_DIRECTORY"] = str(credentials)
    with Daemon(agsh), contextlib.ExitStack() as stack:
        del agsh.env["CREDENTIALS_DIRECTORY"]
        web = open_web(stack, agsh, new_directory())
        set_secret(agsh, "api", "", "--origin", web.url, "--credential", "api-key")
        with Mcp(agsh.start("mcp", *agsh.flags(tree(), rule(web.url, secret="api")))) as mcp:
            assert mcp.result("http_get", url=f"{web.url}/echo")["body"].startswith("start Bearer ************ ")
    assert web.server.requests[0].headers["Authorization"] == "Bearer from systemd"
    assert "from systemd" not in store(agsh, account).read_text()
