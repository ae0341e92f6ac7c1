"""The boundary between a run and the other processes, its own worker among them, and the rest of the kernel."""

import os
import subprocess
from pathlib import Path

import pytest

from support.agsh import as_user, eventually, is_alive
from support.probe import Probe

MANIFEST = """extends = ["base"]
exec.allow = ["/usr/bin", "${workspace}"]
fs.write = ["${workspace}", "/proc", "/sys/fs/cgroup"]
"""

CHILD = r"""
child = os.posix_spawn('/usr/bin/sleep', ['sleep', '600'], {})
while 'State:\tS' not in read('/proc/%d/status' % child):
    time.sleep(0.02)
"""

# Makes system calls as a 32-bit program does, and exits with the errno of the one that argv[1] names.
OLD_ABI = r"""
static int call(int number, int a, int b, int c) {
    int result;
    __asm__ volatile("int $0x80" : "=a"(result) : "a"(number), "b"(a), "c"(b), "d"(c) : "memory");
    return result;
}
__attribute__((used)) static void run(int *stack) {
    const char *way = (const char *)stack[2], *path = (const char *)stack[3];
    int result = 0, flags = 0;
    if (*way == 'o') result = call(5, (int)path, 0, 0);
    if (*way == 't') result = call(193, (int)path, 0, 0);
    if (*way == 'f') {
        int file = call(5, (int)path, 0, 0);
        call(54, file, 0x80046601, (int)&flags);
        result = call(54, file, 0x40046602, (int)&flags);
    }
    if (*way == 'i') result = call(54, 0, 0x5412, (int)"x");
    if (*way == 'u') result = call(425, 1, 0, 0);
    if (*way == 'c') {
        unsigned char name[16] = {2, 0, 0, *path - '0', 127, 0, 0, 1};
        int made[3] = {2, 2, 0}, connected[3] = {call(102, 1, (int)made, 0), (int)name, 16};
        result = call(102, 3, (int)connected, 0);
    }
    call(1, result < 0 ? -result : 0, 0, 0);
}
__asm__(".globl _start\n_start: push %esp\ncall run");
"""


@pytest.fixture(scope="module")
def run(agsh, tree):
    manifest = MANIFEST + 'fs.deny = ["secret"]\nfs.deny_write = ["readonly"]\nnet.connect = ["udp://127.0.0.1:9"]'
    with Probe(agsh, tree({"secret": "s", "readonly": "r", "open": "o"}), manifest) as probe:
        yield probe


@pytest.fixture(scope="module")
def outsider():
    """A process of the run's own user."""
    with subprocess.Popen(["sleep", "600"], **as_user("alice")) as process:
        yield process
        assert process.poll() is None
        process.kill()


def test_a_run_sees_only_its_own_processes(run, outsider):
    assert run.value("sorted(name for name in os.listdir('/proc') if name.isdigit())") == [
        "1",
        str(run.value("os.getpid()")),
    ]
    assert run.attempt(f"os.kill({outsider.pid}, 0)") == "ESRCH"
    assert run.attempt("os.kill(-1, signal.SIGKILL)") == "ESRCH"


def test_a_descriptor_for_an_outside_process_gives_no_hold_on_it(agsh, tree, outsider):
    """The PID namespace hides the process, and the hooks do not rely on that."""
    script = (
        "import ctypes; libc = ctypes.CDLL(None, use_errno=True); print(libc.syscall(438, 0, 1, 0), ctypes.get_errno())"
    )
    command = ["/usr/bin/python3", "-SEc", script]
    with os.fdopen(os.pidfd_open(outsider.pid)) as handle:
        assert agsh.run(tree(), MANIFEST, *command, stdin=handle).stdout == "-1 1\n"
        assert subprocess.check_output(command, stdin=handle, **as_user("alice")) == b"3 0\n"


