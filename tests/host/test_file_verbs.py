"""The verbs that read parts of files, edit them, look through trees and change names."""

import base64
import hashlib
import os
import random
import socket
import subprocess

import pytest

from support.session import MANIFEST, MIB, Session

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
LINES = "".join(f"line {number}\n" for number in range(1, 300_001))


def edit(old, new, **more):
    return [{"old": old, "new": new, **more}]


def contents(root):
    return {str(path.relative_to(root)): path.is_file() and path.read_bytes() for path in root.rglob("*")}


def names(mcp, found, key="entries"):
    return [os.path.relpath(item["path"], mcp.workspace) for item in found[key]]


def test_read_file_gives_any_part_of_a_large_file(mcp):
    (mcp.workspace / "a").write_text(LINES)
    for part, expected in [
        ({"lines": 2}, "line 1\nline 2\n"),
        ({"line": 250_000, "lines": 1}, "line 250000\n"),
        ({"line": -2}, "line 299999\nline 300000\n"),
        ({"line": -20_000, "lines": 1}, "line 280001\n"),
        ({"offset": 7, "lines": 1}, "line 2\n"),
        ({"line": 300_001}, ""),
    ]:
        read = mcp.result("read_file", path="a", **part)
        assert (read["content"], read["size"], "truncated" in read) == (expected, len(LINES), False), part
    assert mcp.result("read_file", path="sub/b", line=-9)["content"] == "inner"
    assert "past its end" in mcp.error("read_file", path="sub/b", offset=6)


def test_a_file_over_the_limit_is_read_in_parts_that_join_up(mcp):
    text = "é😀a" * 350_000
    (mcp.workspace / "a").write_text(text)
    parts = [mcp.result("read_file", path="a")]
    got = mcp.whole(parts[0], "content")
    while parts[-1].get("truncated"):
        parts.append(mcp.follow(parts[-1]["suggested_next"][-1]))
        got += mcp.whole(parts[-1], "content")
    assert (len(parts), got == text) == (3, True)
    (mcp.workspace / "a").write_text("x" * MIB)
    assert "truncated" not in mcp.result("read_file", path="a")


def test_a_binary_file_is_described_and_given_only_when_asked_for(mcp):
    (mcp.workspace / "p").write_bytes(PNG)
    (mcp.workspace / "q").write_bytes(b"\xff\0\1")
    read = mcp.result("read_file", path="p")
    described = {"binary": True, "content": "", "type": "image/png", "size": len(PNG)}
    assert read.items() >= {**described, "sha256": hashlib.sha256(PNG).hexdigest()}.items()
    image = mcp.call("read_file", **read["suggested_next"][0]["args"])["content"][1]
    assert image == {"type": "image", "mimeType": "image/png", "data": base64.b64encode(PNG).decode()}
    assert mcp.result("read_file", path="q", base64=True)["content"] == "/wAB"


def test_odd_files_hang_nothing(mcp):
    os.mkfifo(mcp.workspace / "sub/fifo")
    os.mkfifo(mcp.workspace / "sub/.gitignore")
    (mcp.workspace / "sub/loop").symlink_to("loop")
    (mcp.workspace / "sub/up").symlink_to("..")
    with socket.socket(socket.AF_UNIX) as listener, open(mcp.workspace / "sub/huge", "wb") as huge:
        listener.bind(str(mcp.workspace / "sub/socket"))
        huge.truncate(1 << 40)
    (mcp.workspace / "sub/huge").chmod(0o666)
    for path in ["sub/fifo", "sub/socket", "/dev/zero"]:
        assert "not a regular file" in mcp.error("read_file", path=path)
        assert "not a regular file" in mcp.error("edit_file", path=path, edits=edit("a", "b"))
        assert "not a regular file" in mcp.error("search_text", path=path, pattern="a")
        assert mcp.result("file_info", path=path)["kind"] == "other"
    assert "in a circle" in mcp.error("read_file", path="sub/loop")
    for described in [mcp.result("read_file", path="sub/huge"), mcp.result("file_info", path="sub/huge")]:
        assert (described["size"], described["type"], "sha256" in described) == (
            1 << 40,
            "application/octet-stream",
            False,
        )
    assert "over the limit" in mcp.error("edit_file", path="sub/huge", edits=edit("a", "b"))
    assert names(mcp, mcp.result("search_text", path="sub", pattern="inner"), "matches") == ["sub/b"]
    assert len(mcp.result("find_files", path="sub")["entries"]) == 7
    assert mcp.result("remove_path", path="sub", recursive=True)["removed"] == 8 and (mcp.workspace / "a").exists()


