"""Workspaces on each kind of file system and mount."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.agsh import Agsh, populate
from support.changes import Workspace
from support.guest import new_directory
from support.probe import Probe

pytestmark = pytest.mark.slow("oldest")

SET_UP = """
image() { truncate -s "$2" "$1.img"; mkdir "$1"; }
image xfs 310M; mkfs.xfs -q xfs.img; mount -o loop xfs.img xfs
image btrfs 120M; mkfs.btrfs -q btrfs.img >/dev/null; mount -o loop btrfs.img btrfs
btrfs -q subvolume create btrfs/nested; btrfs -q subvolume create btrfs/mounted
mkdir subvolume; mount -o subvol=mounted "$(findmnt -no SOURCE btrfs)" subvolume
image fold 8M; mkfs.ext4 -q -O casefold fold.img; mount -o loop fold.img fold; mkdir fold/any; chattr +F fold/any
image vfat 8M; mkfs.vfat vfat.img >/dev/null; mount -o loop,uid=2001 vfat.img vfat
mkdir tmpfs; mount -t tmpfs tmpfs tmpfs
mkdir lower upper work overlay; mkdir lower/w; echo s > lower/w/.env; echo l > lower/w/lower; chown -R alice lower
mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay overlay
mkdir source "bound here"; mount --bind source "bound here"
mkdir -p ext4/w
"""

PLACES = ["ext4", "xfs", "btrfs", "btrfs/nested", "subvolume", "tmpfs", "overlay", "bound here"]


@pytest.fixture(scope="module")
def root(tree):
    root = tree()
    subprocess.run(["bash", "-ec", SET_UP], cwd=root, check=True)
    yield root
    mounts = [line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    subprocess.run(["umount", "-l", *[m.replace("\\040", " ") for m in mounts[::-1] if m.startswith(f"{root}/")]])


def manifest(*more):
    return "\n".join(['extends = ["base"]', 'exec.allow = ["/usr/bin", "bin"]', "[fs]", *more])


WRITABLE = manifest('write = ["${workspace}"]', 'deny = ["**/.env"]')
FILES = {".env": "s", "file": "f", "bin/tool": "#!/usr/bin/true\n", "tool": "#!/usr/bin/true\n"}
OUTCOMES = {
    "read('file')": "ok",
    "read('.env')": "EACCES",
    "read('../beside')": "EACCES",
    "write('../new')": "EACCES",
    "os.mkdir('a'); write('a/new'); os.chmod('a/new', 0o600); os.rename('a/new', 'new'); os.link('new', 'twin')": "ok",
    "write('a/.env')": "EACCES",
    "os.rename('.env', 'b')": "EACCES",
    "os.link('.env', 'b')": "EXDEV",
    "os.chmod('.env', 0o666)": "EACCES",
    "os.truncate('.env', 0)": "EACCES",
    "os.truncate('file', 0); os.unlink('file'); os.rename('a', 'c'); os.rmdir('c')": "ok",
    "spawn('bin/tool')": "ok",
    "spawn('./tool')": "EACCES",
}


def check(agsh, parent, then=lambda probe: None):
    workspace = populate(parent / "w", FILES, "alice")
    (parent / "beside").write_text("b")
    os.chown(parent, 2001, 2001)
    with Probe(agsh, workspace, WRITABLE) as probe:
        expected = dict(OUTCOMES)
        if parent.is_relative_to("/tmp"):
            # Beside the workspace is the run's own, empty /tmp.
            expected |= {"read('../beside')": "ENOENT", "write('../new')": "ok"}
        assert {statement: probe.attempt(statement) for statement in expected} == expected
        then(probe)
    assert (workspace / ".env").read_text() == "s" and not (parent / "new").exists()
    assert agsh.denials(probe.run_id)[0]["target"] == f"{workspace}/.env"


def overlay(probe):
    assert probe.attempt("write('lower'); os.setxattr('lower', 'user.a', b'b'); os.rename('lower', 'up')") == "ok"
    assert probe.attempt("read('../../upper/w/up')") == "EACCES"
    assert probe.attempt("read('../../lower/w/.env')") == "EACCES"


def bind(probe):
    """Both names of a file get one verdict."""
    assert probe.attempt("read('../../source/w/.env')") == "EACCES"
    assert probe.attempt("read('../../source/w/new')") == "ok"


def btrfs(probe):
    """A snapshot would show the denied file under a new path, and no hook on names sees it made."""
    snapshot, clone = 0x50009401, 0x40049409
    arguments = "bytearray(struct.pack('q4088s', os.open('..', os.O_PATH), b'snapshot'))"
    assert probe.attempt(f"fcntl.ioctl(os.open('.', 0), {snapshot}, {arguments})") == "ENOTTY"
    assert probe.attempt(f"fcntl.ioctl(os.open('clone', os.O_WRONLY | os.O_CREAT), {clone}, os.open('new', 0))") == "ok"


@pytest.mark.parametrize("place", PLACES)
def test_a_workspace_on(agsh, root, place):
    more = {"overlay": overlay, "bound here": bind, "btrfs/nested": btrfs}
    check(agsh, root / place, more.get(place, lambda probe: None))


def test_a_workspace_under_tmp(agsh):
    check(agsh, Path(tempfile.mkdtemp(dir="/tmp")))


def test_the_private_tmp_gives_nothing_on_the_hosts(agsh, root):
    """Neither on a granted path beneath /tmp, nor on the host's /tmp under another name."""
    kept = populate(Path(tempfile.mkdtemp(dir="/tmp")), {"file": "f"}, "alice")
    hidden = populate(Path(tempfile.mkdtemp(dir="/tmp")), {"file": "f"}, "alice")
    (root / "alias").mkdir()
    subprocess.run(["mount", "--bind", "/tmp", root / "alias"], check=True)
    with Probe(agsh, root / "ext4", manifest(f'read = ["{kept}"]')) as probe:
        assert probe.attempt(f"read('{kept}/file')") == "ok"
        assert probe.attempt(f"write('{kept}/file')") == "EACCES"
        assert probe.attempt(f"read('{root}/alias/{hidden.name}/file')") == "EACCES"


