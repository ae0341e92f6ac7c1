"""Triggers: schedules, files, webhooks and events."""

import hmac
import json
import os
import signal
import tempfile
import time
from pathlib import Path

import pytest

from support.agsh import eventually, is_alive, populate
from support.human_door import Daemon, request
from support.session import FILES, MANIFEST, kill_broker, pid_in
from support.triggers import Triggers

EACH_SECOND = ["--cron", "* * * * * *"]
NEVER_SOON = ["--cron", "0 0 29 2 *"]
HELD = "until test -e go; do sleep 0.05; done"


@pytest.fixture
def triggers(installation, tree):
    return Triggers(installation, tree(FILES), MANIFEST + 'env.pass = ["KEPT"]\n')


def test_a_schedule_runs_a_command_as_its_user_under_the_manifest_as_it_was_sealed(triggers, tree):
    agsh, outside = triggers.agsh, tree({"a": "outside"})
    script = f"echo $KEPT $DROPPED >> log; cat {outside}/a"
    triggers.add("tick", *EACH_SECOND, "--scope", "job:1", script=script, env={"KEPT": "yes", "DROPPED": "no"})
    for manifest in agsh.scratch.glob("*.toml"):
        manifest.write_text(f'version = 1\nextends = ["engineer"]\nfs.read = ["{outside}"]')
    assert triggers.lines("log", 2)[-1] == "yes" and "Permission denied" in triggers.last("tick")["output"]
    assert not any(b"DROPPED" in path.read_bytes().replace(b"$DROPPED", b"") for path in agsh.state.glob("w*/*/*"))
    started = agsh.events(kind="run_started")[1]
    assert started["scope"] == {"job": "1", "trigger": "tick", "trigger_depth": "1"}
    assert started["uid"] == triggers.workspace.stat().st_uid
    assert started["manifest_sha256"] == triggers.do("remove", "tick")["terms"]["manifest_sha256"]
    assert triggers.do("list") == [] and list(agsh.state.glob("warrants/*/*")) == []
    assert [change["action"] for change in agsh.events(kind="trigger_changed")] == ["added", "removed"]


def test_a_schedule_skips_while_its_run_lasts_even_across_a_restart(triggers):
    triggers.add("slow", *EACH_SECOND, script=f"echo $$ > pid; echo ran >> log; {HELD}; echo late")
    pid = pid_in(triggers.workspace / "pid")
    eventually(lambda: triggers.firings("slow", "skipped"), "a time is skipped")
    triggers.agsh.stop(signal.SIGKILL)
    eventually(lambda: len(triggers.firings("slow", "skipped")) == 2, "the new broker skips one too")
    assert is_alive(pid) and triggers.lines("log", 1) == ["ran"]
    (triggers.workspace / "go").touch()
    triggers.lines("log", 2)
    assert triggers.agsh.events(kind="run_ended")[0]["exit_code"] == 0


def test_times_that_were_missed_become_one_firing(triggers):
    # On a busy machine the first time can come before the services have stopped, and then a later one is tried.
    for lead in [3, 15, 60]:
        # An even second and the next lie in the same minute.
        name, first = f"in-{lead}", (int(time.time()) + lead) // 2 * 2 + 2
        due = time.gmtime(first)
        cron = f"{due.tm_sec},{due.tm_sec + 1} {due.tm_min} {due.tm_hour} * * *"
        triggers.add(name, "--cron", cron, "--time-zone", "UTC", script="true")
        triggers.agsh.stop()
        if time.time() < first:
            break
    eventually(lambda: time.time() > first + 2, "both times have passed")
    assert triggers.last(name)["exit_code"] == 0
    [firing], missed = triggers.firings(name), time.strftime("%Y-%m-%dT%H:%M:%SZ", due)
    assert firing["cause"].startswith(f"the schedule's {missed}") and triggers.get(name)["next"][:10] > missed[:10]
    assert triggers.firings(name, "skipped") == []


