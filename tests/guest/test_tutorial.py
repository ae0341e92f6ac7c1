"""Follows docs/getting-started.md as a user does, with sudo, and compares what each command prints with the page."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.agsh import BINARIES, PATIENCE, as_user, copy_binaries, populate
from support.guest import new_directory

pytestmark = pytest.mark.one_kernel("newest")

PAGE = Path(os.environ["AGSH_REPO"], "docs/getting-started.md")
# The page's user is `dev`.
USER = "bob"
EXAMPLE_IDS = {"5d1e7a90c2b4": "[0-9a-f]{12}", "3f9c01ab": "[0-9a-f]{8}"}
INSTALLED = Path("/usr/local/bin")


def steps():
    """Each line that the user types, with its prompt, and the lines that the page shows after it."""
    text = re.sub(r"\bdev\b", USER, PAGE.read_text())
    blocks = "".join(re.findall(r"```console\n(.*?)```", text, re.DOTALL))
    for prompt, typed, shown in re.findall(r"^([$>]) (.*)\n((?:[^$>].*\n)*)", blocks, re.MULTILINE):
        yield prompt, typed, shown.splitlines()


@pytest.fixture
def clone(agsh):
    """Stands for a clone after the build, on a host that has sudo and on which agsh is not running."""
    agsh.stop()
    top = populate(new_directory(), {"target/release/": "", "bin/": ""})
    copy_binaries(top / "target/release")
    # The host's files come over 9p, which drops the set-uid bit.
    Path(shutil.copy("/usr/bin/sudo", top / "bin")).chmod(0o4755)
    Path("/etc/sudoers").unlink()
    Path("/etc/sudoers").write_text(f"Defaults secure_path={INSTALLED}:/usr/bin, !fqdn\n{USER} ALL=NOPASSWD: ALL\n")
    link = (INSTALLED / "agsh").readlink()
    yield top
    agsh.stop()
    for name in BINARIES:
        (INSTALLED / name).unlink(missing_ok=True)
    (INSTALLED / "agsh").symlink_to(link)


def assert_shown(lines, output, ids):
    """`output` has these lines in this order. Notes in `ids` what each example id stands for."""
    rest = iter(output.splitlines())
    for line in lines:
        pattern = re.escape(line).replace("…", ".*")
        for example, any_id in EXAMPLE_IDS.items():
            pattern = pattern.replace(example, ids.get(example, f"(?P<id_{example}>{any_id})"))
        found = next(filter(None, (re.fullmatch(pattern, printed) for printed in rest)), None)
        assert found, f"the page shows `{line}`, which is not in:\n{output}"
        ids.update({name.removeprefix("id_"): value for name, value in found.groupdict().items()})


def test_each_command_of_the_tutorial_prints_what_the_page_shows(clone):
    env = {"HOME": f"/home/{USER}", "PATH": f"{clone}/bin:{INSTALLED}:/usr/bin", "LANG": "C.UTF-8"}
    directory, ids, server, typed_lines = clone, {}, None, list(steps())
    assert len(typed_lines) > 15
    for prompt, typed, shown in typed_lines:
        for example, actual in ids.items():
            typed = typed.replace(example, actual)
        options = {"cwd": directory, "env": env, "text": True, "stdout": subprocess.PIPE, **as_user(USER)}
        if prompt == ">":
            print(typed, file=server.stdin, flush=True)
            output = next(line for line in server.stdout if '"method":"notifications/' not in line)
        elif typed.startswith("agsh mcp"):
            server, output = subprocess.Popen(typed, shell=True, stdin=subprocess.PIPE, **options), ""
        else:
            script = f"{typed}; status=$?; pwd; exit $status"
            done = subprocess.run(script, shell=True, stderr=subprocess.STDOUT, timeout=PATIENCE, **options)
            output, _, directory = done.stdout.removesuffix("\n").rpartition("\n")
            assert (done.returncode != 0) == any("denied read of" in line for line in shown), done.stdout
        assert_shown(shown, output, ids)
    server.communicate(timeout=PATIENCE)
    assert server.returncode == 0
