"""The prompt at a run's terminal, in tmux. In this tier a held connection gets an HTTP rule; guests test the rest."""

import contextlib
import shlex
import tomllib
from types import SimpleNamespace

import pytest

from support.agsh import eventually, populate
from support.children import requests
from support.terminal import Terminal
from support.web import SiteProxy, WebServer, certify, rule, serving

READY = r"Type a number and Enter:$"
GET = "curl -s https://new.test/a; echo status $?"
FULL_SCREEN = r"""
import curses, subprocess
def show(screen):
    for row in range(screen.getmaxyx()[0] - 1):
        screen.addstr(row, row, f"row {row}", curses.A_BOLD if row % 2 else curses.A_REVERSE)
    screen.getch()
    subprocess.run(["curl", "-so", "answer", "https://new.test/a"])
    screen.getch()
curses.wrapper(show)
"""


@pytest.fixture(scope="module")
def web(install, new_directory):
    ca, context = certify(new_directory(), "new.test")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serving(WebServer(context)))
        proxy = stack.enter_context(serving(SiteProxy(server.port)))
        egress = f'[egress]\nca_file = "{ca}"\nproxy = "http://127.0.0.1:{proxy.port}"\ncheck_proxied_names = false\n'
        yield SimpleNamespace(agsh=install(), egress=egress)


@pytest.fixture
def desk(web, tree):
    populate(web.agsh.config, {"host.toml": web.egress})
    manifest = '# Mine.\nversion = 1\nextends = ["engineer"]\n' + rule("https://old.test")
    workspace = tree({"agsh.toml": manifest, "show.py": FULL_SCREEN})
    terminal = Terminal(workspace, web.agsh.env)

    def run(script, rest=""):
        words = ["agsh", "run", *web.agsh.run_flags, "--manifest", "agsh.toml", "sh", "-c", script]
        terminal.enter(shlex.join(words) + rest)

    def answer(digit):
        terminal.expect(READY)
        terminal.enter(digit)

    yield SimpleNamespace(terminal=terminal, workspace=workspace, run=run, answer=answer, expect=terminal.expect)
    terminal.tmux("kill-server")
    eventually(lambda: not web.agsh.runs(), "the run has ended")


def test_a_held_connection_goes_on_for_this_run_and_the_next_run_asks_again(desk):
    desk.run(f"{GET}; {GET}")
    desk.expect(r"(?s)wants to connect.*https://new.test.*\[1\] once  \[2\] for this run  \[3\] always")
    desk.answer("2")
    desk.expect(r"hello\nstatus 0\nhello\nstatus 0\nouter\$$")
    assert "wants to connect" not in desk.terminal.screen()
    desk.run(GET)
    desk.answer("4")
    # The command has succeeded, so its denial takes one line.
    desk.expect(r"status [1-9]\d*\nagsh: denied \w+ of \S*new.test.*; see `agsh audit tail --run \w+`\nouter\$$")


def test_once_ends_with_the_connection(desk, web):
    desk.run(f"{GET}; read line; {GET}")
    desk.answer("1")
    desk.expect(r"hello\nstatus 0$")
    eventually(lambda: not requests(web.agsh), "the grant has ended")
    desk.terminal.enter("")
    desk.expect(READY)


def test_always_edits_the_manifest_and_keeps_its_comments(desk):
    desk.run(GET)
    desk.answer("3")
    desk.expect(r"(?s)hello\nstatus 0\n.*outer\$$")
    text = (desk.workspace / "agsh.toml").read_text()
    assert text.startswith("# Mine.\n")
    assert [it["url"] for it in tomllib.loads(text)["net"]["http"]] == ["https://old.test", "https://new.test"]
    desk.run(GET)
    desk.expect(r"(?s)hello\nstatus 0\n.*hello\nstatus 0\nouter\$$")


def test_a_full_screen_program_is_left_as_it_was(desk):
    desk.run("python3 show.py")
    desk.expect("row 38")
    before = desk.terminal.tmux("capture-pane", "-pe")
    desk.terminal.press("x")
    desk.answer("2")
    eventually(lambda: (desk.workspace / "answer").exists(), "the connection has gone on")
    eventually(lambda: desk.terminal.tmux("capture-pane", "-pe") == before, "the screen is as it was")


def test_neither_keys_typed_ahead_nor_the_run_can_answer(desk, web):
    # The run has the terminal reply to a query, writes to its own terminal, and tries the command.
    tries = r"printf '2\r\033[6n' >/dev/tty; agsh approve $(agsh requests | cut -c-8)"
    desk.run(f"({GET}) & for i in 1 2 3; do sleep 0.5; {tries}; done 2>/dev/null; touch tried; wait")
    desk.terminal.press("2", "Enter", "2", "Enter")
    eventually(lambda: (desk.workspace / "tried").exists(), "the run has tried")
    desk.expect(READY)
    assert [request["status"] for request in requests(web.agsh).values()] == ["pending"]
    desk.answer("2")
    desk.expect(r"hello\nstatus 0\n")


def test_a_run_cannot_hide_the_question_with_its_margins(desk):
    desk.run(rf"printf '\033[?1049h\033[39;40r\033[?6h'; {GET}")
    desk.expect(rf"(?s)wants to connect.*https://new.test.*{READY}")


def test_a_run_in_a_pipeline_gets_no_prompt(desk, web):
    desk.run(GET, " | cat")
    desk.expect(r"status [1-9]\d*\n")
    assert requests(web.agsh) == {}


def test_a_host_that_reserves_approvals_shows_no_prompt(desk, web):
    populate(web.agsh.config, {"host.toml": f"{web.egress}[approvals]\napprovers_only = true\n"})
    desk.run(GET)
    desk.expect(r"status [1-9]\d*\n")
    assert requests(web.agsh) == {}


@pytest.mark.parametrize(("digit", "asks_again"), [("1", True), ("2", False)])
def test_a_command_that_takes_approval_is_asked_about_once_or_for_this_run(desk, digit, asks_again):
    with (desk.workspace / "agsh.toml").open("a") as manifest:
        manifest.write('[[programs]]\nmatch = ["expr **"]\nask = true\n')
    desk.run("expr 40 + 2; read line; expr 40 + 2")
    desk.expect(r"(?s)wants to start a command.*expr 40 .?\+.? 2")
    desk.answer(digit)
    desk.expect(r"42$")
    desk.terminal.enter("")
    desk.expect(READY if asks_again else r"42\nouter\$$")
