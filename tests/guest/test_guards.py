"""What the kernel holds of the guards. The rules on names, and git's own ways, are in tests/host."""

import os

import pytest

from support.agsh import populate
from support.probe import Probe
from support.repository import AUTHOR, MANIFEST, Repository

OBJECT = ".git/objects/ab/cd"
# The owner may do anything, and nobody else.
ACL = ("system.posix_acl_access", bytes.fromhex("02000000 01000700ffffffff 04000000ffffffff 20000000ffffffff"))
FILES = {
    ".git/HEAD": "ref: refs/heads/main\n",
    ".git/config": "",
    ".git/packed-refs": "",
    ".git/refs/heads/": "",
    ".git/hooks/pre-commit": "#!/bin/sh\n",
    OBJECT: "object",
    ".claude/settings.json": "mine",
    "packages/a/.vscode/tasks.json": "mine",
    "packages/b/code": "",
    "node_modules/dep/.claude/settings.json": "theirs",
    ".env": "KEY=HUSH\n",
    "plain": "text",
}


@pytest.fixture(scope="module")
def run(agsh, tree):
    workspace, cache = tree(FILES), tree({"cached": "original"})
    os.link(cache / "cached", workspace / "linked")
    with Probe(agsh, workspace, 'extends = ["engineer"]') as probe:
        yield probe
    assert (cache / "cached").read_text() == "original"


@pytest.mark.parametrize(
    ("allowed", "denied", "errno"),
    [
        ("write('.claude/notes.md')", "write('.claude/settings.json')", "EACCES"),
        ("os.unlink('.claude/notes.md')", "os.unlink('.claude/settings.json')", "EACCES"),
        ("os.chmod('.claude', 0o700)", "os.chmod('.claude', 0o600)", "EACCES"),
        ("os.rename('packages/b', 'packages/c')", "os.rename('packages/a', 'packages/d')", "EXDEV"),
        ("os.makedirs('x/.zed'); os.rename('x', 'y')", "os.rename('y/.zed', 'packages/c/.zed')", "EXDEV"),
        ("write('node_modules/dep/.envrc')", "os.rename('node_modules/dep', 'dep')", "EXDEV"),
        (f"os.setxattr('packages/c', *{ACL})", f"os.setxattr('.claude', *{ACL})", "ENOTSUP"),
        ("write('HEADER')", "write('HEAD')", "EACCES"),
        ("os.symlink('plain', 'link')", "os.symlink('../plain', '.git/COMMIT_EDITMSG')", "EACCES"),
        ("write('.git/COMMIT_EDITMSG')", "os.rename('link', '.git/COMMIT_EDITMSG')", "EXDEV"),
        ("os.chmod('plain', 0o600)", "os.chmod('.git/hooks/pre-commit', 0o644)", "EACCES"),
        ("write('.git/objects/ab/ef')", f"write('{OBJECT}')", "EACCES"),
        (f"os.utime('{OBJECT}')", f"os.chmod('{OBJECT}', 0o600)", "EACCES"),
        ("write('.git/objects/ab/tmp_a')", f"os.rename('.git/objects/ab/tmp_a', '{OBJECT}')", "EACCES"),
        ("os.unlink('.git/objects/ab/tmp_a')", f"os.unlink('{OBJECT}')", "EACCES"),
        ("os.unlink('.git/COMMIT_EDITMSG')", "os.unlink('.git/config')", "EACCES"),
        ("write('.git/packed-refs', '')", "os.unlink('.git/packed-refs')", "EACCES"),
        ("os.link('plain', 'twin'); write('twin')", "write('linked')", "EACCES"),
        ("os.utime('linked'); os.chmod('linked', 0o644)", "os.chmod('linked', 0o600)", "EACCES"),
        ("os.link('linked', 'third')", "os.truncate('third', 0)", "EACCES"),
        ("os.mkdir('c'); os.close(os.open('c/.git', os.O_WRONLY | os.O_CREAT))", "write('c/.git')", "EACCES"),
        ("assert 'HUSH' not in read('.env')", "write('.env')", "EACCES"),
    ],
)
def test_a_guard_holds_against_plain_system_calls(run, allowed, denied, errno):
    assert run.attempt(allowed) == "ok"
    assert run.attempt(denied) == errno


def test_a_secret_file_that_is_replaced_from_outside_is_denied(run):
    assert "agsh hides" in run.value("read('.env')")
    populate(run.workspace, {"new": "KEY=HUSH\n"}, "alice")
    (run.workspace / "new").rename(run.workspace / ".env")
    assert run.attempt("read('.env')") == "EACCES"


@pytest.mark.one_kernel("oldest")
def test_git_restores_guarded_files_and_authors_none_and_history_outlasts_the_run(agsh, tree):
    repository = Repository(agsh, tree(), "alice")
    repository.outside("git remote add origin https://me:HUSH@example.org/a.git; echo edited >.vscode/tasks.json")
    with repository.session() as mcp:

        def shell(script):
            return mcp.result("exec_command", argv=["sh", "-ec", script])

        done = shell("""
            git stash -q; git switch -q other; cat .vscode/tasks.json; git switch -q main; git stash pop -q
            git config branch.main.remote origin; git remote get-url origin; git checkout -q .
            git worktree add -q tree other; test -x tree/.husky/pre-push; git worktree remove tree
        """)
        assert (done["stdout"], done["denials"]) == ("other\nhttps://example.org/a.git\n", []), done
        done = shell(AUTHOR + "git switch -q authored")
        assert done["exit_code"] != 0 and "tasks.json is guarded" in done["stderr"]
        assert repository.state() == "## main\n"
        assert shell("rm -rf .git")["exit_code"] != 0
    assert (
        repository.outside("git log --format=%s main other | sort; git config -l | grep -c HUSH")
        == "first\nmain\nother\n1\n"
    )


@pytest.mark.one_kernel("newest")
def test_a_denied_write_to_a_guarded_file_is_reported_though_the_command_succeeds(agsh, tree):
    workspace = tree({"package/.git": "", "package/.vscode/tasks.json": "{}", "node_modules/": ""})
    script = "echo >.envrc; cat /etc/hostname; tar c package | tar x -C node_modules"
    done = agsh.run(workspace, MANIFEST, "sh", "-c", script)
    told, others = (line for line in done.stderr.splitlines() if line.startswith("agsh:"))
    assert done.returncode == 0 and 'unguard = ["${workspace}/.envrc"]' in told
    assert others.startswith("agsh: denied read of /etc/hostname; see ")
    assert (workspace / "node_modules/package/.git").read_text() == ""
