"""A shell in tmux, as a person has."""

import re
import subprocess

from support.agsh import eventually


class Terminal:
    def __init__(self, workspace, env=None):
        self.socket, self.env = workspace / "tmux", env
        shell = "env PS1='outer$ ' bash --norc"
        self.tmux("-f", "/dev/null", "new-session", "-d", "-x", "120", "-y", "40", "-c", workspace, shell)
        self.expect(r"outer\$$")

    def tmux(self, *args):
        return subprocess.check_output(["tmux", "-S", self.socket, *args], text=True, env=self.env)

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def enter(self, line):
        self.press("-l", line + "\r")

    def screen(self):
        return "\n".join(line.rstrip() for line in self.tmux("capture-pane", "-pJ").rstrip().splitlines())

    def expect(self, pattern):
        try:
            return eventually(lambda: re.search(pattern, self.screen()), f"the screen matches {pattern}")
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.screen()}") from None
