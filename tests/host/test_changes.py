"""`agsh changes` and `agsh undo`, in the Landlock tier. The crate's own tests try random operations."""

import json
import os
import re
import signal
import struct
import subprocess

import pytest

from support.agsh import as_user, eventually, populate
from support.changes import ENGINEER, Workspace, snapshot
from support.fixtures import agsh_per_module  # noqa: F401
from support.repository import MANIFEST, Repository
from support.terminal import Terminal
from support.web import WebServer, rule, serving

FILES = {"notes": "untracked\n", "src/a": "one\ntwo\n", "src/b": "bee\n", "tool": "#!/bin/sh\n"}
WORK = "rm notes; sed -i s/two/2/ src/a; mv src/b src/c; chmod -x tool; ln -s src/a link; touch new"
HISTORY = """git init -q -b main --template=; echo ignored >.gitignore; git add .gitignore src; git commit -qm first
    echo staged >src/a; git add src/a; echo unstaged >>src/a; echo precious >ignored; git branch old"""


@pytest.fixture
def workspace(agsh, tree, run_user):
    """Makes one. Root starts the services, as it would on a shared host."""
    assert agsh.run(tree(), 'extends = ["base"]\nexec.allow = ["/usr/bin"]', "true").returncode == 0
    return lambda files=FILES, **options: Workspace(agsh, tree(files), run_user, **options)


def undo_id(output):
    return re.search(r"agsh undo (\w{12})", output)[1]


def test_each_change_is_listed_with_the_command_that_made_it(workspace):
    here = workspace()
    assert here.run(f"echo x >by-the-shell; {WORK}; cat tool") == ""
    blame = here.blame()
    assert blame.pop("by-the-shell")[1].startswith("echo x")
    assert blame == {
        "notes": ("removed", "rm notes"),
        "src/a": ("changed", "sed -i s/two/2/ src/a"),
        "src/c": ("moved", "mv src/b src/c"),
        "tool": ("changed", "chmod -x tool"),
        "link": ("made", "ln -s src/a link"),
        "new": ("made", "touch new"),
    }
    text = here.types("changes").stdout
    assert "made 3 files, changed 2, moved 1 and removed 1" in text
    assert re.search(r"^moved +src/b -> src/c +c3 +mv src/b src/c$", text, re.M)


def test_the_hosts_that_were_reached_are_listed_with_their_command(workspace):
    here = workspace()
    with serving(WebServer(None)) as server:
        here.run(f"touch new; curl -sf {server.url}/plain", manifest=ENGINEER + rule(server.url))
    listing = here.listing()
    [reached] = listing["hosts"]
    assert reached["host"] == server.url.removeprefix("http://")
    assert [listing["calls"][call]["text"] for call in reached["calls"]] == [f"curl -sf {server.url}/plain"]


def test_git_applies_the_patch(workspace, tree):
    here, copy = workspace(), tree(FILES)
    here.run(f"{WORK}; printf '\\0\\377' >'bin ary'")
    patch = here.types("changes", "--patch", text=False).stdout
    subprocess.run(["git", "apply"], input=patch, cwd=copy, check=True)
    assert snapshot(copy) == here.snapshot()


def test_a_name_stays_text(workspace):
    here = workspace()
    here.run("touch \"$(printf 'a\\033[2J\\nb\\377')\"")
    for words in [["changes"], ["undo", "--dry-run"]]:
        shown = here.types(*words).stdout
        assert "\x1b" not in shown and r"a\u{1b}[2J\nb" in shown
    here.undo()
    assert len(here.snapshot()) == len(FILES) + 1


def test_undo_shows_what_it_will_do_and_asks(workspace):
    here = workspace()
    before = here.snapshot()
    here.run(WORK)
    after = here.snapshot()
    for answer in ["", "n\n", "yesterday\n"]:
        done = here.types("undo", input=answer)
        assert done.returncode == 1 and "  restore  notes\n" in done.stdout and "  remove   new\n" in done.stdout
    assert here.types("undo", "--dry-run").returncode == 0 and here.snapshot() == after
    done = here.types("undo", input="y\n")
    assert done.returncode == 0 and here.snapshot() == before
    assert "nothing to undo" in here.undo()
    here.undo(undo_id(done.stdout))
    assert here.snapshot() == after