def test_a_schedule_keeps_its_time_zone(triggers):
    triggers.add("zoned", "--cron", "0 9 * * *", "--time-zone", "Asia/Kolkata", script="true")
    assert triggers.get("zoned")["next"][11:19] == "03:30:00"
    assert "cron 0 9 * * * Asia/Kolkata" in triggers.agsh.cli("trigger", "list", *triggers.user).stdout


def test_a_burst_of_changes_is_one_firing_that_names_what_the_run_may_read(triggers):
    root = triggers.workspace
    triggers.manifest = 'extends = ["reviewer"]\nfs.deny = ["**/.env"]\n'
    triggers.add("files", "--watch", root / "sub", "--watch", root / "a", "--debounce", "5s", script="cat")
    kill_broker(triggers.agsh)
    eventually(lambda: not triggers.get("files")["problem"], "it is watching again")
    for name in ["sub/b", "sub/.env", "sub/new\nline", "unwatched", "sub/b", "replacement"]:
        (root / name).write_text("changed")
    (root / "replacement").rename(root / "a")
    assert triggers.last("files")["output"].splitlines() == [f"{root}/a", f"{root}/sub/b", f"{root}/sub/new\\nline"]
    assert len(triggers.firings("files")) == 1


def test_a_run_that_changes_what_it_watches_stops_after_three(triggers):
    triggers.add("again", "--watch", triggers.workspace, "--debounce", "1s", script="echo ran >> log")
    (triggers.workspace / "a").write_text("changed")
    [stopped] = eventually(lambda: triggers.firings("again", "skipped"), "the chain is cut")
    assert [firing["depth"] for firing in triggers.firings("again")] == [1, 2, 3] and stopped["depth"] == 4
    assert triggers.lines("log", 3) == ["ran"] * 3
    eventually(lambda: "not fired" in triggers.get("again")["problem"], "the list says so")


def test_a_change_in_the_shared_memory_of_the_host_is_put_down_to_a_run(triggers):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared, tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        os.chmod(shared, 0o777)
        watcher = Triggers(triggers.agsh, triggers.workspace, MANIFEST + f'fs.read = ["{shared}"]')
        watcher.add("watcher", "--watch", shared, "--debounce", "1s", script="true")
        # A run that is granted anything in /dev/shm has the host's, and may write all of it.
        writer = Triggers(triggers.agsh, triggers.workspace, MANIFEST + f'fs.read = ["{other}"]')
        writer.add("writer", *NEVER_SOON, script=f"echo > {shared}/a; {HELD}")
        triggers.do("fire", "writer")
        assert eventually(lambda: triggers.firings("watcher"), "the change is seen")[0]["depth"] == 2
        (triggers.workspace / "go").touch()


def test_what_is_kept_of_a_trigger_is_bounded_as_it_is_stored(triggers):
    large = Triggers(triggers.agsh, triggers.workspace, MANIFEST + 'env.pass = ["V*"]')
    env = {f"V{number}": "z" * 120_000 for number in range(7)}
    # Both fit in a request. A control character takes six bytes on disk.
    fits, over = (large.attempt(f"t{n}", *NEVER_SOON, "--", "true", *["\x01" * 100_000] * n, env=env) for n in (0, 2))
    assert fits.returncode == 0 and "to keep are over 4194304 bytes" in over.stderr


def test_events_fire_triggers_but_never_their_own_nor_each_other_for_ever(triggers):
    failed = ["--event", "run_ended", "--match", "exit_code=[1-9]"]
    for name in ["ping", "pong"]:
        triggers.add(name, *failed, script="cat >> log; exit 1")
    assert triggers.agsh.run(triggers.workspace, MANIFEST, "true").returncode == 0
    assert triggers.agsh.run(triggers.workspace, MANIFEST, "sh", "-c", "exit 7").returncode == 7
    eventually(lambda: all(triggers.firings(name, "skipped") for name in ["ping", "pong"]), "both chains are cut")
    for name in ["ping", "pong"]:
        assert [firing["depth"] for firing in triggers.firings(name)] == [1, 2, 3]
    assert sorted(json.loads(line)["exit_code"] for line in triggers.lines("log", 6)) == [1] * 4 + [7] * 2


