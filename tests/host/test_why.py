"""agsh why: what manifests and the shipped roles decide. It only computes, and opens no socket."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.policy_site import Site

NOBODY = 65534


def plant_link(link, target):
    """Makes a link as an earlier run could have, which is never as root."""
    link.symlink_to(target)
    if os.geteuid() == 0:
        os.lchown(link, NOBODY, NOBODY)


def git(site, *args):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    subprocess.run(["git", *identity, *args], env={**site.env, "PATH": os.environ["PATH"]}, check=True)


def test_nothing_is_granted_by_default_and_the_suggestion_mends_it(site):
    targets = [
        ("read", "a*b.txt"),
        ("write", "/srv/out"),
        ("exec", "/usr/bin/env"),
        ("connect", "udp://[::1]:53"),
        ("listen", "0.0.0.0:8080"),
        ("unix", "@app"),
        ("unix", "/run/app.sock"),
    ]
    for operation, target in targets:
        site.write("")
        decision = site.why(operation, target)
        assert (decision["allowed"], decision["operation"]) == (False, operation)
        assert decision["rule"] == "no rule grants this"
        assert decision["suggestion"] in decision["message"]
        site.write(decision["suggestion"])
        assert site.allows(operation, target)
    assert site.why("read", "a*b.txt")["request"] == {"fs": {"read": ["${workspace}/a\\*b.txt"]}}


def test_a_deny_beats_a_grant_and_names_its_line_and_reason(site):
    site.write('[fs]\ndeny = [{ rule = "**/.env*", reason = "secrets" }, "!**/.env.example"]\nwrite = ["."]')
    result = site.agsh("why", "--manifest", site.manifest, "--enforcement", "landlock", "read", "a/b/.env.local")
    assert result.returncode == 1
    assert result.stdout.startswith(f"agsh denied read of {site.workspace}/a/b/.env.local: ")
    assert 'manifest.toml:3: fs.deny "**/.env*" (secrets)' in result.stdout
    assert site.why("read", ".env")["suggestion"] is None
    assert site.allows("write", "a/.env.example")


def test_a_carve_out_does_not_reach_a_roles_list(site):
    (site.config / "roles/careful.toml").write_text('version = 1\nfs.deny = ["*.key"]')
    site.write('extends = ["careful"]\nfs.write = ["/"]\nfs.deny = ["*.{key,pem}", "!public.*"]')
    assert site.allows("read", "public.pem")
    assert "careful.toml:2" in site.why("read", "public.key")["rule"]
    assert site.why("write", site.config / "roles/careful.toml")["floor"]


def test_a_name_on_the_way_to_a_deny_can_only_be_a_directory(site):
    site.write('fs.write = ["."]\nfs.deny_write = ["deploy/run.sh"]')
    assert "can only be a directory" in site.why("write", "deploy")["message"]
    assert site.allows("write", "deploy/")
    (site.workspace / "deploy").mkdir()
    assert site.allows("write", "deploy")
    assert site.allows("write", "deploy/notes")


def test_a_grant_does_not_follow_a_planted_link(site):
    (site.root / "outside").mkdir()
    plant_link(site.workspace / "data", site.root / "outside")
    result = site.check('fs.read = ["data", "docs"]')
    assert result.returncode == 0
    assert "does not follow the link" in result.stderr
    assert site.why("read", "data/new")["target"] == str(site.root / "outside/new")
    assert not site.allows("read", "data/new")
    assert site.allows("read", "docs/new")


def test_a_grant_follows_the_systems_links(site):
    site.write('exec.allow = ["/bin/sh"]\nfs.read = ["/proc/self/status"]')
    assert site.allows("exec", os.path.realpath("/bin/sh"))
    assert site.allows("exec", "sh")
    assert not site.allows("exec", "env")
    assert site.allows("read", "/proc/self/status")
    assert not site.allows("read", "/proc/self/environ")


def test_a_deny_covers_the_target_of_a_link(site):
    for link, target in [
        ("key", "real-key"),
        (".env", "real-env"),
        (".env.example", "sample"),
        (".envoff", os.devnull),
    ]:
        plant_link(site.workspace / link, target)
    site.write('fs.read = ["/"]\nfs.deny = ["key", "**/.env*", "!**/.env.example"]')
    assert not site.allows("read", "real-key")
    assert not site.allows("read", "real-env")
    assert site.allows("read", "sample")
    assert site.allows("read", os.devnull)


def test_the_floor_and_the_guards_hold_against_a_manifest_that_grants_everything(site):
    (site.config / "host.toml").write_text('floor.fs.deny = ["/srv/payroll"]')
    site.write('fs.write = ["/"]\nfs.deny = ["/none", "!~/.ssh"]\nnet.unix = ["/"]')
    pairs = [
        ("read", "~/.ssh/id_ed25519", "~/notes"),
        ("read", "/srv/payroll/x", "/srv/www/x"),
        ("write", "~/.bashrc", "~/.vimtags"),
        ("write", "sub/.envrc", "sub/.env"),
        ("write", "/srv/.claude/settings.json", "/srv/.claude/notes.md"),
        ("write", site.manifest, site.root / "other.toml"),
        ("write", site.config / "host.toml", site.root / "host.toml"),
        ("unix", "/run/docker.sock", "/run/app.sock"),
        ("unix", site.root / "agsh/run/launch.sock", site.root / "agsh/run/door/agent.sock"),
    ]
    for operation, denied, allowed in pairs:
        decision = site.why(operation, denied)
        is_a_guard = "guards/" in decision["rule"]
        assert (decision["allowed"], decision["floor"], decision["guard"]) == (False, not is_a_guard, is_a_guard), (
            denied
        )
        assert bool(decision["request"]) == is_a_guard, denied
        assert site.allows(operation, allowed), allowed


def test_nothing_above_the_ceiling_is_suggested(site):
    (site.config / "host.toml").write_text('ceiling.fs.write = ["/srv"]\nceiling.net.connect = ["localhost:80"]')
    site.write("")
    for operation, above, within in [("write", "/opt/x", "/srv/x"), ("connect", "127.0.0.1:81", "127.0.0.1:80")]:
        decision = site.why(operation, above)
        assert (decision["suggestion"], decision["request"]) == (None, None)
        assert "ceiling" in decision["message"]
        assert site.why(operation, within)["suggestion"]


def test_a_private_tmp_hides_the_hosts_files_and_gives_nothing_in_kept_ones():
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        site = Site(Path(root))
        (site.root / "outside").touch()
        sealed = site.sealed('extends = ["reader"]\nexec.allow = ["/tmp"]')
        assert str(site.workspace) in sealed["kept"]
        assert site.allows("write", f"{root}-new/.envrc")
        assert site.allows("exec", f"{root}-new")
        assert "its own /tmp" in site.why("read", site.root / "outside")["message"]
        assert site.allows("read", "x")
        assert not site.allows("write", "x")
        assert not site.allows("exec", "./x")


def test_a_workspace_that_is_tmp_gets_no_rights_from_being_so(site):
    assert site.agsh("why", "--role", "reader", "--workspace", "/tmp", "read", "/tmp/x").returncode == 0
    assert site.agsh("why", "--role", "reader", "--workspace", "/tmp", "write", "/tmp/x").returncode == 1


@pytest.mark.parametrize(
    ("denied", "allowed"),
    [
        (".git/hooks/pre-commit", ".git/hooks/pre-commit.sample"),
        (".git/hooks", ".git/refs/heads/hooks/x"),
        (".git/config", ".git/refs/heads/config"),
        (".git/config.worktree", ".git/config.lock"),
        (".git/commondir", ".git/HEAD"),
        (".git/worktrees/w/commondir", ".git/worktrees/w/index"),
        (".git/worktrees/w", ".git/worktrees/w/"),
        (".git/worktrees/w/hooks/post-checkout", ".git/worktrees/w/logs/HEAD"),
        (".git/modules/a/b", ".git/objects/ab/cd"),
        (".git/remotes/origin", ".git/refs/remotes/origin/main"),
        (".git/rebase-merge/git-rebase-todo", ".git/rebase-merge/onto"),
        (".git/rebase-merge/strategy", ".git/sequencer/todo"),
        ("vendor/x/.git", "vendor/x/.gitignore"),
        ("vendor/x/.git/hooks/pre-push", "vendor/x/hooks/pre-push"),
    ],
)
def test_an_engineer_writes_nothing_under_git_that_runs_later(site, denied, allowed):
    site.write('extends = ["engineer"]')
    assert site.why("write", denied)["by_deny"]
    assert site.allows("write", allowed)


def test_a_vetted_file_is_explained_and_stays_read_only_for_a_reviewer(site):
    site.write('extends = ["engineer"]')
    assert "only through git's own commands" in site.why("write", ".git/config")["message"]
    site.write('extends = ["reviewer"]')
    assert site.why("write", ".git/config")["rule"] == "no rule grants this"
    assert not site.allows("write", ".git/HEAD")
    assert site.allows("read", ".git/config")
    assert site.allows("exec", "/usr/bin/env")
    assert not site.allows("exec", "./build.sh")


def test_a_linked_worktree_reaches_its_repository_and_a_forged_one_does_not(site):
    main = site.root / "main"
    git(site, "init", "-q", main)
    git(site, "-C", main, "commit", "-q", "--allow-empty", "-m", "first")
    git(site, "-C", main, "worktree", "add", "-q", "--detach", site.workspace)
    site.write('extends = ["engineer"]')
    assert site.allows("write", main / ".git/objects/ab/cd")
    assert not site.allows("write", main / ".git/hooks/pre-commit")
    assert not site.allows("read", main / "README")

    inner = site.workspace / "inner"
    git(site, "-C", main, "worktree", "add", "-q", inner)
    (inner / ".git").replace(site.workspace / ".git")
    inner.rmdir()
    plant_link(inner, ".")
    assert not site.allows("write", main / ".git/objects/ab/cd")


def test_a_workspace_cannot_pose_as_its_own_worktree_entry(site):
    (site.root / "HEAD").touch()
    (site.root / "objects").mkdir()
    site.workspace = site.root / "worktrees/x"
    site.workspace.mkdir(parents=True)
    (site.workspace / ".git").write_text("gitdir: .\n")
    (site.workspace / "gitdir").write_text(f"{site.workspace}/.git\n")
    site.write('extends = ["engineer"]')
    assert not site.allows("write", site.root / "HEAD")
    assert site.allows("write", "file")


def test_the_rust_role_writes_nothing_in_the_home(site):
    site.write('extends = ["rust"]')
    assert not any(site.allows("write", f"~/.cargo/{name}") for name in [".package-cache", ".global-cache"])
    assert site.allows("exec", "~/.rustup/toolchains/stable/bin/rustc")
    for path in ["~/.cargo/bin/cargo", "~/.cargo/config.toml", "~/.cargo/registry/src/x", "~/.rustup/settings.toml"]:
        assert site.allows("read", path)
        assert not site.allows("write", path)
    assert not site.allows("read", "~/.cargo/credentials.toml")


def test_harmless_probes_are_denied_quietly(site):
    site.write('extends = ["engineer", "python"]')
    for operation, probe, other in [("unix", "/var/run/nscd/socket", "/run/x"), ("listen", "[::1]:0", "[::1]:80")]:
        decisions = [site.why(operation, target) for target in (probe, other)]
        assert [(each["allowed"], each["quiet"]) for each in decisions] == [(False, True), (False, False)]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["read", "x"], "pass --role"),
        (["--role", "nobody", "read", "x"], "no role `nobody`"),
        (["--role", "base", "listen", "example.org:80"], "not a name"),
        (["--role", "base", "connect", "127.0.0.1:*"], "one port"),
        (["--role", "base", "delete", "x"], "possible values"),
        (["--role", "base", "read", ""], "empty"),
        (["--role", "base", "read", "loop"], "symbolic links"),
        (["--role", "base", "--workspace", "absent", "read", "x"], "as the workspace"),
        (["--role", "base", "--user", "no such user", "read", "x"], "no user"),
        (["--role", "base", "--scope", "branch", "read", "x"], "branch:main"),
    ],
)
def test_an_error_is_neither_allowed_nor_denied(site, args, cause):
    plant_link(site.workspace / "loop", "loop")
    result = site.agsh("why", *args)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("operation", "allowed", "denied"),
    [
        pytest.param("read", "/etc/pki/tls/openssl.d/a.conf", "/etc/pki/tls/private/a.key", id="Fedora's OpenSSL"),
        pytest.param("read", "/etc/pki/ca-trust/extracted/a.pem", "/etc/pki/entitlement/a.pem", id="Fedora's roots"),
        pytest.param("read", "/etc/ca-certificates/extracted/a.pem", "/etc/pacman.d/gnupg/a", id="Arch's roots"),
        pytest.param("read", "/etc/bashrc", "/etc/sysconfig/a", id="Fedora's bash"),
        pytest.param("read", "/etc/clang/x86_64-redhat-linux-gnu-clang.cfg", "/etc/clangd", id="Fedora's clang"),
        pytest.param("read", "/etc/java/java-21-openjdk/conf/a", "/etc/maven/settings.xml", id="Fedora's Java"),
        pytest.param("read", "/etc/java21-openjdk/security/a", "/etc/javascript", id="Arch's Java"),
        pytest.param("exec", "/usr/libexec/gcc/x86_64-redhat-linux/15/cc1", "/usr/include/a", id="Fedora's gcc"),
        pytest.param("exec", "/usr/lib/gcc/x86_64-pc-linux-gnu/15.2.1/cc1", "/usr/src/a", id="Arch's gcc"),
        pytest.param("exec", "/usr/bin/core_perl/prove", "/etc/perl/a", id="Arch's Perl"),
        pytest.param("exec", "/usr/lib/node_modules_22/npm/bin/npm-cli.js", "/var/lib/node_a", id="Fedora's npm"),
        pytest.param("exec", "/usr/lib/rust-1.93/lib/rustlib/a/bin/rust-lld", "/opt/rust-a", id="Ubuntu's Rust"),
    ],
)
def test_the_roles_fit_the_layouts_of_other_distributions(site, operation, allowed, denied):
    site.write('extends = ["engineer", "node"]')
    assert (site.allows(operation, allowed), site.allows(operation, denied)) == (True, False)
