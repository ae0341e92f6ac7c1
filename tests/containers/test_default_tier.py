"""The default tier in a container that has its own PID, mount, network and cgroup namespaces."""

import json
import os
import subprocess
from pathlib import Path

from support import ocsf
from support.agsh import eventually, is_alive, populate
from support.collector import Collector
from support.container import ENOUGH, LEAST
from support.guest import KERNEL, doctor, failures
from support.probe import Probe
from support.session import FILES, MANIFEST

ONLY_THE_LEAST = ["--cap-drop=all", f"--cap-add={','.join(LEAST)}"]
# These have each family of hooks, and all that goes by a process's id.
INSIDE = "main_job exec exec_events processes files sockets git programs switches services_down requiring"


def is_held(run):
    return [run.attempt("read('a')"), run.attempt("read('vault/key')")] == ["ok", "EACCES"]


def hooks():
    """An id for each set of agsh's programs that the kernel has."""
    programs = json.loads(subprocess.check_output(["bpftool", "--json", "prog", "show"]))
    return {program["id"] for program in programs if program.get("name") == "file_open"}


def test_the_least_privileges_are_enough_and_events_name_the_container(container, tree):
    box = container(*ONLY_THE_LEAST)
    assert len(box.follow_the_doctor()) == (2 if KERNEL < (6, 9) else 3)
    assert failures(box) == {} and box.name in doctor(box)["container"]["detail"]
    with Probe(box, tree(FILES), MANIFEST) as run:
        assert is_held(run)
        assert [box.cli(step, run.run_id).returncode for step in ("pause", "resume")] == [0, 0]
        assert box.cli("daemon", "stop").returncode == 0 and is_held(run)
        (inside,) = box.shell("pgrep -x python3").stdout.split()
        denials = box.events(run.run_id, "kernel_denied")
        assert [it["process"]["pid"] for it in denials if not it["quiet"]] == [int(inside)] * 2
        assert box.cli("kill", run.run_id).returncode == 0
    assert {json.dumps(it["container"]) for it in box.events()} == {json.dumps({"name": box.name, "id": box.id})}
    exported = box.json_lines("audit", "tail", "--format", "ocsf", "--from", 0)
    for event in exported:
        ocsf.validate(event)
        assert event["device"]["container"] == {"name": box.name, "uid": box.id}
    assert exported and box.cli("audit", "verify").returncode == 0


def test_otlp_names_the_container(container):
    box = container(ENOUGH, network="host")
    box.follow_the_doctor()
    with Collector() as collector:
        box.configure(f'[export.siem]\notlp = "{collector.url}"')
        assert failures(box) == {}
        eventually(lambda: collector.taken, "an event is exported")
        assert (collector.resource["container.name"], collector.resource["container.id"]) == (box.name, box.id)


def test_the_containers_limits_and_its_end_hold_for_its_runs(container, tree):
    before = hooks()
    box = container(ENOUGH, "--memory=400m", "--memory-swap=400m", "--pids-limit=200")
    box.follow_the_doctor()
    assert doctor(box)["limits"]["detail"] == "limits.memory is 300 MiB by default; limits.processes is 50 by default"
    run = Probe(box, tree(FILES), MANIFEST + 'limits = { memory = "2GiB", processes = 1000 }')
    fill = "in_child(lambda: b'x' * (%d << 20))"
    assert run.attempt(fill % 50) == "ok" != run.attempt(fill % 600)
    processes = [int(pid) for pid in (box.cgroup() / "agsh" / run.run_id / "cgroup.procs").read_text().split()]
    (own,) = hooks() - before
    assert len(processes) == 2
    cgroup = box.cgroup()
    box.remove()
    assert not any(map(is_alive, processes)) and not cgroup.exists()
    eventually(lambda: own not in hooks(), "the container's programs have left the kernel")
    run.close()