def test_a_later_mount_does_not_reach_the_run(agsh, root):
    workspace = populate(root / "late", {"mounted/": None}, "alice")
    secrets = populate(root / "secrets", {"key": "k"})
    with Probe(agsh, workspace, WRITABLE) as probe:
        subprocess.run(["mount", "--bind", secrets, workspace / "mounted"], check=True)
        assert probe.value("os.listdir('mounted')") == []


def test_another_spelling_does_not_open_a_denied_file(agsh, root):
    places = [str(root / "fold/any"), str(root / "vfat")]
    for place in places:
        for name in ("plain/file", "guarded/file", "guarded/key"):
            Path(place, name).parent.mkdir(exist_ok=True)
            Path(place, name).write_text("x")
    # The kernel keeps the spelling under which a name was first looked up.
    Path("/proc/sys/vm/drop_caches").write_text("2")
    keys = [f"{place}/guarded/key" for place in places]
    with Probe(agsh, root / "ext4", manifest(f"read = {places}", f"deny = {keys}")) as probe:
        for place in places:
            assert probe.attempt(f"read('{place}/GUARDED/KEY')") == "EACCES", place
            assert probe.attempt(f"read('{place}/guarded/key')") == "EACCES", place
            assert "case-insensitive" in agsh.denials(probe.run_id)[-1]["message"], place
    with Probe(agsh, root / "ext4", manifest(f"read = {places}")) as probe:
        assert [probe.attempt(f"read('{place}/PLAIN/FILE')") for place in places] == ["ok", "ok"]


@pytest.mark.parametrize("name", ["xfs", "btrfs"])
def test_the_store_of_changes_shares_blocks_with_the_workspace(root, name):
    home = populate(root / name / "home", {}, "alice")
    agsh = Agsh(new_directory(), home, ["--user", "alice", "--enforcement", "landlock"])
    content = os.urandom(1 << 20)
    here = Workspace(agsh, populate(root / name / "project", {"large": content}, "alice"), None)
    try:
        here.run("true")
        [copy] = home.glob("changes/*/objects/*/*")
        assert "shared" in subprocess.check_output(["/usr/sbin/filefrag", "-sv", copy], text=True)
        here.run("echo >large")
        here.undo("--user", "alice")
        assert (here.path / "large").read_bytes() == content
    finally:
        agsh.stop()
