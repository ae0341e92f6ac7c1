"""A container that lacks a privilege gets a refusal that names it, and the Landlock tier only when it asks."""

import contextlib
import ctypes
import errno
import json
import os
import struct
from pathlib import Path

import pytest

from support.container import ENOUGH, LEAST
from support.guest import KERNEL, doctor, failures, new_directory
from support.processor import with_call_numbers
from support.session import FILES, MANIFEST

PROFILE = Path("/usr/share/containers/seccomp.json")
BPF_PROG_LOAD, BPF_OBJ_GET, BPF_OBJ_GET_INFO_BY_FD, BPF_RAW_TRACEPOINT_OPEN = 5, 7, 15, 17
BPF_PROG_TYPE_LSM, BPF_LSM_MAC = 29, 27


def without_calls(*names):
    """Podman's flag for its own seccomp profile, less these calls."""
    profile = json.loads(PROFILE.read_text())
    for rule in profile["syscalls"]:
        rule["names"] = [name for name in rule["names"] if name not in names]
    profile["syscalls"].append({"names": names, "action": "SCMP_ACT_ERRNO", "errnoRet": 1})
    path = new_directory() / "seccomp.json"
    path.write_text(json.dumps(profile))
    return f"--security-opt=seccomp={path}"


def bpf(command, layout, *fields):
    """Calls bpf(2). A field that is a buffer is passed by its address."""
    fields = [ctypes.addressof(it) if isinstance(it, ctypes.Array) else it for it in fields]
    request = ctypes.create_string_buffer(struct.pack(layout, *fields))
    libc = ctypes.CDLL(None, use_errno=True)
    result = libc.syscall(int(with_call_numbers("SYS_bpf")), command, request, struct.calcsize(layout))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"bpf({command})")
    return result


@contextlib.contextmanager
def full_hook(name):
    """Attaches programs that allow everything beside the host's program `name`, until the kernel takes no more."""
    (pin,) = Path("/sys/fs/bpf/agsh").rglob(name)
    return_zero = struct.pack("B7xB7x", 0xB7, 0x95)
    path, info, code, licence = map(ctypes.create_string_buffer, (bytes(pin), 32, return_zero, b"GPL"))
    opened = [bpf(BPF_OBJ_GET, "Q8x", path)]
    try:
        bpf(BPF_OBJ_GET_INFO_BY_FD, "IIQ", opened[0], len(info), info)
        (function,) = struct.unpack_from("24xI", info)
        with pytest.raises(OSError) as full:
            for _ in range(100):
                load = (BPF_PROG_TYPE_LSM, 2, code, licence, BPF_LSM_MAC, function)
                opened.append(bpf(BPF_PROG_LOAD, "IIQQ44xI36xI", *load))
                opened.append(bpf(BPF_RAW_TRACEPOINT_OPEN, "8xI4x", opened[-1]))
        assert full.value.errno == errno.E2BIG
        yield
    finally:
        for descriptor in opened:
            os.close(descriptor)


def refusal(box, tree):
    workspace = tree()
    done = box.run(workspace, MANIFEST, "touch", "ran")
    assert (done.returncode, list(workspace.iterdir())) == (125, [])
    return done.stderr


def test_doctor_names_all_that_a_default_container_lacks(container, tree):
    box = container()
    fixes = {name: check["fix"] for name, check in failures(box).items()}
    assert fixes == {
        "privileges": "start the container with --cap-add=SYS_ADMIN" + " --cap-add=NET_ADMIN" * (KERNEL < (6, 9)),
        "lsm": "as root in the container, run `mount -t securityfs securityfs /sys/kernel/security`",
        "cgroup": "as root in the container, run `mount -o remount,bind,rw /sys/fs/cgroup`",
        "bpffs": "as root in the container, run `mount -t bpf bpf /sys/fs/bpf`",
    }
    said = refusal(box, tree)
    assert all(fix in said for fix in fixes.values())
    assert "grants of files" in doctor(box)["landlock holds"]["detail"]
    asked = box.cli("run", "--enforcement=landlock", *box.flags(tree(FILES), MANIFEST), "--", "cat", "a")
    assert (asked.returncode, asked.stdout) == (0, "text")


def test_a_bpffs_of_its_own_is_refused_where_the_containers_end_would_hang_the_kernel(container, tree):
    box = container(ENOUGH, has_hosts_bpffs=False)
    box.follow_the_doctor()
    assert box.shell("mountpoint -q /sys/fs/bpf || mount -t bpf bpf /sys/fs/bpf").returncode == 0
    if KERNEL < (6, 9):
        assert "--volume=/sys/fs/bpf:/sys/fs/bpf:rslave" in refusal(box, tree)
    else:
        assert failures(box) == {}