REACHES = {
    "kill": "os.kill({pid}, signal.SIGCONT)",
    "tgkill": "syscall(SYS_tgkill, {pid}, {pid}, signal.SIGCONT)",
    "sigqueue": "syscall(SYS_rt_sigqueueinfo, {pid}, signal.SIGCONT, struct.pack('iii116x', signal.SIGCONT, 0, -1))",
    "pidfd_send_signal": "signal.pidfd_send_signal(os.pidfd_open({pid}), signal.SIGCONT)",
    "ptrace": "in_child(lambda: syscall(SYS_ptrace, 0x4206, {pid}, 0, 0))",
    "pidfd_getfd": "syscall(438, os.pidfd_open({pid}), 0, 0)",
    "process_vm_readv": "b = ctypes.create_string_buffer(1); a = int(read('/proc/%d/maps' % child).split('-')[0], 16); "
    "syscall(SYS_process_vm_readv, {pid}, struct.pack('PN', ctypes.addressof(b), 1), 1, struct.pack('PN', a, 1), 1, 0)",
    "/proc/PID/mem": "os.open('/proc/{pid}/mem', os.O_RDWR)",
    "/proc/PID/environ": "read('/proc/{pid}/environ')",
    "/proc/PID/fd": "os.readlink('/proc/{pid}/fd/0')",
    "/proc/PID/root": "os.listdir('/proc/{pid}/root/usr')",
    "/proc/PID/oom_score_adj": "write('/proc/{pid}/oom_score_adj', '1000')",
    "prlimit": "syscall(SYS_prlimit64, {pid}, 7, struct.pack('QQ', 9, 9), 0)",
    "setpriority": "os.setpriority(os.PRIO_PROCESS, {pid}, 5)",
    "sched_setaffinity": "os.sched_setaffinity({pid}, [0])",
    "ioprio_set": "syscall(SYS_ioprio_set, 1, {pid}, 3 << 13)",
}


@pytest.mark.parametrize("way", REACHES)
def test_a_run_reaches_its_own_child_and_not_its_worker(run, way):
    child = run.value("child", after=CHILD)
    try:
        for worker_thread in (1, 2):
            # Some of these calls take only a thread that leads its process.
            refusals = {"EPERM", "EACCES"} | ({"ESRCH", "EINVAL", "ENOENT"} if worker_thread > 1 else set())
            assert run.attempt(REACHES[way].format(pid=worker_thread)) in refusals
        assert run.attempt(REACHES[way].format(pid=child)) == "ok"
    finally:
        run.attempt("os.kill(child, 9); os.waitpid(child, 0)")


def test_a_run_cannot_ask_its_worker_to_trace_it(run):
    assert run.attempt("syscall(SYS_ptrace, 0, 0, 0, 0)") == "EPERM"
    assert run.attempt("in_child(lambda: syscall(SYS_ptrace, 0, 0, 0, 0))") == "ok"


def test_a_signal_for_io_does_not_end_the_worker(run):
    """SIGIO's path avoids the hook on signals."""
    aim = "r, w = os.pipe(); fcntl.fcntl(r, fcntl.F_SETOWN, %s); fcntl.fcntl(r, fcntl.F_SETSIG, %d); "
    aim += "fcntl.fcntl(r, fcntl.F_SETFL, os.O_ASYNC); os.write(w, b'x'); time.sleep(0.3)"
    assert [run.attempt(aim % (1, number)) for number in (9, 15, 19)] == ["ok"] * 3
    assert "State:\tS" in run.value("read('/proc/1/status')")
    assert run.value("os.waitpid(child, 0)[1]", after=CHILD + aim % ("child", 9)) == 9


def test_one_run_cannot_reach_anothers_socket_or_port(agsh, run, tree):
    with Probe(agsh, tree(), MANIFEST + 'net.listen = ["127.0.0.1:4400"]') as other:
        serve = r"t = socket.create_server(('127.0.0.1', 4400)); u = socket.socket(1); u.bind('\0other'); u.listen()"
        assert other.attempt(serve) == "ok"
        for dial in ("socket.create_connection(('127.0.0.1', 4400))", r"socket.socket(1).connect('\0other')"):
            assert (run.attempt(dial), other.attempt(dial)) == ("EACCES", "ok")


def test_a_program_starts_with_nothing_but_three_descriptors(agsh, tree):
    with open("/etc/hostname") as extra:
        done = agsh.run(
            tree(),
            MANIFEST,
            "sh",
            "-c",
            "ls /proc/$$/fd; grep -E '^(Cap|NoNew|Sig[BI]|Uid)' /proc/self/status",
            pass_fds=[extra.fileno()],
        )
    assert done.stdout.split()[:4] == ["0", "1", "2", "Uid:"]
    status = dict(line.split(":\t") for line in done.stdout.splitlines()[3:])
    assert (status.pop("Uid"), status.pop("NoNewPrivs")) == ("\t".join(["2001"] * 4), "1")
    assert len(status) == 7 and {int(mask, 16) for mask in status.values()} == {0}


def test_a_worker_keeps_no_socket_of_the_zygotes(agsh, run):
    def sockets(pid):
        return {name for name in map(os.readlink, Path(f"/proc/{pid}/fd").iterdir()) if name.startswith("socket:")}

    workers = subprocess.check_output(["pgrep", "--exact", "agsh-worker"]).split()
    held, line = set().union(*(sockets(int(worker)) for worker in workers)), sockets(agsh.zygote())
    assert held and len(line) == 1 and not held & line