def test_an_event_that_was_waiting_is_fired_for_once_after_a_restart(triggers):
    triggers.add("late", "--event", "run_ended", "--match", "exit_code=[78]", script=f"cat >> log; {HELD}")
    for code in (7, 8):
        triggers.agsh.run(triggers.workspace, MANIFEST, "sh", "-c", f"exit {code}")
    eventually(lambda: triggers.firings("late", "queued") and triggers.lines("log", 1), "the second is waiting")
    kill_broker(triggers.agsh)
    (triggers.workspace / "go").touch()
    assert [json.loads(line)["exit_code"] for line in triggers.lines("log", 2)] == [7, 8]


def test_no_run_can_pass_its_child_off_as_a_triggers(triggers):
    for label, status in [("trigger:job", 125), ("trigger_depth:3", 125), ("chat:root", 125), ("job:1", 0)]:
        child = ["agsh", "run", "--role", "engineer", "--scope", label, "--", "true"]
        assert triggers.agsh.run(triggers.workspace, MANIFEST, *child).returncode == status


def test_a_webhook_takes_its_secret_or_a_signature_and_queues_in_order_up_to_its_rate(triggers):
    with Daemon(triggers.agsh, "--http", "127.0.0.1:0") as daemon:
        secret = triggers.add("hook", "--webhook", "--max-per-hour", 3, script=f"{HELD}; cat >> log")
        triggers.add("other", *NEVER_SOON, script="true")
        path, right = triggers.get("hook")["webhook_path"], {"Authorization": f"Bearer {secret}"}

        def post(body, headers, path=path):
            return request(daemon.http, "POST", path, {"Host": "hooks.example.org", **headers}, body).status

        def signed(body, key=secret):
            return {"X-Hub-Signature-256": "sha256=" + hmac.new(key.encode(), body, "sha256").hexdigest()}

        wrong = [{}, {"Authorization": f"Bearer {secret[:-1]}"}, signed(b"another body")]
        assert [post(b"no\n", headers) for headers in wrong] == [401] * 3
        assert post(b"no\n", signed(b"no\n", ""), path.removesuffix("hook") + "other") == 401
        assert post(b"x" * ((1 << 20) + 1), right) == 413
        assert [post(b"1\n", right), post(b"2\n", signed(b"2\n")), post(b"3\n", right)] == [202] * 3
        assert [post(b"2\n", signed(b"2\n")), post(b"4\n", right)] == [409, 429]
        assert len(triggers.firings("hook", "queued")) == 2
        (triggers.workspace / "go").touch()
        assert triggers.lines("log", 3) == ["1", "2", "3"]
        assert secret not in json.dumps([triggers.agsh.events(), triggers.do("list")])


def test_a_trigger_runs_a_prompt_or_a_plan(triggers, model):
    triggers.manifest += model.line
    plan = 'version = 1\n[[task]]\nname = "t"\nrole = "engineer"\ncommand = ["sh", "-c", "grep -o trigger_changed"]\n'
    path = populate(triggers.workspace, {"plan.toml": plan}) / "plan.toml"
    added = ["--event", "trigger_changed", "--match", "trigger.name=last"]
    triggers.add("asked", *added, "--prompt", "Explain.")
    triggers.add("planned", *added, "--plan", path)
    path.unlink()
    triggers.add("last", *NEVER_SOON, script="echo by hand")
    assert "Explain.\n\n{" in triggers.last("asked")["output"]
    # The plan's progress comes on stderr, whose lines may fall anywhere among those of stdout.
    lines = triggers.last("planned")["output"].splitlines(keepends=True)
    assert "".join(it for it in lines if not it.startswith(("… t ", "✓ t ", "agsh: "))) == "== t ==\ntrigger_changed\n"
    triggers.do("fire", "last")
    assert triggers.last("last")["output"] == "by hand\n"


