"""What the guards cover, and what lifts them. `why` agrees with the kernel, which the guests' tests show."""

import json

import pytest

from support.agsh import populate
from support.triggers import Triggers

ENGINEER = 'extends = ["engineer"]\n'
REPOSITORY = {".git/objects/": "", ".git/HEAD": "ref: refs/heads/main\n", ".git/config": ""}


@pytest.fixture
def site(site):
    site.write(ENGINEER)
    return site


@pytest.mark.parametrize(
    ("guarded", "plain"),
    [
        ("agsh.toml", "other.toml"),
        ("packages/a/.agent-task", "packages/a/task"),
        (".claude/skills/x/SKILL.md", ".claude/notes.md"),
        ("packages/a/.claude/settings.json", "node_modules/a/.claude/settings.json"),
        (".opencode/node_modules/a.js", "node_modules/a/.opencode/a.js"),
        (".codex/hooks.json", ".cursor/rules/a.mdc"),
        (".kiro/settings/mcp.json", ".kiro/specs/a.md"),
        (".vscode/settings.json", ".vscode/extensions.json"),
        (".github/hooks/a.json", ".github/workflows/ci.yml"),
        (".hg/hgrc", ".hg/store/a"),
        (".husky/pre-commit", "src/hooks/a.js"),
        ("HEAD", "remote.git/HEAD"),
        ("remote.git/HEAD/HEAD", "remote.git/ORIG_HEAD"),
        (".git/logs/objects", ".git/lfs/objects"),
        (".git/lfs/HEAD", ".git/refs/remotes/origin/HEAD"),
        ("node_modules/a/.git/config", ".git/refs/heads/config"),
    ],
)
def test_a_file_that_acts_unasked_is_guarded_and_its_neighbour_is_not(site, guarded, plain):
    decision = site.why("write", guarded)
    assert (decision["allowed"], decision["guard"], decision["floor"]) == (False, True, False)
    assert site.allows("write", plain)


def test_what_gits_settings_name_is_guarded_through_includes_and_links(site):
    settings = '[core]\nhooksPath = tools/hooks\n[includeIf "onbranch:x"]\npath = ../common.gitconfig\n'
    populate(site.workspace, REPOSITORY | {".git/config": settings, "tools/hooks/": "", "scripts/check": ""})
    populate(
        site.workspace, {"common.gitconfig": '[filter "x"]\nclean = sh tools/clean.sh %f\n[include]\npath = more\n'}
    )
    populate(site.home, {"dotfiles/gitconfig": "[core]\nfsmonitor = tools/watch\n[include]\npath = ~/work.inc\n"})
    populate(site.home, {"work.inc": "[user]\nname = A\n", "dotfiles/other": ""})
    (site.home / ".gitconfig").symlink_to("dotfiles/gitconfig")
    (site.workspace / "tools/hooks/pre-commit").symlink_to("../../scripts/check")
    for name in [
        "tools/hooks/pre-push",
        "scripts/check",
        "common.gitconfig",
        "more",
        "tools/clean.sh",
        "tools/watch",
        "tree/tools/hooks/a",
    ]:
        assert "git's setting" in site.why("write", name)["reason"], name
    assert site.allows("write", "tools/other.sh")
    assert [site.allows("read", f"~/{name}") for name in [".gitconfig", "work.inc", "dotfiles/other"]] == [
        True,
        True,
        False,
    ]


def test_a_guard_and_a_deny_follow_links_at_any_depth(site):
    site.write(ENGINEER + 'fs.deny = ["**/*.key"]')
    links = {
        "api/.env": "../conf/a",
        "api/.claude": "../common",
        ".claude/hooks/x": "../../bin/x",
        "api/a.key": "../conf/b",
    }
    populate(
        site.workspace, {"conf/a": "", "conf/b": "", "conf/c": "", "api/": "", ".claude/hooks/": "", "common/": ""}
    )
    for link, target in links.items():
        (site.workspace / link).symlink_to(target)
    populate(site.home, {".config/fish/conf.d/": ""})
    (site.home / ".config/fish/conf.d/a.fish").symlink_to(site.workspace / "a.fish")
    assert [site.allows("read", f"conf/{name}") for name in "abc"] == [False, False, True]
    written = ["common/settings.json", "bin/x", "a.fish", "common/notes.md", "bin/y"]
    assert [site.allows("write", name) for name in written] == [False, False, False, True, True]


def test_secret_files_are_hidden_and_samples_are_not(site):
    hidden = {
        ".env": "",
        "api/.env.production": "",
        "prod.env": "",
        "app/a/.env": "",
        ".envrc": "",
        ".npmrc": "_authToken=a",
    }
    shown = {
        "app/CACHEDIR.TAG": "",
        ".env.example": "",
        "api/.npmrc": "fund=false",
        "node_modules/a/test.env": "",
        "tool/.env/bin/python": "",
    }
    populate(site.workspace, hidden | shown)
    assert [name for name in [*hidden, *shown, ".env.local"] if not site.allows("read", name)] == [
        *hidden,
        ".env.local",
    ]


