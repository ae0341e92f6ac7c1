"""A kernel is judged by what it can do. Each test shows the services a kernel that differs from the guest's."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from support.guest import active_lsms, doctor, failures, separate_installation
from support.probe import Probe

pytestmark = pytest.mark.long

BTF, RELEASE = "/sys/kernel/btf/vmlinux", "/proc/sys/kernel/osrelease"
MANIFEST = 'extends = ["base"]\nexec.allow = ["/usr/bin"]'
RHEL_9 = b"5.14.0-611.5.1.el9_7.x86_64\n"


def renamed(names):
    """The kernel's BTF, in which each of these names has become another of the same length."""
    btf = Path(BTF).read_bytes()
    places = {btf.rindex(b"\0%s\0" % old) + 1: new for old, new in names.items()}
    btf = bytearray(btf)
    for place, new in places.items():
        btf[place : place + len(new)] = new
    return btf


@contextlib.contextmanager
def services_that_see(files):
    """An installation whose services, and only they, find other contents in these files."""
    agsh, script = separate_installation(), ""
    for number, (path, content) in enumerate(files.items()):
        (agsh.scratch / str(number)).write_bytes(content)
        script += f"mount --bind {agsh.scratch}/{number} {path} && "
    command = ["unshare", "--mount", "sh", "-c", f"{script}exec agsh daemon --on-demand"]
    with subprocess.Popen(command, env=agsh.env, stderr=subprocess.PIPE, text=True) as daemon:
        assert "ready at" in daemon.stderr.readline()
        try:
            yield agsh
        finally:
            daemon.terminate()


def test_a_program_that_the_verifier_refuses_gives_its_reason_first_and_true_advice(tree):
    """With these names swapped, the programs read a number where a task has a pointer."""
    with services_that_see({BTF: renamed({b"tgid": b"plug", b"plug": b"tgid"})}) as agsh:
        done, (failure,) = agsh.run(tree(), MANIFEST, "true"), failures(agsh).values()
    assert (done.returncode, done.stderr.startswith("agsh: cannot access ptr member plug")) == (125, True), done.stderr
    assert failure["detail"].startswith("cannot access ptr member plug") and "\n" not in failure["detail"]
    assert "update agsh" in failure["fix"] and "newer kernel" not in failure["fix"]


@pytest.mark.one_kernel("newest")
@pytest.mark.parametrize(
    ("name", "cause", "fix"),
    [
        (b"bpf_trampoline_enter", "can skip an LSM program", "newer kernel"),
        (b"bpf_lsm_path_rename", "lacks the hook bpf_lsm_path_rename", "CONFIG_SECURITY_PATH=y"),
        (b"bpf_lsm_inode_file_setattr", "did not deny agsh's probe: inode_file_setattr", "update agsh"),
        (b"dfl_cgrp", "lacks the field css_set.dfl_cgrp", "update agsh"),
    ],
)
def test_a_new_number_does_not_make_up_for_what_a_kernel_lacks(name, cause, fix):
    with services_that_see({BTF: renamed({name: name.upper()})}) as agsh:
        (failure,) = failures(agsh).values()
    assert cause in failure["detail"] and fix in failure["fix"]


@pytest.mark.one_kernel("oldest")
def test_a_kernel_with_an_old_number_and_no_hook_for_user_namespaces_enforces(tree):
    """As RHEL 9 is."""
    assert "bpf" in active_lsms()
    hook = b"bpf_lsm_userns_create"
    with services_that_see({RELEASE: RHEL_9, BTF: renamed({hook: hook.upper()})}) as agsh:
        checks = doctor(agsh)
        assert all(check["ok"] for check in checks.values()) and checks["kernel"]["detail"].startswith("5.14.0")
        assert checks["system hooks"]["detail"] == "2 of 2 denied the probe"
        with Probe(agsh, tree({"file": "f"}), MANIFEST) as run:
            assert [run.attempt(f"read('{path}')") for path in ("file", "/etc/passwd")] == ["EACCES", "ok"]
            for call in ("syscall(SYS_unshare, %d)", "syscall(SYS_clone, %d | 17, 0, 0, 0, 0) or os._exit(0)"):
                outcomes = [run.attempt(f"in_child(lambda: {call % flags})") for flags in (0x10000000, 0)]
                assert outcomes == ["EPERM", "ok"]
