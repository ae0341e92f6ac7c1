"""Background jobs, progress, and the quotas of a call."""

import pytest

from support.agsh import PATIENCE, eventually, is_alive
from support.session import MANIFEST, MIB, Session, kill_broker, pid_in

# Each prints its id. One is a plain child, one ignores SIGTERM, and one is a daemon with a child of its own.
FAMILY = """sleep 999 & echo $!
(trap '' TERM; exec sleep 999) & echo $!
(setsid sh -c 'sleep 999 >/dev/null & echo $! $$ ready; exec >/dev/null 2>&1; wait' &) | cat
"""
HOG = "import time; data = b'x' * ({} << 20); print('held', flush=True); time.sleep({})"


def pids(output):
    return [int(word) for word in output.split() if word.isdigit()]


def ended(mcp, job_id, **arguments):
    return mcp.result("get_job", job_id=job_id, wait_seconds=PATIENCE, **arguments)


def test_a_job_takes_input_and_gives_output_from_an_offset(mcp):
    job_id = mcp.job('read name; echo "hello $name"; cat >&2; exit 7')
    assert mcp.result("get_job", job_id=job_id).items() >= {"running": True, "output": "", "next_offset": 0}.items()
    assert mcp.result("write_job", job_id=job_id, input="é\n") == {"written": 3}
    first = ended(mcp, job_id, until="hello é\n")
    assert (first["output"], first["running"], "exit_code" in first) == ("hello é\n", True, False)
    mcp.result("write_job", job_id=job_id, input="bye", close=True)
    last = ended(mcp, job_id, offset=first["next_offset"])
    assert (last["output"], last["running"], last["exit_code"], "suggested_next" in last) == ("bye", False, 7, False)
    assert "input is closed" in mcp.error("write_job", job_id=job_id, input="x")
    assert "lies past" in mcp.error("get_job", job_id=job_id, offset=99)
    listed = mcp.result("list_jobs")
    assert [(job["job_id"], job["exit_code"], job["command"][:10]) for job in listed["jobs"]] == [
        (job_id, 7, "sh -c read")
    ]
    assert mcp.follow(listed["suggested_next"][0])["results"][0]["output"] == "hello é\nbye"


def test_a_wait_ends_with_the_job_still_running(mcp):
    assert mcp.result("get_job", job_id=mcp.job("sleep 999"), wait_seconds=1)["running"]
    assert "there is no job j9" in mcp.error("get_job", job_id="j9")
    assert "exec.deny" in mcp.refusal("start_job", argv=["id"])["rule"]


def test_a_jobs_output_is_bounded_and_its_pages_join_up(mcp):
    job_id = mcp.job("yes é😀é | head -n 400000")
    page = ended(mcp, job_id)
    assert page["lost"] == 9 * 400_000 - MIB
    page = mcp.result("get_job", job_id=job_id, offset=9 * 380_000)
    output = page["output"]
    while page.get("more"):
        page = mcp.follow(page["suggested_next"][0])
        output += page["output"]
    assert output == "é😀é\n" * 20_000


@pytest.mark.parametrize("ending", ["sleep 999", "exit 0"])
def test_kill_process_ends_the_whole_tree_and_nothing_else(mcp, ending):
    bystander, job_id = mcp.job("sleep 999"), mcp.job(FAMILY + ending)
    family = pids(ended(mcp, job_id, until="ready")["output"])
    assert len(family) == 4 and all(map(is_alive, family))
    assert not mcp.result("kill_process", job_id=job_id)["running"]
    assert not any(map(is_alive, family))
    assert (
        mcp.result("get_job", job_id=bystander)["running"] and not mcp.result("kill_process", job_id=job_id)["running"]
    )


def test_a_job_may_clean_up_before_it_is_killed(mcp):
    job_id = mcp.job("trap 'echo tidy; exit 3' TERM; echo ready; sleep 999 & wait")
    ended(mcp, job_id, until="ready")
    assert mcp.result("kill_process", job_id=job_id)["exit_code"] == 3
    assert ended(mcp, job_id)["output"] == "ready\ntidy\n"


def test_what_a_command_leaves_running_becomes_a_job(mcp):
    done = mcp.shell(FAMILY)
    assert not mcp.result("kill_process", job_id=done["job_id"])["running"]
    assert len(pids(done["stdout"])) == 4 and not any(map(is_alive, pids(done["stdout"])))


def test_the_number_of_jobs_is_limited(mcp):
    jobs = [mcp.result("start_job", argv=["cat"]) for _ in range(32)]
    assert "32 jobs at once" in mcp.error("start_job", argv=["cat"])
    done = mcp.shell("sleep 999 & echo $!")
    assert "was killed" in done["limits_hit"][0]
    eventually(lambda: not is_alive(int(done["stdout"])), "what it left is gone")
    mcp.result("kill_process", job_id=jobs[0]["job_id"])
    assert not is_alive(jobs[0]["pid"]) and mcp.job("true")


def progress_until(mcp, verb, arguments, wanted):
    """Begins a call, and returns its id once its progress has said `wanted`."""
    request, last = mcp.begin("tools/call", {"name": verb, "arguments": arguments, "_meta": {"progressToken": "t"}}), 0
    while wanted not in (news := mcp.receive()["params"])["message"]:
        assert news["progressToken"] == "t" and news["progress"] > last
        last = news["progress"]
    return request


def test_a_command_reports_its_last_line_as_progress(mcp):
    script = r"printf 'first\nhalf \033[2Jway\n'; until test -e go; do sleep 0.05; done"
    request = progress_until(mcp, "exec_command", {"argv": ["sh", "-c", script]}, r"half \u{1b}[2Jway")
    (mcp.workspace / "go").touch()
    assert eventually(lambda: mcp.receive().get("id"), "the call ends") == request


