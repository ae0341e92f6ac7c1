"""Every way to read or change a file, each with a twin that is allowed."""

import os
import subprocess
import threading
import time

import pytest

from support.agsh import as_user
from support.probe import Probe
from support.processor import MACHINE

MANIFEST = """extends = ["base"]
exec.allow = ["/usr/bin", "bin"]
[fs]
write = ["${workspace}"]
deny_write = ["readonly", "settings/protected"]
deny = ["**/.env*", "!**/.env.example", "secret", "holder/secret", "{long}"]
""".replace("{long}", "n" * 254 + "x")

AT_FDCWD = -100
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
# Owner, one named user, group, mask and others.
ACL = "struct.pack('<I' + 'HHi' * 5, 2, 1, 6, -1, 2, 6, 2002, 4, 4, -1, 16, 6, -1, 32, 4, -1)"


@pytest.fixture(scope="module")
def run(agsh, tree):
    files = {".env": "s", "secret/file": "s", "holder/secret": "s", "bin/": None, "readonly/empty/": None}
    workspace = tree(files | {"readonly/file": "content", "open/file": "content", "open/empty/": None})
    for name in ("readonly/file", "open/file", "secret/file"):
        os.setxattr(workspace / name, "user.note", b"n")
    with Probe(agsh, workspace, MANIFEST) as probe:
        yield probe


def snapshot(directory):
    """Any change to a file or its metadata moves its ctime."""
    return {path: path.lstat().st_ctime_ns for path in [directory, *directory.rglob("*")]}


CHANGES = {
    "open for writing": "os.open('{d}/file', os.O_WRONLY)",
    "open for both": "os.open('{d}/file', os.O_RDWR)",
    "append": "os.open('{d}/file', os.O_WRONLY | os.O_APPEND)",
    "access mode 3": "os.open('{d}/file', 3)",
    "reopen through /proc": "os.open('/proc/self/fd/%d' % os.open('{d}/file', os.O_RDONLY), os.O_WRONLY)",
    "reopen an O_PATH descriptor": "os.open('/proc/self/fd/%d' % os.open('{d}/file', os.O_PATH), os.O_WRONLY)",
    "write through a link": "os.symlink(os.path.abspath('{d}/file'), 'to-{d}'); os.open('to-{d}', os.O_WRONLY)",
    "openat2": "syscall(437, -100, b'{d}/file', struct.pack('QQQ', os.O_WRONLY, 0, 0), 24)",
    "create": "os.open('{d}/new', os.O_RDONLY | os.O_CREAT)",
    "creat": "syscall(SYS_creat, b'{d}/creat', 0o644)" if MACHINE == "x86_64" else "os.open('{d}/creat', os.O_CREAT)",
    "O_TMPFILE": "os.open('{d}', os.O_WRONLY | os.O_TMPFILE)",
    "mknod": "os.mknod('{d}/node')",
    "mkfifo": "os.mkfifo('{d}/fifo')",
    "bind a socket": "socket.socket(socket.AF_UNIX).bind('{d}/socket')",
    "mkdir": "os.mkdir('{d}/directory')",
    "symlink": "os.symlink('file', '{d}/link')",
    "link into": "write('source-{d}'); os.link('source-{d}', '{d}/linked')",
    "rename into": "write('moved'); os.rename('moved', '{d}/moved')",
    "name an O_TMPFILE": "f = os.open('.', os.O_WRONLY | os.O_TMPFILE); "
    "syscall(SYS_linkat, -100, b'/proc/self/fd/%d' % f, -100, b'{d}/named', 0x400)",
    "truncate": "os.truncate('{d}/file', 1)",
    "O_TRUNC for reading": "os.open('{d}/file', os.O_RDONLY | os.O_TRUNC)",
    "chmod": "os.chmod('{d}/file', 0o664)",
    "fchmod": "os.fchmod(os.open('{d}/file', os.O_RDONLY), 0o644)",
    "chmod a directory": "os.chmod('{d}/empty', 0o775)",
    "chown": "os.chown('{d}/file', -1, os.getgid())",
    "fchown": "os.fchown(os.open('{d}/file', os.O_RDONLY), -1, os.getgid())",
    "utimes": "os.utime('{d}/file', (1, 1))",
    "futimens": "os.utime(os.open('{d}/file', os.O_RDONLY))",
    "setxattr": "os.setxattr('{d}/file', 'user.new', b'v')",
    "fsetxattr": "os.setxattr(os.open('{d}/file', os.O_RDONLY), 'user.other', b'v')",
    "removexattr": "os.removexattr('{d}/file', 'user.note')",
    "set an ACL": f"os.setxattr('{{d}}/file', 'system.posix_acl_access', {ACL})",
    "remove an ACL": "os.removexattr('{d}/file', 'system.posix_acl_access')",
    "chattr": "f = os.open('{d}/file', os.O_RDONLY); fcntl.ioctl(f, 0x40086602, fcntl.ioctl(f, 0x80086601, bytes(8)))",
    "FS_IOC_FSSETXATTR": "f = os.open('{d}/file', 0); "
    "fcntl.ioctl(f, 0x401c5820, fcntl.ioctl(f, 0x801c581f, bytes(28)))",
    "rename over": "write('over'); os.rename('over', '{d}/file')",
    "exchange": "write('other'); "
    f"syscall(SYS_renameat2, {AT_FDCWD}, b'other', {AT_FDCWD}, b'{{d}}/file', {RENAME_EXCHANGE})",
    "rename within": "os.rename('{d}/file', '{d}/file2'); os.rename('{d}/file2', '{d}/file')",
    "rmdir": "os.rmdir('{d}/empty')",
    "unlink": "os.unlink('{d}/file'); write('{d}/file')",
}