def test_two_containers_and_the_host_do_not_disturb_each_other(agsh, container, tree):
    """One has the host's bpffs, in which its pins outlast it."""
    on_the_host = Probe(agsh, tree(FILES), MANIFEST)
    first = container(ENOUGH, has_hosts_bpffs=True)
    second = container(ENOUGH)
    populate(first.config, {"host.toml": 'require.refuse_outside = ["id"]'})
    installations = [agsh, first, second]
    for box in (first, second):
        box.follow_the_doctor()
    runs = [on_the_host, *(Probe(box, tree(FILES), MANIFEST) for box in (first, second))]
    assert all(map(is_held, runs))
    for installation, run in zip(installations, runs, strict=True):
        assert [it["run_id"] for it in installation.runs()] == [run.run_id]
        assert {it["run_id"] for it in installation.events(kind="kernel_denied")} == {run.run_id}
        assert run.attempt("os.kill(1, 0)") == "EPERM"
    assert not any("container" in event for event in agsh.events())

    as_alice = "setpriv --reuid alice id -u"
    started = [subprocess.getoutput(as_alice), first.shell(as_alice).stdout, second.shell(as_alice).stdout]
    assert [text.strip() for text in started] == ["2001", "", "2001"]

    pins = Path(f"/sys/fs/bpf/agsh-in-{first.cgroup().stat().st_ino}")
    first.remove()
    assert pins.exists()
    assert is_held(runs[0]) and is_held(runs[2])

    def restart():
        agsh.stop()
        assert failures(agsh) == {}
        return not pins.exists()

    eventually(restart, "the host's services have removed the pins")
    assert is_held(runs[0]) and is_held(runs[2])
    assert [run.close() == 0 for run in runs] == [True, False, True]


def test_the_hook_tests_pass_in_a_privileged_container(container):
    box = container("--privileged", "--tmpfs=/dev/shm:exec")
    box.follow_the_doctor()
    files = " ".join(f"tests/guest/test_{name}.py" for name in INSIDE.split())
    pytest = f"{os.environ['AGSH_PYTHON']} -m pytest -q -p no:cacheprovider -m 'not long' {files}"
    done = box.shell(f"cd {os.environ['AGSH_REPO']} && {pytest}", timeout=1800)
    assert done.returncode == 0, done.stdout[-20000:]
    print(done.stdout.splitlines()[-1])


def test_a_hardened_unit_is_not_taken_for_a_container(agsh, tree):
    """It has namespaces of its own and few capabilities, and the host's services start its runs."""
    assert failures(agsh) == {}
    hardened = ["unshare", "--fork", "--pid", "--mount-proc", "--cgroup", "setpriv", "--bounding-set=-sys_admin,-kill"]
    run = [agsh.binary, "run", *agsh.flags(tree(FILES), MANIFEST), "--", "cat", "a"]
    assert subprocess.check_output([*hardened, *run], cwd="/") == b"text"


def test_a_distribution_of_wsl_is_a_host_and_leaves_the_others_runs_alone(agsh, tree):
    """The guest imitates one: a PID namespace, the host's cgroups, WSL's release and its mount."""
    release = tree({"release": "6.6.87.2-microsoft-standard-WSL2\n"}) / "release"
    script = f"""touch /init; mount --bind {release} /init; mount --bind {release} /proc/sys/kernel/osrelease
        mount -t tmpfs own /run; mount -t tmpfs own /var/lib
        agsh run {" ".join(agsh.flags(tree(FILES), MANIFEST))} -- cat a vault/key || agsh audit tail --json --from 0"""
    with Probe(agsh, tree(FILES), MANIFEST) as other:
        command = ["unshare", "--fork", "--pid", "--mount-proc", "sh", "-ec", script]
        said = subprocess.check_output(command, cwd="/", text=True)
        assert said.startswith("text") and "kernel_denied" in said and '"container"' not in said
        assert is_held(other)


def test_a_dev_containers_user_needs_no_root_once_the_services_run(container, tree):
    """Such a container often has a read-only image, and hides a file by mounting /dev/null on it."""
    workspace = tree(FILES)
    flags = ["--read-only", *(f"--tmpfs={path}:notmpcopyup" for path in ("/run", "/tmp", "/var/tmp", "/var/lib"))]
    flags += [f"--volume={workspace}:/mnt", "--volume=/dev/null:/mnt/.env"]
    box = container(ENOUGH, *flags)
    box.follow_the_doctor()
    assert failures(box) == {}
    as_alice = "cd /mnt && HOME=/home/alice setpriv --reuid alice --regid alice --init-groups agsh"
    script = "cat a .env </dev/null && echo >/dev/null && echo edited >a"
    done = box.shell(f"{as_alice} doctor >&2 && {as_alice} run --role engineer -- sh -c '{script}'")
    assert (done.returncode, done.stdout, (workspace / "a").read_text()) == (0, "text", "edited\n"), done.stderr
