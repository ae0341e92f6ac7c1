"""A program that root has linked from a granted directory runs, and nothing that lies beside it."""

import os
import shutil
from pathlib import Path

import pytest

from support.agsh import populate
from support.mcp_client import Mcp

pytestmark = [pytest.mark.long, pytest.mark.one_kernel("newest")]

# As in Ubuntu 26.04, where these are hard links of one file.
COREUTILS = Path("/usr/lib/cargo/bin/coreutils")
BIN = Path("/usr/local/bin")


@pytest.fixture(scope="module", autouse=True)
def layout():
    COREUTILS.mkdir(parents=True)
    shutil.copy("/usr/bin/echo", COREUTILS / "linked")
    for name in ("unlinked", "planted", "denied", "carved"):
        os.link(COREUTILS / "linked", COREUTILS / name)
    populate(COREUTILS, {"alternative": "#!/bin/sh\n", "notes": "no program"})
    links = {BIN / name: f"../../lib/cargo/bin/coreutils/{name}" for name in ("linked", "planted", "denied", "carved")}
    links |= {
        BIN / "alternative": "/etc/alternatives/chosen",
        Path("/etc/alternatives/chosen"): COREUTILS / "alternative",
    }
    links |= {BIN / "notes": COREUTILS / "notes", BIN / "directory": COREUTILS}
    for link, target in links.items():
        link.symlink_to(target)
    os.lchown(BIN / "planted", 2001, 2001)
    yield
    for link in links:
        link.unlink()
    shutil.rmtree(COREUTILS)


def runnable(agsh, workspace, manifest, *programs, flags=()):
    script = 'for program; do if "$program" >/dev/null 2>&1; then echo "$program"; fi; done'
    done = agsh.cli("run", *agsh.flags(workspace, manifest), *flags, "--", "sh", "-c", script, "sh", *programs)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("tier", ["bpf", "landlock"])
def test_the_shipped_role_runs_what_root_has_linked(agsh, tree, tier):
    programs = [f"{BIN}/linked", f"{BIN}/alternative"]
    assert runnable(agsh, tree(), 'extends = ["engineer"]', *programs, flags=["--enforcement", tier]) == programs


def test_nothing_else_comes_with_it(agsh, tree):
    manifest = f'extends = ["base"]\nexec.allow = ["/usr/bin", "{BIN}", "!{BIN}/carved"]\nexec.deny = ["{BIN}/denied"]'
    others = [*(f"{BIN}/{name}" for name in ("planted", "denied", "carved", "directory/unlinked")), "/usr/bin/ld.so"]
    assert runnable(agsh, tree(), manifest, f"{BIN}/linked", *others) == [f"{BIN}/linked"]
    denied = {denial["target"] for denial in agsh.denials(agsh.last_run())}
    assert {f"{COREUTILS}/unlinked", os.path.realpath("/usr/bin/ld.so")} <= denied


@pytest.mark.parametrize(
    ("rules", "is_allowed"),
    [
        ('exec.allow = ["/usr/local"]', True),
        ('exec.allow = ["/usr/local/bin/link*"]', True),
        ('exec.allow = ["/usr/local/bin/alt*"]', False),
        ('exec.allow = ["/usr/local/bin", "!/usr/lib/cargo"]', False),
        ('exec.allow = ["/usr/local"]\nfs.deny = ["/usr/local/bin"]', False),
        ('exec.libraries = ["/usr/local/bin"]', False),
    ],
)
def test_a_target_runs_only_if_its_link_could(agsh, tree, rules, is_allowed):
    flags = agsh.flags(tree(), rules)
    assert agsh.cli("why", *flags, "exec", COREUTILS / "linked").returncode == (0 if is_allowed else 1)
    assert agsh.cli("why", *flags, "read", COREUTILS / "notes").returncode == 1


@pytest.mark.parametrize(
    ("mode", "rules", "is_workspace", "is_allowed"),
    [
        (0o755, "", False, True),
        (0o755, "", True, False),
        (0o755, 'fs.write = ["/opt/tools/bin"]', False, False),
        (0o777, "", False, False),
    ],
)
def test_a_link_counts_only_where_no_run_or_repository_could_put_it(agsh, tree, mode, rules, is_workspace, is_allowed):
    """Root owns a checkout that root made, and every file of some mounts."""
    tools = Path("/opt/tools")
    (tools / "bin").mkdir(parents=True)
    (tools / "bin").chmod(mode)
    (tools / "bin/tool").symlink_to(COREUTILS / "unlinked")
    (tools / "bin/directory").symlink_to(COREUTILS)
    (BIN / "through").symlink_to(tools / "bin/directory/unlinked")
    try:
        for granted in (tools, BIN):
            flags = agsh.flags(tools if is_workspace else tree(), f'exec.allow = ["{granted}"]\n{rules}')
            assert agsh.cli("why", *flags, "read", COREUTILS / "unlinked").returncode == (0 if is_allowed else 1)
    finally:
        (BIN / "through").unlink()
        shutil.rmtree(tools)


def test_a_target_that_the_run_could_replace_does_not_run(agsh, tree):
    for right, status in [("read", 0), ("write", 1)]:
        flags = agsh.flags(tree(), f'exec.allow = ["{BIN}"]\nfs.{right} = ["{COREUTILS}"]')
        assert agsh.cli("why", *flags, "exec", BIN / "linked").returncode == status


def test_a_ceiling_leaves_a_target_out_and_refuses_no_manifest_for_it(agsh, tree):
    home = tree({"etc/": ""})
    flags = agsh.flags(tree(), f'exec.allow = ["{BIN}"]')
    for ceiling, status in [(BIN, 1), ("/usr", 0)]:
        populate(home, {"etc/host.toml": f'version = 1\n[ceiling]\nexec.allow = ["{ceiling}"]\n'})
        assert agsh.cli("why", *flags, "exec", BIN / "linked", env={"AGSH_HOME": str(home)}).returncode == status


def test_a_child_gets_only_the_targets_that_its_parent_has(agsh, tree):
    parent = f'extends = ["base"]\nbudget.children = 1\nexec.allow = ["/usr/bin", "{BIN}"]'
    child = {"extends": ["base"], "exec": {"allow": ["/usr/bin", str(BIN)]}}
    with Mcp(agsh.start("mcp", *agsh.flags(tree(), parent))) as client:
        (BIN / "late").symlink_to(COREUTILS / "unlinked")
        try:
            script = "linked early; late later; echo $?"
            job = client.result("spawn_agent", manifest=child, argv=["sh", "-c", f"exec 2>&-; {script}"])["job_id"]
            assert client.result("get_job", job_id=job, wait_seconds=100)["output"] == "early\n126\n"
        finally:
            (BIN / "late").unlink()