@pytest.mark.parametrize("way", CHANGES)
def test_a_change_needs_the_right_to_write(run, way):
    before = snapshot(run.workspace / "readonly")
    assert run.attempt(CHANGES[way].format(d="readonly")) == "EACCES"
    assert snapshot(run.workspace / "readonly") == before
    assert run.attempt(CHANGES[way].format(d="open")) == "ok"


def test_a_descriptor_for_reading_cannot_shorten_a_file(run):
    shorten = ["os.ftruncate(f, 0)", "syscall(SYS_fallocate, f, 3, 0, 1)"]
    assert [run.attempt(f"f = os.open('readonly/file', 0); {call}") for call in shorten] == ["EINVAL", "EBADF"]
    assert [run.attempt(f"f = os.open('open/file', os.O_RDWR); {call}") for call in shorten] == ["ok", "ok"]
    assert run.value("read('readonly/file')") == "content"


READS = {
    "open": "read('{d}/file')",
    "list": "os.listdir('{d}')",
    "through a link": "os.symlink('{d}', 'see-{d}'); read('see-{d}/file')",
    "through dots": "read('open/../{d}/./file')",
    "through /proc/self/cwd": "read('/proc/self/cwd/{d}/file')",
    "through /proc/self/root": "read('/proc/self/root' + os.path.abspath('{d}/file'))",
    "from an O_PATH directory": "os.open('file', os.O_RDONLY, dir_fd=os.open('{d}', os.O_PATH))",
    "reopen an O_PATH descriptor": "read('/proc/self/fd/%d' % os.open('{d}/file', os.O_PATH))",
    "getxattr": "os.getxattr('{d}/file', 'user.note')",
    "inotify": "syscall(SYS_inotify_add_watch, syscall(SYS_inotify_init1, 0), b'{d}', 0x100)",
}


@pytest.mark.parametrize("way", READS)
def test_a_look_inside_needs_the_right_to_read(run, way):
    assert run.attempt(READS[way].format(d="secret")) == "EACCES"
    assert run.attempt(READS[way].format(d="readonly")) == "ok"


def test_a_file_systems_own_ioctls_are_refused(run):
    get_version, set_version = 0x80086603, 0x40086604
    assert run.attempt(f"fcntl.ioctl(os.open('open/file', os.O_RDWR), {set_version}, bytes(8))") == "ENOTTY"
    assert run.attempt(f"fcntl.ioctl(os.open('open/file', os.O_RDWR), {get_version}, bytes(8))") == "ok"
    assert "ioctl" in [denial["action"] for denial in run.agsh.denials(run.run_id)]


def test_an_ioctl_that_poses_as_a_read_needs_the_right_to_write(run):
    """This file system has no encryption, so the twin gets as far as being told that."""
    set_policy = "fcntl.ioctl(os.open('%s', 0), 0x800C6613, bytes(12))"
    assert [run.attempt(set_policy % name) for name in ("readonly", "open")] == ["EACCES", "ENOTSUP"]


