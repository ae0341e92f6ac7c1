"""git works in a run, and nothing that the run writes under .git starts a program later."""

import itertools
import os
import shlex
from pathlib import Path

import pytest

from support.mcp_client import Mcp
from support.repository import MANIFEST

pytestmark = pytest.mark.slow("newest")

# Debian's, or with the newer kernel a newer one, where the machine has it.
NEWER = Path("/usr/local/bin/git")
GIT = NEWER if NEWER.exists() and os.environ["AGSH_KERNEL"] != "6.1" else Path("/usr/bin/git")
OWNERS_SETTINGS = "[core]\n\tpager = first\n\tpager = second\n"
# Each copy is a repository with settings and a hook that its owner put there before the run.
COPIES = 24
REPOSITORY = {
    ".git/HEAD": "ref: refs/heads/main\n",
    ".git/objects/": "",
    ".git/refs/": "",
    ".git/config": OWNERS_SETTINGS,
    ".git/hooks/pre-push": "#!/bin/sh\n",
}


class Shell:
    """Runs scripts in one directory of the run."""

    def __init__(self, mcp, path):
        self.mcp, self.path = mcp, path

    def run(self, script):
        return self.mcp.result("exec_command", argv=["sh", "-ec", f"cd {self.path}\n{script}"])

    def works(self, script):
        done = self.run(script)
        assert (done["exit_code"], done["denials"]) == (0, []), done["stderr"]
        return done["stdout"]

    def is_denied(self, script, target):
        """Returns the denial's message."""
        done = self.run(script)
        assert done["exit_code"] != 0, done
        messages = [denial["message"] for denial in done["denials"] if denial["target"] == str(self.path / target)]
        assert messages, done
        return messages[0]

    def read(self, name):
        return (self.path / name).read_text()


@pytest.fixture(scope="module")
def shells(agsh, tree):
    workspace = tree({f"{copy}/{name}": text for copy in range(COPIES) for name, text in REPOSITORY.items()})
    with Mcp(agsh.start("mcp", *agsh.flags(workspace, MANIFEST))) as mcp:
        yield (Shell(mcp, workspace / str(copy)) for copy in itertools.count())


@pytest.fixture
def shell(shells):
    return next(shells)


@pytest.mark.slow("oldest")
def test_everyday_commands_meet_no_denial(shell):
    output = shell.works(f"""
        git() {{ {GIT} -c maintenance.auto=false "$@"; }}
        commit() {{ echo $1 >$1; git add $1; git commit -qm $1; }}
        git init -q --bare -b main --template= remote.git
        git init -q -b main app
        cd app
        git config user.name 'Alice "A" Ä; #1'
        commit one
        git remote add origin ../remote.git
        git push -qu origin main
        git worktree add -q ../linked -b topic
        (cd ../linked; commit two)
        commit three
        (cd ../linked; git rebase -q main; cat .git ../app/.git/worktrees/linked/commondir)
        git worktree remove ../linked
        git branch -qu origin/main topic
        git branch -m topic done
        git log --format=%s done
        git clone -q --template= ../remote.git ../copy
        cat ../copy/one
        git config --list --local
    """).splitlines()
    assert output[:6] == [f"gitdir: {shell.path}/app/.git/worktrees/linked", "../..", "two", "three", "one", "one"]
    settings = {"core.filemode=true", 'user.name=Alice "A" Ä; #1', "branch.main.remote=origin"}
    assert settings | {"branch.done.merge=refs/heads/main"} <= set(output)
    assert not (shell.path / "linked").exists()
    assert not list((shell.path / "app/.git").glob("config.*"))


SETTINGS = [
    ("core.fsmonitor ./program", "core.untrackedCache true"),
    ("core.hooksPath hooks", "core.autocrlf input"),
    ("core.worktree /home", "core.bare false"),
    ("include.path ../settings", "user.email alice@example.org"),
    ("alias.st '!./program'", "branch.main.description '!./program'"),
    ("filter.x.clean ./program", "pull.rebase true"),
    ("remote.origin.url ext::./program", "remote.origin.url https://example.org/app.git"),
    ("remote.origin.url ssh://-oProxyCommand=program/app", "remote.origin.url git@example.org:app.git"),
    ("submodule.x.update '!./program'", "submodule.x.update rebase"),
    ("--unset core.pager second", "gc.auto 0"),
]


# Every setting takes the same way through the kernel, so both kernels get only the first.
@pytest.mark.parametrize(
    ("refused", "allowed"),
    [SETTINGS[0], *(pytest.param(*it, marks=pytest.mark.one_kernel("newest")) for it in SETTINGS[1:])],
)
def test_a_setting_is_written_only_if_it_starts_no_program(shell, refused, allowed):
    assert "settings that start no program" in shell.is_denied(f"git config {refused}", ".git/config")
    assert shell.read(".git/config") == OWNERS_SETTINGS
    shell.works(f"git config {allowed}")
    settings = shell.read(".git/config")
    assert f" = {shlex.split(allowed)[1]}\n" in settings and "\tpager = first\n\tpager = second\n" in settings


def test_settings_cannot_be_written_directly(shell):
    for name in [".git/config", ".git/config.agsh", ".git/config.worktree"]:
        shell.is_denied(f"echo '[alias]' >{name}", name)
    shell.is_denied("echo '[alias]' >>.git/config", ".git/config")
    shell.is_denied("chmod 666 .git/config", ".git/config")
    refusal = shell.mcp.refusal("write_file", path=str(shell.path / ".git/config"), content="[user]\nname = a\n")
    assert "fs.vetted" in refusal["rule"]
    assert shell.read(".git/config") == OWNERS_SETTINGS
    shell.works("echo text >.git/description; chmod 666 .git/description")
    shell.mcp.result("write_file", path=str(shell.path / ".git/info/exclude"), content="*.o\n")


