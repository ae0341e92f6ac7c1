"""`agsh run` at a real terminal: a shell in tmux, as a person has."""

import os

import pytest

from support.agsh import eventually
from support.terminal import Terminal

pytestmark = [pytest.mark.long, pytest.mark.slow("oldest")]

RUN = "agsh run --role engineer --user alice --"


@pytest.fixture(scope="module")
def window(agsh, tree):
    terminal = Terminal(tree())
    yield terminal
    terminal.tmux("kill-server")


@pytest.fixture
def terminal(window):
    window.enter(r"printf '\033[H\033[2J'")
    window.expect(r"\Aouter\$$")
    return window


def test_the_run_has_a_terminal_of_its_own(terminal):
    terminal.enter(
        f"stat -Lc on:%d /dev/stdin; {RUN} sh -c 'stat -Lc on:%d /dev/stdin; test -t 1 && test -t 2'; echo status $?"
    )
    outer, inner = terminal.expect(r"\non:(\d+)\non:(\d+)\nstatus 0\n").groups()
    assert outer != inner


def test_ctrl_c_ends_the_command_and_the_terminal_is_as_it_was(terminal):
    terminal.enter(
        f"a=$(stty -g); {RUN} sh -c 'echo up; exec sleep 600'; echo status $?; [ $a = $(stty -g) ] && echo same"
    )
    terminal.expect(r"\nup$")
    terminal.press("C-c")
    assert terminal.expect(r"status (\d+)\nsame\n")[1] == "130"


@pytest.mark.one_kernel("oldest")
def test_a_new_size_reaches_the_command(terminal):
    terminal.enter(f"""{RUN} sh -c 'trap "stty size; exit" WINCH; stty size; while :; do sleep 0.1; done'""")
    terminal.expect(r"\n40 120$")
    terminal.tmux("resize-window", "-x", "130", "-y", "45")
    assert terminal.expect(r"\n40 120\n(.+)\nouter\$$")[1] == "45 130"


def test_a_sandboxed_shell_has_job_control(terminal):
    terminal.enter(f"{RUN} env PS1='caged$ ' bash --norc")
    terminal.expect(r"\ncaged\$$")
    terminal.enter("sh -c 'echo up; exec cat'")
    terminal.expect(r"\nup$")
    terminal.press("C-z")
    terminal.expect(r"Stopped.*\ncaged\$$")
    terminal.enter("fg")
    terminal.expect(r"fg\nsh -c.*$")
    terminal.enter("twice")
    terminal.expect(r"\ntwice\ntwice$")
    terminal.press("C-c")
    terminal.expect(r"\^C\ncaged\$$")
    terminal.enter("exit 3")
    terminal.expect(r"\nouter\$$")
    terminal.enter("echo status $?")
    assert terminal.expect(r"\nstatus (\d+)")[1] == "3"
    assert "no job control" not in terminal.screen()


def test_the_whole_run_is_a_job_of_the_outer_shell(terminal):
    terminal.enter(f"{RUN} sh -c 'echo up; read line; echo got $line'")
    terminal.expect(r"\nup$")
    terminal.press("C-z")
    terminal.expect(r"Stopped.*\nouter\$$")
    terminal.enter("fg")
    terminal.expect(r"fg\nagsh run.*$")
    terminal.enter("it")
    assert terminal.expect(r"\ngot (.*)\nouter\$$")[1] == "it"


@pytest.mark.one_kernel("oldest")
def test_in_a_pipeline_only_what_is_a_terminal_is_replaced(terminal):
    terminal.enter(
        f"echo in | {RUN} sh -c 'cat; test -t 1 || echo piped; test -t 2 && echo shown >&2' | tr a-z A-Z; echo over"
    )
    assert sorted(terminal.expect(r"(?s)over\n(.*)\nover\n")[1].split("\n")) == ["IN", "PIPED", "shown"]


@pytest.mark.one_kernel("oldest")
def test_closing_the_terminal_ends_the_run(agsh, tree):
    terminal = Terminal(workspace := tree())
    terminal.enter(f"{RUN} sh -c 'echo up; sleep 600'")
    terminal.expect(r"\nup$")
    (run,) = [run for run in agsh.runs() if run["workspace"] == os.fspath(workspace)]
    terminal.tmux("kill-server")
    assert eventually(lambda: agsh.events(run["run_id"], "run_ended"), "the run has ended")[0]["exit_code"] == 129