def test_cancelling_a_wait_leaves_the_job_running(agsh, mcp):
    job_id = mcp.job("echo $$ > pid; sleep 999")
    request = progress_until(mcp, "get_job", {"job_id": job_id, "wait_seconds": 999}, "s so far")
    mcp.send({"method": "notifications/cancelled", "params": {"requestId": request}})
    eventually(lambda: any("cancelled" in end["error"] for end in mcp.events(agsh, "call_ended")), "it is logged")
    assert is_alive(pid_in(mcp.workspace / "pid"))


def test_the_budget_counts_admitted_calls_across_a_restart(install, tree):
    agsh = install()
    with Session(agsh, tree({"a": ""}), MANIFEST + "budget.calls = 7") as mcp:
        mcp.refusal("fly")
        mcp.error("read_file", path="missing")
        mcp.refusal("pipeline", pipeline=[{"tool": "fly"}])
        mcp.pipe({"tool": "list_dir"}, {"tool": "for_each", "subtool": "read_file"})
        kill_broker(agsh)
        session = mcp.result("get_session")
        assert session["calls_left"] == 1
        mcp.result("write_file", path="last", content="")
        refusal = mcp.refusal("write_file", path="late", content="")
    assert (refusal["rule"], refusal["action"], (mcp.workspace / "late").exists()) == (
        "budget.calls = 7",
        "quota",
        False,
    )
    assert agsh.events(session["run_id"], "call_ended")[-1]["denial"]["rule"] == "budget.calls = 7"


@pytest.mark.parametrize(
    ("limit", "small", "large"),
    [
        ('memory = "64MiB"', ["python3", "-c", HOG.format(1, 999)], ["python3", "-c", HOG.format(70, 999)]),
        (
            "processes = 8",
            ["sh", "-c", "echo held; cat"],
            ["sh", "-c", "for n in 1 2 3; do sleep 999 & done; echo held; cat"],
        ),
    ],
    ids=["memory", "processes"],
)
def test_a_run_at_its_limit_is_refused_until_it_frees_something(agsh, tree, limit, small, large):
    with Session(agsh, tree(), f"{MANIFEST}limits.{limit}") as mcp:
        for argv in [small, large]:
            job_id = mcp.result("start_job", argv=argv)["job_id"]
            ended(mcp, job_id, until="held")
        assert mcp.refusal("write_file", path="a", content="")["rule"] == f"limits.{limit}"
        assert not (mcp.workspace / "a").exists()
        mcp.result("kill_process", job_id=job_id)
        assert mcp.result("write_file", path="a", content="")["created"]


def test_pages_that_forks_share_count_once_against_the_runs_memory(agsh, tree):
    shared = "import os, time; data = b'x' * (24 << 20); os.fork() and os.fork() and os.fork() and print('held')"
    with Session(agsh, tree(), MANIFEST + 'limits.memory = "64MiB"') as mcp:
        ended(
            mcp, mcp.result("start_job", argv=["python3", "-uc", f"{shared}; time.sleep(999)"])["job_id"], until="held"
        )
        assert mcp.result("write_file", path="a", content="")["created"]


def test_call_timeout_caps_commands_waits_and_pipelines_but_not_jobs(agsh, tree):
    with Session(agsh, tree(), MANIFEST + 'limits.call_timeout = "5s"') as mcp:
        job_id = mcp.job("sleep 999")
        done = mcp.shell("echo so far; sleep 999", timeout_seconds=999)
        assert (done["timed_out"], done["stdout"]) == (True, "so far\n") and "call_timeout" in done["limits_hit"][0]
        steps = [
            {"tool": "exec_command", "args": {"argv": ["sleep", "999"]}},
            {"tool": "make_dir", "args": {"path": "d"}},
        ]
        assert "call_timeout" in mcp.error("pipeline", pipeline=steps) and not (mcp.workspace / "d").exists()
        assert mcp.result("get_job", job_id=job_id, wait_seconds=999)["running"]


def test_call_memory_holds_for_a_whole_tree(agsh, tree):
    with Session(
        agsh,
        tree({"small.py": HOG.format(1, 0), "hog.py": HOG.format(40, 999)}),
        MANIFEST + 'limits.call_memory = "64MiB"',
    ) as mcp:
        assert mcp.shell("python3 small.py")["stdout"] == "held\n"
        together = "(setsid python3 hog.py &); python3 hog.py"
        for done in [mcp.shell(together), ended(mcp, mcp.job(together))]:
            assert done["exit_code"] == 137 and "limits.call_memory (64 MiB)" in done["limits_hit"][0]
        assert "64 MiB of memory" in mcp.error("pipeline", pipeline=[{"tool": "get_session"}, "[range(1e9)]"])


def test_call_cpu_time_holds_for_commands_file_verbs_and_jq(agsh, tree):
    with Session(agsh, tree(), MANIFEST + 'limits.call_cpu_time = "1s"') as mcp:
        assert "limits_hit" not in mcp.shell("sleep 1.2")
        done = mcp.shell("while :; do sh -c 'n=0; while [ $n -lt 9999 ]; do n=$((n+1)); done'; done")
        assert done["exit_code"] == 137 and "limits.call_cpu_time (1 s)" in done["limits_hit"][0]
        mcp.shell("truncate -s 1T huge")
        assert "limits.call_cpu_time" in mcp.error("read_file", path="huge", line=2)
        assert "1 s of processor time" in mcp.error("pipeline", pipeline=[{"tool": "get_session"}, "last(repeat(1))"])