def test_a_lock_file_is_copied_and_must_be_a_regular_file(shell):
    commit = "perl -e 'rename(q(.git/config.lock), q(.git/config)) or die $!'"
    shell.is_denied(f"mkfifo .git/config.lock; {commit}", ".git/config")
    shell.is_denied("rm .git/config.lock; cp .git/config ok; ln -s ../ok .git/config.lock", ".git/config.lock")
    shell.works(f"""
        cp ok .git/config.lock; exec 3>>.git/config.lock
        {commit}
        echo 'fsmonitor = ./program' >&3
    """)
    assert shell.read(".git/config") == OWNERS_SETTINGS
    assert not (shell.path / ".git/config.lock").exists()


def test_hooks_cannot_be_added_or_changed(shell):
    assert "git runs hooks later" in shell.is_denied("echo >.git/hooks/pre-commit", ".git/hooks/pre-commit")
    shell.is_denied("echo >>.git/hooks/pre-push", ".git/hooks/pre-push")
    shell.works("echo >.git/hooks/a.sample; mkdir -p .git/worktrees/w/hooks")
    shell.is_denied("mv .git/hooks/a.sample .git/hooks/pre-commit", ".git/hooks/pre-commit")
    # Without its commondir, a worktree's directory is a repository of its own.
    shell.is_denied("echo >.git/worktrees/w/hooks/pre-commit", ".git/worktrees/w/hooks/pre-commit")


def test_a_hard_link_gives_no_way_in_or_out(shell):
    shell.is_denied("ln .git/config other", ".git/config")
    shell.is_denied("ln .git/hooks/pre-push other", ".git/hooks/pre-push")
    shell.is_denied("echo >mine; ln mine .git/config.worktree", ".git/config.worktree")
    shell.works("echo >.git/description; ln .git/description other")


def test_a_git_directory_moves_only_with_its_protection(shell):
    rename = "perl -e 'rename($ARGV[0], $ARGV[1]) or die $!'"
    shell.is_denied(f"{rename} .git open", ".git")
    shell.is_denied(f"{rename} .git/hooks open", ".git/hooks")
    shell.works("mkdir -p new made/hooks; echo >made/hooks/pre-commit")
    shell.is_denied("mv made new/.git", "new/.git/hooks/pre-commit")
    shell.is_denied(f"mkdir moved; {rename} .git moved/.git", ".git")
    shell.works("mkdir -p own/.git; mv own moved/own")


def test_a_link_cannot_stand_in_for_a_protected_directory(shell):
    shell.works("mkdir -p a b/.git c/.git/worktrees; ln -s .. a/link")
    for name in [
        "a/.git",
        "b/.git/hooks",
        "b/.git/worktrees",
        "b/.git/rebase-merge",
        "b/.git/link",
        "c/.git/worktrees/w",
    ]:
        shell.is_denied(f"ln -s {shell.path}/a {name}", name)
    assert "submodule" in shell.is_denied("mkdir .git/modules", ".git/modules")


def test_pointers_lead_only_to_protected_directories(shell):
    shell.works("mkdir -p w .git/worktrees/w open/worktrees/w")
    shell.is_denied("echo 'gitdir: ../open' >w/.git", "w/.git")
    shell.is_denied("echo ../open >.git/commondir", ".git/commondir")
    shell.is_denied("echo ../../../open >.git/worktrees/w/commondir", ".git/worktrees/w/commondir")
    # The same calls as git's, in the same order.
    imitation = "echo $PWD/w/.git >{0}/gitdir; echo 'gitdir: ../open' >w/.git; echo ../../../open >{0}/commondir"
    shell.is_denied(imitation.format("open/worktrees/w"), "w/.git")
    shell.works(imitation.format(".git/worktrees/w"))
    assert shell.read("w/.git") == f"gitdir: {shell.path}/.git/worktrees/w\n"
    assert shell.read(".git/worktrees/w/commondir") == "../..\n"
    # This name could become a link afterwards.
    shell.is_denied("rm w/.git; mkdir -p x.git/worktrees/w; " + imitation.format("x.git/worktrees/w"), "w/.git")


def test_a_rebase_can_be_edited_but_not_left_with_a_program_to_run(shell):
    shell.works("for n in 1 2 3; do echo $n >$n; git add $n; git -c maintenance.auto=false commit -qm $n; done")
    todo = ".git/rebase-merge/git-rebase-todo"
    assert "exec lines" in shell.is_denied("git rebase --exec ./program HEAD~2", todo)
    edit = "rm -rf .git/rebase-merge; GIT_SEQUENCE_EDITOR=\"sed -i '{}'\" git rebase -qi HEAD~2"
    shell.is_denied(edit.format("2s/.*/x program/"), todo)
    assert shell.works(edit.format("2s/pick/fixup/") + "; git log --format=%s") == "2\n1\n"


@pytest.mark.one_kernel("newest")
def test_a_linked_worktree_as_the_workspace_keeps_its_repository_safe(agsh, tree):
    root = tree({f"main/{name}": text for name, text in REPOSITORY.items()})
    setup = "cd main; git commit -q --allow-empty -m one; git worktree add -q ../linked"
    done = agsh.run(root, MANIFEST, "sh", "-ec", setup)
    assert done.returncode == 0, done.stderr
    with Mcp(agsh.start("mcp", *agsh.flags(root / "linked", MANIFEST))) as mcp:
        shell = Shell(mcp, root / "linked")
        shell.works("git commit -q --allow-empty -m two; git remote add origin https://example.org/app.git")
        shell.is_denied("git config core.fsmonitor ./program", root / "main/.git/config")
    assert "example.org" in (root / "main/.git/config").read_text()