def test_undo_takes_some_paths_one_call_or_all_from_a_call_on(workspace):
    here = workspace()
    before = here.snapshot()
    here.run(WORK)

    def still_changed():
        now = here.snapshot()
        return {name for name in before.keys() | now.keys() if before.get(name) != now.get(name)}

    here.undo("src/b")
    assert still_changed() == {"notes", "src/a", "tool", "link", "new"}
    here.undo("--call", "c1")
    assert still_changed() == {"src/a", "tool", "link", "new"}
    here.undo("--before", "c5")
    assert still_changed() == {"src/a", "tool"}
    for words, cause in [(["--call", "c9"], "no call c9"), (["other"], "no such change to other")]:
        done = here.types("undo", "--yes", *words)
        assert done.returncode == 2 and cause in done.stderr


def test_undo_restores_refs_the_index_and_ignored_files(agsh, workspace, run_user):
    here = workspace()
    repository = Repository(agsh, here.path, run_user, HISTORY)
    state = "git status --short --branch --ignored; git show-ref; git diff --cached; git stash list; git fsck"
    before = repository.outside(state), here.snapshot()
    script = "git commit -qam second; git branch -D old; git switch -qc new; git tag v1; git clean -fdxq"
    here.run(f"{script}; git pack-refs --all", manifest=MANIFEST)
    commit = repository.outside("git rev-parse HEAD; git status --short").strip()
    assert "git's refs or index" in here.listing()["summary"]
    here.undo()
    assert (repository.outside(f"{state} --no-dangling"), here.snapshot()) == before
    assert repository.outside(f"git log -1 --format=%s {commit}") == "second\n"


def test_a_commit_made_since_keeps_the_repository_as_it_is(agsh, workspace, run_user):
    here = workspace()
    repository = Repository(agsh, here.path, run_user, HISTORY)
    here.run("git commit -qam second; git branch new; rm notes", manifest=MANIFEST)
    repository.outside("git commit -q --allow-empty -m mine")
    assert "refs/heads/main: someone else has changed it since" in here.undo(status=1)
    assert repository.outside("git log --format=%s; git branch --list new") == "mine\nsecond\nfirst\n  new\n"
    assert here.read("notes") == FILES["notes"]


def test_undo_leaves_what_someone_else_has_changed_since(workspace):
    here = workspace()
    here.run("rm notes tool; sed -i s/two/2/ src/a; mkdir made; touch made/own")
    mine = {"notes": "new notes", "src/a": "my edit", "made/mine": ""}
    here.add(mine)
    said = here.undo(status=1)
    assert "src/a: someone else has changed it since" in said and "made: it still holds other files" in said, said
    assert {name: here.read(name) for name in mine} == mine
    assert here.read("tool") == FILES["tool"] and not (here.path / "made/own").exists()
    forced = here.undo("--force", "src/a")
    assert here.read("src/a") == FILES["src/a"]
    here.undo(undo_id(forced))
    assert here.read("src/a") == "my edit"


@pytest.mark.parametrize("by_the_run", [True, False])
def test_undo_follows_no_link(workspace, tree, run_user, by_the_run):
    here, outside = workspace(), tree({"a": "outside", "notes": "outside"})
    before = here.snapshot(), snapshot(outside)
    plant = f"ln -s {outside} src; ln -s {outside}/notes notes"
    here.run(f"rm -r src notes; {plant if by_the_run else ''}")
    if not by_the_run:
        subprocess.run(["sh", "-ec", plant], cwd=here.path, check=True, **as_user(run_user))
    here.undo(status=0 if by_the_run else 1)
    assert snapshot(outside) == before[1] and (here.snapshot() == before[0]) == by_the_run


def test_a_run_cannot_hide_a_change_behind_a_mode(workspace):
    here = workspace()
    before = here.snapshot()
    here.run("sh -c 'echo hidden >src/a; mkdir d; touch d/e; chmod 500 d; chmod 0 src/a src notes'")
    assert "src: it may hold further changes (unreadable" in here.undo(status=1)
    assert here.snapshot() == before


@pytest.mark.parametrize("call", ["unlinkat:when=1", "unlinkat:when=3", "linkat:when=1", "linkat:when=3"])
@pytest.mark.parametrize("then", ["finished", "taken back"])
def test_an_interrupted_undo_loses_nothing(agsh, workspace, run_user, call, then):
    here = workspace()
    before = here.snapshot()
    here.run(WORK)
    after = here.snapshot()
    name, when = call.split(":")
    strace = ["strace", "-qq", "-e", name, "-e", f"inject={name}:signal=KILL:{when}", agsh.binary, "undo", "--yes"]
    done = subprocess.run(strace, cwd=here.path, env=agsh.env, capture_output=True, text=True, **as_user(run_user))
    assert done.returncode == -signal.SIGKILL and here.snapshot() != before, done.stderr
    if then == "finished":
        here.undo()
        assert here.snapshot() == before
    else:
        here.undo(undo_id(done.stdout))
        assert here.snapshot() == after