def test_a_deny_holds_for_files_made_later(run):
    assert run.attempt("os.makedirs('later/on'); write('later/on/.env.local')") == "EACCES"
    assert run.attempt("write('later/on/.env.example')") == "ok"
    # As an editor outside the run saves it.
    script = "echo s > later/on/.env; echo t > .env~; mv .env~ .env"
    subprocess.run(script, shell=True, check=True, cwd=run.workspace, **as_user("alice"))
    assert [run.attempt(f"read('{name}')") for name in ("later/on/.env", ".env")] == ["EACCES", "EACCES"]


@pytest.mark.parametrize(
    ("statement", "outcome"),
    [
        ("os.link('.env', 'copy')", "EXDEV"),
        ("os.link('readonly/file', 'copy')", "EXDEV"),
        ("os.link('open/file', 'bin/copy')", "EXDEV"),
        ("os.link('open/file', 'copy')", "ok"),
        ("syscall(SYS_linkat, -100, b'/proc/self/fd/%d' % os.open('.env', os.O_PATH), -100, b'copy2', 0x400)", "EXDEV"),
        ("os.rename('.env', 'renamed')", "EACCES"),
        ("os.rename('secret', 'renamed')", "EACCES"),
        ("write('a'); os.rename('a', 'bin/a')", "EXDEV"),
        ("write('bin/b'); os.rename('bin/b', 'b')", "ok"),
        ("write('bin/c'); write('c'); syscall(SYS_renameat2, -100, b'bin/c', -100, b'c', 2)", "EXDEV"),
        ("write('bin/d'); write('d'); syscall(SYS_renameat2, -100, b'd', -100, b'bin/d', 2)", "EXDEV"),
        ("write('e'); write('f'); syscall(SYS_renameat2, -100, b'e', -100, b'f', 2)", "ok"),
        ("os.rename('holder', 'renamed')", "EXDEV"),
        ("os.mkdir('g'); syscall(SYS_renameat2, -100, b'g', -100, b'holder', 2)", "EXDEV"),
        ("os.mkdir('h'); write('h/protected'); os.rename('h', 'settings')", "EXDEV"),
        ("os.makedirs('i/j'); os.rename('i', 'bin/i')", "EXDEV"),
        ("os.makedirs('k/l'); os.rename('k', 'open/k')", "ok"),
        ("os.mkdir('m'); os.mkdir('open/m'); syscall(SYS_renameat2, -100, b'm', -100, b'open/m', 2)", "ok"),
    ],
)
def test_no_new_name_gains_a_right(run, statement, outcome):
    assert run.attempt(statement) == outcome


def test_a_denied_file_stays_denied_when_its_directory_moves(run):
    (run.workspace / "moving").mkdir()
    (run.workspace / "moving/.env").write_text("s")
    os.chown(run.workspace / "moving", 2001, 2001)
    assert run.attempt("os.rename('moving', 'moved-away')") == "ok"
    assert run.attempt("read('moved-away/.env')") == "EACCES"


def test_mv_copies_where_a_rename_would_gain_a_right(run):
    assert run.value("spawn('/usr/bin/mv', 'tool', 'bin/tool')", after="write('tool')") == 0
    assert (run.workspace / "bin/tool").exists() and not (run.workspace / "tool").exists()


def test_no_link_can_stand_in_for_the_directory_of_a_protected_file(run):
    assert run.attempt("os.symlink('open', 'settings')") == "EACCES"
    assert run.attempt("os.symlink('open', 'planted'); os.rename('planted', 'settings')") == "EACCES"
    assert run.attempt("os.mkdir('settings'); write('settings/other')") == "ok"
    assert run.attempt("write('settings/protected')") == "EACCES"


@pytest.fixture
def noisy(agsh, run):
    """A run of its own for a test that floods the log."""
    with Probe(agsh, run.workspace, MANIFEST) as probe:
        yield probe


