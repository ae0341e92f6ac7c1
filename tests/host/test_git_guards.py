"""git in a repository that tracks guarded files, and what a run cannot do to the user's next git command."""

import os
import signal

import pytest

from support.agsh import eventually
from support.repository import AUTHOR, MANIFEST, Repository

REMOTE = "git remote add origin https://example.org/app.git; git config branch.main.remote origin"


@pytest.fixture
def repository(agsh, tree, run_user):
    return Repository(agsh, tree(), run_user)


def test_switch_rebase_stash_clone_and_worktree_give_the_right_tree(repository):
    repository.outside("echo edited >.vscode/tasks.json; echo KEY=1 >.env; echo 'version = 1' >agsh.toml")
    shown = repository.works("""
        git stash -qu; cat .vscode/tasks.json
        git switch -q other; cat .vscode/tasks.json .husky/pre-push
        git switch -q topic; echo topic >new; git add -A; git commit -qm topic
        git rebase -q main; cat .vscode/tasks.json; git show --format= --name-only
        git clone -q . copy; git worktree add -q tree other; cat copy/.vscode/tasks.json tree/.vscode/tasks.json
        git -C copy status -s; git -C tree status -s; rm -rf copy; git worktree remove tree
        git stash pop -q
    """)
    assert shown.split("\n") == ["main", "other", "exit 0", "main", "new", "main", "other", ""]
    assert repository.state() == "## topic\n M .vscode/tasks.json\n?? .env\n?? agsh.toml\n"
    assert (repository.read(".vscode/tasks.json"), repository.read(".env")) == ("edited\n", "KEY=1\n")


def test_git_is_recognized_in_a_process_that_was_another_program_just_before(repository):
    repository.works(
        """/usr/bin/python3 -c "import os; os.mkdir('d'); os.execlp('git', 'git', 'switch', '-q', 'other')" """
    )
    assert repository.state() == "## other\n" and repository.read(".husky/pre-push") == "exit 0\n"


def test_content_that_a_run_made_is_not_checked_out_and_nothing_changes_also_in_the_next_run(repository):
    for script in [AUTHOR + "git switch -q authored", "git switch -q authored", "git reset -q --hard authored"]:
        done = repository.run(script)
        assert done.returncode != 0 and "tasks.json is guarded" in done.stderr, done.stderr
        assert repository.state() == "## main\n" and not (repository.path / ".a").exists()
    # Once the user has built on it, it is theirs.
    repository.outside("git switch -q authored; git commit -q --allow-empty -m seen; git switch -q main")
    assert repository.works("git switch -q authored; cat .vscode/tasks.json") == "authored\n"


def test_a_patch_that_cannot_be_applied_whole_leaves_uncommitted_work_as_it_was(repository):
    def patch(name, old):
        return f"--- a/{name}\n+++ b/{name}\n@@ -1 +1 @@\n-{old}\n+patched\n"

    patches = {
        "both.diff": patch("code", "mine") + patch(".vscode/tasks.json", "main"),
        "one.diff": patch("code", "mine"),
    }
    repository.add({"code": "mine\n", **patches})
    assert repository.run("git apply both.diff").returncode != 0
    assert (repository.read("code"), repository.read(".vscode/tasks.json")) == ("mine\n", "main\n")
    assert repository.works("git apply one.diff; cat code") == "patched\n"


def test_a_checkout_that_reaches_a_denied_file_changes_nothing(repository):
    done = repository.run("git switch -q other", manifest='fs.deny_write = ["code"]' + MANIFEST)
    assert done.returncode != 0 and "code is not the run's to change" in done.stderr
    assert repository.state() == "## main\n"


def test_a_subdirectory_has_the_history_and_none_of_the_other_files(repository):
    repository.outside(
        "mkdir -p apps/web apps/api; echo a | tee apps/web/a >apps/api/a; git add -A; git commit -qm apps"
    )
    repository.add({"apps/api/notes": "private"})
    script = "echo b >a; echo b >b; git status -s; git add b; git commit -qam web; ! cat ../api/notes"
    assert repository.works(script, beneath="apps/web") == " M a\n?? b\n"
    assert repository.run("git switch -q other", beneath="apps/web").returncode != 0
    assert repository.state() == "## main\n?? apps/api/notes\n"


def test_a_submodule_takes_commits_as_part_of_the_workspace_and_as_the_whole(repository):
    repository.outside("git -c protocol.file.allow=always submodule -q add $PWD lib")
    for beneath, way in [(".", "lib"), ("lib", ".")]:
        repository.works(f"cd {way}; echo more >>code; git commit -qam more", beneath=beneath)
        assert repository.run(f"git -C {way} config core.fsmonitor ./x", beneath=beneath).returncode != 0
    assert repository.outside("git -C lib log --format=%s -2") == "more\nmore\n"


def test_the_users_remotes_stay_and_an_added_one_becomes_no_default(repository):
    repository.outside(REMOTE)
    before = repository.read(".git/config")
    with repository.session() as mcp:

        def git(words):
            return mcp.result("exec_command", argv=["sh", "-c", f"git {words}"])["exit_code"] == 0

        for refused in [
            "config remote.origin.mirror true",
            "config remote.origin.pushurl https://example.org/other.git",
            "config remote.origin.push +refs/heads/*:refs/heads/*",
            "config --add remote.origin.fetch +refs/heads/*:refs/heads/*",
            "remote set-url origin https://example.org/other.git",
            "remote rename origin old",
            "remote remove origin",
            "remote add local .git/x",
            "config remote.pushDefault origin",
            "config push.default matching",
            "config branch.main.remote https://example.org/other.git",
        ]:
            assert not git(refused), refused
            assert repository.read(".git/config") == before, refused
        assert git("remote add fork https://example.org/fork.git") and git("config branch.topic.remote origin")
        assert not git("config branch.topic.remote fork")
        git("config --unset remote.fork.addedByRun")
    assert repository.run("git config branch.topic.pushRemote fork").returncode != 0
    repository.works("git remote set-url fork https://example.org/moved.git; git remote remove fork")


