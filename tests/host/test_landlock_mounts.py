"""What the Landlock tier holds by mounts. The guests' tests have a host that allows no user namespace."""

import os
import subprocess
from pathlib import Path

import pytest

from support.agsh import as_user
from support.probe import Probe

ENGINEER = 'extends = ["engineer"]\n'
PROGRAMS = 'extends = ["base"]\nexec.allow = ["/usr/bin"]\n'
RULES = """fs.read = ["{outside}"]
    fs.deny = ["**/*.key", "vault", "shelf", "!shelf/open"]
    fs.deny_write = ["docs/locked", "frozen", "link"]
    exec.deny = ["bin/banned"]
    limits = {{ memory = "256MiB", processes = 8 }}"""
FILES = ["a", "src/a", "src/deep/a.key", "vault/a", "shelf/shut", "shelf/open", "docs/locked", "docs/a", "frozen/a"]
SCRIPT = "#!/bin/sh\nexit 0\n"


@pytest.fixture(scope="module", params=[False, True], ids=["shared", "own"])
def run(request, agsh, install, tree, run_user):
    """Under the session's services, which may be root's, and under a user's own."""
    services = install(unprivileged=True) if request.param else agsh
    workspace = tree(dict.fromkeys([*FILES, "agsh.toml"], "text") | {"bin/banned": SCRIPT, "bin/tool": SCRIPT})
    outside = tree({"a": "text"})
    (workspace / "link").symlink_to("frozen")
    subprocess.run(["git", "init", "-q"], cwd=workspace, check=True, **as_user(run_user))
    if request.param:
        assert services.run(workspace, ENGINEER, "true", user=run_user).returncode == 0
    mounts = Path("/proc/self/mountinfo").read_text()
    with Probe(services, workspace, ENGINEER + RULES.format(outside=outside)) as probe:
        probe.attempt(f"outside = '{outside}'")
        yield probe
        assert Path("/proc/self/mountinfo").read_text() == mounts


@pytest.mark.parametrize(
    ("allowed", "denied", "errno"),
    [
        ("read('src/a')", "read('src/deep/a.key')", "EACCES"),
        ("os.chmod('src/a', 0o600)", "os.chmod('src/deep/a.key', 0o600)", "EROFS"),
        ("os.listdir('src')", "os.listdir('vault')", "EACCES"),
        ("read('shelf/open')", "read('shelf/shut')", "EACCES"),
        ("read('docs/locked'); write('docs/a')", "write('docs/locked')", "EROFS"),
        ("write('docs/new'); os.unlink('docs/new')", "os.unlink('docs/locked')", "EBUSY"),
        ("os.link('docs/a', 'docs/b')", "os.link('docs/locked', 'docs/c')", "EXDEV"),
        ("read('frozen/a')", "write('frozen/new')", "EROFS"),
        ("read('link/a')", "os.unlink('link')", "EBUSY"),
        ("read('agsh.toml')", "write('agsh.toml')", "EROFS"),
        ("write('.git/description')", "write('.git/hooks/pre-commit')", "EROFS"),
        ("read('.git/config')", "write('.git/config')", "EROFS"),
        ("os.mkdir('d'); os.rename('d', 'e')", "os.rename('.git', 'moved')", "EBUSY"),
        ("os.rename('a', 'src/deep/a'); os.rename('src/deep/a', 'a')", "os.rename('src', 'moved')", "EBUSY"),
        ("spawn('bin/tool')", "spawn('bin/banned')", "EACCES"),
        ("os.chmod('a', 0o600)", "os.chmod(outside + '/a', 0o600)", "EROFS"),
        ("os.utime('a')", "os.utime(outside + '/a')", "EROFS"),
    ],
)
def test_mounts_hold_denies_and_guards_on_what_exists(run, allowed, denied, errno):
    assert (run.attempt(allowed), run.attempt(denied)) == ("ok", errno)


