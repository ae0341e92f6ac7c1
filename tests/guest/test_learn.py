"""A real build is recorded, learned from, compared and replayed."""

import json
import tomllib
from types import SimpleNamespace

import pytest

from support.agsh import populate
from support.servers import SCRIPT, local
from support.session import Session

pytestmark = pytest.mark.long

PROJECT = {
    "Makefile": "all:\n\tmkdir out\n\tgcc -o out/hello src/hello.c\n\tsed -i s/old/new/ VERSION\n\tout/hello\n",
    "src/hello.c": '#include "words.h"\nint puts(const char *);\nint main(void) { return puts(WORDS) < 0; }\n',
    "src/words.h": '#define WORDS "built"\n',
    "src/unused.c": "",
    "VERSION": "old\n",
    "notes": "private\n",
}
MANIFEST = 'extends = ["engineer"]\nfs.read = ["/srv/docs"]'


@pytest.fixture(scope="module")
def build(agsh, tree):
    workspace = tree(PROJECT)
    done = agsh.cli("run", *agsh.flags(workspace, MANIFEST), "--record", "--", "make", "-sr")
    assert (done.returncode, done.stdout) == (0, "built\n"), done.stderr
    run_id, learned = agsh.last_run(), agsh.scratch / "learned.toml"
    lesson = agsh.cli("learn", run_id, "--output", learned)
    assert lesson.returncode == 0, lesson.stderr
    return SimpleNamespace(run_id=run_id, learned=learned, remarks=lesson.stderr)


@pytest.fixture(scope="module")
def again(agsh, tree, build):
    """The build in a fresh copy under the learned manifest. Its last step tries files that the first never touched."""
    workspace = tree(PROJECT)
    populate(workspace, {"later": "private\n"}, "alice")
    flags = ["--manifest", build.learned, "--workspace", workspace, *agsh.run_flags, "--record"]
    probe = "--eval=probe: all; @sed -n p notes src/unused.c later src/words.h"
    done = agsh.cli("run", *flags, "--", "make", "-sr", probe, "probe")
    return SimpleNamespace(run_id=agsh.last_run(), workspace=workspace, done=done)


@pytest.mark.slow("oldest")
def test_the_learned_manifest_runs_the_build_and_denies_only_what_it_never_touched(agsh, again):
    assert again.done.stdout == "built\n" + PROJECT["src/words.h"], again.done.stderr
    assert (again.workspace / "VERSION").read_text() == "new\n"
    denied = [denial["target"] for denial in agsh.denials(again.run_id)]
    assert denied == [f"{again.workspace}/{name}" for name in ("notes", "src/unused.c", "later")]


@pytest.mark.one_kernel("oldest")
def test_it_is_short_and_the_grants_that_were_never_used_are_named(build):
    assert len(build.learned.read_text().splitlines()) < 30
    assert 'never used: fs.read "/srv/docs"' in build.remarks and "warning" not in build.remarks
    assert 'never used: exec.allow "/usr/bin"' not in build.remarks


@pytest.mark.one_kernel("oldest")
def test_diff_finds_just_the_effects_that_differ(agsh, build, again):
    diff = json.loads(agsh.cli("diff", build.run_id, again.run_id, "--json").stdout)
    effects = [(it["a"], it["b"] and it["b"]["text"]) for it in diff["differences"] if it["part"] == "effect"]
    assert effects == [(None, f"denied read ${{workspace}}/{name}") for name in ("notes", "src/unused.c", "later")]


@pytest.mark.one_kernel("oldest")
def test_replay_names_what_a_stricter_manifest_would_have_broken(agsh, build):
    assert agsh.cli("replay", build.run_id).returncode == 0
    stricter = agsh.flags("", 'extends = ["engineer"]\nfs.deny = ["**/*.h"]\nexec.deny = ["/usr/bin/sed"]')[:2]
    done = agsh.cli("replay", build.run_id, *stricter, "--json")
    broken = {(it["what"].split()[0], it["what"].split("/")[-1]) for it in json.loads(done.stdout)["broken"]}
    assert (done.returncode, broken) == (1, {("read", "words.h"), ("exec", "sed"), ("map", "sed")})


@pytest.mark.one_kernel("oldest")
def test_rules_switches_and_the_tools_that_were_called_are_learned_and_replayed(agsh, tree):
    rule = '[[programs]]\nmatch = ["nice **"]\nfs.deny_write = ["{}"]\n'
    tables = '[[after]]\nread = ["notes"]\ndrop = ["net"]\n' + local(tree(SCRIPT), 'arguments.repo = "a"')
    with Session(agsh, workspace := tree(PROJECT), f"{MANIFEST}\n{rule.format('src')}{tables}", "--record") as mcp:
        run_id = mcp.result("get_session")["run_id"]
        assert mcp.shell("nice sh -c 'touch VERSION'; touch src/words.h")["exit_code"] == 0
        assert mcp.result("tracker__get_issue", number=1)
    learned = agsh.cli("learn", run_id).stdout
    keys = tomllib.loads(learned)
    assert keys["programs"][0]["match"] == ["nice **"] and keys["after"][0]["read"] == ["${workspace}/notes"]
    assert keys["servers"]["tracker"]["tools"] == ["get_issue"]
    with Session(agsh, workspace, learned.split("version = 1\n")[1]) as mcp:
        assert mcp.result("tracker__get_issue", number=1)["body"] == "of a"

    def broken(rules):
        done = agsh.cli("replay", run_id, *agsh.flags("", f"{MANIFEST}\n{rules}{tables}")[:2], "--json")
        return [change["what"] for change in json.loads(done.stdout)["broken"]]

    assert broken(rule.format("src")) == [] and broken(rule.format("VERSION")) == [f"write {workspace}/VERSION"]
    assert broken('[[programs]]\nmatch = ["touch src/*"]\nrefuse = true\n') == ["start touch src/words.h"]
