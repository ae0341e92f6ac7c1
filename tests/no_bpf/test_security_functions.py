"""Without bpf in `lsm=`, the programs go on the kernel's security_* functions while it is not preemptible.

`cargo xtask slow-test kernels` also runs the hook tests of tests/guest this way.
"""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from support.agsh import Agsh, eventually
from support.guest import doctor, failures, new_directory
from support.probe import Probe

MANIFEST = """extends = ["base"]
exec.allow = ["/usr/bin", "race"]
fs.write = ["${workspace}"]
fs.deny = ["secret"]
"""

# Six threads on one processor open argv[1]. Three keep waking, to interrupt the others inside a hook. It prints how
# many opens went through.
RACE = r"""
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <unistd.h>
static const char *path;
static _Atomic int left = 3000, opened;
static void *open_often(void *sleeps) {
    while (left-- > 0) {
        opened += close(open(path, O_RDONLY)) == 0;
        if (sleeps) usleep(200);
    }
    return 0;
}
int main(int count, char **words) {
    cpu_set_t first = {{1}};
    pthread_t threads[6];
    path = words[1];
    if (sched_setaffinity(0, sizeof first, &first)) return 1;
    for (long i = 0; i < 6; i++) pthread_create(&threads[i], 0, open_often, (void *)(i % 2));
    for (int i = 0; i < 6; i++) pthread_join(threads[i], 0);
    return printf("%d", opened) < 0;
}
"""


@pytest.fixture(scope="module")
def agsh():
    return Agsh(new_directory(), run_flags=["--user", "alice"])


@pytest.fixture(scope="module")
def run(agsh, tree):
    workspace = tree({"secret": "s", "plain": "p"})
    subprocess.run(["gcc", "-xc", "-", "-o", workspace / "race"], input=RACE, text=True, check=True)
    with Probe(agsh, workspace, MANIFEST) as probe:
        yield probe
        agsh.cli("kill", probe.run_id)


def race(run, name):
    return int(run.value(f"os.popen('./race {name}').read()"))


def is_frozen(run):
    return "frozen 1" in Path(f"/sys/fs/cgroup/agsh/{run.run_id}/cgroup.events").read_text()


def faults(agsh, after):
    return [event["reason"] for event in agsh.events(kind="hooks_unreliable", start=after + 1)]


def resume(agsh, run):
    eventually(lambda: agsh.cli("resume", run.run_id).returncode == 0, "the run may go on")
    assert [run.attempt(f"read('{name}')") for name in ("secret", "plain")] == ["EACCES", "ok"]


def test_doctor_and_the_log_say_which_way_is_in_use_and_every_hook_is_proved(agsh, run):
    checks = doctor(agsh)
    assert all(check["ok"] for check in checks.values())
    assert checks["attachment"]["detail"].startswith("security_functions: ")
    assert checks["attachment"]["detail"].endswith("the preemption model is voluntary")
    proved = sum(int(check["detail"].split()[0]) for name, check in checks.items() if name.endswith(" hooks"))
    (links,) = Path("/sys/fs/bpf/agsh").glob("v*/links-*")
    attached = {name for name in os.listdir(links) if not name.startswith(("gateway", "egress"))}
    # 6.1 sends the calls of these two to the hooks for attributes.
    assert proved == len(attached | {"inode_set_acl", "inode_remove_acl"}) > 30
    (started,) = agsh.events(run.run_id, "run_started")
    assert (started["enforcement"], started["attachment"]) == ("bpf", "security_functions")


def test_arguments_that_differ_from_the_hooks_are_read_rightly(run):
    """`security_mmap_file` is not told what READ_IMPLIES_EXEC adds, and 6.1's `security_inode_setattr` has one more."""
    mapping = "syscall(SYS_mmap, 0, 4096, 1, mmap.MAP_PRIVATE, os.open('%s', 0), 0)"
    implied = f"in_child(lambda: (syscall(SYS_personality, %d), {mapping}))"
    cases = [(0x400000, "plain"), (0x400000, "race"), (0, "plain")]
    assert [run.attempt(implied % case) for case in cases] == ["EACCES", "ok", "ok"]
    assert [run.attempt(f"os.chmod('{name}', 0o644)") for name in ("secret", "plain")] == ["EACCES", "ok"]


def test_threads_that_race_on_one_processor_never_open_a_denied_file(agsh, run):
    assert (race(run, "secret"), race(run, "plain")) == (0, 3000)
    assert not is_frozen(run) and failures(agsh) == {}


def test_a_change_of_the_model_freezes_the_runs_until_it_is_undone_and_they_are_resumed(agsh, run, tree, preempt):
    reason = "the preemption model is full, under which the kernel can skip a hook"
    before = agsh.status()["head_seq"]
    preempt("full")
    try:
        (paused,) = eventually(lambda: agsh.events(run.run_id, "run_paused", before), "the run is paused")
        assert (is_frozen(run), paused["by"], faults(agsh, before)) == (True, f"agsh, since {reason}", [reason])
        for refused in (agsh.cli("resume", run.run_id), agsh.run(tree(), MANIFEST, "true")):
            assert refused.returncode != 0 and reason in refused.stderr
        assert reason in failures(agsh)["lsm"]["detail"]
    finally:
        preempt("voluntary")
    eventually(lambda: agsh.run(tree(), MANIFEST, "true").returncode == 0, "new runs start")
    assert is_frozen(run) and [live["state"] for live in agsh.runs()] == ["paused"]
    resume(agsh, run)


def test_a_skip_while_the_services_are_down_freezes_the_runs_once_they_are_back(agsh, run, preempt):
    """This is also the twin of the race above: it does get through once the kernel is preemptible."""
    before = agsh.status()["head_seq"]
    agsh.stop(signal.SIGKILL)
    preempt("full")
    try:
        eventually(lambda: race(run, "secret") > 0, "a hook is skipped")
    finally:
        preempt("voluntary")
    (fault,) = eventually(lambda: faults(agsh, before), "the skip is logged")
    assert fault.startswith("the kernel skipped the program for ") and is_frozen(run)
    resume(agsh, run)


def test_the_model_is_read_under_lockdown_and_a_skip_that_was_logged_freezes_nothing_again(agsh, run):
    """Secure Boot locks the kernel down. Nothing undoes that, so this test is the last."""
    before = agsh.status()["head_seq"]
    agsh.stop()
    Path("/sys/kernel/security/lockdown").write_text("integrity")
    assert failures(agsh) == {}
    assert not is_frozen(run) and faults(agsh, before) == []