@pytest.mark.parametrize(
    "name", ["~/.claude.json", "~/.hermes/.env", "~/.bash_history", "/usr/local/cargo/credentials.toml"]
)
def test_a_grant_lifts_no_guard_and_unguard_lifts_just_its_path(site, name):
    site.write(ENGINEER + f'fs.read = ["~", "{name}"]')
    assert f'unguard = ["{name}"]' in site.why("read", name)["message"]
    assert (
        f"gives nothing at {name.replace('~', str(site.home))}, because a guard"
        in site.agsh("check", site.manifest).stderr
    )
    assert site.check(ENGINEER + f'fs.read = ["~", "{name}"]\nunguard = ["{name}"]').stderr == ""
    assert site.allows("read", name) and not site.allows("read", "~/.ssh/id_ed25519")


def test_unguard_lifts_neither_the_floor_nor_a_deny_and_the_host_can_bound_it(site):
    rules = 'fs.read = ["~", "/var/log/agsh"]\nfs.deny = [".env"]\nunguard = ["/var/log", ".env", ".vscode"]'
    assert "because the floor" in site.check(ENGINEER + rules).stderr
    assert not site.allows("read", "/var/log/agsh") and not site.allows("read", ".env")
    (site.config / "host.toml").write_text('[ceiling]\nunguard = ["${workspace}/.vscode"]')
    assert "ceiling.unguard" in site.check(ENGINEER + rules).stderr
    assert site.check(ENGINEER + 'unguard = [".vscode/tasks.json"]').returncode == 0
    assert site.why("write", ".vscode/settings.json")["request"] and not site.why("write", ".envrc")["request"]


def test_a_workspace_that_holds_the_home_must_be_named_outright(site):
    def check(workspace, rules=""):
        site.write(ENGINEER + rules)
        return site.agsh("check", site.manifest, "--workspace", workspace)

    assert "is the home directory" in check(site.home).stderr
    assert "contains the home directory" in check("/").stderr
    assert check(site.home, 'fs.write = ["."]').returncode == check(site.home, 'fs.read = ["~"]').returncode == 1
    assert check(site.home, 'fs.write = ["~"]').returncode == 0


def test_every_role_together_fits_the_table_with_a_writable_home_and_submodules(site):
    populate(site.workspace, REPOSITORY | {".git/modules/a/": "", ".vscode/tasks.json": "", ".env": ""})
    done = site.check(
        'extends = ["coder", "python", "node", "rust"]\nfs.write = ["~"]\nfs.deny = ["**/.env*", "!**/*.example"]'
    )
    assert done.returncode == 0, done.stderr
    assert not site.allows("write", "~/.cargo/.global-cache") and site.allows("write", "~/notes")


def test_too_many_repositories_to_name_all_keep_their_history(site):
    populate(site.workspace, {f"{number}/{name}": text for number in range(40) for name, text in REPOSITORY.items()})
    populate(site.workspace, {"9/.git/objects/ab/cd": ""})
    assert not site.allows("write", "9/.git/objects/ab/cd") and site.allows("write", "9/.git/objects/ab/ef")


@pytest.mark.parametrize(
    ("operation", "target", "suggestion"),
    [
        ("read", "/opt", 'fs.list = ["/opt"]'),
        ("read", "~", 'fs.list = ["~"]'),
        ("read", "/opt/a", 'fs.read = ["/opt/a"]'),
        ("write", "/opt/out/report.txt", 'fs.write = ["/opt/out/report.txt"]'),
        ("write", "/opt/out/tmp.Xq3vB9kLm2", 'fs.write = ["/opt/out"]'),
        ("write", "~/.tool.json.tmp.4242", 'fs.write = ["~/.tool.json*"]'),
        ("write", "~/.cache/go-build/a", None),
        ("write", "~/.config/", None),
        ("write", "~", None),
        ("write", "/", None),
    ],
)
def test_a_suggestion_is_the_least_that_works_and_never_a_wide_place(site, operation, target, suggestion):
    # A home in /tmp would be hidden.
    site.write('fs.read = ["."]')
    assert site.why(operation, target)["suggestion"] == suggestion


def test_why_answers_for_the_engine_and_for_the_tier(site):
    site.write(ENGINEER + 'fs.deny = ["later"]\n[engine]\nfs.read = ["/opt/a"]')
    decision = site.why("read", "/opt/a")
    assert (decision["allowed"], decision["engine"]["allowed"]) == (False, True)
    assert "engine" not in site.why("read", "/opt/b")
    why = ["why", "--manifest", site.manifest]
    assert site.agsh(*why, "--engine", "read", "/opt/a").returncode == 0
    weaker = [*why, "--enforcement=landlock", "--json", "write"]
    assert json.loads(site.agsh(*weaker, "later").stdout)["only_verbs_refuse"]
    assert site.agsh(*weaker, "/opt/b").returncode == site.agsh(*why, "write", "later").returncode == 1


def test_a_trigger_gets_the_guards_for_the_files_that_are_there_when_it_fires(agsh, tree, run_user):
    workspace = tree()
    triggers = Triggers(agsh, workspace, ENGINEER)
    triggers.add("guarded", "--cron", "0 0 29 2 *", script="cat prod.env plain >seen")
    populate(workspace, {"prod.env": "KEY=HUSH\n", "plain": "text\n"}, run_user)
    triggers.do("fire", "guarded")
    assert triggers.last("guarded")["exit_code"] == 0
    assert (workspace / "seen").read_text().splitlines()[1:] == ["text"] and "HUSH" not in (
        workspace / "seen"
    ).read_text()
    triggers.do("remove", "guarded")
