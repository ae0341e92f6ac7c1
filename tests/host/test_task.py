"""`--task FILE`"""

import json

import pytest

from support.mcp_client import Mcp

TYPED = """# Fix the login page
export ROLE=engineer   # the usual one
SCOPE = "issue:42, branch:fix/login"
scope='title:Log in, then out'

GREETING="say \\"hi\\"\\t\\$5"
  export PATTERN='$HOME # \\n'
COLOUR=#fff
EMPTY= # nothing
NOTE=two words=é
LINES="one
two"
"""
SCOPE = {"issue": "42", "branch": "fix/login", "title": "Log in, then out"}
ENV = {
    "GREETING": 'say "hi"\t$5',
    "PATTERN": "$HOME # \\n",
    "COLOUR": "#fff",
    "EMPTY": "",
    "NOTE": "two words=é",
    "LINES": "one\ntwo",
}
PRINT_ENV = ["python3", "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


@pytest.mark.parametrize(
    "data",
    [
        TYPED.encode(),
        TYPED.rstrip().replace("\n", "\r\n").encode("utf-8-sig"),
        TYPED.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["plain", "notepad", "powershell"],
)
def test_a_task_file_is_read_as_people_type_it(agsh, tree, data):
    done = agsh.cli("run", "--task", ".agent-task", *agsh.run_flags, "--", *PRINT_ENV, cwd=tree({".agent-task": data}))
    assert done.returncode == 0, done.stderr
    env = json.loads(done.stdout)
    assert env.items() >= ENV.items() and "ROLE" not in env
    assert agsh.events(env["AGSH_RUN_ID"], "run_started")[0]["scope"] == SCOPE


def test_paths_start_at_the_file_flags_win_and_the_run_cannot_change_it(agsh, tree):
    task = "AGSH_MANIFEST=m.toml\nWORKSPACE=..\nENFORCEMENT=landlock\nSCOPE=issue:1 repo:app\n"
    root = tree({"tasks/one": task, "tasks/m.toml": 'version = 1\nextends = ["engineer"]'})
    with Mcp(agsh.start("mcp", "--task", root / "tasks/one", "--scope", "issue:2", *agsh.run_flags[2:])) as mcp:
        session = mcp.result("get_session")
        assert (session["workspace"], session["scope"]) == (str(root), {"issue": "2", "repo": "app"})
        assert "started with" in mcp.refusal("write_file", path="tasks/one", content="")["message"]
        assert mcp.result("write_file", path="tasks/two", content="")["created"]
    assert agsh.cli("why", "--task", root / "tasks/one", "write", root / "a").returncode == 0


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b"role: hunter2", "write KEY=value"),
        (b"1A=hunter2", "write KEY=value"),
        (b'A="hunter2\nB="c"', "quote that is not closed"),
        (b"A='hunter2'x", "after its closing quote"),
        ("A=“hunter2”".encode(), "typographic quote"),
        (b"PATH=$PATH:/hunter2", "expands nothing"),
        (b'A="`hunter2`"', "expands nothing"),
        (b"FIRST=hunter2", "another value on line 2"),
        (b"A=hunter2\xe9", "not UTF-8"),
        (b"A=hunter2\0", "not UTF-8"),
        (b"SCOPE=issue", "a key, a colon and a value"),
        (b"SCOPE=a:1 a:2", "two values for `a`"),
        (b"ROLE=", "ROLE is empty"),
        (b"AGSH_ROEL=reader", "is no setting"),
        (b"ENFORCEMENT=none", "bpf or landlock"),
    ],
)
def test_a_fault_names_its_line_and_no_value(agsh, tree, line, said):
    root = tree({"task": b"ROLE=engineer\r\nFIRST='a\r\nb'\r\n" + line})
    done = agsh.cli("run", "--task", "task", *agsh.run_flags, "--", "true", cwd=root)
    assert done.returncode == 125 and "task:4: " in done.stderr and said in done.stderr and "hunter2" not in done.stderr