def test_a_run_whose_caller_was_killed_can_be_undone(agsh, workspace):
    here = workspace()
    before = here.snapshot()
    script = "rm notes; echo ready; read word; echo late >src/a; echo done; read word"
    with agsh.start("run", *agsh.flags(here.path, ENGINEER), "--", "sh", "-c", script) as caller:
        assert caller.stdout.readline() == "ready\n"
        caller.send_signal(signal.SIGSTOP)
        print(file=caller.stdin, flush=True)
        assert caller.stdout.readline() == "done\n"
        caller.kill()
    eventually(lambda: agsh.runs() == [], "the run has ended")
    here.add({"mine": "made afterwards"})
    assert here.blame().keys() == {"notes", "src/a"}
    here.undo()
    (here.path / "mine").unlink()
    assert here.snapshot() == before


def test_what_can_be_rebuilt_is_left_out_and_all_else_that_is_not_kept_is_named(workspace):
    files = {"node_modules/a": "a" * 2000, "dist/a": "a" * 2000, "target/a": "mine", "large": "a" * 1025}
    here = workspace(files | {"fits": "a" * 1024}, settings='max_file_size = "1KiB"\nrebuildable = ["dist"]')
    warning = "agsh: warning: `agsh undo` will not be able to restore large (over max_file_size)\n"
    assert here.run("echo started >&2; rm -r *") == warning + "started\n"
    said = here.undo(status=1)
    assert "large: there is no copy of it" in said and "node_modules: it is not kept, since a tool can rebuild" in said
    assert here.snapshot().keys() == {"fits", "target", "target/a"}


def test_undo_does_not_remove_the_only_copy_of_a_file(workspace):
    here = workspace({"large": "a" * 2000}, settings='max_file_size = "1KiB"')
    here.run("mv large moved")
    assert "moved: it is the only copy of" in here.undo(status=1) and here.read("moved") == "a" * 2000


@pytest.mark.parametrize(("flags", "settings"), [(["--no-undo"], ""), ([], "enabled = false")])
def test_recording_can_be_turned_off(workspace, flags, settings):
    here = workspace(settings=settings)
    here.run("rm notes", *flags)
    done = here.types("undo", "--yes")
    assert done.returncode == 2 and "is on record" in done.stderr


def test_a_mistake_in_the_settings_stops_the_start(agsh, workspace):
    here = workspace(settings='\nmax_size = "plenty"')
    done = here.types("run", *agsh.flags(here.path, ENGINEER), "--", "rm", "notes")
    assert done.returncode == 125 and "changes.toml:2" in done.stderr and here.read("notes")


def test_no_run_reaches_the_store(agsh, workspace, account):
    here, store = workspace(), agsh.state.parent / "changes" / str(account.pw_uid)
    here.run("rm notes")
    assert (store.stat().st_uid, store.stat().st_mode & 0o777) == (account.pw_uid, 0o700)
    beside = populate(agsh.state.parent, {"beside": "readable"}) / "beside"
    done = agsh.run(here.path, f'{ENGINEER}fs.read = ["{agsh.state.parent}"]', "cat", beside, store / "format.json")
    assert done.stdout == "readable" and "Permission denied" in done.stderr


def test_the_store_shares_content_and_is_pruned_by_size_and_by_age(installation, tree, run_user, account):
    agsh, store = installation, installation.state.parent / "changes" / str(account.pw_uid)
    assert agsh.run(tree(), ENGINEER, "true").returncode == 0

    def removes(content, settings='max_size = "1MiB"'):
        here = Workspace(agsh, tree({"a": content, "b": content}), run_user, settings)
        assert here.run("rm a b") == ""
        return here

    def size():
        return sum(path.stat().st_size for path in (store / "objects").rglob("*") if path.is_file())

    places = [removes("0" * 200_000), removes("0" * 200_000)]
    assert size() == 200_000
    places += [removes(digit * 200_000) for digit in "12345"]
    assert size() == 800_000
    assert [here.types("changes").returncode for here in places] == [2] * 3 + [0] * 4
    last = max(path.stat().st_ctime for path in store.rglob("*"))
    eventually(lambda: tree().stat().st_ctime > last + 2, "the records are a second old")
    latest = removes("new", 'max_age = "1s"')
    assert size() == 3 and places[-1].types("changes").returncode == 2
    latest.undo()
    assert latest.read("b") == "new"