def test_a_name_that_is_not_utf8_can_be_given_back(agsh, tree):
    odd, lookalike = os.fsdecode(b"caf\xe9"), r"caf\xe9"
    with Session(agsh, tree({f"{odd}/{odd}": "odd", f"{odd}/{lookalike}": "plain"})) as mcp:
        assert mcp.result("set_cwd", path=mcp.result("list_dir")["entries"][0]["name"])["cwd"].endswith(lookalike)
        listed = mcp.result("list_dir")
        assert [entry["name"] for entry in listed["entries"]] == [r"caf\x5cxe9", r"caf\xe9"]
        assert [read["content"] for read in mcp.follow(listed["suggested_next"][0])["results"]] == ["plain", "odd"]
        found = mcp.result("search_text", pattern="odd")["matches"][0]["path"]
        mcp.result("edit_file", path=found, edits=edit("odd", "even"))
        assert mcp.shell("cat caf?")["stdout"] == "even"
        mcp.result("remove_path", path=found)
        assert os.listdir(mcp.workspace / odd) == [lookalike]


def test_an_error_of_the_system_is_explained_with_near_names(mcp, tree):
    root = mcp.workspace
    mcp.result("write_file", path="sub/README.md", content="")
    (root / "dangling").symlink_to("nowhere")
    for path, said in [
        ("sub/RAEDME.md", f"Did you mean {root}/sub/README.md?"),
        ("sub/readme", f"Did you mean {root}/sub/README.md?"),
        ("sbu/b", f"There is nothing at {root}/sbu. Did you mean {root}/sub?"),
        ("dangling", "is a link to something that does not exist"),
        ("a/b", f"{root}/a is a file"),
    ]:
        assert said in mcp.error("read_file", path=path)
    assert "Did you mean" in mcp.error("exec_command", argv=["true"], cwd="subs")
    assert "no shell splits it" in mcp.error("exec_command", argv=["ls -l"])
    for path in ["vault/kez", f"{tree({'secret': ''})}/secrat", "sub/unrelated"]:
        assert "Did you mean" not in mcp.refusal("read_file", path=path)["message"]


def test_file_info_describes_and_follows_no_link(mcp):
    (mcp.workspace / "link").symlink_to("sub")
    os.utime(mcp.workspace / "a", (0, 86_400))
    expected = {"kind": "file", "size": 4, "mode": "0644", "modified": "1970-01-02T00:00:00Z", "type": "text/plain"}
    assert (
        mcp.result("file_info", path="a").items() >= {**expected, "sha256": hashlib.sha256(b"text").hexdigest()}.items()
    )
    assert mcp.result("file_info", path="link").items() >= {"kind": "symlink", "link": "sub"}.items()
    assert mcp.result("file_info", path="")["kind"] == "directory"


def test_edit_file_swaps_in_a_file_with_the_same_mode_mark_and_line_ends(mcp):
    path, before = mcp.workspace / "a", b"\xef\xbb\xbfone\r\ntwo\r\nthree"
    path.write_bytes(before)
    path.chmod(0o751)
    (mcp.workspace / "link").symlink_to("a")
    listed, owner = sorted(os.listdir(mcp.workspace)), path.stat().st_uid
    edits = edit("one\ntwo", "1\n2\n2.5") + edit("e", "E", all=True)
    preview = mcp.result("edit_file", path="link", edits=edits, dry_run=True)
    with path.open("rb") as reader:
        assert mcp.result("edit_file", path="link", edits=edits) == preview
        assert reader.read() == before
    assert path.read_bytes() == b"\xef\xbb\xbf1\r\n2\r\n2.5\r\nthrEE" and preview["replacements"] == 3
    assert (path.stat().st_mode & 0o7777, path.stat().st_uid, sorted(os.listdir(mcp.workspace))) == (
        0o751,
        owner,
        listed,
    )
    assert (mcp.workspace / "link").is_symlink()