def test_the_callers_files_are_standard_descriptors_with_no_grant(agsh, tree):
    outside = tree({"in": "text", "out": ""})
    with open(outside / "in") as stdin, open(outside / "out", "w") as stdout:
        agsh.run(
            tree(), MANIFEST, "sh", "-c", f"cat; cat {outside}/in", stdin=stdin, stdout=stdout, capture_output=False
        )
    assert (outside / "out").read_text() == "text"


def test_a_directory_is_no_standard_descriptor(agsh, tree):
    workspace = tree({"file": "f"})
    for name, status in [(".", 125), ("file", 0)]:
        descriptor = os.open(workspace / name, os.O_RDONLY)
        assert agsh.run(workspace, MANIFEST, "true", stdin=descriptor).returncode == status
        os.close(descriptor)


def test_a_set_uid_program_gains_nothing(run):
    program = run.workspace / "id"
    program.write_bytes(Path("/usr/bin/id").read_bytes())
    program.chmod(0o4755)
    assert run.value("os.popen('./id -u').read()") == "2001\n"
    assert subprocess.check_output([program, "-u"], **as_user("alice")) == b"0\n"


def test_nothing_can_be_typed_into_a_terminal(run):
    """The twin is any other use of the same terminal."""
    own = "m, t = os.openpty(); os.setsid(); fcntl.ioctl(t, 0x540E, 0); "
    inside = "in_child(lambda: exec(%r))"
    for command in (0x5412, 0x541C, 0x1_0000_5412):
        assert run.attempt(inside % (own + f"syscall(SYS_ioctl, t, {command}, b'x')")) == "EPERM"
    assert run.attempt(inside % (own + "fcntl.ioctl(t, 0x5413, bytes(8))")) == "ok"
    assert "inject_input" in [denial["action"] for denial in run.agsh.denials(run.run_id)]


def test_the_users_other_terminals_are_out_of_sight(run):
    master, terminal = os.openpty()
    assert run.attempt(f"os.open('{os.ttyname(terminal)}', os.O_RDWR)") == "ENOENT"
    assert (
        run.attempt("m, t = os.openpty(); os.close(os.open(os.ttyname(t), os.O_RDWR)); os.close(m); os.close(t)")
        == "ok"
    )
    os.close(master)
    os.close(terminal)


# The errno in a run, and a call that works for the same user outside.
KERNEL = {
    "a user namespace by unshare": ("EPERM", "syscall(SYS_unshare, 0x10000000)"),
    "a user namespace by clone": ("EPERM", "syscall(SYS_clone, 0x10000000 | 17, 0, 0, 0, 0) or os._exit(0)"),
    "a mount": ("EPERM", "libc.unshare(0x10020000); syscall(SYS_mount, b'x', b'/tmp', b'tmpfs', 0, 0)"),
    "open_tree": ("EPERM", "syscall(428, -100, b'/usr', 0)"),
    "chroot": ("EPERM", "libc.unshare(0x10000000); os.chroot('/usr')"),
    "clone3": ("ENOSYS", "syscall(435, struct.pack('8Q', 0, 0, 0, 0, 17, 0, 0, 0), 64) or os._exit(0)"),
    "io_uring": ("ENOSYS", "syscall(425, 1, ctypes.create_string_buffer(120))"),
    "add_key": ("ENOSYS", "syscall(SYS_add_key, b'user', b'name', b'x', 1, -4)"),
    "keyctl": ("ENOSYS", "syscall(SYS_keyctl, 0, -4, 1)"),
    "setns": (
        "EPERM",
        "near, far = socket.socketpair(); "
        "pid = os.fork() or (near.close(), libc.unshare(0x10000000), far.send(b'x'), far.recv(1), os._exit(0)); "
        "near.recv(1); syscall(SYS_setns, os.pidfd_open(pid), 0x10000000)",
    ),
    "a line discipline": ("EPERM", "fcntl.ioctl(os.openpty()[1], 0x5423, bytes(4))"),
    "userfaultfd": ("EPERM", "syscall(SYS_userfaultfd, 1)"),
}


@pytest.fixture(scope="module")
def outside():
    with Probe.outside("alice") as probe:
        yield probe


@pytest.mark.parametrize("way", KERNEL)
def test_the_rest_of_the_kernel_is_closed_to_a_run_alone(run, outside, way):
    errno, call = KERNEL[way]
    statement = f"in_child(lambda: exec({call!r}))"
    assert (run.attempt(statement), outside.attempt(statement)) == (errno, "ok")