def test_each_missing_capability_is_named(container, tree):
    box = container(ENOUGH)
    box.follow_the_doctor()
    run = f"agsh run --user alice --role engineer --workspace {tree()}"
    for name in LEAST:
        without = f"setpriv --bounding-set -{name.lower()}"
        done = box.shell(f"{without} agsh doctor; {without} {run} -- echo ran; echo status $?")
        assert done.stdout.endswith("status 125\n") and "ran\n" not in done.stdout
        assert all(f"--cap-add={name}\n" in text for text in (done.stdout, done.stderr))
    done = box.shell(f"setpriv --bounding-set -kill {run} --enforcement landlock -- echo ran")
    assert (done.returncode, done.stdout) == (125, "") and "CAP_KILL" in done.stderr
    assert box.shell(f"{run} --enforcement landlock -- echo ran").stdout == "ran\n"


@pytest.mark.parametrize(
    ("flag", "check", "cause"),
    [
        (lambda: "--cgroupns=host", "container", "shares its host's cgroup namespace"),
        (lambda: "--volume=/sys/fs/cgroup:/sys/fs/cgroup", "cgroup", "shows another cgroup"),
        (lambda: without_calls("bpf"), "privileges", "refuses bpf(2)"),
        (lambda: without_calls("mount"), "privileges", "refuses a run's mounts"),
    ],
    ids=["the host's cgroup namespace", "the host's cgroups", "no bpf", "no mount"],
)
def test_a_container_that_could_not_hold_its_runs_is_refused(container, tree, flag, check, cause):
    box = container(ENOUGH, flag())
    assert cause in failures(box)[check]["detail"] and cause in refusal(box, tree)


@pytest.mark.parametrize(
    ("namespace", "cause"), [("--map-root-user", "user namespace"), ("--time --boottime 9000", "boot clock")]
)
def test_a_user_namespace_and_a_shifted_clock_are_refused(container, namespace, cause):
    box = container("--privileged")
    box.follow_the_doctor()
    done = box.shell(f"unshare --fork {namespace} agsh doctor")
    assert done.returncode == 1 and cause in done.stdout


def test_a_container_is_known_by_its_root_when_it_shares_the_hosts_processes_and_cgroups(container, tree):
    box = container(ENOUGH, "--pid=host", "--cgroupns=host")
    assert "shares its host's cgroup namespace" in refusal(box, tree)


def test_a_hook_that_takes_no_more_programs_is_named(agsh, container, tree):
    assert failures(agsh) == {}
    box = container(ENOUGH)
    box.follow_the_doctor()
    with full_hook("path_unlink"):
        assert "limit of 38 programs" in refusal(box, tree)
    done = box.run(tree(FILES), MANIFEST, "sh", "-c", "cat a; rm vault/key")
    assert done.stdout == "text" and "Permission denied" in done.stderr, done.stderr


def test_a_container_that_shares_an_outer_containers_cgroups_is_refused(container):
    """As a privileged pod on a node of kind does. Its twin has a cgroup namespace of its own."""
    box = container("--privileged")
    box.follow_the_doctor()
    enter = "mkdir -p /sys/fs/cgroup/pods/a && echo 0 >/sys/fs/cgroup/pods/a/cgroup.procs"
    inner = f"{enter} && unshare --fork --pid --mount-proc"
    assert "shares its host's cgroup namespace" in box.shell(f"{inner} agsh doctor").stdout
    remount = "umount /sys/fs/cgroup; mount -t cgroup2 own /sys/fs/cgroup"
    twin = box.shell(f"{inner} --cgroup sh -ec '{remount}; agsh doctor'")
    assert twin.returncode == 0, twin.stdout + twin.stderr


@pytest.mark.parametrize("has_namespaces", [True, False], ids=["Podman's filter", "without unshare, as Docker's"])
def test_the_landlock_tier_holds_what_doctor_says_in_an_unprivileged_container(container, tree, has_namespaces):
    flags = ["--user=alice", "--cap-drop=all", "--security-opt=no-new-privileges", f"--env=AGSH_HOME={tree()}"]
    box = container(*flags, *([] if has_namespaces else [without_calls("unshare")]))
    box.run_flags = ["--enforcement=landlock"]
    report = box.cli("doctor", "--enforcement=landlock", "--json")
    said = {check["name"]: check["detail"] for check in json.loads(report.stdout)["checks"]}
    assert report.returncode == 0 and ("no user namespace" in said["landlock"]) != has_namespaces
    assert ("denies and guards" in said["landlock holds"]) == has_namespaces != (".env" in said["landlock lacks"])
    assert "SYS_ADMIN" in failures(box)["privileges"]["fix"]

    workspace, outside = tree(FILES), tree({"other": "private"})
    script = f"""git init -q && git add a
        git -c user.name=A -c user.email=a@example.org commit -qm first && echo committed
        cat {outside}/other || echo refused; python3 -c 'import socket; socket.socket()' || echo offline
        cat .env || echo denied"""
    done = box.run(workspace, MANIFEST, "sh", "-c", script)
    assert done.stdout.split() == ["committed", "refused", "offline", "denied" if has_namespaces else "hunter2"], done
    assert "not enforced by landlock" in done.stderr
    assert {event["container"]["name"] for event in box.events()} == {box.name}