def test_the_diff_of_an_edit_is_one_that_git_applies(mcp, tree):
    before = LINES[:200]
    (mcp.workspace / "a").write_text(before)
    diff = mcp.result("edit_file", path="a", edits=edit("line 9\n", "") + edit("line 20\n", "x\ny\n"))["diff"]
    copy = tree({"a": before})
    subprocess.run(["git", "apply", f"-p{len(mcp.workspace.parts)}"], input=diff, text=True, cwd=copy, check=True)
    assert (copy / "a").read_text() == (mcp.workspace / "a").read_text() != before


def test_a_file_is_written_in_place_if_it_must_be_and_never_through_a_hard_link(agsh, tree):
    root = tree({"linked": "a", "only": "a"})
    os.link(root / "linked", root / "other")
    os.link(root / "linked", root / "written")
    with Session(agsh, root, 'extends = ["reader"]\nfs.write = ["only"]') as mcp:
        mcp.result("edit_file", path="only", edits=edit("a", "b"))
    with Session(agsh, root) as mcp:
        mcp.result("edit_file", path="linked", edits=edit("a", "b"))
        mcp.result("write_file", path="written", content="c")
    assert contents(root) == {"linked": b"b", "other": b"a", "only": b"b", "written": b"c"}


@pytest.mark.parametrize(
    ("edits", "said"),
    [
        (edit("x", "y") + edit("missing", ""), "in edit 2, `old` is not in the file"),
        (edit("t", "y"), "more than once (lines 1, 1)"),
        (edit("", "y"), "`old` is empty"),
        ([], "from 1 to 100 edits"),
        (edit("t", "y" * 3 * MIB, all=True), "over the limit"),
    ],
)
def test_an_edit_that_fails_changes_nothing(mcp, edits, said):
    assert said in mcp.error("edit_file", path="a", edits=edits)
    assert (mcp.workspace / "a").read_text() == "text"


def test_edits_at_once_all_take_effect(mcp):
    (mcp.workspace / "a").write_text("abcdefghijklmnop")
    for letter in "abcdefghijklmnop":
        mcp.begin(
            "tools/call", {"name": "edit_file", "arguments": {"path": "a", "edits": edit(letter, letter.upper())}}
        )
    assert not any(mcp.receive()["result"]["isError"] for _ in range(16))
    assert (mcp.workspace / "a").read_text() == "ABCDEFGHIJKLMNOP"


PROJECT = {
    ".gitignore": "\ufefftarget/\r\n*.log\r\n!keep.log\r\n/top.txt\r\n",
    ".github/ci.yml": "needle",
    "top.txt": "needle",
    "keep.log": "needle",
    "target/x.rs": "needle",
    "src/.gitignore": "gen_*\n!special.log\n",
    "src/top.txt": "",
    "src/gen_a.rs": "needle",
    "src/a.log": "needle",
    "src/special.log": "",
    "src/main.rs": "one\r\ntwo Needle\r\nthree\r\nneedle (4)\r\n",
    "src/deep/lib.rs": b"\0needle",
}


def test_find_files_sees_the_files_that_git_does(agsh, tree):
    root = tree(PROJECT)
    git = ["git", "-c", "safe.directory=*", "-c", "core.excludesFile=", "-C", root]
    subprocess.run([*git, "init", "-q"], check=True)
    (root / ".git/info").mkdir(exist_ok=True)
    (root / ".git/info/exclude").write_text("ci.yml\n")
    expected = subprocess.check_output([*git, "ls-files", "-o", "--exclude-standard"], text=True).split()
    with Session(agsh, root) as mcp:
        for path in ["", "src"]:
            found = mcp.result("find_files", path=path)
            found["entries"] = [entry for entry in found["entries"] if entry["kind"] == "file"]
            assert names(mcp, found) == [name for name in expected if name.startswith(path)]


def test_find_files_takes_globs_and_a_depth(agsh, tree):
    with Session(agsh, tree(PROJECT)) as mcp:
        for arguments, expected in [
            ({"glob": "*.rs"}, ["src/deep/lib.rs", "src/main.rs"]),
            ({"glob": "./src/*.{rs,txt}"}, ["src/main.rs", "src/top.txt"]),
            ({"glob": "**/*.rs", "exclude": ["deep"], "ignored": True}, ["src/gen_a.rs", "src/main.rs", "target/x.rs"]),
            ({"depth": 1}, [".github", ".gitignore", "keep.log", "src"]),
            ({"path": "target"}, ["target/x.rs"]),
        ]:
            assert names(mcp, mcp.result("find_files", **arguments)) == expected, arguments
        assert mcp.result("find_files", glob="keep.log")["entries"][0]["size"] == 6
        assert "glob is not valid" in mcp.error("find_files", glob="{a")