def test_a_damaged_copy_is_never_restored(agsh, workspace, account):
    here = workspace({"a": "only here", "b": "sound"})
    here.run("echo new >a; rm b")
    objects = (agsh.state.parent / "changes" / str(account.pw_uid)).glob("objects/*/*")
    [copy] = [path for path in objects if path.read_bytes() == b"only here"]
    copy.chmod(0o600)
    copy.write_text("only HERE")
    assert "is damaged" in here.undo(status=1) and (here.read("a"), here.read("b")) == ("new\n", "sound")


def test_a_store_of_a_later_format_is_left_alone(installation, tree, run_user, account):
    assert installation.run(tree(), ENGINEER, "true").returncode == 0
    version = installation.state.parent / "changes" / str(account.pw_uid) / "format.json"
    version.write_text(json.dumps(json.loads(version.read_text()) | {"format": 2}))
    assert "cannot be undone" in Workspace(installation, tree(), run_user).run("touch new")


def test_a_run_at_a_terminal_ends_with_a_summary(agsh, workspace, tree):
    here = workspace()
    terminal = Terminal(tree(), agsh.env | {"TERM": "xterm"})
    try:
        run = f"agsh run {' '.join(agsh.flags(here.path, ENGINEER))} --"
        terminal.enter(f"{run} true; {run} rm notes; echo ended $?")
        terminal.expect("ended 0")
        assert re.findall(r"agsh: run \w+ (.*)", terminal.screen()) == [
            "removed 1 file; see `agsh changes`, or go back with `agsh undo`"
        ]
    finally:
        terminal.tmux("kill-server")


def test_recording_leaves_access_times_alone(workspace):
    here = workspace()
    os.utime(here.path / "notes", (1, 2))
    here.run("true")
    assert (here.path / "notes").stat().st_atime == 1


def test_a_huge_sparse_file_is_not_read(workspace):
    here = workspace()
    here.run("truncate -s 1T huge; truncate -s 65M large; rm notes")
    assert "huge: it is too large to be copied" in here.undo(status=1)
    assert here.read("notes") == FILES["notes"] and not (here.path / "large").exists()


def test_an_index_whose_paths_add_up_to_terabytes_is_recorded(workspace):
    entry = bytes(60) + b"\x0f\xff\0"
    index = b"DIRC" + struct.pack(">II", 4, 250_001) + entry + b"a" * (16 << 20) + b"\0" + (entry + b"\0") * 250_000
    here = workspace({".git/index": ""})
    (here.path / ".git/index").write_bytes(index)
    here.run("touch new")
    assert here.blame().keys() == {"new"}


def test_the_names_of_agshs_temporary_files_hide_nothing(workspace):
    here = workspace()
    before = here.snapshot()
    here.run("mkdir .agsh-0123456789abcdef; mv notes .agsh-0123456789abcdef; touch .agsh-0123456789abcde0")
    here.undo()
    assert here.snapshot() == before


@pytest.mark.parametrize("since", ["git status", "git tag mine"])
def test_a_repository_that_the_run_made_goes_whole_or_stays_whole(agsh, workspace, run_user, since):
    here = workspace()
    here.run("git init -q made; cd made; git -c user.name=a -c user.email=a commit -q --allow-empty -m first")
    repository = Repository(agsh, here.path / "made", run_user, since)
    if since == "git status":
        here.undo()
        assert not repository.path.exists()
    else:
        assert "refs or index have changed since" in here.undo(status=1)
        assert repository.outside("git fsck; git log --format=%s mine") == "first\n"


def test_a_long_first_scan_shows_its_progress(agsh, workspace, run_user):
    here = workspace({f"file{number}": str(number) for number in range(40)})
    slowly = ["strace", "-fqq", "-o/dev/null", "-e", "rename", "-e", "inject=rename:delay_exit=100ms", agsh.binary]
    command = [*slowly, "run", *agsh.flags(here.path, ENGINEER), "--", "true"]
    done = subprocess.run(command, env=agsh.env, capture_output=True, text=True, **as_user(run_user))
    assert re.search(r"agsh: copying the workspace, so that changes can be undone: \d+ of 41 files\n", done.stderr)