def test_no_program_undoes_a_mount_or_gets_at_the_workers_descriptors(run):
    for line in ["CapPrm", "CapEff", "CapBnd"]:
        assert run.value(f"'{line}:\\t' + '0' * 16 in read(f'/proc/{{os.getppid()}}/status')")
    calls = ["SYS_umount2, b'vault', 2", "SYS_mount, b'.', b'src', 0, 4096, 0", "SYS_open_tree, -100, b'.', 1"]
    calls += ["SYS_mount_setattr, -100, b'frozen', 0, 0, 0", "SYS_unshare, 0x10020000", "SYS_setns, 0, 0"]
    calls += ["SYS_pidfd_getfd, os.pidfd_open(os.getppid()), 0, 0"]
    assert {run.attempt(f"syscall({call})") for call in calls} == {"EPERM"}
    assert run.attempt("os.stat('/proc/self/fd/0'); os.stat('/proc/self/root/usr')") == "ok"
    for path in ["{os.getppid()}/fd/0", "{os.getppid()}/root/usr", f"{run.process.pid}/root/usr"]:
        assert run.attempt(f"os.stat(f'/proc/{path}')") == "EACCES"
    assert run.value("[fd for fd in range(64) if os.path.isdir(f'/proc/self/fd/{fd}')]") == []


def test_shared_memory_and_terminals_are_the_runs_own(run):
    name = f"/dev/shm/agsh-test-{run.run_id}"
    assert run.value("os.listdir('/dev/shm'), os.listdir('/dev/pts')") == [[], ["ptmx"]]
    assert run.attempt(f"write('{name}'); os.openpty()") == "ok" and not os.path.exists(name)


def test_the_kernel_holds_the_limit_on_processes(run):
    start = "children.append(os.posix_spawn('/bin/sleep', ['sleep', '999'], {}))"
    assert run.attempt(f"children = []\nfor _ in range(7): {start}") == "ok"
    assert run.attempt(f"for _ in range(17): {start}") == "EAGAIN"
    assert run.attempt("for child in children: os.kill(child, 9); os.waitpid(child, 0)") == "ok"
    assert run.value("read('/proc/self/oom_score_adj')") == "1000\n"


@pytest.mark.parametrize(("size", "status"), [("1M", 0), ("9M", 1)])
def test_a_full_private_directory_is_explained(agsh, tree, size, status):
    fill = ["dd", "if=/dev/zero", "of=/dev/shm/a", "count=1", f"bs={size}"]
    done = agsh.run(tree(), ENGINEER + 'limits.memory = "8MiB"', *fill)
    assert (done.returncode, "agsh: the run filled a private directory" in done.stderr) == (status, bool(status))


def test_a_write_grant_around_credentials_or_agshs_state_is_refused(agsh, tree, run_user):
    home = tree({".config/tool/": "", "work/": ""})

    def attempt(grant):
        manifest = ENGINEER + f'fs.write = ["{grant}"]'
        return agsh.run(home / "work", manifest, "true", user=run_user, env={"HOME": str(home)})

    assert attempt("~/.config/tool").returncode == 0
    for grant, store in [("~/.config", home / ".config"), (agsh.state.parent, agsh.state)]:
        done = attempt(grant)
        assert (done.returncode, f"which holds {store}" in done.stderr) == (125, True), done.stderr


def test_a_secret_file_has_a_stand_in_and_git_still_changes_its_settings(agsh, tree, run_user):
    workspace = tree({".env": "KEY=hunter2\n", "tool": SCRIPT})
    subprocess.run(["git", "init", "-q"], cwd=workspace, check=True, **as_user(run_user))
    script = "set -e; cat .env; git config user.name Dev; git config user.name; cp tool new; ./new"
    done = agsh.run(workspace, ENGINEER, "sh", "-c", script + "; ! git config core.fsmonitor tool; ! echo >> .env")
    assert done.returncode == 0, done.stderr
    assert "agsh hides" in done.stdout and done.stdout.endswith("Dev\n") and "hunter2" not in done.stdout


def test_a_child_has_its_parents_mounts(agsh, tree):
    workspace = tree({"sub/": "", "a": "open", "deep/a.key": "shut"})
    (workspace / "child.toml").write_text(f'version = 1\n{PROGRAMS}fs.read = ["{workspace}"]')
    child = ["agsh", "run", "--manifest=child.toml", "--workspace=sub", "--", "cat", "../a", "../deep/a.key"]
    done = agsh.run(workspace, ENGINEER + 'fs.deny = ["**/*.key"]', *child)
    assert (done.stdout, done.returncode) == ("open", 1), done.stderr


def test_the_number_of_mounts_is_limited(agsh, tree):
    workspace = tree({f"{kind}/{number}": "" for kind, count in [("a", 9900), ("b", 100)] for number in range(count)})
    manifest = (PROGRAMS + 'fs.write = ["{}"]').format
    within, beyond = (agsh.run(workspace, manifest(rule), "true") for rule in ("a/*", "*/*"))
    assert within.returncode == 0, within.stderr
    assert (beyond.returncode, "over 10000 mounts" in beyond.stderr) == (125, True), beyond.stderr