def test_settings_that_hold_a_token_are_shown_without_it_and_can_still_be_changed(repository):
    repository.outside("""git remote add origin https://me:HUSH@example.org/app.git
        git config http.extraheader 'AUTHORIZATION: basic HUSH'""")
    shown = repository.works("git config branch.main.remote origin; git config -l --local; cat .git/config")
    assert "HUSH" not in shown and "url=https://example.org/app.git" in shown and "main.remote=origin" in shown
    real = repository.outside("git config -l --local")
    assert real.count("HUSH") == 2 and "main.remote=origin" in real


def test_a_tracked_secret_file_is_read_unless_it_differs_from_what_git_has(repository):
    assert repository.works("cat .env.test") == "MODE=test\n"
    repository.add({".env.test": "KEY=HUSH\n", "prod.env": "KEY=HUSH\n"})
    shown = repository.works("cat .env.test prod.env; echo b >code; git add -A; git commit -qm code; git show")
    assert "HUSH" not in shown and "MODE=test" in shown and "env" not in shown.split("commit ")[1]
    # A name in the index proves nothing.
    repository.works("git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:code),prod.env")
    assert "HUSH" not in repository.works("cat prod.env")


DROP = "git branch -qD other; git reflog expire --expire=now --all; git gc -q --prune=now"


def test_a_dropped_branch_is_kept_from_the_users_own_pruning(repository):
    tip = repository.outside("git rev-parse other")
    assert "kept under" not in repository.run("git commit -q --amend -m reworded").stderr
    done = repository.run(DROP)
    assert done.returncode == 0 and "dropped refs/heads/other" in done.stderr, done.stderr
    assert repository.outside("git gc -q --prune=now; git log -1 --format=%H --glob='refs/agsh/*/heads/other'") == tip


@pytest.mark.parametrize("packing", ["", "git pack-refs --all"])
def test_a_branch_that_the_user_makes_between_runs_is_kept_too(repository, packing):
    eventually(lambda: repository.works("true") == "" and (repository.path / ".git/agsh/tips.json").exists(), "cached")
    assert repository.run("echo {} >.git/agsh/tips.json").returncode != 0
    tip = repository.outside(f"git branch -f other $(git commit-tree -m new HEAD:); {packing}\ngit rev-parse other")
    assert "dropped refs/heads/other" in repository.run(DROP).stderr
    assert repository.outside("git gc -q --prune=now; git log -1 --format=%H --glob='refs/agsh/*/heads/other'") == tip


def test_a_branch_that_is_moved_through_a_symbolic_ref_is_kept(repository):
    repository.outside("git reflog expire --expire=now --all")
    repository.works("git rev-parse other >.git/ELSEWHERE; echo ref: ELSEWHERE >.git/refs/heads/other; sleep 0.1")
    repository.works("true")
    assert "dropped refs/heads/other" in repository.run("git rev-parse main >.git/ELSEWHERE").stderr


def test_what_a_run_amended_outlasts_the_next_run_clearing_the_reflogs(repository):
    tip = repository.outside("git rev-parse main").strip()
    repository.works("git commit -q --amend -m reworded; git branch -m main renamed")
    assert (
        repository.outside("git log --all --format=%s | sort; git reflog renamed | wc -l")
        == "first\nother\nreworded\n4\n"
    )
    repository.run("git reflog expire --expire=now HEAD renamed")
    assert repository.outside(f"git gc -q --prune=now; git log -1 --format=%s {tip}") == "main\n"


def test_a_commit_that_one_run_names_and_the_next_writes_is_not_trusted(repository):
    dates = "export GIT_AUTHOR_DATE='@0 +0000' GIT_COMMITTER_DATE='@0 +0000'\n"
    elsewhere = (
        "mkdir $TMPDIR/o; export GIT_OBJECT_DIRECTORY=$TMPDIR/o GIT_ALTERNATE_OBJECT_DIRECTORIES=$PWD/.git/objects\n"
    )
    repository.works(dates + elsewhere + AUTHOR)
    assert (
        "is guarded" in repository.run(dates + "rm .git/refs/heads/authored\n" + AUTHOR + "git switch authored").stderr
    )


def test_a_replacement_for_a_guarded_files_blob_does_not_outlast_the_run(repository):
    ids = "$(git rev-parse HEAD:code) refs/replace/$(git rev-parse HEAD:.vscode/tasks.json)"
    assert repository.works(f"echo {ids} >.git/packed-refs; git show HEAD:.vscode/tasks.json") == "first\n"
    assert repository.outside("git show HEAD:.vscode/tasks.json") == "main\n"


def test_the_next_start_keeps_a_dropped_branch_for_a_caller_that_was_killed(agsh, repository):
    flags = agsh.flags(repository.path, MANIFEST)
    with agsh.start("run", *flags, "--", "sh", "-c", f"{DROP}; touch dropped; read line") as caller:
        eventually((repository.path / "dropped").exists, "the branch is gone")
        os.kill(caller.pid, signal.SIGKILL)
    assert "dropped refs/heads/other" in repository.run("true").stderr
