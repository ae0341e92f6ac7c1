"""Drives the agsh binary."""

import contextlib
import itertools
import json
import os
import pwd
import shutil
import signal
import subprocess
import time
from pathlib import Path

# No test measures time. This only turns a hang into a failure, on a slow and busy machine.
PATIENCE = 180
BINARIES = ("agsh", "agshd", "agsh-broker", "agsh-worker")


def eventually(condition, what):
    """Waits until `condition` gives something true, and returns that."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return value


def as_user(name):
    """Arguments for `subprocess` that start a process as another user."""
    if name is None:
        return {}
    user = pwd.getpwnam(name)
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": os.getgrouplist(name, user.pw_gid)}


def populate(root, files, owner=None):
    """Makes a tree. A name that ends in a slash is a directory, and content that starts with #! is executable."""
    root = Path(root)
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = root / name
        (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            data = content if isinstance(content, bytes) else content.encode()
            path.write_bytes(data)
            path.chmod(0o755 if data.startswith((b"#!", b"\x7fELF")) else 0o644)
    if owner:
        user = pwd.getpwnam(owner)
        for path in [root, *root.rglob("*")]:
            os.chown(path, user.pw_uid, user.pw_gid, follow_symlinks=False)
    return root


def copy_binaries(directory):
    """Installs every binary of the build in `directory`, and returns the path of `agsh` there."""
    source = Path(os.environ["AGSH_BIN"]).parent
    for name in BINARIES:
        shutil.copyfile(source / name, directory / name)
        (directory / name).chmod(0o755)
    return directory / "agsh"


class Agsh:
    """One installation. `home` is its AGSH_HOME, and `run_flags` go to every run."""

    def __init__(self, scratch, home=None, run_flags=(), binary=None):
        self.binary = str(binary or os.environ["AGSH_BIN"])
        self.scratch = Path(scratch)
        self.run_flags = list(run_flags)
        self.runtime = Path(home) / "run" if home else Path("/run/agsh")
        self.state = Path(home) / "state" if home else Path("/var/lib/agsh")
        self.config = Path(home) / "etc" if home else Path("/etc/agsh")
        self.env = {"PATH": f"{Path(self.binary).parent}:/usr/bin:/bin", "LANG": "C.UTF-8"}
        if home:
            self.env["AGSH_HOME"] = str(home)
        self._numbers = itertools.count()

    @staticmethod
    def _as(user):
        """Commands start at the root, so that no result depends on where the checkout lies."""
        return {"cwd": "/", **as_user(user)}

    def cli(self, *args, user=None, env=None, **options):
        """Runs one command to its end."""
        options = {"capture_output": True, "text": True, "timeout": PATIENCE, **self._as(user), **options}
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.run([self.binary, *map(str, args)], env={**self.env, **(env or {})}, **options)

    def flags(self, workspace, manifest):
        """The flags of a run. `manifest` is the text after its version line."""
        path = self.scratch / f"manifest-{next(self._numbers)}.toml"
        path.write_text(f"version = 1\n{manifest}")
        path.chmod(0o644)
        return ["--manifest", str(path), "--workspace", str(workspace), *self.run_flags]

    def run(self, workspace, manifest, *command, **options):
        """Runs a command in a sandbox, to its end."""
        return self.cli("run", *self.flags(workspace, manifest), "--", *command, **options)

    def start(self, *args, user=None, **options):
        """Starts a command, with pipes to and from it."""
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **self._as(user), **options}
        return subprocess.Popen([self.binary, *map(str, args)], env=self.env, **options)

    def json_lines(self, *args, **options):
        done = self.cli(*args, **options)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    def events(self, run_id=None, kind=None, start=0, **options):
        of_run = ["--run", run_id] if run_id else []
        events = self.json_lines("audit", "tail", "--format", "json", "--from", start, *of_run, **options)
        return [event for event in events if kind in (None, event["kind"])]

    def settle(self):
        """Has the log signed now, so that no signature is added later. Returns the number of its last event."""
        self.cli("audit", "verify")
        return self.status()["head_seq"]

    def denials(self, run_id):
        """The kernel's denials that a user would be shown."""
        return [event["denial"] for event in self.events(run_id, "kernel_denied") if not event["quiet"]]

    def configure(self, text):
        """Writes daemon.toml, for the services that start next."""
        (populate(self.config, {"daemon.toml": text}) / "daemon.toml").chmod(0o600)

    def status(self):
        return json.loads(self.cli("audit", "status", "--json").stdout)

    def last_run(self):
        return self.json_lines("ps", "--all", "--json")[0][-1]["run_id"]

    def runs(self, **options):
        return self.json_lines("ps", "--json", **options)[0]

    def services(self):
        """The process ids of this installation's enforcer and broker, as far as they are running."""
        found, programs = {}, []
        for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit()):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
                words = file.read().split(b"\0")
                # Most processes of a guest are the kernel's, which have no command line.
                if words[0]:
                    programs.append(pid)
                # A later one is a child that has not started its program yet.
                # The first release had no agshd.
                is_daemon = os.path.basename(words[0]) == b"agshd" or words[1:2] == [b"daemon"]
                if is_daemon and not found and holds(pid, self.runtime / "lock"):
                    found["enforcer"] = pid
        for pid in programs:
            with contextlib.suppress(OSError):
                name, rest = Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)
                state, parent = rest.split()[:2]
                if name.endswith("(agsh-broker") and state != "Z" and int(parent) == found.get("enforcer"):
                    found["broker"] = pid
        return found

    def zygote(self):
        """The process that workers are forked from."""
        search = ["pgrep", "--exact", "--parent", str(self.services()["enforcer"]), "agsh-zygote"]
        return int(subprocess.check_output(search))

    def stop(self, how=signal.SIGTERM):
        """Stops the services, and waits until they are gone."""
        pids = self.services()
        for name, pid in pids.items():
            if name == "enforcer" or how == signal.SIGKILL:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, how)
        eventually(lambda: not any(map(is_alive, pids.values())), "the services have stopped")


def holds(pid, path):
    """Whether the process has that file open. Its other descriptors may close meanwhile."""
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if descriptor.readlink() == path:
                return True
    return False


def is_alive(pid):
    """Whether any thread of the process is left. A zombie with none has closed its descriptors."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
    return "State:\tZ" not in status or "Threads:\t1\n" not in status