def test_search_text_finds_lines(agsh, tree):
    with Session(agsh, tree(PROJECT)) as mcp:

        def lines(pattern, **arguments):
            found = mcp.result("search_text", pattern=pattern, glob="*.rs", **arguments)
            return [(line["line"], line["text"]) for line in found["matches"]]

        found = mcp.result("search_text", pattern="needle")
        assert names(mcp, found, "matches") == [".github/ci.yml", "keep.log", "src/main.rs"]
        assert mcp.follow(found["suggested_next"][0])["content"] == "needle"
        assert lines("needle$", ignore_case=True) == [(2, "two Needle")]
        assert lines("e (", literal=True) == [(4, "needle (4)")]
        assert lines("e", files_only=True) == [(1, "one")]
        assert "unclosed group. Set `literal`" in mcp.error("search_text", pattern="e (")
        assert "not a valid" in mcp.error("search_text", pattern="(" * 5000 + ")" * 5000)
        (mcp.workspace / "wide.rs").write_text("é" * 9999 + "pin" + "é" * 9999)
        assert lines("pin") == [(1, f"[...]{'é' * 50}pin{'é' * 149}[...]")]
        (mcp.workspace / "wide.rs").write_text(LINES)
        many = mcp.result("search_text", pattern="^line")
        assert many["truncated"] and many["cut"][0]["total"] == 10_000


@pytest.mark.parametrize("seed", range(3))
def test_context_comes_with_its_match_and_has_the_lines_that_grep_shows(agsh, tree, seed):
    choose = random.Random(seed)
    files = {name: "".join(f"{choose.choice('xyyyyy')}{n}\n" for n in range(1, 60)) for name in "abc"}
    with Session(agsh, tree({f"d/{name}": text for name, text in files.items()})) as mcp:
        for context in (0, 1, 3):
            shown = []
            for hit in mcp.result("search_text", pattern="^x", path="d", context=context)["matches"]:
                before, after = hit.get("before", []), hit.get("after", [])
                lines = enumerate([*before, hit["text"], *after], hit["line"] - len(before))
                shown += [f"{hit['path'][-1]}{':-'[n != hit['line']]}{n}{':-'[n != hit['line']]}{t}" for n, t in lines]
            grep = ["grep", "-n", f"-C{context}", "--no-group-separator", "^x", *files]
            assert shown == subprocess.check_output(grep, cwd=mcp.workspace / "d", text=True).splitlines()


def test_read_file_numbers_lines_from_wherever_it_starts(agsh, tree):
    with Session(agsh, tree({"a": "one\r\n\nthree\nfour", "long": "x" * 99 + "\n", "binary": "a\0"})) as mcp:
        read = lambda path="a", **part: mcp.result("read_file", path=path, numbers=True, **part)  # noqa: E731
        assert read()["content"] == "1\tone\r\n2\t\n3\tthree\n4\tfour"
        assert read(line=3, lines=1)["content"] == "3\tthree\n"
        assert read(line=-2)["content"] == "3\tthree\n4\tfour"
        assert read(offset=8)["content"] == "3\tree\n4\tfour"
        assert read(line=9)["content"] == "" and read("binary")["binary"]
        (mcp.workspace / "long").write_text(("x" * 99 + "\n") * 11_000)
        (rest,) = [hint for hint in read("long")["suggested_next"] if hint["tool"] == "read_file"]
        assert mcp.follow(rest)["content"].startswith(f"10486\t{'x' * 23}\n10487\t")
        assert "does not go with" in mcp.error("read_file", path="a", numbers=True, base64=True)


def test_a_search_passes_over_what_is_denied(mcp):
    (mcp.workspace / "link").symlink_to(".env")
    found = mcp.result("search_text", pattern="hunter2|sample")
    assert (names(mcp, found, "matches"), found["skipped"]) == ([".env.example"], 2)
    assert "vault/key" not in names(mcp, mcp.result("find_files"))


