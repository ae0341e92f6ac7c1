"""Checking a host's policy, trying it on past runs, and the events that a change of it gives."""

import json
import signal

import pytest

from support import ocsf
from support.agsh import PATIENCE, eventually, populate
from support.fixtures import agsh_per_test  # noqa: F401
from support.session import FILES, MANIFEST, Session
from support.web import WebServer, certify, rule, serving

ENGINEER = 'extends = ["engineer"]\n'


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("host.toml", '[flor]\nfs.deny = ["/srv"]', "host.toml:1:"),
        ("host.toml", 'rollout.mode = "watch"', '"observe" or "enforce"'),
        ("host.toml", 'require.enforcement = "landlock"', 'write "bpf"'),
        ("host.toml", 'require.refuse_outside = ["/usr/bin/claude"]', "without a directory"),
        ("host.toml", 'require.refuse_outside = ["agsh"]', "no run could start"),
        ("host.toml", 'egress.ca_file = "/nonexistent.pem"', "/nonexistent.pem"),
        ("roles/ops.toml", 'version = 1\nfs.raed = ["/srv"]', "ops.toml:2:"),
        ("roles/ops.toml", 'version = 1\nextends = ["enginer"]', "enginer"),
    ],
)
def test_a_mistake_in_the_policy_fails_both_checks(site, name, text, cause):
    commands = [["check", "--host", site.config / "host.toml"], ["daemon", "--check"]]
    populate(site.config, {"host.toml": 'rollout.mode = "enforce"', "roles/ops.toml": "version = 1"})
    assert [site.agsh(*command).returncode for command in commands] == [0, 0]
    populate(site.config, {name: text})
    for command in commands:
        done = site.agsh(*command)
        assert done.returncode != 0 and cause in done.stderr


def test_impact_says_whom_a_policy_would_break_and_by_which_rule(agsh, tree, new_directory, account):
    data = tree({"payroll/2027": "", "public": ""})
    ids = []
    for name in ("payroll/2027", "public"):
        with Session(agsh, tree(), ENGINEER + f'fs.read = ["{data}"]', "--scope", f"reads:{name[:3]}") as session:
            ids.append(session.result("get_session")["run_id"])
            session.result("read_file", path=f"{data}/{name}")

    def impact(text, *flags):
        done = agsh.cli("impact", "--host", populate(new_directory(), {"new.toml": text}) / "new.toml", *flags)
        return done.returncode, json.loads(done.stdout) if "--json" in flags else done.stdout + done.stderr

    floor = f'floor.fs.deny = ["{data}/payroll", "/srv/unused"]'
    status, report = impact(floor, "--json")
    [broken] = report["rules"]
    assert (status, report["runs"], report["affected"]) == (1, 2, 1)
    assert (broken["users"], broken["runs"], broken["effect"]) == ({account.pw_name: 1}, ids[:1], "denied")
    assert f'new.toml:1: fs.deny "{data}/payroll"' in broken["rule"]
    assert f"denied:  read {data}/payroll/2027" in impact(floor)[1]
    assert impact(floor, "--label", "reads:pub")[0] == 0

    for text in ('ceiling.fs.read = ["/srv"]', 'require.enforcement = "bpf"', 'ceiling.verbs = ["list_dir"]'):
        status, report = impact(text, "--json")
        assert (status, report["affected"]) == (1, 2), text
    status, said = impact("floor.fs.dney = []")
    assert status == 2 and "new.toml:1:" in said


def test_the_policys_changes_a_refused_run_and_the_services_stop_are_events(agsh, tree, account):
    def changes():
        return [(it["action"], it["path"], bool(it["error"])) for it in agsh.events(kind="policy_changed")]

    host, role, workspace = agsh.config / "host.toml", agsh.config / "roles/ops.toml", tree()
    assert changes() == []
    populate(agsh.config, {"host.toml": 'require.enforcement = "bpf"'})
    done = agsh.run(workspace, ENGINEER, "curl", "-u", "me:hunter2", "https://example.org")
    assert done.returncode == 125 and "requires the bpf tier" in done.stderr
    [refused] = eventually(lambda: agsh.events(kind="run_refused"), "the refusal is logged")
    assert (refused["uid"], refused["workspace"], refused["command"][0]) == (account.pw_uid, str(workspace), "curl")
    assert "require.enforcement" in refused["reason"] and "hunter2" not in str(refused)
    assert changes() == [("added", str(host), False)]

    agsh.stop()
    host.unlink()
    populate(agsh.config, {"roles/ops.toml": "version = 1\nfs.raed = []"})
    assert changes()[1:] == [("added", str(role), True), ("removed", str(host), False)]
    assert [event["reason"] for event in agsh.events(kind="service_stopped")] == ["stopped"]
    role.write_text("version = 1")
    assert changes()[3:] == [("changed", str(role), False)]
    assert agsh.run(workspace, ENGINEER, "true").returncode == 0

    agsh.stop(signal.SIGKILL)
    assert (len(changes()), len(agsh.events(kind="service_stopped"))) == (4, 1)


