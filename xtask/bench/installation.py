"""A throw-away agsh on this machine. Its runs use the Landlock tier, so nothing is loaded into the kernel."""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path


class Installation:
    def __init__(self, top: Path) -> None:
        self.top = top
        self.env = {"AGSH_HOME": f"{top}/home", "PATH": "/usr/bin"}
        self.user = ["--user", "nobody"] if os.geteuid() == 0 else []
        self.workspace = top / "workspace"
        self.workspace.mkdir()

    def command(self, name: str, *words: str) -> list[str]:
        """`agsh run` or `agsh mcp`."""
        flags = ["--workspace", str(self.workspace), "--enforcement", "landlock", *self.user]
        return [os.environ["AGSH_BIN"], name, *flags, *words]

    def output(self, command: list[str], stdin: str = "") -> str:
        done = subprocess.run(command, env=self.env, input=stdin, capture_output=True, text=True)
        if done.returncode != 0:
            raise SystemExit(f"{command} failed: {done.stderr}")
        return done.stdout

    def cli(self, *words: str, stdin: str = "") -> str:
        return self.output([os.environ["AGSH_BIN"], *words], stdin)

    def mcp(self, role: str, *flags: str) -> "subprocess.Popen[str]":
        command, pipe = self.command("mcp", "--role", role, *flags), subprocess.PIPE
        return subprocess.Popen(command, env=self.env, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)

    def enforcer(self) -> int:
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(f"{self.top}/home/run/launch.sock")
            return int(struct.unpack("3i", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])


@contextlib.contextmanager
def installed() -> Iterator[Installation]:
    os.umask(0o022)
    # The services may still be closing their log when this ends.
    with tempfile.TemporaryDirectory(prefix="agsh-", dir="/tmp", ignore_cleanup_errors=True) as top:
        os.chmod(top, 0o755)
        installation = Installation(Path(top))
        try:
            yield installation
        finally:
            with contextlib.suppress(OSError):
                os.kill(installation.enforcer(), signal.SIGTERM)
