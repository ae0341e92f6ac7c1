"""Whoever gets a scrubbed reply is told, and a program never gets a mask that may be a mistake."""

import contextlib
import json

import pytest

from support.session import Session
from support.web import rule
from support.web_site import TOKEN, open_web, set_secret

USER = b'{"user":"bob","role":"admin"}'
KIB = 1 << 10


@pytest.fixture(scope="module")
def web(install, new_directory, tree):
    with contextlib.ExitStack() as stack:
        web = open_web(stack, install(), new_directory())
        set_secret(web.agsh, "short", "admin", "--origin", web.url, "--username", "bob")
        web.server.files.update(
            {
                "/user": (USER,),
                "/chunks": ([b"first\n", USER],),
                "/moved": (b"", {"Location": "/admin/users"}, 302),
                "/forged": (b"text", {"Agsh-Scrubbed": "7"}),
                "/fits": (TOKEN.encode().rjust(64 * KIB),),
                "/longer": (TOKEN.encode().rjust(64 * KIB + 1),),
            }
        )
        web.manifest = 'extends = ["engineer"]\n' + rule(f"{web.url}/**", secret="short")
        web.mcp = stack.enter_context(Session(web.agsh, tree(), web.manifest))
        yield web


def curl(web, path):
    return web.mcp.shell(
        f"curl -sS --include --suppress-connect-headers {web.url}{path} >reply; echo $?; tr -d ' ' <reply"
    )


def test_a_verbs_result_says_how_much_was_masked(web):
    reply = web.mcp.result("http_get", url=f"{web.url}/user")
    assert (json.loads(reply["body"])["role"], reply["scrubbed"]) == ("*****", 1)
    assert "scrubbed" not in web.mcp.result("http_get", url=f"{web.url}/plain")


def test_a_masked_reply_is_neither_followed_nor_passed_to_another_step(web):
    assert "scrubbed" in web.mcp.error("http_get", url=f"{web.url}/moved")
    assert web.server.requests[-1].path == "/moved"

    def pipe(path):
        return web.mcp.call("pipeline", pipeline=[{"tool": "http_get", "args": {"url": web.url + path}}])

    assert pipe("/user")["isError"] and "scrubbed" in str(pipe("/user")) and not pipe("/plain").get("isError")


@pytest.mark.parametrize(("path", "start"), [("/user", "0\nHTTP/2502"), ("/moved", "0\nHTTP/2502"), ("/chunks", "")])
def test_a_program_gets_an_error_for_a_reply_with_a_short_secrets_text(web, path, start):
    done = curl(web, path)
    assert done["stdout"].startswith(start) and (start or not done["stdout"].startswith("0\n"))
    assert "admin" not in done["stdout"] and "**" not in done["stdout"] and "short secret" in done["scrubbed"][0]


def test_a_short_secret_works_for_any_other_reply(web):
    done = curl(web, "/forged")
    assert done["stdout"].endswith("text") and "scrubbed" not in json.dumps(done).lower()
    assert web.server.requests[-1].headers["Authorization"] == "Basic Ym9iOmFkbWlu"


@pytest.mark.parametrize(("path", "has_header"), [("/fits", True), ("/longer", False)])
def test_a_long_secret_is_masked_for_a_program_and_that_is_said(web, path, has_header):
    done = curl(web, path)
    assert done["stdout"].endswith("*" * len(TOKEN)) and ("agsh-scrubbed:1" in done["stdout"].lower()) == has_header
    assert done["scrubbed"] == [f"GET {web.url}{path}: the reply had a secret in it, which agsh replaced with `*`"]


def test_agsh_run_says_so_even_if_the_command_succeeds(web, tree):
    for path, is_said in [("/longer", True), ("/plain", False)]:
        done = web.agsh.run(tree(), web.manifest, "curl", "-sS", web.url + path)
        assert (done.returncode, "had a secret in it" in done.stderr) == (0, is_said)
