"""Each file that a command reads has a limit, so one that never ends gets a refusal."""

import json
import resource
import subprocess

import pytest

from support.agsh import populate

MIB = 1 << 20


def little_memory():
    resource.setrlimit(resource.RLIMIT_AS, (1024 * MIB, 1024 * MIB))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("audit verify --against /dev/zero", "line 1 is over 32 MiB"),
        ("check /dev/zero", "limit of 256 KiB"),
        ("plan /dev/zero", "limit of 256 KiB"),
        ("run --task /dev/zero -- true", "is over"),
        ("mcp --role base --http 0 --tls-cert /dev/zero --tls-key /dev/zero", "is over"),
        ("internal chat", "no line of up to 32 MiB"),
    ],
)
def test_an_endless_file_is_refused(agsh, words, said):
    with open("/dev/zero") as zeros:
        done = agsh.cli(*words.split(), stdin=zeros, preexec_fn=little_memory)
    assert done.returncode in (1, 2, 125) and said in done.stderr


def test_endless_settings_are_refused(installation):
    (populate(installation.config, {}) / "daemon.toml").symlink_to("/dev/zero")
    done = installation.cli("daemon", "--on-demand", preexec_fn=little_memory)
    assert done.returncode != 0 and "daemon.toml is over 256 KiB" in done.stderr


def test_an_export_has_a_limit_on_each_line_and_on_their_number(agsh):
    def verify(text):
        return agsh.cli("audit", "verify", "--against", "/dev/stdin", input=text, preexec_fn=little_memory)

    event = json.dumps(agsh.events()[0])
    assert verify(event.ljust(32 * MIB)).returncode == 0
    assert "line 1 is over 32 MiB" in verify(event.ljust(32 * MIB + 1)).stderr
    assert verify(event + "\n" * 10_000_000).returncode == 0
    with subprocess.Popen(["yes", ""], stdout=subprocess.PIPE) as endless:
        done = agsh.cli("audit", "verify", "--against", "/dev/stdin", stdin=endless.stdout)
    assert done.returncode == 2 and "over 10000000 lines" in done.stderr