def test_each_firing_is_held_to_the_ceiling_of_its_day(triggers):
    triggers.add("job", *NEVER_SOON, script="touch ran")
    populate(triggers.agsh.config, {"host.toml": '[ceiling.fs]\nwrite = ["/srv"]\n'})
    triggers.do("fire", "job")
    assert "above this host's ceiling" in triggers.last("job")["error"]
    assert len(triggers.firings("job", "failed")) == 1 and not (triggers.workspace / "ran").exists()


def test_a_faulty_trigger_is_refused_and_leaves_nothing(triggers):
    triggers.add("taken", *NEVER_SOON, script="true")
    for name, words, said in [
        ("taken", NEVER_SOON, "already"),
        ("../up", NEVER_SOON, "not a trigger's name"),
        ("a", ["--cron", "61 * * * *"], "is not a schedule"),
        ("a", ["--cron", "0 0 30 2 *"], "never comes"),
        ("a", [*NEVER_SOON, "--time-zone", "Mars/Olympus"], "no time zone"),
        ("a", ["--event", "trigger_fired"], "cannot wait for"),
        ("a", ["--event", "run_ended", "--match", "a=["], "not a glob"),
        ("a", ["--watch", triggers.workspace / "vault"], "only what its run may read"),
        ("a", ["--watch", triggers.agsh.scratch], "only what its run may read"),
        ("a", ["--watch", triggers.workspace / "no/such"], "does not exist"),
        ("a", ["--webhook", "--max-per-hour", 3601], "3600"),
        ("a", ["--webhook", *NEVER_SOON], "cannot be used with"),
    ]:
        done = triggers.attempt(name, *words, "--", "true")
        assert done.returncode != 0 and said in done.stderr, done.stderr
    assert len(triggers.do("list")) == len(list(triggers.agsh.state.glob("warrants/*/*"))) == 1


def test_the_first_format_of_the_stores_still_opens_and_a_later_one_is_left_alone(triggers):
    agsh = triggers.agsh
    triggers.add("old", *NEVER_SOON, script="true")
    agsh.stop()
    [warrant], [trigger] = agsh.state.glob("warrants/*/*"), agsh.state.glob("triggers/*")
    stored = json.loads((Path(os.environ["AGSH_REPO"]) / "tests/formats/warrant-1.json").read_text())
    stored["content"] |= {key: json.loads(warrant.read_text())["content"][key] for key in ["user", "account"]}
    warrant.write_text(json.dumps(stored))
    later = trigger.with_name("1-later.json")
    later.write_text('{"format": 2, "content": 0}')
    triggers.do("fire", "old")
    assert triggers.last("old")["output"] == "kept\n" and later.read_text() == '{"format": 2, "content": 0}'


def test_a_trigger_that_was_stored_before_the_guards_gets_them(installation, tree, run_user):
    triggers = Triggers(installation, tree(), 'extends = ["engineer"]')
    triggers.add("old", *NEVER_SOON, script="cat .env; echo planted >> .mcp.json; echo kept >> notes")
    triggers.agsh.stop()
    [warrant] = triggers.agsh.state.glob("warrants/*/*")
    stored = json.loads(warrant.read_text())
    sealed = stored["content"]["warrant"]["launch"]["sealed"]
    first = json.loads((Path(os.environ["AGSH_REPO"]) / "tests/formats/warrant-1.json").read_text())
    keys = first["content"]["warrant"]["launch"]["sealed"].keys()
    sealed["lists"] = [rules for rules in sealed["lists"] if rules["author"] in ("Manifest", "BuiltIn")]
    stored["content"]["warrant"]["launch"]["sealed"] = {key: sealed[key] for key in keys}
    warrant.write_text(json.dumps(stored))
    populate(triggers.workspace, {".env": "KEY=hunter2\n", ".mcp.json": "{}\n"}, run_user)
    triggers.do("fire", "old")
    output = triggers.last("old")["output"]
    assert "hunter2" not in output and "Read-only" in output
    assert (triggers.workspace / ".mcp.json").read_text() == "{}\n" and triggers.lines("notes", 1) == ["kept"]