def test_the_landlock_tier_does_not_observe(agsh, tree):
    done = agsh.cli("run", *agsh.flags(tree(), ENGINEER), "--observe", "--", "true")
    assert done.returncode == 125 and "needs the bpf tier" in done.stderr
    populate(agsh.config, {"host.toml": 'rollout.mode = "observe"'})
    assert agsh.run(tree(), ENGINEER, "cat", tree({"a": ""}) / "a").returncode == 1
    assert agsh.events(agsh.last_run())[0]["enforcement"] == "landlock"


def test_a_tightened_floor_ends_only_the_landlock_runs_that_it_cannot_narrow(agsh, tree):
    data = tree({"a": ""})
    wide = agsh.start("run", *agsh.flags(tree(), ENGINEER + f'fs.read = ["{data}"]'), "--", "sh", "-c", "echo; read _")
    with wide, Session(agsh, tree(FILES)) as narrow:
        wide.stdout.readline()
        populate(agsh.config, {"host.toml": f'floor.fs.deny = ["{data}"]'})
        assert wide.wait(PATIENCE) == 137
        [tightened] = eventually(lambda: narrow.events(agsh, "floor_tightened"), "the floor has reached the run")
        assert f'fs.deny "{data}"' in tightened["rules"][0]
        assert narrow.result("read_file", path="a")["content"] == "text"


def test_a_tightened_floor_holds_for_the_brokers_own_requests(agsh, tree, new_directory):
    ca, context = certify(new_directory(), "127.0.0.1")
    egress = f'egress.ca_file = "{ca}"\n'
    populate(agsh.config, {"host.toml": egress})
    with serving(WebServer(context)) as server:
        url = f"https://127.0.0.1:{server.server_address[1]}"
        with Session(agsh, tree(), ENGINEER + rule(url)) as session:
            assert session.result("http_get", url=f"{url}/plain")["status"] == 200
            populate(agsh.config, {"host.toml": egress + f'floor.net.deny = ["{url.removeprefix("https://")}"]'})
            eventually(lambda: session.events(agsh, "floor_tightened"), "the floor has reached the run")
            assert "host.toml:2" in session.refusal("http_get", url=f"{url}/plain")["message"]


def test_a_denial_has_its_source_its_client_and_an_id_that_outlasts_an_edit(agsh, tree, new_directory):
    payroll, unlisted = tree({"a": ""}), tree({"a": ""})
    populate(agsh.config, {"host.toml": f'floor.fs.deny = ["{payroll}"]'})

    def denials(manifest):
        with Session(agsh, tree(FILES), manifest, client="some-editor") as session:
            for path in (f"{payroll}/a", "/etc/shadow", "vault/key", f"{unlisted}/a"):
                session.refusal("read_file", path=path)
        flags = ["--run", agsh.last_run(), "--denied"]
        return agsh.json_lines("audit", "tail", "--format", "ocsf", *flags)

    first = denials(MANIFEST)
    assert [(it["policy"]["group"]["name"], it["severity"]) for it in first] == [
        ("floor", "High"),
        ("guard", "High"),
        ("manifest", "Medium"),
        ("no_grant", "Medium"),
    ]
    for event in first:
        ocsf.validate(event)
        assert event["actor"]["app_name"].startswith("some-editor")
    second = denials(ENGINEER + '\n\nfs.deny = ["other", { rule = "vault", reason = "it has: \\"keys\\" (many)" }]')
    assert first[2]["policy"]["name"] != second[2]["policy"]["name"]
    ids = [[event["policy"]["uid"] for event in events] for events in (first, second)]
    assert ids[0] == ids[1] and len(set(ids[0])) == 4
    assert [event["rule_id"] for event in agsh.json_lines("audit", "tail", "--json", "--denied")] == ids[0] * 2