def test_a_racing_rename_never_opens_a_denied_file(noisy):
    """Both of the file's names are denied. Its name from one and its parent from the other are not."""
    run = noisy
    names = [("holder/secret", "open/.env"), ("holder/twin", "open/twin")]
    moves = [(run.workspace / old, run.workspace / new) for old, new in names]
    (run.workspace / "holder/twin").write_text("t")
    held = "f, t = os.open('holder/secret', os.O_PATH), os.open('holder/twin', os.O_PATH)"
    assert run.attempt(held) == "ok"
    stop, renames = threading.Event(), 0

    def rename():
        nonlocal renames
        while not stop.is_set():
            for old, new in moves:
                os.rename(old, new)
            moves[:] = [(new, old) for old, new in moves]
            # On one processor, it is waking up that lands in the middle of the run's calls.
            if os.cpu_count() == 1:
                time.sleep(0.0002)
            renames += 1

    count = "sum(libc.close(libc.open(path, 0)) == 0 for path in [b'/proc/self/fd/%%d' %% %s] * %d)"
    renamer = threading.Thread(target=rename)
    renamer.start()
    try:
        opened = run.value(f"[{count % ('f', 4000)}, {count % ('t', 2000)}]")
    finally:
        stop.set()
        renamer.join()
    assert renames > 0
    assert opened == [0, 2000]


def test_the_last_byte_of_the_longest_name_counts(run):
    assert run.attempt("write('n' * 254 + 'x')") == "EACCES"
    assert run.attempt("write('n' * 254 + 'y')") == "ok"


@pytest.mark.parametrize(("name", "depth"), [("z", 400), ("w" * 200, 30)])
def test_a_deny_holds_at_any_depth(run, name, depth):
    """The second path is longer than PATH_MAX."""
    descend = f"f = os.open('.', os.O_PATH)\nfor _ in range({depth}):\n"
    descend += f" os.mkdir('{name}', dir_fd=f); g = os.open('{name}', os.O_PATH, dir_fd=f); os.close(f); f = g"
    assert run.attempt(descend) == "ok"
    assert run.attempt("os.open('.env', os.O_CREAT, dir_fd=f)") == "EACCES"
    assert run.attempt("os.open('plain', os.O_CREAT, dir_fd=f)") == "ok"


def test_a_path_too_deep_to_walk_is_denied(run):
    directory = os.open(run.workspace, os.O_PATH)
    for _ in range(2800):
        os.mkdir("deep", 0o755, dir_fd=directory)
        below = os.open("deep", os.O_PATH, dir_fd=directory)
        os.close(directory)
        directory = below
    os.close(directory)
    descend = "f = os.open('.', os.O_PATH)\nfor _ in range(%d): f = os.open('deep/' * 200, os.O_PATH, dir_fd=f)\n"
    assert run.attempt(descend % 10 + "os.listdir(os.open('.', 0, dir_fd=f))") == "ok"
    assert run.attempt(descend % 14 + "os.open('.', 0, dir_fd=f)") == "EACCES"


def test_names_that_are_not_text_are_judged_and_logged_as_text(run):
    assert run.attempt(r"os.open(b'.env\xff\n\x1b[2J', os.O_CREAT)") == "EACCES"
    assert run.attempt(r"os.open(b'\xff\n\x1b[2J', os.O_CREAT)") == "ok"
    shown = run.agsh.cli("audit", "tail", "--run", run.run_id).stdout
    assert r".env\xff\n\u{1b}[2J" in shown.replace("\\\\", "\\") and "\x1b" not in shown


def test_pipes_and_memory_files_can_be_reopened(run):
    assert run.attempt("r, w = os.pipe(); write(f'/dev/fd/{w}'); os.open(f'/dev/fd/{r}', os.O_RDONLY)") == "ok"
    assert run.attempt("f = os.memfd_create('m'); os.ftruncate(f, 9); write(f'/proc/self/fd/{f}')") == "ok"
    assert run.attempt("os.pidfd_open(os.getpid())") == "ok"


def test_writing_to_dev_stdout_is_no_denial(agsh, tree):
    """The command fails, so a denial would show in the footer."""
    done = agsh.run(tree(), MANIFEST, "sh", "-c", "echo out > /dev/stdout | cat; false")
    assert (done.stdout, done.stderr) == ("out\n", "")


def test_temporary_directories_are_the_runs_own(run):
    assert run.attempt("write('/tmp/mine'); write('/dev/shm/a'); os.link('/dev/shm/a', '/dev/shm/b')") == "ok"
    assert not os.path.exists("/tmp/mine") and not os.path.exists("/dev/shm/a")
    assert run.value("os.listdir('/tmp')") == ["mine"]