def test_names_are_made_moved_and_removed(mcp):
    root = mcp.workspace
    assert [mcp.result("make_dir", path="x/y")["created"] for _ in range(2)] == [True, False]
    assert mcp.result("move_path", path="sub", to="x/y/new/sub") == {"path": f"{root}/x/y/new/sub"}
    mcp.result("move_path", path="a", to="x/y/new/sub/b", overwrite=True)
    (root / "link").symlink_to("x")
    mcp.result("move_path", path="link", to="moved")
    assert mcp.result("remove_path", path="moved/", recursive=True)["removed"] == 1
    assert (root / "x/y/new/sub/b").read_text() == "text"
    assert mcp.result("remove_path", path="x", recursive=True)["removed"] == 5
    assert sorted(os.listdir(root)) == [".env", ".env.example", "locked", "vault"]


def test_a_move_to_where_the_rights_differ_is_a_copy_with_modes_and_links(agsh, tree):
    root = tree({"d/bin/run": "#!/bin/sh", "d/empty/": ""})
    (root / "d/link").symlink_to("bin/run")
    before, inode = contents(root / "d"), (root / "d/bin/run").stat().st_ino
    with Session(agsh, root, 'extends = ["engineer"]\nfs.deny_write = ["old/bin/run"]') as mcp:
        assert mcp.refusal("move_path", path="d", to="old")["target"] == f"{root}/old/bin/run"
        assert contents(root / "d") == before and not (root / "old").exists()
    # A name on the way to a deny can only be a directory.
    with Session(agsh, root, 'extends = ["engineer"]\nfs.deny = ["new/bin/key"]') as mcp:
        mcp.result("move_path", path="d", to="new")
    moved = (root / "new/bin/run").stat()
    assert (contents(root / "new"), os.listdir(root), moved.st_mode & 0o777) == (before, ["new"], 0o755)
    assert moved.st_ino != inode and os.readlink(root / "new/link") == "bin/run"


@pytest.mark.parametrize(
    ("verb", "arguments", "said"),
    [
        ("make_dir", {"path": "a"}, "Something else has that name"),
        ("make_dir", {"path": "new/.env/x"}, "fs.deny"),
        ("make_dir", {"path": "locked/x"}, "fs.deny_write"),
        ("edit_file", {"path": ".env", "edits": edit("h", "")}, "fs.deny"),
        ("edit_file", {"path": ".env", "edits": edit("h", ""), "dry_run": True}, "fs.deny"),
        ("edit_file", {"path": "locked/a", "edits": edit("h", "")}, "fs.deny_write"),
        ("file_info", {"path": ".env"}, "fs.deny"),
        ("find_files", {"path": "vault"}, "fs.deny"),
        ("search_text", {"path": ".env", "pattern": "h"}, "fs.deny"),
        ("move_path", {"path": "a", "to": "sub/b"}, "something is there already"),
        ("move_path", {"path": "a", "to": "sub", "overwrite": True}, "a directory is there"),
        ("move_path", {"path": "a", "to": "./a", "overwrite": True}, "the same file"),
        ("move_path", {"path": "sub", "to": "sub/x/y"}, "inside what is being moved"),
        ("move_path", {"path": ".env", "to": "plain"}, "fs.deny"),
        ("move_path", {"path": "a", "to": "locked/b"}, "fs.deny_write"),
        ("move_path", {"path": "nest", "to": "elsewhere"}, "nest/in/key"),
        ("remove_path", {"path": "sub"}, "`recursive`"),
        ("remove_path", {"path": "locked/a"}, "fs.deny_write"),
        ("remove_path", {"path": "nest", "recursive": True}, "nest/in/key"),
        ("remove_path", {"path": "", "recursive": True}, "is empty"),
        ("remove_path", {"path": ".", "recursive": True}, "the workspace would go"),
        ("remove_path", {"path": "sub/..", "recursive": True}, "does not end in a name"),
    ],
)
def test_a_refused_call_leaves_everything_as_it_was(agsh, tree, verb, arguments, said):
    files = {
        "a": "h",
        ".env": "h",
        "vault/k": "",
        "locked/a": "h",
        "sub/b": "",
        "nest/a": "",
        "nest/in/key": "",
        "nest/z": "",
    }
    with Session(agsh, tree(files), MANIFEST.replace('"vault"', '"vault", "nest/in/key"')) as mcp:
        before = contents(mcp.workspace)
        assert said in mcp.refusal(verb, **arguments)["message"]
        assert contents(mcp.workspace) == before
