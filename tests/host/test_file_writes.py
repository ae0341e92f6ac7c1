"""What write_file, edit_file and move_path keep. tests/faults has the races and the kills."""

import ctypes
import fcntl
import os
import stat
import struct
import unicodedata

import pytest

from support.session import MANIFEST, MIB, Session

ACL = "system.posix_acl_access"
CHANGES = [("write_file", {"content": "new"}), ("edit_file", {"edits": [{"old": "old", "new": "new"}]})]
EITHER_VERB = pytest.mark.parametrize(("verb", "arguments"), CHANGES, ids=["write", "edit"])


def acl_for(uid):
    """The owner reads and writes, and that user and the group read."""
    entries = [(1, 6, -1), (2, 4, uid), (4, 4, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def attributes(path):
    found = path.lstat()
    names = os.listxattr(path, follow_symlinks=False)
    return found.st_mode, found.st_uid, found.st_gid, {name: os.getxattr(path, name) for name in names}


@EITHER_VERB
def test_a_file_is_replaced_in_one_step_with_its_attributes(agsh, tree, account, verb, arguments):
    root = tree({"d/a": "old"})
    (root / "link").symlink_to("d/a")
    os.setxattr(root / "d/a", "user.note", b"kept")
    os.setxattr(root / "d/a", ACL, acl_for(account.pw_uid))
    before = attributes(root / "d/a")
    with Session(agsh, root) as mcp, open(root / "d/a") as reader:
        mcp.result(verb, path="link", **arguments)
        assert (reader.read(), (root / "link").read_text()) == ("old", "new")
    assert (attributes(root / "d/a"), os.listdir(root / "d"), (root / "link").is_symlink()) == (before, ["a"], True)


@EITHER_VERB
def test_a_files_own_mode_decides_and_not_its_directorys(agsh, tree, verb, arguments):
    root = tree({"read-only": "old", "closed/a": "old and more"})
    (root / "read-only").chmod(0o444)
    (root / "closed").chmod(0o555)
    with Session(agsh, root) as mcp:
        assert "owner or mode" in mcp.error(verb, path="read-only", **arguments)
        mcp.result(verb, path="closed/a", **arguments)
    assert (root / "read-only").read_text() == "old"
    assert (root / "closed/a").read_text() == ("new" if verb == "write_file" else "new and more")


@EITHER_VERB
def test_a_file_of_the_tests_own_user_keeps_that_owner(agsh, tree, verb, arguments):
    root = tree()
    (root / "a").write_text("old")
    (root / "a").chmod(0o666)
    before = attributes(root / "a")
    with Session(agsh, root) as mcp:
        mcp.result(verb, path="a", **arguments)
    assert ((root / "a").read_text(), attributes(root / "a")) == ("new", before)


def test_a_file_that_a_program_keeps_open_for_writing_is_left_alone(agsh, tree):
    root = tree({"write_file": "old", "edit_file": "old"})
    with Session(agsh, root) as mcp:
        with open(root / "write_file", "a") as first, open(root / "edit_file", "a") as second:
            for verb, arguments in CHANGES:
                mcp.begin("tools/call", {"name": verb, "arguments": {"path": verb, **arguments}})
            for _ in CHANGES:
                assert "open for writing" in mcp.receive()["result"]["structuredContent"]["message"]
            first.write(" line")
            second.write(" line")
        assert [path.read_text() for path in root.iterdir()] == ["old line"] * 2
        for verb, arguments in CHANGES:
            mcp.result(verb, path=verb, **arguments)
    assert [(root / verb).read_text() for verb, _ in CHANGES] == ["new", "new line"]


def test_two_runs_that_edit_one_file_take_turns(agsh, tree):
    root = tree({"a": "abcdefghijklmnop"})
    with Session(agsh, root) as first, Session(agsh, root) as second:
        for number, letter in enumerate("abcdefghijklmnop"):
            arguments = {"path": "a", "edits": [{"old": letter, "new": letter.upper()}]}
            [first, second][number % 2].begin("tools/call", {"name": "edit_file", "arguments": arguments})
        assert not any(mcp.receive()["result"]["isError"] for mcp in [first, second] * 8)
    assert (root / "a").read_text() == "ABCDEFGHIJKLMNOP"


def test_a_write_removes_the_temporary_files_that_nobody_uses(agsh, tree):
    stale, used = ".agsh-0123456789abcdef", ".agsh-fedcba9876543210"
    root = tree({stale: "", used: "", ".agsh-notes": ""})
    with Session(agsh, root) as mcp, open(root / used) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        mcp.result("write_file", path="a", content="")
    assert sorted(os.listdir(root)) == [used, ".agsh-notes", "a"]


def test_an_edit_fits_small_quotas_and_is_held_to_them(agsh, tree):
    unique = "".join(f"line {number}\n" for number in range(90_000))
    root = tree({"unique": unique, "same": "a" * MIB + "b", "lines": "a\n" * 500_000, "small": "a" * 4000})
    with Session(agsh, root, MANIFEST + 'limits = { call_memory = "16MiB", call_cpu_time = "2s" }') as mcp:
        run_id = mcp.result("get_session")["run_id"]
        (worker,) = [run["pid"] for run in agsh.runs() if run["run_id"] == run_id]

        def peak():
            with open(f"/proc/{worker}/status") as status:
                return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

        before = peak()
        mcp.result("edit_file", path="unique", edits=[{"old": unique, "new": "short"}])
        mcp.result("edit_file", path="same", edits=[{"old": "a" * 65_536 + "b", "new": ""}])
        mcp.result("edit_file", path="lines", edits=[{"old": "a", "new": "b", "all": True}])
        growth = [{"old": "a", "new": "b" * 1000, "all": True}]
        assert "limits.call_memory" in mcp.error("edit_file", path="small", edits=growth)
        assert peak() - before < 24 * MIB
    assert [(root / name).stat().st_size for name in ["unique", "same", "small"]] == [5, MIB - 65_536, 4000]


def test_a_latin1_file_is_read_as_text_and_keeps_its_bytes(agsh, tree):
    root = tree({"a.c": b"// \xa9 Example\n\xa9\nint answer = 42;\n"})
    with Session(agsh, root) as mcp:
        read = mcp.result("read_file", path="a.c")
        assert (read["content"], "binary" in read) == ("// \\xa9 Example\n\\xa9\nint answer = 42;\n", False)
        assert read["content"].startswith(mcp.result("search_text", pattern="Example")["matches"][0]["text"])
        assert mcp.result("read_file", path="a.c", line=2, lines=1)["content"] == "\\xa9\n"
        edits = [{"old": "// \\xa9 Example", "new": "// \\xa9 Other"}, {"old": "42", "new": "43"}]
        mcp.result("edit_file", path="a.c", edits=edits)
        assert "not UTF-8" in mcp.error("write_file", path="a.c", content=read["content"])
        assert (root / "a.c").read_bytes() == b"// \xa9 Other\n\xa9\nint answer = 43;\n"
        for content in ["// ©", "'\\xa9'"]:
            mcp.result("write_file", path="a.c", content=content)
            assert (root / "a.c").read_text() == content


@pytest.mark.parametrize(("stored", "asked"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_a_name_in_another_unicode_form_is_offered(agsh, tree, stored, asked):
    stored, asked = (unicodedata.normalize(form, "한글 résumé.txt") for form in (stored, asked))
    with Session(agsh, tree({stored: ""})) as mcp:
        assert f"Did you mean {mcp.workspace}/{stored}?" in mcp.error("read_file", path=asked)


def test_a_move_that_copies_keeps_what_mv_keeps(agsh, tree, account):
    root = tree({"d/sub/a": "text", "d/sparse": "", "new/taken": "old", "new/other": "old"})
    os.link(root / "d/sub/a", root / "d/again")
    os.mkfifo(root / "d/fifo", 0o640)
    (root / "d/link").symlink_to("sub/a")
    with open(root / "d/sparse", "r+b") as sparse:
        os.pwrite(sparse.fileno(), b"middle", 64 * MIB)
        sparse.truncate(128 * MIB)
    os.setxattr(root / "d/sub", "system.posix_acl_default", acl_for(account.pw_uid))
    os.setxattr(root / "d/sub/a", ACL, acl_for(account.pw_uid))
    (root / "d/sub").chmod(0o2750)
    names = ["", "sub", "sub/a", "again", "sparse", "fifo", "link"]
    for path in [root / "d/sub", root / "d/sub/a"]:
        os.setxattr(path, "user.note", b"kept")

    def facts(top):
        return [
            (attributes(top / name), (found := (top / name).lstat()).st_atime_ns, found.st_mtime_ns) for name in names
        ]

    # A rename would give the tree other rights, so it is copied.
    manifest = 'extends = ["engineer"]\nfs.deny = ["new/d/key"]'
    # Recording would read the link, which sets its access time.
    with Session(agsh, root, manifest, "--no-undo") as mcp:
        for name in names:
            os.chown(root / "d" / name, account.pw_uid, account.pw_gid, follow_symlinks=False)
            os.utime(root / "d" / name, ns=(10**18 + 1, 10**18 + 2), follow_symlinks=False)
        before, inode = facts(root / "d"), (root / "d/again").stat().st_ino
        mcp.result("move_path", path="d", to="new/d")
        moved = root / "new/d"
        assert (facts(moved), (root / "d").exists()) == (before, False)
        assert (moved / "again").stat().st_ino == (moved / "sub/a").stat().st_ino != inode
        assert stat.S_ISFIFO((moved / "fifo").stat().st_mode) and (moved / "link").read_text() == "text"
        with open(moved / "sparse", "rb") as sparse:
            assert os.pread(sparse.fileno(), 6, 64 * MIB) == b"middle"
            assert (sparse.seek(0, os.SEEK_END), os.fstat(sparse.fileno()).st_blocks < 1000) == (128 * MIB, True)

        mcp.shell("echo made > $TMPDIR/a; ln -s target $TMPDIR/link")
        temporary = mcp.shell("printf %s $TMPDIR")["stdout"]
        mcp.result("move_path", path=f"{temporary}/a", to="new/taken", overwrite=True)
        mcp.result("move_path", path=f"{temporary}/link", to="new/other", overwrite=True)
    assert ((root / "new/taken").read_text(), os.readlink(root / "new/other")) == ("made\n", "target")
    assert sorted(os.listdir(root / "new")) == ["d", "other", "taken"]


def test_the_only_copy_is_not_moved_to_where_it_would_vanish(mcp):
    temporary = mcp.shell("printf %s $TMPDIR; echo made > $TMPDIR/made")["stdout"]
    (mcp.workspace / "scratch").symlink_to(temporary)
    for path, to in [("a", f"{temporary}/a"), ("sub", f"{temporary}/x/sub"), ("a", "scratch/a")]:
        assert "vanishes when the run ends" in mcp.error("move_path", path=path, to=to)
    assert ((mcp.workspace / "a").read_text(), (mcp.workspace / "sub/b").read_text()) == ("text", "inner")
    mcp.result("move_path", path=f"{temporary}/made", to=f"{temporary}/x/made")
    mcp.result("move_path", path=f"{temporary}/x", to="x")
    assert (mcp.workspace / "x/made").read_text() == "made\n"


@EITHER_VERB
def test_a_watcher_hears_last_that_the_file_arrived_and_was_closed(agsh, tree, verb, arguments):
    closed, moved_from, moved_to, deleted = 0x8, 0x40, 0x80, 0x200
    libc, root = ctypes.CDLL(None), tree({"a": "old"})
    with Session(agsh, root) as mcp, open(libc.inotify_init1(0), "rb", buffering=0) as watcher:
        assert libc.inotify_add_watch(watcher.fileno(), bytes(root), closed | moved_from | moved_to | deleted) > 0
        mcp.result(verb, path="a", **arguments)
        events, heard = watcher.read(4096), []
    while events:
        _, mask, _, length = struct.unpack_from("iIII", events)
        heard += [mask] if events[16 : 16 + length].rstrip(b"\0") == b"a" else []
        events = events[16 + length :]
    assert heard[-2:] == [moved_to, closed]


def test_a_script_that_is_granted_by_a_pattern_still_runs_after_it_is_written(agsh, tree):
    manifest = 'extends = ["engineer"]\nexec.allow = ["${workspace}/scripts/*"]'
    with Session(agsh, tree({"scripts/t.sh": "#!/bin/sh\necho old\n"}), manifest) as mcp:
        mcp.result("write_file", path="scripts/t.sh", content="#!/bin/sh\necho new\n")
        assert mcp.result("exec_command", argv=["scripts/t.sh"])["stdout"] == "new\n"


def test_a_temporary_name_cannot_be_written_and_one_like_it_can(mcp):
    assert "temporary files" in mcp.error("write_file", path=".agsh-" + "0" * 16, content="")
    mcp.result("write_file", path=".agsh-notes", content="")