def test_bpf_is_closed_to_a_run_alone(run, outside):
    """A command that does not exist tells the hook's refusal from the kernel's own."""
    assert (run.attempt("syscall(SYS_bpf, 9999, 0, 0)"), outside.attempt("syscall(SYS_bpf, 9999, 0, 0)")) == (
        "EPERM",
        "EINVAL",
    )
    actions = {denial["action"] for denial in run.agsh.denials(run.run_id)}
    assert "bpf" in actions


def test_calls_that_need_privileges_anyway_stop_before_the_kernel_reads_them(run, outside):
    """perf_event_open and open_by_handle_at, with null pointers."""
    for call in ("syscall(SYS_perf_event_open, 0, 0, -1, -1, 1 << 30)", "syscall(SYS_open_by_handle_at, -5, 0, 0)"):
        assert run.attempt(call) == "EPERM"
    assert outside.attempt("syscall(SYS_perf_event_open, 0, 0, -1, -1, 1 << 30)") == "EINVAL"


def test_system_v_objects_are_the_runs_own(run, outside):
    assert outside.attempt("syscall(SYS_shmget, 4711, 4096, 0o1600)") == "ok"
    assert run.attempt("syscall(SYS_shmget, 4711, 4096, 0)") == "ENOENT"
    assert run.attempt("syscall(SYS_shmat, syscall(SYS_shmget, 4712, 4096, 0o1600), 0, 0)") == "ok"
    assert run.attempt("syscall(SYS_mq_open, b'queue', os.O_RDWR | os.O_CREAT, 0o600, 0)") == "ok"


def test_a_run_cannot_leave_its_cgroup(run):
    """Not even for a cgroup that its user owns, with a manifest that grants the files."""
    own = Path("/sys/fs/cgroup/delegated")
    own.mkdir()
    os.chown(own / "cgroup.procs", 2001, 2001)
    for procs in (own / "cgroup.procs", "/sys/fs/cgroup/cgroup.procs", "/sys/fs/cgroup/agsh/cgroup.procs"):
        assert run.attempt(f"os.write(os.open('{procs}', os.O_WRONLY), b'0')") == "EACCES"
    assert run.attempt(f"os.mkdir('/sys/fs/cgroup/agsh/{run.run_id}/below')") == "EACCES"
    assert run.value("read('/proc/self/cgroup')") == f"0::/agsh/{run.run_id}\n"
    own.rmdir()


def test_a_cgroup_beneath_a_runs_is_sandboxed_too(run):
    below = Path(f"/sys/fs/cgroup/agsh/{run.run_id}/below")
    below.mkdir()
    script = f"echo 0 > {below}/cgroup.procs; cat open; cat secret"
    done = subprocess.run(["sh", "-c", script], cwd=run.workspace, capture_output=True, text=True)
    below.rmdir()
    assert (done.stdout, done.stderr) == ("o", "cat: secret: Permission denied\n")


def test_a_cgroup_that_is_no_run_is_denied_everything(run):
    stray = Path("/sys/fs/cgroup/agsh/stray")
    stray.mkdir()
    script = f"read a < /etc/passwd && echo 0 > {stray}/cgroup.procs && echo moved && read b < /etc/passwd"
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
    stray.rmdir()
    assert done.stdout == "moved\n" and "Permission denied" in done.stderr
    said = run.agsh.runtime / "daemon.log"
    eventually(lambda: "which is not a run" in said.read_text(), "the enforcer has said so")


@pytest.mark.only_on("x86_64")
def test_a_32_bit_program_is_held_to_the_same_rules(run):
    flags = ["-m32", "-O1", "-nostdlib", "-static", "-fno-pie", "-fno-stack-protector", "-o", run.workspace / "old"]
    subprocess.run(["gcc", "-xc", "-", *flags], input=OLD_ABI, text=True, check=True)
    calls = {"o secret": 13, "o open": 0, "t readonly": 13, "t open": 0, "f readonly": 13, "f open": 0}
    calls |= {"c 8": 13, "c 9": 0, "i -": 1, "u -": 38}
    assert {call: run.value(f"spawn('./old', *{call.split()})") for call in calls} == calls
    x32_getpid = 0x4000_0027
    assert run.attempt(f"syscall({x32_getpid})") == "ENOSYS"


def test_when_the_command_ends_so_does_all_that_it_started(agsh, tree):
    with Probe(agsh, tree(), MANIFEST) as run:
        assert run.value("spawn('/usr/bin/setsid', '-f', 'sleep', '600')") == 0
        pids = Path(f"/sys/fs/cgroup/agsh/{run.run_id}/cgroup.procs").read_text().split()
        assert len(pids) == 3
    assert not any(map(is_alive, pids))
